"""Computes sums that no order can change, by first making every term a whole number."""

from torch import Tensor

_ONE = 2.0**40
_TINY = 1e-200  # stands in for a zero divisor, far below any fp32 value


def sum_fractions(x: Tensor) -> Tensor:
    """Sum x[..., n] in [0, 1] to [..., 1]. Each term is cut to a multiple of 2^-40."""
    return (x * _ONE).long().sum(-1, keepdim=True).to(x.dtype) / _ONE


def to_whole(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Split x[..., n] into fp64 whole numbers of at most 2^bits and one unit[..., 1] per row.

    A row that is not finite becomes zeros with a unit that is not finite, so that it spoils only
    the results that use its unit.
    """
    unit = x.abs().amax(-1, keepdim=True).double().clamp_min(_TINY) / 2.0**bits
    return (x / unit).round_().nan_to_num_(0.0), unit


def exact_matmul(left: Tensor, whole: Tensor, bits: int, slices: int) -> Tensor:
    """Return left[..., m, n] @ whole[..., n, p] in fp64, for a `whole` from `to_whole(_, bits)`.

    Each row of `left` is rounded to whole numbers whose magnitudes sum to about 2^(51 - bits), and
    at worst twice that. Every partial sum is then a whole number below 2^53, which fp64 holds
    exactly, so BLAS may add in any order. Each further slice multiplies what rounding left over.
    """
    size = left.abs()
    top = size.amax(-1, keepdim=True).clamp_min(_TINY)
    unit = sum_fractions(size.div_(top)).clamp_min(1.0) * top / 2.0 ** (51 - bits)
    rounded = (left / unit).round_()
    product = (rounded @ whole).mul_(unit)
    if slices > 1:
        product += exact_matmul(left - rounded.mul_(unit), whole, bits, slices - 1)
    return product
