"""Computes attention over a paged or a dense cache. `cpu.attention` states its order."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch
from samebits_kernels._guard import guarded
from samebits_kernels._validate import FLOAT_DTYPES, MAX_TERMS, check_floats, check_scores, require
from samebits_kernels.cpu import _keys as paging
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _tiles as tiles
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._functions import tanh
from samebits_kernels.cpu._launch import THREADS, Launcher, compiled, view
from samebits_kernels.cpu._memory import OUT_OF_MEMORY, Axes3, Axes4, Matrix, Vector
from samebits_kernels.cpu._rows import STEP, exponentiate, from_units, highest
from samebits_kernels.cpu._tiles import FEW_ROWS, PANEL, ceil_div

_UNLIMITED = 2**40  # as a window
# None of these changes the bits.
_ROWS = 48  # queries times the heads that share their keys, at a time
_SCORES = 2**20  # held by a thread, unless a single query has more
_VALUES = 48  # widened at a time


@compiled
def _score(
    q: Any, keys: Any, scores: Any, scratch: Any, rows: int, dim: int, low: int, high: int
) -> None:
    cache, table, request, page_size = keys
    panel = memory.carve(scratch, PANEL)
    for start in range(low, high, PANEL):
        count, done = min(PANEL, high - start), 0
        tiles.clear(panel, dim if count < PANEL else 0)
        while done < count:
            run, left = paging.locate(cache, table, request, start + done, page_size)
            taken = min(left, count - done)
            tiles.widen_transposed(run, panel[:, done:], taken, dim)
            done += taken
        tiles.multiply(q, panel, scores[:, start - low :], rows, dim, False, 0, 0)


@compiled
def _weigh(
    scores: Any, seen: Any, bias: Any, biased: bool, count: int, scale: float, cap: float
) -> float:
    """Turn one row of q·k into weights, and return their sum. A hidden key's weight is 0."""
    row, factor = scores[0], np.float32(scale)
    if cap:
        for j in range(count):
            memory.put(row, j, cap * tanh(row[j] * factor / cap))
        factor = np.float32(1)
    if biased:
        for j in range(count):
            memory.put(row, j, row[j] * factor + bias[j] if bias[j] != -np.inf else bias[j])
        factor = np.float32(1)
    like = simd.full(0, 1, STEP)
    for j in range(0, count, STEP):
        scaled = simd.load(scores[:, j:], like) * factor
        simd.store(scores[:, j:], simd.if_above(simd.load(seen[:, j:], like), 0, scaled, -np.inf))
    return from_units(exponentiate(scores, highest(scores, count), scores, count, True))


@compiled
def _mix(
    weights: Any,
    values: Any,
    sums: Any,
    scratch: Any,
    rows: int,
    dim: int,
    low: int,
    high: int,
    skip: bool,
) -> None:
    """Set sums to weights @ values. `skip`, for one row, leaves out values whose weight is 0."""
    cache, table, request, page_size = values
    width = ceil_div(dim, PANEL) * PANEL
    wide = memory.carve(scratch, width)
    if (
        rows <= FEW_ROWS
        and dim == width
        and memory.stride(cache[0, 0]) == 1
        and low < high
        and not skip
    ):
        start = low
        while start < high:
            run, left = paging.locate(cache, table, request, start, page_size)
            count, block = min(left, high - start, _VALUES), weights[:, start - low :]
            tiles.multiply_in_place(block, run, sums, rows, dim, (count, start > low, 0, 0))
            start += count
        return
    for start in range(low, max(high, low + 1), _VALUES):
        count, done, block = min(_VALUES, high - start), 0, weights[:, start - low :]
        while done < count:
            run, left = paging.locate(cache, table, request, start + done, page_size)
            tiles.widen_rows(run, wide[done:], min(left, count - done), dim, width)
            done += left
        for j in range(count if skip else 0):
            if block[0, j] == 0:
                tiles.widen_rows(cache[0], wide[j:], 1, 0, width)
        for j in range(0, dim, PANEL):
            tiles.multiply(block, wide[:, j:], sums[:, j:], rows, count, start > low, 0, 0)


