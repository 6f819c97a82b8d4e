"""Describes one attention call as a serving engine does."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PagedBatch:
    """Holds B requests, whose T queries are packed along one axis and whose keys lie in pages.

    A request's queries are its last cache entries, already written. Entry `i` of request `b` lies
    at `cache[block_table[b, i // page_size], i % page_size]`. All tensors are int32 and on the
    cache's device. The two maxima are host integers, so that a launcher need not read the device;
    any upper bound will do.

    Without `parents`, a query sees every entry up to itself. With it, a query sees the entries
    before its request's first query, then its ancestors from the root down, then itself.
    """

    block_table: Tensor  # [B, pages]; entries past a request's last page are never read
    query_start: Tensor  # [B + 1]; request b owns queries query_start[b]:query_start[b + 1]
    kv_len: Tensor  # [B]; cache entries per request, its queries included
    max_query_len: int
    max_kv_len: int
    parents: Tensor | None = None  # [T]; an earlier query of the same request, from 0, or -1
