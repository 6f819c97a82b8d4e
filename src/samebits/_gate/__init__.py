"""The regression gate: what changed between two runs, and whether that is a failure."""
