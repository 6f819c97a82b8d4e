"""Linear attention, token by token. `cpu.linear_attention` states its order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits_kernels._validate import LEAST_STATE
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._functions import exp
from samebits_kernels.cpu._launch import OUT_OF_MEMORY, Axes3, Axes4, Launcher, compiled, view
from samebits_kernels.cpu._tiles import widen_rows, write_row

_STRIP = 4 * simd.LANES  # columns of a state at a time, so that they stay in the first cache


@compiled
def _step(state: Any, token: Any, dim: int, g: float, beta: float, delta_rule: bool) -> None:
    """Advance state[dim, _STRIP]. `token`'s rows are q, k and v, and the output replaces v."""
    q, k, zeros = token[0], token[1], simd.full(0, 1, _STRIP)
    padding, out = g == 0, zeros
    for i in range(dim if padding and beta != 0 else 0):
        padding &= k[i] == 0
    if padding:
        for i in range(dim):
            out = simd.fma(simd.load(state[i:], zeros), q[i], out)
    else:
        decay, update, recalled = np.float32(exp(g * 1.0)), simd.load(token[2:], zeros), zeros
        least = np.float32(LEAST_STATE / decay)
        for i in range(dim):
            row = simd.flush_below(simd.load(state[i:], zeros), least) * decay
            simd.store(state[i:], row)
            recalled = simd.fma(row, k[i], recalled)
        if delta_rule:
            update = (update - recalled) * beta
        for i in range(dim):
            row = simd.fma(update, k[i], simd.load(state[i:], zeros))
            simd.store(state[i:], row)
            out = simd.fma(row, q[i], out)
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
        for first in range(0, value_dim, _STRIP):
            columns = min(_STRIP, value_dim - first)
            rows = q[request, :, head], k[request, :, head], v[request, :, head, first:]
            widen_rows(before[request, head, :, first:], state, dim, columns, _STRIP)
            for t in range(tokens):
                for i in range(3):
                    count = dim if i < 2 else columns
                    widen_rows(rows[i][t:], token[i:], 1, count, _STRIP)
                    for j in range(0, count, memory.per_line(q)):
                        memory.prefetch(rows[i][t + 2, j:])
                rate = beta[request, t, head] if delta_rule else np.float32(1)
                _step(state, token, dim, g[request, t, head], rate, delta_rule)
                write_row(token[2], out[request, t, head, first:], columns)
            for i in range(dim):
                write_row(state[i], after[request, head, i, first:], columns)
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
