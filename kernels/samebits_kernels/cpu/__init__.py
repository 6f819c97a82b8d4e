"""Invariant kernels for CPUs, compiled by Numba at first use and cached on disk.

Each function states its order and its rounding. Nothing else decides the bits: not the batch, the
memory layout, the thread count, the instruction set, a BLAS or torch's version. They run on torch's
threads, return new dense tensors, and refuse bad input with ValueError. A backward pass raises.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import _tensor_parallel, _validate
from samebits_kernels._batch import PagedBatch
from samebits_kernels._guard import guarded
from samebits_kernels.cpu import _threads  # noqa: F401 (it must hear of a fork from now on)

__all__ = [
    "attention",
    "linear_attention",
    "log_softmax",
    "matmul",
    "rmsnorm",
    "softmax",
    "tp_matmul",
]


@cache
def _compiled(name: str) -> Any:
    """Import a module of this package at first use, since it imports Numba."""
    return import_module(f"{__name__}.{name}")


@guarded
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a[M, K] @ b[K, N], for any strides. No copy of `b` is kept.

    K is cut into 8 parts, part p starting at ⌊pK/8⌋. Each is added from left to right, from 0, by
    fp32 fused multiply-adds. The parts are added as ((0+1)+(2+3))+((4+5)+(6+7)), and the sum is
    rounded once to the dtype.
    """
    _validate.check_matmul(a, b)
    return _compiled("_matmul").matmul(a, b)


@guarded
def tp_matmul(
    a: Tensor, b: Tensor, group: "torch.distributed.ProcessGroup | None" = None
) -> Tensor:
    """Give every rank the whole [M, N], from equal shards a[M, K/R] and b[K/R, N] in rank order.

    R is 1, 2, 4 or 8. Each rank computes its subtree of `matmul`'s sum, and the ranks' fp32 sums
    are added by the rest of that tree. So the result has the bits of `matmul` on the whole of K.
    """
    _validate.check_matmul(a, b)
    parts = _tensor_parallel.parts_of_rank(group)
    kernels = _compiled("_matmul")
    subtree = kernels.linear(a, b.T, parts=parts, out_dtype=torch.float32)
    return _tensor_parallel.add_ranks(subtree, group, a.dtype, kernels.add_pairwise)


@guarded
def softmax(x: Tensor) -> Tensor:
    """Return the softmax of each row of x[M, W]. An entry of -inf, anywhere, changes no other.

    e = exp(x − max) in fp32, by our own polynomial. Each e is rounded to a multiple of 2^-40 and
    these are added exactly. The result is e × fp32(1 / sum), rounded once more to the dtype.
    """
    _validate.check_summable_rows(x)
    return _compiled("_rows").softmax(x, False)


@guarded
def log_softmax(x: Tensor) -> Tensor:
    """Return (x − max) − fp32(log(sum)) in fp32 for each row of x[M, W], with `softmax`'s sum."""
    _validate.check_summable_rows(x)
    return _compiled("_rows").softmax(x, True)


@guarded
def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return x[M, W] / sqrt(mean(x²) + eps) * weight[W].

    Lane j of 32 adds the squares of columns j, j + 32, ... by fp32 fused multiply-adds. The upper
    half of the lanes is added to the lower until one is left. r = 1 / sqrt(sum / W + eps) is taken
    in fp64 and rounded to fp32. The result is (x × r) × weight in fp32, rounded to the dtype.
    """
    _validate.check_rows(x, weight)
    return _compiled("_rows").rmsnorm.__wrapped__(x, weight, float(eps))


@guarded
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
    """Attend from q[T, H, D] over two caches [pages, page_size, Hkv, D], as `batch` describes.

    `scale` defaults to 1/√D. `window` keeps the last keys that a query sees, itself included.
    `softcap` turns each scaled score s into softcap × tanh(s / softcap), in fp64.

    All else is fp32. A score is one chain of fused multiply-adds along D, times `scale`. Weights
    and their sum are those of `softmax`. Each output is one chain of fused multiply-adds over the
    visible keys in order, divided by the sum and rounded to the dtype. A weight of 0 is left out.
    """
    _validate.check_attention(q, k_cache, v_cache, batch, window, softcap, scale)
    return _compiled("_attention").paged(q, k_cache, v_cache, batch, scale, window, softcap)


@guarded
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule, or Mamba-2 if `beta` is None. Return the output and the new state.

    q and k are [B, L, H, Dk], v and the output [B, L, H, Dv], g and beta [B, L, H], and the state
    S is [B, H, Dk, Dv]. g and S are fp32, and beta may be. For each token in turn, in fp32:

    1. S *= a, where a is exp(g), taken in fp64 and rounded. Entries of S below 2^-100 / a in
       magnitude are first set to 0, so that a decaying state never becomes subnormal and slow.
    2. u = v if `beta` is None, and otherwise (v − k @ S) × beta.
    3. S += outer(k, u), by fused multiply-adds.
    4. out = q @ S, rounded to the dtype. q is not scaled.

    Both products are one chain of fused multiply-adds along Dk, from 0. A token with g = 0, and
    with k = 0 or beta = 0, is padding: it skips steps 1 to 3.
    """
    _validate.check_linear_attention(q, k, v, g, beta, state)
    return _compiled("_linear_attention").linear_attention(q, k, v, g, beta, state)
