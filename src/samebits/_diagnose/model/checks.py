"""The checks of `samebits model`, by name."""

from collections.abc import Iterable

from samebits._core.errors import known

# name: what is compared with plain cached greedy decoding
CHECKS = {
    "cache": "one pass with no cache",
    "chunk": "a chunked prefill",
    "batch": "a left-padded batch",
    "chain": "a chain of drafts verified at once",
    "tree": "a tree of drafts verified at once",
    "ngram": "prompt lookup",
    "draft": "the model as its own draft",
    "backend": "the other attention backend",
}
NGRAMS = (1, 3)
# Under None, those of every other check. transformers speculates for one sequence only.
BATCH_SIZES = {None: (1, 2, 5), "batch": (1, 2, 5, 8), "ngram": (1,), "draft": (1,)}
PADDING = 5


def choose_checks(values: Iterable[str] | None) -> list[str]:
    """All of them, or those named. A value may name several, with commas."""
    names = [name.strip() for value in values or () for name in value.split(",")]
    chosen = {known("check", name, CHECKS) for name in [n for n in names if n] or names[:1]}
    return [name for name in CHECKS if name in chosen or not chosen]
