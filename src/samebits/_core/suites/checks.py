"""The table of checks. Each op in `ops.py` lists those that it has."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckSpec:
    name: str
    change: str  # what differs between the two sides
    needs: Literal["cpu", "cuda", "importable", "paged", "variants", "tokens"] | None = None
    optional: bool = False  # a kernel may decline all of it, unless the caller named the check
    share: float = 1 / 8  # of the wide sweep's budget; more where engines often switch kernels


_TABLE = (
    CheckSpec("rerun", "nothing: the same call, many times"),
    CheckSpec("process", "a fresh process", "importable"),
    CheckSpec("threads", "the CPU thread count", "cpu"),
    CheckSpec("graph", "eager launch against CUDA graph replay", "cuda"),
    CheckSpec("layout", "strides and pointer alignment", optional=True),
    CheckSpec("batch", "how many rows or requests share the call", share=1),
    CheckSpec("position", "where in the batch a row sits"),
    CheckSpec("neighbours", "the other rows' values, masks and lengths; NaN beside it"),
    CheckSpec("ranks", "how many tensor-parallel ranks share the sum", share=1 / 2),
    CheckSpec("variants", "the function against its variants", "variants", share=1),
    CheckSpec("padding", "masked entries before or after"),
    CheckSpec("cache", "decoding with a cache against one pass", "tokens", share=1),
    CheckSpec("chunk", "the size of prefill chunks; a reused prefix", "tokens", share=1),
    CheckSpec("page", "page size, order and sharing; a loose max_kv_len", "paged", share=1 / 2),
    CheckSpec("stale", "finite garbage in slots that no query sees"),
    CheckSpec("poison", "NaN in slots that no query sees"),
    CheckSpec("chain", "k drafts verified at once against k decode steps", share=1 / 2),
    CheckSpec("tree", "a tree verified at once against decoding each path", share=1 / 2),
    CheckSpec("rollback", "decoding after rejected drafts against never drafting"),
)
CHECKS = {check.name: check for check in _TABLE}
