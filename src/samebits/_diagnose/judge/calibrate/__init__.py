"""What the diagnosis catches, misses and falsely accuses, on one model in one dtype."""
