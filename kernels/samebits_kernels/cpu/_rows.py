"""Computes softmax, log-softmax and RMSNorm. The docstrings in `cpu` state their order."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._functions import log
from samebits_kernels.cpu._launch import Launcher, compiled, inlined, view
from samebits_kernels.cpu._memory import OUT_OF_MEMORY, Matrix, Vector
from samebits_kernels.cpu._tiles import ceil_div
from samebits_kernels.cpu._vector import LANES

STEP = 32  # lanes. A row in scratch is filled up to a multiple of this.
_TASK = 8192  # elements
_ROW_COST = 64  # in elements. Without it, narrow rows would look like a busy machine.
_LOWEST = float(np.finfo(np.float32).min)
_PIECE = 1024  # terms whose sums, as below, fit 32 bits
_HIGH, _LOW = 8.0, 1.5 * 2**-17  # adding these leaves whole numbers of 2^-20 and 2^-40 in the bits
_SPOILT = -(2**62)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the low bits
# Of r² to r⁶ in e^r, fitted by least squares on |r| ≤ ln 2 / 2.
_C2, _C3, _C4, _C5, _C6 = 0.49999988, 0.16666518, 0.041669544, 0.008368993, 0.0013751151
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.428606765330187e-06


@inlined
def _exp(x: Any) -> Any:
    """Return e^x for x ≤ 0, as 2^n times a polynomial in r = x − n ln 2. It is 0 below −87."""
    shifted = simd.fma(x, 1.4426950408889634, _ROUNDER)
    n = shifted - _ROUNDER
    r = simd.fma(n, -_LN2_LOW, simd.fma(n, -_LN2_HIGH, x))
    series = simd.fma(simd.fma(r, _C6, _C5), r, _C4)
    series = simd.fma(simd.fma(simd.fma(simd.fma(series, r, _C3), r, _C2), r, 1), r, 1)
    return simd.if_above(simd.full(-87, 1, STEP), x, 0, series * simd.as_exponent(shifted))


@compiled
def highest(x: Any, count: int) -> float:
    """Return the maximum of x[1, count], or the lowest finite number if all are -inf."""
    top = simd.full(_LOWEST, 1, STEP)
    for j in range(0, count, STEP):
        part = simd.load(x[:, j:], top)
        top = simd.if_above(part, top, part, top)
    return simd.largest(top)


@compiled
def exponentiate(x: Any, top: float, terms: Any, count: int, keep: bool) -> int:
    """Sum e^(x − top) over x[1, count] in units of 2^-40. A NaN makes the result negative.

    Each term is rounded to a whole number of units, so the sum has no order. With `keep`, the terms
    are left in `terms`.
    """
    units, like = 0, simd.full(0, 1, STEP)
    for start in range(0, count, _PIECE):
        size, piece = min(_PIECE, count - start), terms[:, start if keep else 0 :]
        for j in range(0, size, STEP):
            simd.store(piece[:, j:], _exp(simd.load(x[:, start + j :], like) - top))
        high, low, spoilt = simd.full(0, 1, LANES), simd.full(0, 1, LANES), like
        for j in range(0, size, STEP):
            term = simd.load(piece[:, j:], like)
            coarse = term + _HIGH
            high = simd.add_bits(high, coarse)
            low = simd.add_bits(low, term - (coarse - _HIGH) + _LOW)
            spoilt = spoilt + term
        added = ceil_div(size, STEP) * STEP
        units += (simd.total_bits(high, _HIGH, added) << 20) + simd.total_bits(low, _LOW, added)
        if math.isnan(simd.total(spoilt)):
            return _SPOILT
    return units


@inlined
def from_units(units: int) -> float:
    return np.nan if units < 0 else units * 2.0**-40


@inlined
def _fetch(x: Any, row: Any, width: int, filler: float) -> None:
    for j in range(width):
        memory.put(row, j, x[j])
    for j in range(width, ceil_div(width, STEP) * STEP):
        memory.put(row, j, filler)


@Launcher
def _softmax(
    shared_state: Any, x: Matrix, out: Matrix, rows: int, width: int, logarithm: int
) -> int:
    buffer, step = memory.allocate(width + STEP), ceil_div(_TASK, width)
    if not memory.exists(buffer):
        return OUT_OF_MEMORY
    body = width // STEP * STEP if memory.stride(x[0]) == 1 else 0  # read where it lies
    scratch = memory.carve(buffer, 0)
    terms, tail = scratch[0], scratch[:, body:]
    while True:
        first = memory.claim(shared_state) * step
        if first >= rows:
            break
        for i in range(first, min(rows, first + step)):
            source, target = x[i], out[i]
            _fetch(source[body:], tail[0], width - body, -np.inf)
            top = max(highest(x[i:], body), highest(tail, width - body))
            units = exponentiate(x[i:], top, scratch, body, not logarithm)
            mass = from_units(units + exponentiate(tail, top, tail, width - body, True))
            if logarithm:
                offset = np.float32(log(mass))
                for j in range(width):
                    target[j] = source[j] - top - offset
            else:
                factor = np.float32(1 / mass)
                for j in range(width):
                    target[j] = terms[j] * factor
    memory.release(buffer)
    return 0


@Launcher
def _rmsnorm(
    shared_state: Any, x: Matrix, weight: Vector, out: Matrix, rows: int, width: int, eps: float
) -> int:
    buffer, step = memory.allocate(width + STEP), ceil_div(_TASK, width)
    if not memory.exists(buffer):
        return OUT_OF_MEMORY
    scratch = memory.carve(buffer, 0)
    row = scratch[0]
    while True:
        first = memory.claim(shared_state) * step
        if first >= rows:
            break
        for i in range(first, min(rows, first + step)):
            _fetch(x[i], row, width, 0)
            squares = simd.full(0, 1, STEP)
            for j in range(0, width, STEP):
                part = simd.load(scratch[:, j:], squares)
                squares = simd.fma(part, part, squares)
            factor, target = np.float32(1 / math.sqrt(simd.total(squares) / width + eps)), out[i]
            for j in range(width):
                target[j] = row[j] * factor * weight[j]
    memory.release(buffer)
    return 0


def softmax(x: Tensor, logarithm: bool) -> Tensor:
    (rows, width), source = x.shape, view(x)
    out, cycles = x.new_empty(rows, width), 2 * (rows - 1) * (width + _ROW_COST)
    _softmax((x.dtype,) * 2, cycles, (*source, out.data_ptr(), width, 1, rows, width, logarithm))
    return out


@guarded
def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last axis of x[..., W]. The caller has checked the shapes and dtypes."""
    x = x if x.ndim == 2 else x.contiguous()
    size, source = x.shape, view(x)
    width = size[-1]
    out, rows = x.new_empty(*size), size.numel() // max(1, width)
    operands = (source if len(size) == 2 else (source[0], width, 1)) + view(weight)
    arguments = *operands, out.data_ptr(), width, 1, rows, width, eps
    if rows:
        _rmsnorm((x.dtype,) * 3, (rows - 1) * (width + _ROW_COST), arguments)
    return out
