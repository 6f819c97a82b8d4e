"""torch's sums, norms, softmax and scatters, with torch's own argument names, as calls on rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._invariant.pointwise import without_tails
from samebits_kernels import _dispatch
from samebits_kernels._validate import check_floats, require

Axes = int | Sequence[int] | None


def _reduce(formula: Callable[[Tensor], Tensor], x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    if x.dtype != torch.float64:  # in which people take statistics of logits
        check_floats(x)
    wide = torch.promote_types(x.dtype, torch.float32)
    if not x.numel():
        return x.sum(dim, keepdim)  # type: ignore[arg-type]
    if dim == -1 and keepdim and x.ndim:
        return formula(x.to(wide)).to(x.dtype)
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = sorted(axis % max(1, x.ndim) for axis in chosen)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute((*others, *axes)[: x.ndim]).flatten(len(others))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = formula(rows.to(wide)).to(x.dtype)
    return result.reshape(sizes if keepdim else [sizes[axis] for axis in others])


def _root(x: Tensor) -> Tensor:
    return without_tails(torch.sqrt, x) if x.dtype == torch.float64 else _dispatch.root(x)


def _softmax(x: Tensor, logarithm: bool) -> Tensor:
    if x.dtype != torch.float64:
        return _dispatch.softmax(x, logarithm)
    shifted = x - x.amax(-1, keepdim=True)
    sums = _dispatch.row_sum(terms := without_tails(torch.exp, shifted))
    return shifted - without_tails(torch.log, sums) if logarithm else terms / sums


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
    return _root(var(*args, **kwargs))


def logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    def formula(rows: Tensor) -> Tensor:
        top = rows.amax(-1, keepdim=True)
        return torch.where(top.isinf(), top, top - _softmax(rows, True).amax(-1, keepdim=True))

    return _reduce(formula, x, dim, keepdim)


def vector_norm(
    x: Tensor, ord: Any = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    require(ord in (1, 2, "fro", None), "only the 1-norm and the 2-norm are covered")
    x = x if dtype is None else x.to(dtype)
    if ord == 1:
        return total(x.abs(), dim, keepdim)
    return _reduce(lambda rows: _root(_dispatch.row_sum(rows * rows)), x, dim, keepdim)


def norm(x: Tensor, p: Any = "fro", *args: Any, **kwargs: Any) -> Tensor:
    return vector_norm(x, p, *args, **kwargs)


def linalg_norm(x: Tensor, ord: Any = None, dim: Axes = None, *args: Any, **kwargs: Any) -> Tensor:
    require(ord in (None, "fro") or isinstance(dim, int) or x.ndim == 1, "a matrix norm")
    return vector_norm(x, ord, dim, *args, **kwargs)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (
        x / vector_norm(x, 2, dim, True).clamp_min(eps) for x in torch.broadcast_tensors(x1, x2)
    )
    return total(a * b, dim)


def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Add by a tree that is counted back from the last term, so leading zeros have no effect."""
    check_floats(x)
    sums = x.movedim(dim, -1).to(torch.float32, copy=True)
    for level in range((sums.shape[-1] - 1).bit_length() if x.ndim else 0):
        sums[..., 2**level :] = sums[..., 2**level :] + sums[..., : -(2**level)]
    return sums.movedim(-1, dim).to(dtype or x.dtype).contiguous()


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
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
    require(rows.ndim > 1 or x.ndim == 1 or len(x) == 1, "it spans the batch")
    gain = rows.new_ones(rows.shape[-1]) if weight is None else weight.flatten()
    if gain.dtype != x.dtype:
        rows, gain = rows.float(), gain.float()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _dispatch.rmsnorm(rows, gain, eps).view(x.shape).to(x.dtype)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    eps: float,
    **_: Any,
) -> Tensor:
    require(not training, "it uses the batch's statistics")
    scale = (1 if weight is None else weight) / _root(var.float() + eps)
    out = (x.movedim(1, -1).float() - mean) * scale
    return (out if bias is None else out + bias).to(x.dtype).movedim(-1, 1).contiguous()


def _along_an_axis(logarithm: bool) -> Callable[..., Tensor]:
    def call(x: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
        rows = (x if dtype is None else x.to(dtype)).movedim(dim, -1)
        return _softmax(rows, logarithm).movedim(-1, dim)

    return call


softmax, log_softmax = _along_an_axis(False), _along_an_axis(True)


def cross_entropy(
    x: Tensor, target: Tensor, *, label_smoothing: float = 0, **options: Any
) -> Tensor:
    require(not label_smoothing and not target.is_floating_point(), "soft labels are not covered")
    return torch.nn.functional.nll_loss(log_softmax(x, min(1, x.ndim - 1)), target, **options)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Give a tie to the first entry. On a GPU, torch's choice follows the number of rows."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk(
        (values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous())
    )


def _added_at(x: Tensor, select: Callable[[Tensor], Tensor], terms: Tensor) -> Tensor:
    """Add `terms` to the entries of `x` that `select` picks. Each sum is exact, as in `row_sum`."""
    check_floats(x, terms)
    places = select(torch.arange(x.numel(), device=x.device).view(x.shape))
    places, terms = places.flatten(), terms.float().expand(places.shape).flatten()
    zeros = terms.new_zeros(x.numel())
    top = zeros.scatter_reduce(0, places, terms.abs(), "amax").clamp_min_(torch.finfo().tiny)
    units = zeros.long().index_add_(0, places, (terms / top[places] * 2.0**40).long())
    sums = torch.where(top.isfinite(), units / 2.0**40 * top, zeros.index_add(0, places, terms))
    return (x + sums.view(x.shape)).to(x.dtype)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return _added_at(x, lambda places: places.index_select(dim, index), source * alpha)


def scatter_add(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    require(reduce in ("sum", "add") and isinstance(src, Tensor), f"reduce={reduce!r}")
    x = x if include_self else x.scatter(dim, index, 0)
    return _added_at(x, lambda places: places.gather(dim, index), src[*map(slice, index.shape)])


def index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    at = tuple(slice(None) if index is None else index for index in indices)
    return _added_at(x, lambda places: places[at], values)
