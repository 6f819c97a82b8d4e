"""Computes linear attention token by token. `cpu.linear_attention` states its order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits_kernels._validate import LEAST_STATE
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._functions import exp
from samebits_kernels.cpu._launch import THREADS, Launcher, compiled, view
from samebits_kernels.cpu._memory import OUT_OF_MEMORY, Axes3, Axes4
from samebits_kernels.cpu._tiles import widen_rows, write_row

_STRIP = 4 * simd.LANES  # columns of a state at a time, so that they stay in the first cache


@compiled
def _step(strips: Any, token: Any, dim: int, gates: Any, delta_rule: bool, last: bool) -> None:
    """Advance a strip of the state by one token, whose rows are q, k and v. The output replaces v.

    The strip goes from `source` to the scratch `state`. If `last`, it goes to `target` instead,
    and `ahead` is prefetched, since decoding mostly waits for memory.
    """
    (source, state, target, ahead), (g, beta) = strips, gates
    q, k, zeros = token[0], token[1], simd.full(0, 1, _STRIP)
    padding, out, update = g == 0, zeros, simd.load(token[2:], zeros)
    for i in range(dim if padding and beta != 0 else 0):
        padding &= k[i] == 0
    decay = np.float32(exp(g * 1.0))
    least = np.float32(LEAST_STATE / decay)
    if delta_rule and not padding:
        recalled = zeros
        for i in range(dim):
            row = simd.flush_below(simd.load(source[i:], zeros), least) * decay
            simd.store(state[i:], row)
            recalled = simd.fma(row, k[i], recalled)
        source, update = state, (update - recalled) * beta
    for i in range(dim):
        row = simd.load(source[i:], zeros)
        if not padding:
            row = row if delta_rule else simd.flush_below(row, least) * decay
            row = simd.fma(update, k[i], row)
        out = simd.fma(row, q[i], out)
        if last:
            simd.write(target[i], row)
            for j in range(0, _STRIP, 16):
                memory.prefetch(ahead[i, j:])
        else:
            simd.store(state[i:], row)
    simd.store(token[2:], out)


@Launcher
def _linear_attention(
    shared_state: Any,
    q: Axes4,
    k: Axes4,
    v: Axes4,
    out: Axes4,
    beta: Axes3,
    g: Axes3,
    before: Axes4,
    after: Axes4,
    requests: int,
    tokens: int,
    heads: int,
    dim: int,
    value_dim: int,
) -> int:
    """Run all tokens for each task, which is one head. Its strips of columns are independent."""
    width, delta_rule = max(dim, _STRIP), memory.exists(beta)
    scratch = memory.allocate(dim * _STRIP + 3 * width + 16)
    if not memory.exists(scratch):
        return OUT_OF_MEMORY
    state = memory.carve(scratch, _STRIP)
    token = memory.carve(state[dim], width)
    while True:
        task = memory.claim(shared_state)
        if task >= requests * heads:
            break
        request, head = task // heads, task % heads
        next_head = before[request, head + shared_state[THREADS]]  # a guess, only to prefetch
        for first in range(0, value_dim, _STRIP):
            columns = min(_STRIP, value_dim - first)
            rows = q[request, :, head], k[request, :, head], v[request, :, head, first:]
            source, target = before[request, head, :, first:], after[request, head, :, first:]
            ahead = source[:, _STRIP:] if first + _STRIP < value_dim else next_head
            direct = tokens > 0 and columns == _STRIP and memory.stride(source[0]) == 1
            widen_rows(source, state, 0 if direct else dim, columns, _STRIP)
            for t in range(tokens):
                for i in range(3):
                    count = dim if i < 2 else columns
                    widen_rows(rows[i][t:], token[i:], 1, count, _STRIP)
                    for j in range(0, count, memory.per_line(q)):
                        memory.prefetch(rows[i][t + 2, j:])
                strips = source if direct and t == 0 else state, state, target, ahead
                gates = g[request, t, head], beta[request, t, head] if delta_rule else np.float32(1)
                _step(strips, token, dim, gates, delta_rule, direct and t == tokens - 1)
                write_row(token[2:], out[request, t, head, first:], columns)
            for i in range(0 if direct else dim):
                write_row(state[i:], target[i], columns)
    memory.release(scratch)
    return 0


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    out, after = v.new_empty(v.shape), state.new_empty(state.shape)
    dtypes = *[q.dtype] * 4, (q if beta is None else beta).dtype, *[torch.float32] * 3
    views = view(q) + view(k) + view(v) + view(out) + view(beta, 3) + view(g) + view(state)
    cycles = (q.shape[1] + 4) * state.numel() // 4
    _linear_attention(dtypes, cycles, (*views, *view(after), *q.shape, v.shape[3]))
    return out, after
