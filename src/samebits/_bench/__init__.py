"""Is my kernel invariant, and how fast? Ops, checks, and the harness that measures them."""
