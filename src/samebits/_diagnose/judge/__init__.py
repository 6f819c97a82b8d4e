"""Telling rounding from a fault.

`diagnose` reads and pairs the traces, and needs only numpy. With a model, `resolve` turns them into
token ids, `oracle` computes the right logits, `evidence` scores each step against those, and
`judge` gives a verdict on the scores. `rules` says when that does not answer the user's question.

A threshold in this package is empirical, unless its comment derives it.
"""