@Launcher
def _attention(
    shared_state: Any,
    q: Axes4,  # [request, token, head, channel], as are out and, by page, k and v
    k: Axes4,
    v: Axes4,
    out: Axes4,
    table: Matrix,
    starts: Vector,
    lengths: Vector,
    parents: Vector,
    mask: Axes3,  # [request, query, key]
    bias: Axes4,  # [request, head, query, key]
    requests: int,
    most_queries: int,
    most_keys: int,
    page_size: int,
    kv_heads: int,
    group: int,
    dim: int,
    value_dim: int,
    shift: int,  # dense and with no mask: the keys before the first query
    window: int,
    scale: float,
    cap: float,
) -> int:
    """A task is a block of one request's queries, for the heads that share one head of keys."""
    step = max(1, min(most_queries, min(_ROWS, _SCORES // most_keys) // group))
    threads, biased = shared_state[THREADS], memory.exists(bias)
    if step == most_queries >= 2 * threads and requests * kv_heads < 2 * threads:
        step = ceil_div(step, threads)  # or a thread would stand idle
    blocks, most_rows = ceil_div(most_queries, step), step * group
    width, reach = ceil_div(value_dim, PANEL) * PANEL, ceil_div(most_keys, STEP) * STEP + 16
    copies = max(dim * PANEL, _VALUES * width)
    buffer = memory.allocate(copies + (most_rows + 1) * reach + most_rows * (width + dim + 1) + 16)
    if not memory.exists(buffer):
        return OUT_OF_MEMORY
    scratch = memory.carve(buffer, 0)[0]
    scores = memory.carve(scratch[copies:], reach)
    seen, sums = scores[most_rows:], memory.carve(scores[most_rows + 1], width)
    wide = memory.carve(sums[most_rows], dim)
    masses = wide[most_rows]
    while True:
        task = memory.claim(shared_state)
        if task >= requests * kv_heads * blocks:
            break
        request, head = task // (kv_heads * blocks), task // blocks % kv_heads
        first = (blocks - 1 - task % blocks) * step  # the last queries have the most work
        token, queries, keys, prefix = 0, most_queries, page_size, shift
        if memory.exists(table):
            token, keys = starts[request], lengths[request]
            queries = starts[request + 1] - token
            prefix = keys - queries
        count = min(step, queries - first)
        if count <= 0:
            continue
        low = paging.earliest(prefix, first, window, memory.exists(parents))
        high = min(keys, prefix + first + count)
        if memory.exists(mask):
            low, high = paging.masked_range(mask[request, first:], count, keys)
        block_q = q[request, token + first :, head * group :]
        block_out = out[request, token + first :, head * group :]
        tree, rows = parents[token if memory.exists(parents) else 0 :], count * group

        for i in range(count):
            tiles.widen_rows(block_q[i], wide[i * group :], group, dim, 0)
        head_keys = k[:, :, head], table, request, page_size
        _score(wide, head_keys, scores, scratch, rows, dim, low, high)
        for i in range(count):
            for j in range(0, high - low, STEP):
                simd.store(seen[:, j:], simd.full(0, 1, STEP))
            if memory.exists(mask):
                paging.mark_masked(seen[0], mask[request, first + i, low:], high - low)
            else:
                paging.mark_path(seen[0], low, high, prefix, first + i, tree, window)
            for g in range(group):
                row, added = i * group + g, bias[request, head * group + g, first + i, low:]
                mass = _weigh(scores[row:], seen, added, biased, high - low, scale, cap)
                memory.put(masses, row, mass)
        values = v[:, :, head], table, request, page_size
        _mix(scores, values, sums, scratch, rows, value_dim, low, high, False)
        for row in range(rows):
            target = block_out[row // group, row % group]
            if not _finish(sums[row], masses[row], target, value_dim):  # 0 times NaN is NaN
                _mix(scores[row:], values, sums[row:], scratch, 1, value_dim, low, high, True)
                _finish(sums[row], masses[row], target, value_dim)
    memory.release(buffer)
    return 0


@compiled
def _finish(sums: Any, mass: float, out: Any, dim: int) -> bool:
    """Write sums / mass to `out`, and return whether no sum was NaN."""
    divisor, spoilt = np.float32(1) if mass == 0 else mass, False
    for j in range(dim):
        out[j] = sums[j] / divisor + np.float32(0)  # a hidden key can change a zero's sign
        spoilt |= math.isnan(sums[j])
    return not spoilt


_TABLES = (torch.int32,) * 4
_DTYPES = {dtype: (dtype,) * 4 + _TABLES + (torch.bool, torch.float32) for dtype in FLOAT_DTYPES}
_NO_MASKS = view(None, 3) + view(None, 4)
_NO_TABLES = view(None, 2) + view(None) * 3


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    (tokens, heads, dim), (pages, page_size, kv_heads, _) = q.shape, k.shape
    (requests, columns), window = (
        batch.block_table.shape,
        int(min(window or _UNLIMITED, _UNLIMITED)),
    )
    tables = view(batch.block_table) + view(batch.query_start) + view(batch.kv_len)
    tables += view(batch.parents)
    sizes = requests, tokens, columns, pages, page_size, window
    bounds = min(batch.max_query_len, _UNLIMITED), min(batch.max_kv_len, _UNLIMITED)
    _, problem, queries, keys, scores = paging.check_batch(_TABLES, 1, tables + sizes + bounds)[:5]
    if problem:
        raise ValueError(paging.PROBLEMS[problem])
    if keys > MAX_TERMS:
        raise ValueError("more than 2^22 keys would overflow the integer sum")
    (start, token, head, channel), out = view(q), q.new_empty(tokens, heads, dim)
    if tokens and heads:
        cycles = scores * (heads + 4 * kv_heads) * dim // 6
        arguments = (
            *(start, 0, token, head, channel, *view(k), *view(v)),
            *(out.data_ptr(), 0, heads * dim, dim, 1, *tables, *_NO_MASKS),
            *(requests, queries, keys, page_size, kv_heads, heads // kv_heads, dim, dim, 0, window),
            *(1 / math.sqrt(dim) if scale is None else scale, softcap or 0),
        )
        _attention(_DTYPES[q.dtype], cycles, arguments)
    return out


@guarded
def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend from q[B, H, L, D] over k[B, Hkv, S, D] and v[B, Hkv, S, Dv], with `paged`'s bits.

    A boolean `mask` broadcasts to [B, 1, L, S]. Without one, `causal` aligns at the top left.
    `bias` broadcasts to [B, H, L, S], and is added to the scores. Seeing no key gives zeros.
    """
    check_floats(q, k, v)
    check_scores(scale, softcap)
    require(q.ndim == k.ndim == v.ndim == 4, "attention needs [batch, heads, tokens, width]")
    (size, heads, length, dim), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    fitting = k.shape == (size, kv_heads, keys, dim) and len(v) == size
    require(fitting and kv_heads * dim > 0 and heads % kv_heads == 0, "q, k and v do not match")
    require(0 < keys <= MAX_TERMS, "attention takes from 1 to 2^22 keys")
    require(mask is None or mask.dtype == torch.bool, "the mask must be boolean")
    try:
        mask = None if mask is None else mask.expand(size, 1, length, keys)[:, 0]
        bias = None if bias is None else bias.float().expand(size, heads, length, keys)
    except RuntimeError as error:
        raise ValueError(f"the mask does not fit: {error}") from None
    out = q.new_empty(size, length, heads, value_dim)
    if out.numel():
        cycles = size * length * keys * (heads + 4 * kv_heads) * dim // 6
        arguments = (
            *(*_tokens_first(q), *_tokens_first(k), *_tokens_first(v), *view(out)),
            *(*_NO_TABLES, *view(mask, 3), *view(bias, 4)),
            *(size, length, keys, keys, kv_heads, heads // kv_heads, dim, value_dim),
            *(0 if causal else keys, _UNLIMITED),
            *(1 / math.sqrt(dim) if scale is None else scale, softcap or 0),
        )
        _attention(_DTYPES[q.dtype], cycles, arguments)
    return out.transpose(1, 2)


def _tokens_first(x: Tensor) -> tuple[int, ...]:
    start, request, head, token, channel = view(x)
    return start, request, token, head, channel
