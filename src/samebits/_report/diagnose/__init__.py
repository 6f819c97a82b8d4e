"""This package puts what `diagnose`, `calibrate` and `probe` found into words."""
