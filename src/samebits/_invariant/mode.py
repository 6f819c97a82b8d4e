"""Sends each torch call of a model to an invariant kernel, lets it pass, or reports it."""

import threading
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from samebits._invariant import attention, gradients, pointwise, rows
from samebits._invariant.exact import EXACT
from samebits._invariant.gradients import Func, with_gradient
from samebits_kernels import _dispatch
from samebits_kernels._validate import require

Rule = Callable[["Mode", Func, tuple[Any, ...], dict[str, Any]], Any]


class _Running(threading.local):
    mode: "Mode | None" = None  # of the model that this thread is in


running = _Running()


class Mode(TorchFunctionMode):
    """One call of a model, in one thread. Op families that are not listed keep torch's kernels."""

    def __init__(
        self,
        families: Collection[str],
        report: Callable[[str], None],
        plain_attention: bool = False,
        rerun: Any = None,  # runs a function under this block again
    ) -> None:
        self.families, self.report = families, report
        self.plain_attention, self.rerun = plain_attention, rerun

    def __torch_function__(
        self, func: Func, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        found = _rule_for(func)
        if found is None or (found[0] is not None and found[0] not in self.families):
            return func(*args, **kwargs) if kwargs else func(*args)
        try:
            return found[1](self, func, args, kwargs or {})
        except (TypeError, ValueError) as error:  # a dtype or an option that the kernels lack
            return _unknown(self, func, args, kwargs or {}, f" ({error})")


def watching(family: str) -> Mode | None:
    """The mode that the next torch call would go to, if it covers `family`."""
    mode, depth = running.mode, torch._C._len_torch_function_stack()
    on_top = depth and torch._C._get_function_stack_at(depth - 1) is mode
    return mode if on_top and mode is not None and family in mode.families else None


def unwatched(function: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a function without the mode that is `watching`, and so without its cost for each op."""
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def _unknown(mode: Mode, func: Func, args: Any, kwargs: Any, why: str = "") -> Any:
    result = func(*args, **kwargs)
    extension = getattr(func, "_qualified_op_name", getattr(func, "_name", "aten::"))
    # What returns nothing has written to an argument, and an extension's op may do so as well.
    opaque = result is None or not extension.startswith("aten::")
    if _holds_floats(result) or (opaque and _holds_floats((args, kwargs))):
        mode.report(f"the op {getattr(func, '__name__', func)}{why}")
    return result


def _holds_floats(values: object) -> bool:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return any(x.is_floating_point() or x.is_complex() for x in tensors)


def _escape(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    """How Triton, ctypes and NumPy reach a tensor."""
    if _holds_floats(args[0]):
        mode.report(f"code outside torch, which reads a tensor through {func.__name__}")
    return func(*args, **kwargs)


def _replaced(kernel: Func) -> Rule:
    def rule(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
        if args and not args[0].is_floating_point():  # integers add up the same in any order
            return func(*args, **kwargs)
        if "axis" in kwargs or "keepdims" in kwargs:
            kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        if kernel in (rows.total, rows.mean) and args and args[0].requires_grad:
            args = args[0].clone(), *args[1:]  # torch saves no input, so `x /= x.sum()` is legal
        return with_gradient(kernel, func, *args, **kwargs)

    return rule


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(weight) not in attention.PLAIN:
        raise ValueError(f"the weight is a {type(weight).__name__}")
    if input.dtype != weight.dtype and torch.is_autocast_enabled(input.device.type):
        input = input.to(weight.dtype)
    return gradients.linear(input, weight, bias)


def _by_matrix(x: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    require(type(b) in attention.PLAIN, f"the weight is a {type(b).__name__}")
    return linear(x, b.T, bias)


def _batched(a: Tensor, b: Tensor) -> Tensor:
    return with_gradient(_dispatch.batched_product, torch.matmul, a, b)


def _matmul(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    require(not kwargs, "named arguments are not covered")
    return (_product_kernel(mode, *args) or func)(*args)


def _add_matmul(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    def parts(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        return x, batch1, batch2, beta, alpha

    x, a, b, beta, alpha = parts(*args, **kwargs)
    if (kernel := _product_kernel(mode, a, b)) is None:
        return func(*args, **kwargs)
    if b.ndim == 2 and x.shape == b.shape[1:] and alpha == beta == 1:
        return kernel(a, b, x)
    result = kernel(a, b) * alpha
    return result if beta == 0 else result + x * beta


def _product_kernel(mode: Mode, a: Tensor, b: Tensor) -> Func | None:
    if not a.is_floating_point():
        return None
    require(min(a.ndim, b.ndim) >= 2, "a product with a vector is not covered")
    if b.ndim == 2:
        return _by_matrix if "matmul" in mode.families else None
    return _batched if "attention" in mode.families else None


def _add(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    if kwargs.get("alpha", 1) == 1:
        return func(*args, **kwargs)
    return pointwise.without_tails(func, args, kwargs)  # only the vector code fuses a + alpha * b


def _multiply(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    if isinstance(args[0], Tensor) and args[0].is_complex():  # rotary embeddings in Llama 4
        return pointwise.without_tails(func, args, kwargs)
    return func(*args, **kwargs)


def _dropout(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    def active(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
        return training and p > 0

    require(not active(*args, **kwargs), "the model is in training mode; call model.eval()")
    return args[0]


def _cumsum(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    x = args[0]
    require(not x.is_floating_point() or torch.equal(x, x.round()), "a running sum of fractions")
    return func(*args, **kwargs)


def _index_add(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    """How experts' outputs are gathered, one expert at a time."""
    require(len(args) > 2 and len(args[2].unique()) == len(args[2]), "a row is added to twice")
    return func(*args, **kwargs)


def _scatter(mode: Mode, func: Func, args: Any, kwargs: Any) -> Any:
    require(not kwargs.get("reduce") and not kwargs.get("accumulate"), "it accumulates")
    return func(*args, **kwargs)


_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_NORMS = (
    "mean",
    "var",
    "std",
    "norm",
    "normalize",
    "layer_norm",
    "rms_norm",
    "log_softmax",
    "cross_entropy",
)

# name: (the family that it belongs to, or None if the rule decides; the rule)
_RULES: dict[str, tuple[str | None, Rule]] = {
    "linear": ("matmul", lambda mode, func, args, kwargs: linear(*args, **kwargs)),
    **dict.fromkeys(("matmul", "mm", "bmm"), (None, _matmul)),
    **dict.fromkeys(("addmm", "baddbmm"), (None, _add_matmul)),
    "scaled_dot_product_attention": (
        "attention",
        lambda mode, func, args, kwargs: attention.scaled_dot_product_attention(*args, **kwargs),
    ),
    "softmax": ("attention", _replaced(rows.softmax)),
    "logsumexp": ("attention", _replaced(rows.logsumexp)),
    "topk": ("norm", lambda mode, func, args, kwargs: rows.topk(*args, **kwargs)),
    "sum": ("norm", _replaced(rows.total)),
    "linalg_vector_norm": ("norm", _replaced(rows.vector_norm)),
    **{name: ("norm", _replaced(getattr(rows, name))) for name in _NORMS},
    **dict.fromkeys(
        pointwise.NAMES, ("activation", lambda mode, *call: pointwise.elementwise(*call))
    ),
    **dict.fromkeys(("add", "sub", "subtract"), ("activation", _add)),
    **dict.fromkeys(("mul", "multiply", "imul", "rmul"), ("activation", _multiply)),
    **dict.fromkeys(("data_ptr", "numpy", "array", "dlpack"), (None, _escape)),
    "dropout": (None, _dropout),
    "cumsum": (None, _cumsum),
    "index_add": (None, _index_add),
    **dict.fromkeys(("scatter", "index_put"), (None, _scatter)),
}


@cache
def _rule_for(func: Func) -> tuple[str | None, Rule] | None:
    """None for a function that is exact as it stands."""
    name = getattr(func, "__name__", "")
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None, _unknown  # an extension may give its op any name
    if name in ("addmm_", "baddbmm_"):
        return None, _unknown
    name = name.strip("_")
    return None if name in EXACT or name in _NO_TENSOR else _RULES.get(name, (None, _unknown))


# These return no floats, and are called often enough for the shortcut to matter.
_NO_TENSOR = ("size", "dim", "numel", "is_floating_point", "is_contiguous")
