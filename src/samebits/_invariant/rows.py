"""Sums, norms and softmax, ordered by each row alone. Arguments are named as torch names them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import portable
from samebits_kernels._validate import require
from samebits_kernels.portable._exact import sum_fractions

Axes = int | Sequence[int] | None


def row_sum(x: Tensor) -> Tensor:
    """x[..., n] to [..., 1], in at least fp32."""
    if x.dtype.itemsize < 4:
        x = x.float()
    if x.is_cpu:
        return x.cumsum(-1)[..., -1:]  # one thread adds a row from left to right, in fp64
    return whole_number_sum(x)


def whole_number_sum(x: Tensor) -> Tensor:
    """A sum with no order: each term is cut to a multiple of 2^-40 of the row's largest."""
    top = x.abs().amax(-1, keepdim=True).clamp_min_(torch.finfo(x.dtype).tiny)
    return sum_fractions(x / top).mul_(top)


def _row_mean(x: Tensor) -> Tensor:
    return row_sum(x) / x.shape[-1]


def _reduce(formula: Callable[[Tensor], Tensor], x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    if not x.numel():
        return x.sum(dim, keepdim)  # type: ignore[arg-type]
    if dim == -1 and keepdim:
        return formula(x).to(x.dtype)
    chosen = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = sorted(axis % max(1, x.ndim) for axis in chosen)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    result = formula(x.permute((*others, *axes)[: x.ndim]).flatten(len(others))).to(x.dtype)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return result.reshape(sizes if keepdim else [sizes[axis] for axis in others])


def total(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(row_sum, x if dtype is None else x.to(dtype), dim, keepdim)


def mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(_row_mean, x if dtype is None else x.to(dtype), dim, keepdim)


def var(
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Tensor:
    def formula(rows: Tensor) -> Tensor:
        lost = int(unbiased) if correction is None else correction
        return row_sum((rows - _row_mean(rows)).square_()) / (rows.shape[-1] - lost)

    require(not isinstance(dim, bool), "no axis is named")
    return _reduce(formula, x, dim, keepdim)


def std(*args: Any, **kwargs: Any) -> Tensor:
    return var(*args, **kwargs).sqrt()


def logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    def formula(rows: Tensor) -> Tensor:
        top = _wide(rows).amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
        return row_sum((rows - top).exp_()).log() + top

    return _reduce(formula, x, dim, keepdim)


def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    require(ord in (1, 2), "only the 1-norm and the 2-norm are covered")
    if ord == 1:
        return total(x.abs(), dim, keepdim)
    return _reduce(lambda rows: row_sum(_wide(rows).square()).sqrt(), x, dim, keepdim)


def norm(x: Tensor, p: Any = "fro", dim: Axes = None, keepdim: bool = False, **rest: Any) -> Tensor:
    require(all(value is None for value in rest.values()), "an option is not covered")
    return vector_norm(x, 2 if p == "fro" else p, dim, keepdim)


def normalize(x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Tensor:
    require(out is None, "out= is not covered")
    return x / vector_norm(x, p, dim, keepdim=True).clamp_min(eps)


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    rows = _wide(x).flatten(-len(normalized_shape))
    return _scaled(rows - _row_mean(rows), x, weight, bias, eps)


def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    rows = _wide(x).flatten(-len(normalized_shape))
    return _scaled(rows, x, weight, None, torch.finfo(rows.dtype).eps if eps is None else eps)


def _scaled(
    rows: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    result = (rows / _row_mean(rows * rows).add_(eps).sqrt_()).reshape(x.shape)
    if weight is not None:
        result *= weight
    if bias is not None:
        result += bias
    return result.to(x.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize < 4 else x


def _along_an_axis(kernel: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
        rows = (x if dtype is None else x.to(dtype)).movedim(dim, -1)
        flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
        return kernel(flat).view(rows.shape).movedim(-1, dim)

    return call


# Portable on a GPU too: its sum has no order, so masked entries may lie anywhere in the row.
softmax = _along_an_axis(portable.softmax)
log_softmax = _along_an_axis(portable.log_softmax)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A tie goes to the first. On a GPU, torch picks its algorithm by the number of rows."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk(
        (values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous())
    )
