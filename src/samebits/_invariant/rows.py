"""torch's sums, norms and softmax, with their arguments as torch names them, as calls on rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import _dispatch
from samebits_kernels._validate import check_floats, require

Axes = int | Sequence[int] | None


def _reduce(formula: Callable[[Tensor], Tensor], x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    check_floats(x)
    if not x.numel():
        return x.sum(dim, keepdim)  # type: ignore[arg-type]
    if dim == -1 and keepdim and x.ndim:
        return formula(x.float()).to(x.dtype)
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = sorted(axis % max(1, x.ndim) for axis in chosen)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute((*others, *axes)[: x.ndim]).flatten(len(others))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = formula(rows.float()).to(x.dtype)
    return result.reshape(sizes if keepdim else [sizes[axis] for axis in others])


def total(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(_dispatch.row_sum, x if dtype is None else x.to(dtype), dim, keepdim)


def mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduce(_dispatch.row_mean, x if dtype is None else x.to(dtype), dim, keepdim)


def var(
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Tensor:
    require(not isinstance(dim, bool), "no axis is named")
    lost = int(unbiased) if correction is None else correction
    return _reduce(lambda rows: _dispatch.row_variance(rows, lost), x, dim, keepdim)


def std(*args: Any, **kwargs: Any) -> Tensor:
    return _dispatch.root(var(*args, **kwargs))


def logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    return _reduce(_dispatch.row_logsumexp, x, dim, keepdim)


def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    require(ord in (1, 2), "only the 1-norm and the 2-norm are covered")
    if ord == 1:
        return total(x.abs(), dim, keepdim)
    return _reduce(lambda rows: _dispatch.root(_dispatch.row_sum(rows * rows)), x, dim, keepdim)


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
    check_floats(x)
    rows = x.float().flatten(-len(normalized_shape))
    result = rms_norm(
        (rows - _dispatch.row_mean(rows)).view(x.shape), normalized_shape, weight, eps
    )
    return (result if bias is None else result.add_(bias)).to(x.dtype)


def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    check_floats(x)
    rows = x.flatten(-len(normalized_shape))
    gain = rows.new_ones(rows.shape[-1]) if weight is None else weight.flatten()
    if gain.dtype != x.dtype:
        rows, gain = rows.float(), gain.float()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _dispatch.rmsnorm(rows, gain, eps).view(x.shape).to(x.dtype)


def _along_an_axis(logarithm: bool) -> Callable[..., Tensor]:
    def call(x: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
        rows = (x if dtype is None else x.to(dtype)).movedim(dim, -1)
        return _dispatch.softmax(rows, logarithm).movedim(-1, dim)

    return call


softmax, log_softmax = _along_an_axis(False), _along_an_axis(True)


def cross_entropy(
    x: Tensor, target: Tensor, *, label_smoothing: float = 0, **options: Any
) -> Tensor:
    require(not label_smoothing and not target.is_floating_point(), "soft labels are not covered")
    return torch.nn.functional.nll_loss(log_softmax(x, min(1, x.ndim - 1)), target, **options)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A tie goes to the first. On a GPU, torch picks its algorithm by the number of rows."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk(
        (values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous())
    )
