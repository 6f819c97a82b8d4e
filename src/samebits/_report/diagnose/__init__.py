"""What `diagnose`, `calibrate` and `probe` found, in words."""
