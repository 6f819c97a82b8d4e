"""Is it rounding or a fault, and where? Traces, the judge, real models and servers."""
