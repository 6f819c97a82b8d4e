"""Invariant kernels for CPUs, compiled by Numba at first use and cached on disk.

Each function states its order and its rounding. Nothing else decides the bits: not the batch, the
memory layout, the thread count, the instruction set, a BLAS or torch's version. They run on torch's
threads, return new dense tensors, have no backward pass, and refuse bad input with ValueError.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import _tensor_parallel, _validate
from samebits_kernels._batch import PagedBatch
from samebits_kernels.cpu import _threads  # noqa: F401 (it must hear of a fork from now on)

__all__ = ["attention", "log_softmax", "matmul", "rmsnorm", "softmax", "tp_matmul"]


@cache
def _compiled(name: str) -> Any:
    """A part of this package. Importing one imports Numba."""
    return import_module(f"{__name__}.{name}")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a[M, K] @ b[K, N], for any strides. No copy of `b` is kept.

    K is cut into 8 parts, part p starting at ⌊pK/8⌋. Each is added from left to right, from 0, by
    fp32 fused multiply-adds. The parts are added as ((0+1)+(2+3))+((4+5)+(6+7)), and the sum is
    rounded once to the dtype.
    """
    _validate.check_matmul(a, b)
    return _compiled("_matmul").matmul(a, b)


def tp_matmul(
    a: Tensor, b: Tensor, group: "torch.distributed.ProcessGroup | None" = None
) -> Tensor:
    """The whole [M, N] on every rank, from equal shards a[M, K/R] and b[K/R, N] in rank order.

    R is 1, 2, 4 or 8. Each rank computes its subtree of `matmul`'s sum, and the ranks' fp32 sums
    are added by the rest of that tree. So the result has the bits of `matmul` on the whole of K.
    """
    _validate.check_matmul(a, b)
    parts = _tensor_parallel.parts_of_rank(group)
    own = _compiled("_matmul").linear(a, b.T, parts=parts, dtype=torch.float32)
    return _tensor_parallel.add_ranks(own, group, a.dtype)


def softmax(x: Tensor) -> Tensor:
    """Softmax of each row of x[M, W]. Entries of -inf may stand anywhere, and change no other.

    e = exp(x − max) in fp32, by our own polynomial. Each e is rounded to a multiple of 2^-40 and
    these are added exactly. The result is e × fp32(1 / sum), rounded once more to the dtype.
    """
    _validate.check_summable_rows(x)
    return _compiled("_rows").softmax(x, False)


def log_softmax(x: Tensor) -> Tensor:
    """(x − max) − fp32(log(sum)) in fp32 for each row of x[M, W], with the sum of `softmax`."""
    _validate.check_summable_rows(x)
    return _compiled("_rows").softmax(x, True)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x[M, W] / sqrt(mean(x²) + eps) * weight[W].

    Lane j of 32 adds the squares of columns j, j + 32, ... by fp32 fused multiply-adds. The upper
    half of the lanes is added to the lower until one is left. r = 1 / sqrt(sum / W + eps) is taken
    in fp64 and rounded to fp32. The result is (x × r) × weight in fp32, rounded to the dtype.
    """
    _validate.check_rows(x, weight)
    return _compiled("_rows").rmsnorm(x, weight, float(eps))


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attention of q[T, H, D] over two caches [pages, page_size, Hkv, D], as `batch` describes.

    `scale` defaults to 1/√D. `window` keeps the last keys that a query sees, itself included.
    `softcap` turns each scaled score s into softcap × tanh(s / softcap), in fp64.

    All else is fp32. A score is one chain of fused multiply-adds along D, times `scale`. Weights
    and their sum are those of `softmax`. Each output is one chain of fused multiply-adds over the
    visible keys in order, divided by the sum and rounded to the dtype. A weight of 0 is left out.
    """
    _validate.check_attention(q, k_cache, v_cache, batch, window, softcap)
    return _compiled("_attention").paged(q, k_cache, v_cache, batch, scale, window, softcap)
