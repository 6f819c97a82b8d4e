"""Accurate matmuls that are deliberately not invariant, one for each usual cause on a GPU."""

from torch import Tensor

from samebits_kernels import _validate
from samebits_kernels.triton import _ops, _variant_matmul

__all__ = ["matmul_atomic", "matmul_split_k"]

_split_k = _ops.register(_variant_matmul.matmul_split_k, _ops.fake_product)
_atomic = _ops.register(_variant_matmul.matmul_atomic, _ops.fake_product)


def matmul_split_k(a: Tensor, b: Tensor) -> Tensor:
    """a[M, K] @ b[K, N], with K cut into more pieces the smaller M is.

    A rerun gives the same bits, but a row's bits change as M passes 4, 16 and 64.
    """
    _validate.check_matmul(a, b)
    return _split_k(a, b)


def matmul_atomic(a: Tensor, b: Tensor) -> Tensor:
    """a[M, K] @ b[K, N], with the pieces of K added atomically in whatever order they finish."""
    _validate.check_matmul(a, b)
    return _atomic(a, b)
