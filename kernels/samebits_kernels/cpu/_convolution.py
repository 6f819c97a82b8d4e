"""Computes the short convolution of hybrid models: each channel on its own, its taps in order."""

from typing import Any

import numpy as np
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import check_floats, require
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu._launch import Launcher, view
from samebits_kernels.cpu._memory import Axes3, Matrix, Vector

_TASK = 64  # channels


@Launcher
def _convolution(
    shared_state: Any,
    x: Axes3,
    weight: Matrix,
    bias: Vector,
    out: Axes3,
    size: int,
    channels: int,
    length: int,
    taps: int,
) -> int:
    while True:
        first = memory.claim(shared_state) * _TASK
        if first >= size * channels:
            break
        for at in range(first, min(first + _TASK, size * channels)):
            row, channel = at // channels, at % channels
            source, factors, target = x[row, channel], weight[channel], out[row, channel]
            start = bias[channel] if memory.exists(bias) else np.float32(0)
            for t in range(length):
                total = start
                for tap in range(taps):
                    total = source[t + tap] * factors[tap] + total
                target[t] = total
    return 0


@guarded
def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve x[B, C, L] with weight[C, 1, T], without padding.

    Each product is rounded to fp32 and added to the bias in turn. The sum is rounded to the dtype.
    """
    check_floats(x, weight, x if bias is None else bias)
    (size, channels, tokens), taps = x.shape, weight.shape[2]
    fitting = weight.shape[:2] == (channels, 1) and (bias is None or bias.shape == (channels,))
    require(fitting and tokens >= taps, "the shapes do not match")
    out = x.new_empty(size, channels, length := tokens - taps + 1)
    start, step, _, tap_step = view(weight)
    operands = *view(x), start, step, tap_step, *view(bias), *view(out)
    cycles = size * channels * (length * taps + 8) * 2
    _convolution((x.dtype,) * 4, cycles, (*operands, size, channels, length, taps))
    return out
