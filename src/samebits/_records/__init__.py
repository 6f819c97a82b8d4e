"""The record, files of records, the environment that a record names, and figures in words."""
