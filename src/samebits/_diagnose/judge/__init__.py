"""Rounding or fault? `judge`, `choices` and `pair` need only numpy; the rest work on a model."""
