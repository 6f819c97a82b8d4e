"""RMSNorm that runs the same compiled code on every row of a given width and dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import device_of, launch
from samebits_kernels.triton._layout import canonical_rows, canonical_vector
from samebits_kernels.triton._rows import MAX_CHUNKS, plan_row

_MAX_CHUNKS = tl.constexpr(MAX_CHUNKS)


@triton.jit(do_not_specialize=["chunks"])
def _chunk_squares_kernel(
    x_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    width: tl.int32,
    x_stride: tl.int64,
    chunks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Stores one chunk's fp32 sum of squares in squares[M, chunks]."""
    # Backwards, so that the next kernel starts on what is still in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    columns = index % chunks * BLOCK + tl.arange(0, BLOCK)
    x_ptr += (index // chunks).to(tl.int64) * x_stride
    x = tl.load(x_ptr + columns, columns < width, other=0.0).to(tl.float32)
    tl.store(squares_ptr + index, tl.sum(x * x))


@triton.jit(do_not_specialize=["chunks"])
def _rmsnorm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    eps: tl.float32,
    width: tl.int32,
    x_stride: tl.int64,
    chunks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """x / sqrt(mean(x^2) + eps) * weight for one chunk; `squares_ptr` is None for a whole row.

    Order: one `tl.sum` over each chunk, and one over the chunks. Their trees follow from the block,
    the warps and the vector width, which the row's width and dtype decide. All is fp32, rounded
    once when stored.
    """
    row = (tl.program_id(0) // chunks).to(tl.int64)
    columns = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + columns, columns < width, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < width).to(tl.float32)
    if squares_ptr is None:
        squares = tl.sum(x * x)
    else:
        chunk = tl.arange(0, _MAX_CHUNKS)
        squares = tl.sum(tl.load(squares_ptr + row * chunks + chunk, chunk < chunks, other=0.0))
    mean = tl.div_rn(squares, tl.cast(width, tl.float32))
    out = x * tl.div_rn(1.0, tl.sqrt_rn(mean + eps)) * weight
    tl.store(out_ptr + row * width + columns, out, columns < width)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    device_of(x)
    rows, width = x.shape
    chunks, block, warps = plan_row(width)
    out = x.new_empty(x.shape)
    if rows == 0:
        return out
    x, stride = canonical_rows(x)
    grid, sizes = (rows * chunks,), (width, stride, chunks)
    squares = None
    if chunks > 1:
        squares = x.new_empty((rows, chunks), dtype=torch.float32)
        launch(_chunk_squares_kernel, grid, x, squares, *sizes, BLOCK=block, num_warps=warps)
    tensors = (x, canonical_vector(weight), out, squares)
    launch(_rmsnorm_kernel, grid, *tensors, eps, *sizes, BLOCK=block, num_warps=warps)
    return out
