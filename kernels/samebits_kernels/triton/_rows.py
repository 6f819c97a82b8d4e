"""Softmax, log-softmax and RMSNorm. Only a row's width decides how programs and warps divide it.

Softmax must keep its bits when -inf columns are appended, which changes the block size, the warp
count and the vector width. No floating-point `tl.sum` keeps its order through all of those, so its
sum is taken in integers. RMSNorm instead runs one binary on every row of a given width and dtype.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import cdiv, device_of, launch, next_power_of_2
from samebits_kernels.triton._layout import canonical_rows
from samebits_kernels.triton._ops import custom_op

CHUNK = 16384  # the widest row that one program holds in registers
_MAX_CHUNKS = tl.constexpr(256)
# A chunk's 2^14 truncations lose under 2^-26 of a sum that is at least 1, and the widest row's
# 2^22 terms stay below 2^63.
_FIXED_POINT_ONE = tl.constexpr(2.0**40)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INF = tl.constexpr(float("inf"))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Compute exp(x), flushing results below 2^-126. `tl.exp` spends three instructions on them."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _fixed_point_sum(terms: tl.tensor) -> tl.tensor:
    return tl.sum((terms * _FIXED_POINT_ONE).to(tl.int64)).to(tl.float32) * (1 / _FIXED_POINT_ONE)


@triton.jit(do_not_specialize=["chunks"])
def _rows_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,  # None in a first pass, which stores each chunk's statistics
    stats_ptr: tl.tensor,  # [2, M, chunks] of sums and maxima, or None if a row is one chunk
    eps: tl.float32,
    width: tl.int32,
    x_stride: tl.int64,
    chunks: tl.int32,
    OP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Process one chunk of one row in fp32, rounding once when the result is stored.

    RMSNorm's order: one `tl.sum` over each chunk, and one over the chunks. Their trees follow from
    the block, the warps and the vector width, which the row's width and dtype decide.
    Softmax has no order. Each exp(x - chunk maximum) is truncated to a multiple of 2^-40 and summed
    exactly, then rounded to fp32. The chunks' sums are rescaled to the row's maximum and summed in
    the same way, which leaves a lone chunk's unchanged.
    """
    index, maxima_offset = tl.program_id(0), tl.num_programs(0)
    if out_ptr is None:  # it runs backwards, so that the second pass starts on what is still in L2
        index = tl.num_programs(0) - 1 - index
    row = (index // chunks).to(tl.int64)
    columns = index % chunks * BLOCK + tl.arange(0, BLOCK)
    padding = 0.0 if OP == "rmsnorm" else -_INF
    x = tl.load(x_ptr + row * x_stride + columns, columns < width, padding).to(tl.float32)
    if OP == "rmsnorm" and out_ptr is not None:
        weight = tl.load(weight_ptr + columns, columns < width).to(tl.float32)

    if out_ptr is not None and stats_ptr is not None:
        chunk = tl.arange(0, _MAX_CHUNKS)
        sums = tl.load(stats_ptr + row * chunks + chunk, chunk < chunks, other=0.0)
        maxima = tl.load(stats_ptr + maxima_offset + row * chunks + chunk, chunk < chunks, -_INF)
        top = tl.max(maxima)
        total = tl.sum(sums) if OP == "rmsnorm" else _fixed_point_sum(sums * _exp(maxima - top))
    elif OP == "rmsnorm":
        top, total = 0.0, tl.sum(x * x)
    else:
        # Integers cannot carry a NaN, so it travels as a maximum of +inf.
        top = tl.max(tl.where(x == x, x, _INF))
        total = tl.where(tl.abs(top) < _INF, _fixed_point_sum(_exp(x - top)), 0.0)

    if out_ptr is None:
        tl.store(stats_ptr + index, total)
        tl.store(stats_ptr + maxima_offset + index, top)
    else:
        if OP == "rmsnorm":
            mean = tl.div_rn(total, tl.cast(width, tl.float32))
            out = x * tl.div_rn(1.0, tl.sqrt_rn(mean + eps)) * weight
        else:
            total = tl.where(tl.abs(top) < _INF, total, float("nan"))
            x -= top
            out = _exp(x) * tl.div_rn(1.0, total) if OP == "softmax" else x - tl.log(total)
        tl.store(out_ptr + row * width + columns, out, columns < width)


@custom_op(lambda x, *_: x.new_empty(x.shape))
def normalise_rows(x: Tensor, op: str, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """Apply "softmax", "log_softmax" or "rmsnorm" to each row of x[M, W]."""
    device_of(x)
    rows, width = x.shape
    chunks, block = cdiv(width, CHUNK), min(max(next_power_of_2(width), 256), CHUNK)
    if chunks > _MAX_CHUNKS.value:
        raise ValueError(f"rows may be at most {CHUNK * _MAX_CHUNKS.value} wide, not {width}")
    out = x.new_empty(x.shape)
    if rows:
        x, stride = canonical_rows(x)
        weight = None if weight is None else canonical_rows(weight[None])[0]
        stats = x.new_empty((2, rows, chunks), dtype=torch.float32) if chunks > 1 else None
        for target in (out,) if stats is None else (None, out):
            arguments = (x, weight, target, stats, eps, width, stride, chunks)
            warps = max(block // 1024, 1)
            launch(_rows_kernel, (rows * chunks,), *arguments, OP=op, BLOCK=block, num_warps=warps)
    return out
