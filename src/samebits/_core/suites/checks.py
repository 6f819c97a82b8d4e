"""The table of checks. Each op in `ops.py` lists those that it has."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckSpec:
    name: str
    change: str  # what differs between the two sides
    module: str  # in `samebits._bench.checks`; it holds a function of the check's name
    needs: Literal["cpu", "cuda", "importable", "paged", "variants", "tokens"] | None = None
    optional: bool = False  # a kernel may decline all of it, unless the caller named the check
    share: float = 1 / 8  # of a budget of work. Checks in which engines often switch get it all.


CHECKS = {
    check.name: check
    for check in (
        CheckSpec("rerun", "nothing: the same call, many times", "execution"),
        CheckSpec("process", "a fresh process", "execution", "importable"),
        CheckSpec("threads", "the CPU thread count", "execution", "cpu"),
        CheckSpec("graph", "eager launch against CUDA graph replay", "execution", "cuda", True),
        CheckSpec("layout", "strides and pointer alignment", "execution", optional=True),
        CheckSpec("batch", "how many rows or requests share the call", "batching", share=1),
        CheckSpec("position", "where in the batch a row sits", "batching"),
        CheckSpec(
            "neighbours", "the other rows' values, masks and lengths; NaN beside it", "batching"
        ),
        CheckSpec(
            "ranks", "how many tensor-parallel ranks share the sum", "execution", share=1 / 2
        ),
        CheckSpec(
            "variants", "the function against its variants", "execution", "variants", share=1
        ),
        CheckSpec("padding", "masked entries before or after", "masking"),
        CheckSpec("cache", "decoding with a cache against one pass", "caching", "tokens", share=1),
        CheckSpec(
            "chunk", "the size of prefill chunks; a reused prefix", "caching", "tokens", share=1
        ),
        CheckSpec(
            "page",
            "page size, order and sharing; a loose max_kv_len",
            "masking",
            "paged",
            share=1 / 2,
        ),
        CheckSpec("stale", "finite garbage in slots that no query sees", "masking"),
        CheckSpec("poison", "NaN in slots that no query sees", "masking"),
        CheckSpec(
            "chain", "k drafts verified at once against k decode steps", "caching", share=1 / 2
        ),
        CheckSpec(
            "tree", "a tree verified at once against decoding each path", "caching", share=1 / 2
        ),
        CheckSpec("rollback", "decoding after rejected drafts against never drafting", "caching"),
    )
}
