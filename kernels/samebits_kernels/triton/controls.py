"""Accurate matmuls that are deliberately not invariant, one for each usual cause on a GPU."""

import torch
from torch import Tensor

from samebits_kernels import _validate
from samebits_kernels._guard import guarded_op
from samebits_kernels.triton._configs import MatmulConfig
from samebits_kernels.triton._device import cdiv, device_of
from samebits_kernels.triton._matmul import launch_tiles, multiply_into
from samebits_kernels.triton._ops import custom_op, fake_product

__all__ = ["matmul_atomic", "matmul_split_k"]

_BLOCK_K = 16  # short, so that even a small K can be cut in several ways
_LONGEST_FP32_CHAIN = 1024


def _split_k_config(a: Tensor, b: Tensor, splits: int) -> MatmulConfig:
    _validate.check_matmul(a, b)
    device_of(a)
    k, split_k = a.shape[1], splits > 1
    if a.dtype == torch.float32:
        splits *= cdiv(k, _LONGEST_FP32_CHAIN)
    split = cdiv(k, splits * _BLOCK_K) * _BLOCK_K
    return MatmulConfig(split, split_k, 64, 64, _BLOCK_K, warps=4, stages=4)


@guarded_op
@custom_op(fake_product)
def matmul_split_k(a: Tensor, b: Tensor) -> Tensor:
    """Compute a[M, K] @ b[K, N], with K cut into more pieces the smaller M is.

    A rerun gives the same bits, but a row's bits change as M passes 4, 16 and 64.
    """
    m = a.shape[:1].numel()
    config = _split_k_config(a, b, 8 if m <= 4 else 4 if m <= 16 else 2 if m <= 64 else 1)
    return multiply_into(a.new_empty((m, b.shape[1])), a, b, config)


@guarded_op
@custom_op(fake_product)
def matmul_atomic(a: Tensor, b: Tensor) -> Tensor:
    """Compute a[M, K] @ b[K, N], adding 16 pieces of K atomically in whatever order they finish."""
    config = _split_k_config(a, b, 16)
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=torch.float32)
    launch_tiles(total, a, b, config, atomic=True)
    return total.to(a.dtype)
