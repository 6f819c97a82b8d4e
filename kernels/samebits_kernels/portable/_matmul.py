"""Computes a matmul by BLAS calls whose shapes depend on the weight alone."""

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import FP8, FP8_MAX, check_matmul, check_matmul_fp8, check_rows

# MKL shares one large product among threads in ways that change its order, and treats the rows of
# its left operand unequally. It does neither to a batch of 32-row slabs times 16 columns.
_SLAB = 32
_CPU_TILE = 16
_GPU_TILE = 128
_CPU_GROUP = 2**20  # weights widened at a time, so that the fp32 copy is read back from cache
_GPU_GROUP = 2**26


@guarded
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a[M, K] @ b[K, N], accumulated in fp32 and rounded once to a's dtype.

    Rows are padded to whole tiles. Every tile goes through the same BLAS call, with the same
    shapes, strides and alignment, so the order along K is BLAS's choice for (N, K) alone.
    """
    check_matmul(a, b)
    return _tiled_product(a, b.T, a.dtype)


@guarded
def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x[M, K] as float8_e4m3fn, and an fp32 scale[M]: each row's amax / 448."""
    check_rows(x)
    top = x.abs().amax(-1).float()
    scale = torch.where(top == 0, 1.0, top / FP8_MAX)
    return (x.float() / scale[:, None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scale


@guarded
def matmul_fp8(a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """Return a[M, K] @ (b[K, N] * b_scale[N]) for an fp8 `b`, quantising each row of `a` alone.

    Ordered as `matmul`. The fp32 sum is scaled by row, then by column, then rounded to a's dtype.
    """
    check_matmul_fp8(a, b, b_scale)
    quantized, a_scale = quantize_fp8(a)
    product = _tiled_product(quantized, b.T, torch.float32)
    return product.mul_(a_scale[:, None]).mul_(b_scale).to(a.dtype)


def _tiled_product(a: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    (m, k), n = a.shape, len(weight)
    tile, group = (_CPU_TILE, _CPU_GROUP) if a.is_cpu else (_GPU_TILE, _GPU_GROUP)
    count = -(-m // tile)
    rows = a.new_zeros(count * tile, k, dtype=torch.float32)
    rows[:m] = a
    tiles = rows.view(count, 1, tile, k).mT
    out = a.new_empty(count, tile, n, dtype=dtype)
    width = max(2, group // (k * _SLAB)) * _SLAB
    for start in range(0, n, width):
        part = weight[start : start + width]
        slabs = _as_slabs(part)
        products = rows.new_empty(count, len(slabs), _SLAB, tile)
        for columns, product in zip(tiles.expand(-1, len(slabs), -1, -1), products, strict=True):
            torch.bmm(slabs, columns, out=product)
        out[:, :, start : start + width] = products.flatten(1, 2)[:, : len(part)].mT
    return out.flatten(0, 1)[:m]


def _as_slabs(weight: Tensor) -> Tensor:
    """Return weight[n, K] as aligned, contiguous fp32 [slabs, 32, K], copying only if needed."""
    n, k = weight.shape
    count = max(2, -(-n // _SLAB))  # torch sends a batch of one down the ordinary, threaded path
    if (
        weight.dtype == torch.float32
        and n == count * _SLAB
        and weight.is_contiguous()
        and weight.data_ptr() % (64 if weight.is_cpu else 256) == 0
    ):
        return weight.view(count, _SLAB, k)
    slabs = weight.new_empty(count * _SLAB, k, dtype=torch.float32)
    slabs[:n] = weight
    if n < len(slabs):
        slabs[n:] = 0
    return slabs.view(count, _SLAB, k)
