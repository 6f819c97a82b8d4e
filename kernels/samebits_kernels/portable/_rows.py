"""Computes softmax, log-softmax and RMSNorm, with row sums taken in integers."""

from collections.abc import Callable

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import check_summable_rows
from samebits_kernels.portable._exact import sum_fractions

_CPU_BLOCK = 2**18  # elements at a time: the temporaries stay in cache
_GPU_BLOCK = 2**26


def _by_blocks(x: Tensor, formula: Callable[[Tensor], Tensor]) -> Tensor:
    rows = max(1, (_CPU_BLOCK if x.is_cpu else _GPU_BLOCK) // x.shape[1])
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for start in range(0, len(x), rows):
        out[start : start + rows] = formula(x[start : start + rows].float().contiguous())
    return out


@guarded
def softmax(x: Tensor) -> Tensor:
    """Return exp(x - max) / sum over the last axis of x[M, W].

    It is computed in fp32 and rounded once. The sum is exact in units of 2^-40, so it has no order.
    """
    check_summable_rows(x)

    def formula(block: Tensor) -> Tensor:
        terms = (block - block.amax(-1, keepdim=True)).exp_()
        return terms.div_(_sum_or_nan(terms))

    return _by_blocks(x, formula)


@guarded
def log_softmax(x: Tensor) -> Tensor:
    """Return (x - max) - log(sum) for each row of x[M, W], summed and rounded as in `softmax`."""
    check_summable_rows(x)

    def formula(block: Tensor) -> Tensor:
        shifted = block - block.amax(-1, keepdim=True)
        return shifted.sub_(_sum_or_nan(shifted.exp()).log_())

    return _by_blocks(x, formula)


@guarded
def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return x / sqrt(mean(x²) + eps) * weight over the last axis of x[M, W].

    It is computed in fp32 and rounded once. The sum is exact, in 2^-40ths of the largest square.
    """
    check_summable_rows(x, weight)

    def formula(block: Tensor) -> Tensor:
        squares = block * block
        top = squares.amax(-1, keepdim=True).clamp_min_(torch.finfo(torch.float32).tiny)
        mean = sum_fractions(squares.div_(top)).div_(x.shape[1]).mul_(top)
        # Not rsqrt: on a CPU its vector body and its scalar tail can round differently.
        return (block / mean.add_(eps).sqrt_()).mul_(weight)

    return _by_blocks(x, formula)


def _sum_or_nan(terms: Tensor) -> Tensor:
    # The largest term is exp(0) = 1. Multiplying by it restores a NaN, which integers cannot hold.
    return sum_fractions(terms).mul_(terms.amax(-1, keepdim=True))
