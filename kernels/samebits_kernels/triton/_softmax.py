"""Softmax whose sum is taken in integers, and so has no order.

The bits must survive appending -inf columns, which changes the block size, the warp count and the
vector width. No floating-point `tl.sum` keeps its order through all of those; integer addition
does not need to.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import device_of, launch
from samebits_kernels.triton._layout import canonical_rows
from samebits_kernels.triton._rows import MAX_CHUNKS, plan_row

# A chunk's 2^14 truncations lose under 2^-26 of a sum that is at least 1, and the widest row's
# 2^22 terms stay below 2^63.
_FIXED_POINT_ONE = tl.constexpr(2.0**40)
_MAX_CHUNKS = tl.constexpr(MAX_CHUNKS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INF = tl.constexpr(float("inf"))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below 2^-126, which this flushes to 0."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _fixed_point_sum(terms: tl.tensor) -> tl.tensor:
    return tl.sum((terms * _FIXED_POINT_ONE).to(tl.int64)).to(tl.float32) * (1 / _FIXED_POINT_ONE)


@triton.jit
def _max_and_sum(x: tl.tensor) -> tl.tuple:
    """A chunk's maximum and its sum of exp(x - maximum). A NaN shows as a maximum of +inf."""
    m_i = tl.max(tl.where(x == x, x, _INF))
    l_i = _fixed_point_sum(_exp(x - m_i))
    return m_i, tl.where(tl.abs(m_i) < _INF, l_i, 0.0)


@triton.jit(do_not_specialize=["chunks"])
def _chunk_stats_kernel(
    x_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    width: tl.int32,
    x_stride: tl.int64,
    chunks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Stores one chunk's maximum and sum in stats[M, chunks, 2]."""
    # Backwards, so that the next kernel starts on what is still in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    columns = index % chunks * BLOCK + tl.arange(0, BLOCK)
    x_ptr += (index // chunks).to(tl.int64) * x_stride
    x = tl.load(x_ptr + columns, columns < width, other=-_INF).to(tl.float32)
    m_i, l_i = _max_and_sum(x)
    tl.store(stats_ptr + 2 * index.to(tl.int64), m_i)
    tl.store(stats_ptr + 2 * index.to(tl.int64) + 1, l_i)


@triton.jit(do_not_specialize=["chunks"])
def _softmax_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    width: tl.int32,
    x_stride: tl.int64,
    chunks: tl.int32,
    LOG: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalises one chunk of one row; `stats_ptr` is None if that is the whole row.

    Order: none. Each exp(x - chunk maximum) is truncated to a multiple of 2^-40 and summed exactly,
    then rounded to fp32. The chunks' sums are rescaled to the row's maximum and summed in the
    same way, which leaves a lone chunk's unchanged. The rest is fp32, rounded once when stored.
    """
    row = (tl.program_id(0) // chunks).to(tl.int64)
    columns = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + columns, columns < width, other=-_INF).to(tl.float32)
    if stats_ptr is None:
        m_i, l_i = _max_and_sum(x)
    else:
        chunk = tl.arange(0, _MAX_CHUNKS)
        stats_ptrs = stats_ptr + 2 * (row * chunks + chunk)
        maxima = tl.load(stats_ptrs, chunk < chunks, other=-_INF)
        sums = tl.load(stats_ptrs + 1, chunk < chunks, other=0.0)
        m_i = tl.max(maxima)
        l_i = _fixed_point_sum(sums * _exp(maxima - m_i))
    # Integers cannot carry a NaN, so it is put back here.
    l_i = tl.where(tl.abs(m_i) < _INF, l_i, float("nan"))
    out = x - m_i - tl.log(l_i) if LOG else _exp(x - m_i) * tl.div_rn(1.0, l_i)
    tl.store(out_ptr + row * width + columns, out, columns < width)


def softmax(x: Tensor, log: bool) -> Tensor:
    device_of(x)
    rows, width = x.shape
    chunks, block, warps = plan_row(width)
    out = x.new_empty(x.shape)
    if rows == 0:
        return out
    x, stride = canonical_rows(x)
    grid, sizes = (rows * chunks,), (width, stride, chunks)
    stats = None
    if chunks > 1:
        stats = x.new_empty((rows, chunks, 2), dtype=torch.float32)
        launch(_chunk_stats_kernel, grid, x, stats, *sizes, BLOCK=block, num_warps=warps)
    launch(_softmax_kernel, grid, x, out, stats, *sizes, LOG=log, BLOCK=block, num_warps=warps)
    return out
