"""Telling rounding from a fault. `diagnose`, `pair` and `pairing` need only numpy."""
