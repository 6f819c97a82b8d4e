"""Applies a rotary embedding in one pass, with the bits of x * cos + rotate_half(x) * sin."""

from typing import Any

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import check_floats, require
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu._launch import Launcher, inlined, view
from samebits_kernels.cpu._memory import Axes3, Axes4


@inlined
def _add_products(x: Any, cos: Any, other: Any, sin: Any, out: Any, count: int, sign: Any) -> None:
    """Each product passes through `out`, which rounds it to the dtype as torch would."""
    for j in range(count):
        out[j] = x[j] * cos[j]
        first = out[j]
        out[j] = other[j] * sin[j] * sign
        out[j] = first + out[j]


@Launcher
def _rotary(
    shared_state: Any,
    x: Axes4,
    cos: Axes3,
    sin: Axes3,
    out: Axes4,
    size: int,
    heads: int,
    length: int,
    half: int,
) -> int:
    while True:
        task = memory.claim(shared_state)
        if task >= size * length:
            break
        row, token = task // length, task % length
        c, s = cos[row, token], sin[row, token]
        for head in range(heads):
            lower, target = x[row, head, token], out[row, head, token]
            _add_products(lower, c, lower[half:], s, target, half, -1.0)
            _add_products(lower[half:], c[half:], lower, s[half:], target[half:], half, 1.0)
    return 0


@guarded
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x[B, H, L, D] by cos and sin [B or 1, L, D]."""
    check_floats(x, cos, sin)
    (size, heads, length, dim), (rows, *angles) = x.shape, cos.shape
    fitting = sin.shape == cos.shape and rows in (1, size) and angles == [length, dim]
    require(fitting and dim % 2 == 0, "the angles do not match")
    if rows != size:
        cos, sin = cos.expand(size, -1, -1), sin.expand(size, -1, -1)
    out = torch.empty_like(x)
    arguments = *view(x), *view(cos), *view(sin), *view(out), size, heads, length, dim // 2
    _rotary((x.dtype,) * 4, size * heads * length * dim, arguments)
    return out
