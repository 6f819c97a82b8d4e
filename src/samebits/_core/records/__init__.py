"""The record, files of records, and the environment that a record names."""
