"""Computes attention whose sums are exact, so that only the visible keys decide the bits."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch
from samebits_kernels._guard import guarded
from samebits_kernels._validate import MAX_TERMS, check_attention, require
from samebits_kernels.portable._exact import exact_matmul, sum_fractions, to_whole

_CPU_BLOCK = 2**18  # fp64 scores, or gathered keys, at a time
_GPU_BLOCK = 2**25
_MIN_QUERIES = 16  # fewer at a time would read the keys again for too little work


@guarded
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend from q[T, H, D] over two caches [pages, page_size, Hkv, D], as `batch` describes.

    `scale` defaults to 1/√D. `window` keeps the last keys that a query sees, itself included.
    `softcap` turns a score s into softcap * tanh(s / softcap).

    Each key and value is rounded to 20 bits (28 in fp32) of its largest entry. Both products and
    the softmax's sum are then exact, so they have no order. The rest is elementwise fp64, rounded
    to q's dtype at the end.
    """
    check_attention(q, k_cache, v_cache, batch, window, softcap, scale)
    total, heads, dim = q.shape
    page_size = k_cache.shape[1]
    block = _CPU_BLOCK if q.is_cpu else _GPU_BLOCK
    out = q.new_empty(total + 1, heads, dim)  # padding queries write to the spare last row
    for requests, queries, keys in _groups(batch, total, block // (k_cache.shape[2] * dim)):
        require(keys <= MAX_TERMS, "more than 2^22 keys would overflow the integer sum")
        first, end = batch.query_start[:-1][requests, None], batch.query_start[1:][requests, None]
        kv_len = batch.kv_len[requests, None]
        # Queries are right-aligned, so padding comes first. Padding keys repeat the last real one.
        from_end = torch.arange(-queries, 0, device=q.device)
        rows, positions = end + from_end, kv_len + from_end
        padding = rows < first
        rows = rows.clamp_min(0)
        entries = torch.minimum(torch.arange(keys, device=q.device), kv_len - 1).clamp_min(0)
        pages = batch.block_table[requests].gather(1, entries // page_size) * (kv_len > 0)
        k, v = (cache[pages, entries % page_size].transpose(1, 2) for cache in (k_cache, v_cache))
        context = WholeKeys(k, v)
        ancestors = None
        if batch.parents is not None:
            parents = batch.parents[rows]
            parents = torch.where(parents < 0, -1, parents + queries - (end - first))
            ancestors = _ancestors(parents.masked_fill(padding, -1))
        step = max(_MIN_QUERIES, block // (len(rows) * heads * keys))
        for start in range(0, queries, step):
            part = slice(start, start + step)
            slots = torch.arange(keys - max(0, queries - start - step), device=q.device)
            visible = slots <= positions[:, part, None]
            if ancestors is not None:
                node = (slots - positions[:, :1, None]).clamp(0, queries - 1)
                on_path = ancestors[:, part].gather(2, node.expand_as(visible))
                visible &= on_path | (slots < (kv_len - (end - first))[:, :, None])
            if window is not None:
                visible &= visible.sum(-1, keepdim=True) - visible.cumsum(-1) < min(window, keys)
            result = context.attend(q[rows[:, part]].transpose(1, 2), visible, scale, softcap)
            out[rows[:, part].masked_fill(padding[:, part], total)] = result.transpose(1, 2)
    return out[:total]


class WholeKeys:
    """Holds k and v [B, Hkv, S, D] as whole numbers, ready for any number of queries."""

    def __init__(self, k: Tensor, v: Tensor) -> None:
        self.bits, self.slices = (28, 2) if k.dtype == torch.float32 else (20, 1)
        self.k, self.k_unit = to_whole(k.contiguous(), self.bits)
        self.v, self.v_unit = to_whole(v.contiguous(), self.bits)

    def attend(
        self, q: Tensor, visible: Tensor, scale: float | None, softcap: float | None
    ) -> Tensor:
        """Attend from q[B, H, L, D] to keys that are visible[B, L, n]. Seeing none gives zeros."""
        (size, _, length, dim), kv_heads, keys = q.shape, self.k.shape[1], visible.shape[-1]
        k, k_unit, v, v_unit = (x[:, :, :keys] for x in (self.k, self.k_unit, self.v, self.v_unit))
        hidden = ~visible[:, None, None]
        by_query = (size, kv_heads, -1, length, keys)
        grouped = q.double().reshape(size, kv_heads, -1, dim)
        scores = exact_matmul(grouped, k.mT, self.bits, self.slices)
        scores *= k_unit.mT * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores.view(by_query).masked_fill_(hidden, -torch.inf)
        top = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(torch.float64).min)
        weights = scores.sub_(top).exp_()
        total = sum_fractions(weights).clamp_min_(1.0)
        # Filled again because a hidden value's unit may be NaN, and zero times NaN is NaN.
        weights.mul_(v_unit.mT).view(by_query).masked_fill_(hidden, 0.0)
        mixed = exact_matmul(weights, v, self.bits, self.slices).div_(total)
        # Adding zero clears the sign of a zero sum, the one trace that order can leave.
        return mixed.add_(0.0).view(q.shape).to(q.dtype)


def _groups(
    batch: PagedBatch, tokens: int, key_budget: int
) -> Iterator[tuple[Tensor | slice, int, int]]:
    """Yield requests to compute together, with their query and key counts. Bits do not change."""
    if batch.kv_len.is_cuda and torch.cuda.is_current_stream_capturing():
        # A CUDA graph may not read lengths back, so every request is padded to the bounds.
        keys = max(batch.max_kv_len, batch.max_query_len)
        size = max(1, key_budget // keys)
        for start in range(0, len(batch.kv_len), size):
            yield slice(start, start + size), batch.max_query_len, keys
        return
    kv_len, starts = batch.kv_len.tolist(), batch.query_start.tolist()
    require((starts[0], starts[-1]) == (0, tokens), "query_start must rise from 0 to len(q)")
    alike = defaultdict(list)
    for request, queries in enumerate(end - start for start, end in pairwise(starts)):
        require(0 <= queries <= kv_len[request], "kv_len must count the request's own queries")
        if queries:
            alike[queries].append(request)
    for queries, requests in alike.items():
        requests.sort(key=lambda request: -kv_len[request])
        while requests:
            keys = kv_len[requests[0]]
            size = max(1, key_budget // keys)
            yield torch.tensor(requests[:size], device=batch.kv_len.device), queries, keys
            del requests[:size]


def _ancestors(parents: Tensor) -> Tensor:
    """Turn parents[B, L] into [B, L, L], true where the column is the row or its ancestor."""
    nodes = torch.arange(parents.shape[1], device=parents.device)
    reach = (nodes == nodes[:, None]) | (nodes == parents[:, :, None])
    for _ in range((len(nodes) - 1).bit_length()):  # each squaring doubles the depth covered
        reach = reach.float() @ reach.float() > 0
    return reach
