"""This package tells rounding from a fault.

`pairing` lines up two traces and `comparison` measures their difference, both without torch.
With a model, `against_model` takes each trace through four steps:

1. `resolve` turns its prompts and tokens into the model's ids.
2. `oracle` computes the logits of those tokens in a wider dtype.
3. `evidence` scores each step against those logits, allowing for the engine's sampler.
4. `judge` gives a verdict on the scores.

`pair_verdict` then gives the verdict on two traces together. A threshold in this package is
empirical, unless its comment derives it.
"""
