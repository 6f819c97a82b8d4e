"""Matrix multiplication whose order along K is fixed by the weight's shape and dtype."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits_kernels.triton import _table
from samebits_kernels.triton._configs import MatmulConfig, default_matmul_config
from samebits_kernels.triton._device import Device, cdiv, device_of, launch
from samebits_kernels.triton._layout import aligned_rows

_TILE_ROWS_PER_BAND = tl.constexpr(8)
# Ada and Hopper sum fp8 products in 14 bits, so the sum moves into fp32 after this many.
_FP8_FLUSH = tl.constexpr(128)
_FOLD_BLOCK = 512


@triton.jit
def _tile_origin(
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """This program's first row and column. Tiles go in bands, which share operands in L2."""
    tiles_per_band = _TILE_ROWS_PER_BAND * tl.cdiv(N, BLOCK_N)
    band_start = tl.program_id(0) // tiles_per_band * _TILE_ROWS_PER_BAND
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - band_start, _TILE_ROWS_PER_BAND)
    tile = tl.program_id(0) % tiles_per_band
    return (band_start + tile % band_height) * BLOCK_M, tile // band_height * BLOCK_N


@triton.jit(do_not_specialize=["a_scale_ptr", "b_scale_ptr", "M", "split_steps"])
def _matmul_kernel(
    a_source: tl.tensor,  # a pointer, or with TMA a descriptor
    b_source: tl.tensor,
    out_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    K: tl.int32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    split_steps: tl.int32,
    FOLD: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TMA: tl.constexpr,
    ADA: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of a[M, K] @ b[K, N], where both operands are dense along K.

    Order: each split of K is accumulated from zero, left to right, in fp32; the splits' sums
    are then added left to right. FOLD adds them here, SPLIT_K stores this program's one split for
    `_fold_kernel`, and with neither there is only one. The result is rounded once, when stored.
    """
    first_row, first_column = _tile_origin(M, N, BLOCK_M, BLOCK_N)
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    first_k = 0
    steps = tl.cdiv(K, BLOCK_K)
    if SPLIT_K:
        first_k = tl.program_id(1) * split_steps * BLOCK_K
        steps = tl.minimum(split_steps, steps - tl.program_id(1) * split_steps)
        out_ptr += tl.program_id(1).to(tl.int64) * M * N
    # Given a path round the loop, Triton 3.6 emits code in which ptxas waits after every MMA.
    steps = tl.maximum(steps, 1)

    ks = first_k + tl.arange(0, BLOCK_K)
    if not TMA:
        a_ptrs = a_source + rows.to(tl.int64)[:, None] * a_stride + ks[None, :]
        b_ptrs = b_source + columns.to(tl.int64)[None, :] * b_stride + ks[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # One flat loop, so that loads stay in flight across the splits' edges.
    for step in range(steps):
        if TMA:
            a = a_source.load([first_row, first_k + step * BLOCK_K])
            b = b_source.load([first_column, first_k + step * BLOCK_K]).T
        else:
            a_mask = rows[:, None] < M
            b_mask = columns[None, :] < N
            if not EVEN_K:
                a_mask &= step * BLOCK_K + ks[None, :] < K
                b_mask &= step * BLOCK_K + ks[:, None] < K
            a = tl.load(a_ptrs + step * BLOCK_K, a_mask, other=0.0)
            b = tl.load(b_ptrs + step * BLOCK_K, b_mask, other=0.0)
        if a.dtype.is_fp8() and ADA:
            # Only Hopper's compiler flushes. Here the argument keeps the addition out of the dot.
            acc += tl.dot(a, b, max_num_imprecise_acc=_FP8_FLUSH)
        elif a.dtype.is_fp8():
            acc = tl.dot(a, b, acc, max_num_imprecise_acc=_FP8_FLUSH)
        else:
            acc = tl.dot(a, b, acc, input_precision="ieee")
        if FOLD:  # noqa: SIM102 (this test is made at compile time, the next at run time)
            if (step + 1) % split_steps == 0:
                total += acc
                acc = tl.zeros_like(acc)
    if FOLD:
        acc += total

    if a_scale_ptr is not None:
        acc *= tl.load(a_scale_ptr + rows, rows < M)[:, None]
        acc *= tl.load(b_scale_ptr + columns, columns < N)[None, :]
    out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :]
    tl.store(out_ptrs, acc, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit(do_not_specialize=["a_scale_ptr", "b_scale_ptr", "M", "splits"])
def _fold_kernel(
    partial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    splits: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Adds partial[splits, M, N] left to right in fp32, and rounds once."""
    row = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # unrolled, to have several loads in flight
            ptrs = partial_ptr + (tl.cast(first + i, tl.int64) * M + row) * N + columns
            total += tl.load(ptrs, (columns < N) & (first + i < splits), other=0.0)
    if a_scale_ptr is not None:
        total *= tl.load(a_scale_ptr + row)
        total *= tl.load(b_scale_ptr + columns, columns < N)
    tl.store(out_ptr + row * N + columns, total, columns < N)


def choose_config(a: Tensor, b: Tensor) -> MatmulConfig:
    return choose(a.shape[0], *b.shape, b.dtype, device_of(a))


@lru_cache(maxsize=4096)
def choose(m: int, k: int, n: int, dtype: torch.dtype, device: Device) -> MatmulConfig:
    tuned = _table.tuned_config(device.name, _table.matmul_key(n, k, dtype), m)
    return tuned or default_matmul_config(m, n, k, dtype, device)


def multiply_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    config: MatmulConfig,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> None:
    """Fills a dense out[M, N] with a[M, K] @ b[K, N], times the row and column `scales` if any."""
    (m, k), n = a.shape, b.shape[1]
    splits = cdiv(k, config.split)
    if not config.split_k or splits == 1:
        launch_tiles(out, a, b, config, scales)
        return
    partials = out.new_empty(splits, m, n, dtype=torch.float32)
    launch_tiles(partials, a, b, config)
    grid = (m * cdiv(n, _FOLD_BLOCK),)
    launch(_fold_kernel, grid, partials, out, *scales, m, n, splits, BLOCK=_FOLD_BLOCK)


def launch_tiles(
    target: Tensor,
    a: Tensor,
    b: Tensor,
    config: MatmulConfig,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> None:
    """Fills target[M, N] with the product, or target[splits, M, N] with each split's sum."""
    # Unaligned, every element would take its own load and its own pointer, and registers run out.
    a, a_stride = aligned_rows(a)
    b_transposed, b_stride = aligned_rows(b.T)
    (m, k), n = a.shape, b.shape[1]
    splits, split_k = cdiv(k, config.split), target.ndim == 3
    sources = (a, b_transposed)
    tma = config.tma and min(a_stride, b_stride) >= k  # not for rows that overlap
    if tma:
        sources = (
            TensorDescriptor(a, [m, k], [a_stride, 1], [config.block_m, config.block_k]),
            TensorDescriptor(b_transposed, [n, k], [b_stride, 1], [config.block_n, config.block_k]),
        )
    launch(
        _matmul_kernel,
        (cdiv(m, config.block_m) * cdiv(n, config.block_n), splits if split_k else 1),
        *(*sources, target, *scales),
        *(m, n, k, a_stride, b_stride, config.split // config.block_k),
        FOLD=splits > 1 and not split_k,
        SPLIT_K=split_k,
        TMA=tma,
        ADA=device_of(a).capability == 89,
        EVEN_K=tma or k % config.block_k == 0,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.warps,
        num_stages=config.stages,
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    device_of(a)
    out = a.new_empty(a.shape[0], b.shape[1])
    if out.numel():
        multiply_into(out, a, b, choose_config(a, b))
    return out
