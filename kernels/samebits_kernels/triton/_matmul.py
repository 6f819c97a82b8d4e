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
from samebits_kernels.triton._ops import custom_op, fake_product

_TILE_ROWS_PER_BAND = tl.constexpr(8)
# Ada and Hopper sum fp8 products in 14 bits, so the sum moves into fp32 after this many.
_FP8_FLUSH = tl.constexpr(128)
_FOLD_BLOCK = 512


@triton.jit(do_not_specialize=["a_scale_ptr", "b_scale_ptr", "M", "split_steps"])
def _matmul_kernel(
    a_source: tl.tensor,  # a pointer, or with TMA a descriptor
    b_source: tl.tensor,
    target: tl.tensor,  # a pointer, or with PERSISTENT a descriptor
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
    ATOMIC: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,
    ADA: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one tile of a[M, K] @ b[K, N], or several if PERSISTENT. Both are dense along K.

    Order: each split of K is accumulated from zero, left to right, in fp32; the splits' sums
    are then added left to right. FOLD adds them here, SPLIT_K stores this program's one split for
    `_fold_kernel`, and with neither there is only one. The result is rounded once, when stored.
    ATOMIC serves the control that is meant to vary: its splits are added in order of arrival.
    """
    first_tile, split, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    if ATOMIC:  # a tile's splits become neighbours in the grid, so that they do race
        place = split * programs + first_tile
        first_tile, split = place // tl.num_programs(1), place % tl.num_programs(1)
    elif SPLIT_K:
        target += split.to(tl.int64) * M * N
    first_k = 0
    steps = tl.cdiv(K, BLOCK_K)
    if SPLIT_K:
        first_k = split * split_steps * BLOCK_K
        steps = tl.minimum(split_steps, steps - split * split_steps)
    # Given a path round the loop, Triton 3.6 emits code in which ptxas waits after every MMA.
    steps = tl.maximum(steps, 1)
    tiles_down, tiles_across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    turns = tl.cdiv(tiles_down * tiles_across - first_tile, programs) if PERSISTENT else 1

    # Flattened, the next tile's loads overlap this tile's store.
    for turn in tl.range(turns, flatten=PERSISTENT):
        # Tiles go in bands, which share operands in L2.
        tile, tiles_per_band = first_tile + turn * programs, _TILE_ROWS_PER_BAND * tiles_across
        band_start = tile // tiles_per_band * _TILE_ROWS_PER_BAND
        band_height = tl.minimum(tiles_down - band_start, _TILE_ROWS_PER_BAND)
        first_row = (band_start + tile % tiles_per_band % band_height) * BLOCK_M
        first_column = tile % tiles_per_band // band_height * BLOCK_N
        rows = first_row + tl.arange(0, BLOCK_M)
        columns = first_column + tl.arange(0, BLOCK_N)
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
                # Only Hopper's compiler flushes. Here the argument keeps the sum out of the dot.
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
        offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
        inside = (rows[:, None] < M) & (columns[None, :] < N)
        if PERSISTENT:
            target.store([first_row, first_column], acc.to(target.dtype))
        elif ATOMIC:
            tl.atomic_add(target + offsets, acc, inside, sem="relaxed")
        else:
            tl.store(target + offsets, acc, inside)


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
    """Add partial[splits, M, N] left to right in fp32, and round once."""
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
    return choose(a.shape[0], b.shape[0], max(b.shape[1], 1), b.dtype, device_of(a))


@lru_cache(maxsize=4096)
def choose(m: int, k: int, n: int, dtype: torch.dtype, device: Device) -> MatmulConfig:
    tuned = _table.tuned_config(device.name, _table.matmul_key(n, k, dtype), m)
    return tuned or default_matmul_config(m, n, k, dtype, device)


def multiply_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    config: MatmulConfig,
    scales: tuple[Tensor | None, ...] = (None, None),
) -> Tensor:
    """Fill a dense out[M, N] with a[M, K] @ b[K, N], times the row and column `scales` if any."""
    (m, k), n = a.shape, b.shape[1]
    splits = cdiv(k, config.split)
    if not config.split_k or splits == 1 or not out.numel():
        launch_tiles(out, a, b, config, scales)
        return out
    partials = out.new_empty(splits, m, n, dtype=torch.float32)
    launch_tiles(partials, a, b, config)
    grid = (m * cdiv(n, _FOLD_BLOCK),)
    launch(_fold_kernel, grid, partials, out, *scales, m, n, splits, BLOCK=_FOLD_BLOCK)
    return out


def launch_tiles(
    target: Tensor,
    a: Tensor,
    b: Tensor,
    config: MatmulConfig,
    scales: tuple[Tensor | None, ...] = (None, None),
    atomic: bool = False,
) -> None:
    """Fill target[M, N] with the product, or target[splits, M, N] with each split's sum."""
    if not target.numel():
        return
    # Unaligned, every element would take its own load and its own pointer, and registers run out.
    a, a_stride = aligned_rows(a)
    b_transposed, b_stride = aligned_rows(b.T)
    (m, k), n = a.shape, b.shape[1]
    splits, split_k = cdiv(k, config.split), atomic or target.ndim == 3
    device, programs = device_of(a), cdiv(m, config.block_m) * cdiv(n, config.block_n)
    tensors = [a, b_transposed, target]
    tma = config.tma and min(a_stride, b_stride) >= k  # not for rows that overlap
    if tma:
        tensors[:2] = (
            TensorDescriptor(a, [m, k], [a_stride, 1], [config.block_m, config.block_k]),
            TensorDescriptor(b_transposed, [n, k], [b_stride, 1], [config.block_n, config.block_k]),
        )
    if persistent := config.persistent and tma and not split_k and n % 8 == 0:
        tensors[2] = TensorDescriptor.from_tensor(target, [config.block_m, config.block_n])
        programs = min(programs, device.processors)
    launch(
        _matmul_kernel,
        (programs, splits if split_k else 1),
        *(*tensors, *scales),
        *(m, n, k, a_stride, b_stride, config.split // config.block_k),
        FOLD=splits > 1 and not split_k,
        SPLIT_K=split_k,
        ATOMIC=atomic,
        TMA=tma,
        PERSISTENT=persistent,
        ADA=device.capability == 89,
        EVEN_K=tma or k % config.block_k == 0,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.warps,
        num_stages=config.stages,
    )


@custom_op(fake_product)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return multiply_into(a.new_empty(a.shape[0], b.shape[1]), a, b, choose_config(a, b))
