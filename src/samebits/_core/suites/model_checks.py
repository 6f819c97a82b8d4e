"""The checks of `samebits model`."""

from collections.abc import Iterable
from typing import NamedTuple

from samebits._core.errors import known


class ModelCheck(NamedTuple):
    compares: str  # with plain cached greedy decoding
    batch_sizes: tuple[int, ...] = (1, 2, 5)  # each is tried with and without padding
    long: bool = True  # it also runs at a long context


# transformers speculates for one sequence only, and verifies its drafts as `chain` does.
MODEL_CHECKS = {
    "cache": ModelCheck("one pass with no cache"),
    "chunk": ModelCheck("a chunked prefill"),
    "batch": ModelCheck("a left-padded batch", (1, 2, 5, 8)),
    "chain": ModelCheck("a chain of drafts verified at once"),
    "tree": ModelCheck("a tree of drafts verified at once"),
    "ngram": ModelCheck("prompt lookup", (1,), long=False),
    "draft": ModelCheck("the model as its own draft", (1,), long=False),
    "backend": ModelCheck("the other attention backend"),
}


def choose_checks(values: Iterable[str] | None) -> list[str]:
    """Return all of the checks, or those named. A value may name several, with commas."""
    names = [name.strip() for value in values or () for name in value.split(",")]
    chosen = {known("check", name, MODEL_CHECKS) for name in [n for n in names if n] or names[:1]}
    return [name for name in MODEL_CHECKS if name in chosen or not chosen]
