"""Softmax, log-softmax and RMSNorm. `__init__.py` states their order."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from samebits_kernels.cpu._functions import log
from samebits_kernels.cpu._launch import (
    OUT_OF_MEMORY,
    Launcher,
    Matrix,
    Vector,
    compiled,
    inlined,
    view,
)
from samebits_kernels.cpu._memory import allocate, carve, claim, exists, put, release, stride
from samebits_kernels.cpu._tiles import ceil_div
from samebits_kernels.cpu._vector import (
    LANES,
    add_bits,
    as_exponent,
    fma,
    full,
    if_above,
    largest,
    load,
    store,
    total,
    total_bits,
)

STEP = 32  # lanes. A row in scratch is filled up to a multiple of this.
_TASK = 8192  # elements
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
    """e^x for x ≤ 0, as 2^n times a polynomial in r = x − n ln 2. It is 0 below −87."""
    shifted = fma(x, 1.4426950408889634, _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = fma(fma(r, _C6, _C5), r, _C4)
    series = fma(fma(fma(fma(series, r, _C3), r, _C2), r, 1), r, 1)
    return if_above(full(-87, 1, STEP), x, 0, series * as_exponent(shifted))


@compiled
def highest(x: Any, count: int) -> float:
    """Of x[1, count], or the lowest finite number if all are -inf."""
    top = full(_LOWEST, 1, STEP)
    for j in range(0, count, STEP):
        part = load(x[:, j:], top)
        top = if_above(part, top, part, top)
    return largest(top)


@compiled
def exponentiate(x: Any, top: float, terms: Any, count: int, keep: bool) -> int:
    """The sum of e^(x − top) over x[1, count] in units of 2^-40, or below 0 if there is a NaN.

    Each term is rounded to a whole number of units, so the sum has no order. With `keep`, the terms
    are left in `terms`.
    """
    whole, like = 0, full(0, 1, STEP)
    for start in range(0, count, _PIECE):
        size, own = min(_PIECE, count - start), terms[:, start if keep else 0 :]
        for j in range(0, size, STEP):
            store(own[:, j:], _exp(load(x[:, start + j :], like) - top))
        high, low, spoilt = full(0, 1, LANES), full(0, 1, LANES), like
        for j in range(0, size, STEP):
            term = load(own[:, j:], like)
            coarse = term + _HIGH
            high, low = add_bits(high, coarse), add_bits(low, term - (coarse - _HIGH) + _LOW)
            spoilt = spoilt + term
        added = ceil_div(size, STEP) * STEP
        whole += (total_bits(high, _HIGH, added) << 20) + total_bits(low, _LOW, added)
        if math.isnan(total(spoilt)):
            return _SPOILT
    return whole


@inlined
def in_units(whole: int) -> float:
    return np.nan if whole < 0 else whole * 2.0**-40


@inlined
def _fetch(x: Any, row: Any, width: int, filler: float) -> None:
    for j in range(width):
        put(row, j, x[j])
    for j in range(width, ceil_div(width, STEP) * STEP):
        put(row, j, filler)


@Launcher
def _softmax(board: Any, x: Matrix, out: Matrix, rows: int, width: int, logarithm: int) -> int:
    memory, step = allocate(width + STEP), ceil_div(_TASK, width)
    if not exists(memory):
        return OUT_OF_MEMORY
    body = width // STEP * STEP if stride(x[0]) == 1 else 0  # read where it lies
    scratch = carve(memory, 0)
    terms, tail = scratch[0], scratch[:, body:]
    while True:
        first = claim(board) * step
        if first >= rows:
            break
        for i in range(first, min(rows, first + step)):
            source, target = x[i], out[i]
            _fetch(source[body:], tail[0], width - body, -np.inf)
            top = max(highest(x[i:], body), highest(tail, width - body))
            whole = exponentiate(x[i:], top, scratch, body, not logarithm)
            mass = in_units(whole + exponentiate(tail, top, tail, width - body, True))
            if logarithm:
                offset = np.float32(log(mass))
                for j in range(width):
                    target[j] = source[j] - top - offset
            else:
                factor = np.float32(1 / mass)
                for j in range(width):
                    target[j] = terms[j] * factor
    release(memory)
    return 0


@Launcher
def _rmsnorm(
    board: Any, x: Matrix, weight: Vector, out: Matrix, rows: int, width: int, eps: float
) -> int:
    memory, step = allocate(width + STEP), ceil_div(_TASK, width)
    if not exists(memory):
        return OUT_OF_MEMORY
    scratch = carve(memory, 0)
    row = scratch[0]
    while True:
        first = claim(board) * step
        if first >= rows:
            break
        for i in range(first, min(rows, first + step)):
            _fetch(x[i], row, width, 0)
            squares = full(0, 1, STEP)
            for j in range(0, width, STEP):
                part = load(scratch[:, j:], squares)
                squares = fma(part, part, squares)
            factor, target = np.float32(1 / math.sqrt(total(squares) / width + eps)), out[i]
            for j in range(width):
                target[j] = row[j] * factor * weight[j]
    release(memory)
    return 0


def softmax(x: Tensor, logarithm: bool) -> Tensor:
    (rows, width), source = x.shape, view(x)
    out, cycles = x.new_empty(rows, width), 2 * (rows - 1) * width
    _softmax((x.dtype,) * 2, cycles, (*source, out.data_ptr(), width, 1, rows, width, logarithm))
    return out


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Of x[..., W], which has been checked."""
    x = x if x.ndim == 2 else x.contiguous()
    size, source = x.shape, view(x)
    width = size[-1]
    out, rows = x.new_empty(*size), size.numel() // max(1, width)
    operands = (source if len(size) == 2 else (source[0], width, 1)) + view(weight)
    arguments = *operands, out.data_ptr(), width, 1, rows, width, eps
    if rows:
        _rmsnorm((x.dtype,) * 3, (rows - 1) * width, arguments)
    return out
