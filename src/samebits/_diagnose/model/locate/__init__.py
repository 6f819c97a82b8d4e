"""`locate`: where two runs of the same tokens first part, and which ops are to blame."""
