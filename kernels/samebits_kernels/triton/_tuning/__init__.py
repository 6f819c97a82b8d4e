"""Makes tuning tables. `scripts/tune` drives it; the kernels never import it."""
