"""The kernels behind `controls`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._configs import MatmulConfig
from samebits_kernels.triton._device import cdiv, device_of, launch
from samebits_kernels.triton._layout import canonical_rows
from samebits_kernels.triton._matmul import multiply_into

_BLOCK = 64
_BLOCK_K = 16  # short, so that even a small K can be cut in several ways
_ATOMIC_SPLITS = 16
_LONGEST_FP32_CHAIN = 1024


def _split_length(a: Tensor, splits: int) -> int:
    k = a.shape[1]
    if a.dtype == torch.float32:
        splits *= cdiv(k, _LONGEST_FP32_CHAIN)
    return cdiv(k, splits * _BLOCK_K) * _BLOCK_K


def matmul_split_k(a: Tensor, b: Tensor) -> Tensor:
    """The invariant kernel, with the one mistake of letting M choose the splits."""
    device_of(a)
    m = a.shape[0]
    out = a.new_empty((m, b.shape[1]))
    if out.numel():
        splits = 8 if m <= 4 else 4 if m <= 16 else 2 if m <= 64 else 1
        config = MatmulConfig(
            _split_length(a, splits), splits > 1, _BLOCK, _BLOCK, _BLOCK_K, warps=4, stages=4
        )
        multiply_into(out, a, b, config)
    return out


@triton.jit(do_not_specialize=["M"])
def _atomic_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    K: tl.int32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    split: tl.int32,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sums one split of K left to right, and adds it to an fp32 tile in order of arrival."""
    # A tile's splits are neighbours in the grid, so they run together and do race.
    splits = tl.cdiv(K, split)
    first = tl.program_id(0) % splits * split
    tile = tl.program_id(0) // splits
    rows = (tile // tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    columns = (tile % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(first, tl.minimum(first + split, K), BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * a_stride + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        b_mask = (columns < N) & (ks[:, None] < K)
        b = tl.load(b_ptr + columns * b_stride + ks[:, None], b_mask, 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.atomic_add(out_ptr + rows * N + columns, acc, (rows < M) & (columns < N), sem="relaxed")


def matmul_atomic(a: Tensor, b: Tensor) -> Tensor:
    device_of(a)
    (m, k), n = a.shape, b.shape[1]
    total = a.new_zeros((m, n), dtype=torch.float32)
    if total.numel():
        split = _split_length(a, _ATOMIC_SPLITS)
        a, a_stride = canonical_rows(a)
        b_transposed, b_stride = canonical_rows(b.T)
        launch(
            _atomic_kernel,
            (cdiv(m, _BLOCK) * cdiv(n, _BLOCK) * cdiv(k, split),),
            *(a, b_transposed, total, m, n, k, a_stride, b_stride, split),
            BLOCK=_BLOCK,
            BLOCK_K=_BLOCK_K,
        )
    return total.to(a.dtype)
