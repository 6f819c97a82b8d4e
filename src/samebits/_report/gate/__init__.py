"""The review of a run against its baseline, in words."""
