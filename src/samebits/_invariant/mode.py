"""Sends each torch call on a covered value to an invariant kernel, lets it pass, or reports it."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from samebits._invariant import NotInvariantError, attention, batch_axis, lineage, rules
from samebits._invariant.gradients import Func, wanted
from samebits._invariant.lineage import ACTIVATION, WEIGHT, Mark, mark_of, mark_result, tensors_in
from samebits._invariant.pointwise import COMPILED, elementwise
from samebits._invariant.rules import Rule
from samebits._invariant.state import (
    EXEMPT,
    Block,
    callers,
    gap,
    innermost,
    open_blocks,
    report,
    running,
    setting,
)

Args = tuple[Any, ...]

_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "idiv", "ipow", "ifloordiv", "imod")
# The names under which operands may be given, in the order of their places.
_OPERANDS = ("input", "self", "x1", "query", "mat1", "batch1", "mat", "tensor", "other", "mat2")
_OPERANDS += ("batch2", "vec", "exponent")  # type: ignore[assignment]
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(frozen=True)
class _Op:
    name: str
    rule: Rule | None
    in_place: bool
    pools: bool  # whether it may mix the rows of a batch
    is_activation: bool = False  # an elementwise function of one tensor, which needs few checks


@cache
def _describe(func: Func) -> _Op | None:
    """Return None for a function that needs no attention at all."""
    full = getattr(func, "__name__", str(func)).partition(".")[0]
    extension = getattr(func, "_qualified_op_name", getattr(func, "_name", "aten::"))
    if not extension.startswith("aten::"):  # it may have any name, and write to any argument
        return _Op(extension, None, True, False)
    name = "item" if full == "__float__" else full.strip("_").removeprefix("special_")
    if name in rules.FREE:
        return None
    in_place = (full.endswith("_") and not full.endswith("__")) or name == "setitem"
    if name in _IN_PLACE_OPERATORS:
        name, in_place = name[1:], True
    pools = name in rules.REDUCTIONS or name in rules.ALONG_AN_AXIS
    return _Op(name, rules.RULES.get(name), in_place, pools, name in COMPILED and not in_place)


class Mode(TorchFunctionMode):
    """Within a covered module's call every op is covered. Elsewhere, ops on marked tensors are."""

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        if (op := _describe(func)) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, rule = kwargs or {}, op.rule
        if op.in_place and running.masks and args:
            attention.forget_mask(args[0])
        if rule and rule.exact_if and not op.pools and rule.exact_if(args, kwargs):
            x = args[0] if args else None
            x = x[-1] if type(x) in (list, tuple) and x else x  # a cache appends with `cat`
            if running.block and not running.pooled and mark_of(x) is ACTIVATION:
                mark: Mark = ACTIVATION  # most ops of a model end here
            else:
                mark = _mark_for(op, args, kwargs)
            return _marked(func(*args, **kwargs), mark, args)
        if running.block is not None:
            simple = op.is_activation and len(args) == 1 and not running.pooled
            if simple and kwargs in ({}, {"inplace": False}) and _is_plain(args[0], running.block):
                with suppress(TypeError, ValueError):  # `_covered` will say what was wrong
                    return _marked(elementwise(func, *args), ACTIVATION, args)
            return _covered(op, func, types, args, kwargs, in_call=True)
        owner = next(callers(), None)
        if isinstance(owner, Module) and (block := innermost(owner)):
            with setting(block=block, pooled=True):  # a method other than `__call__`
                return _covered(op, func, types, args, kwargs)
        if not open_blocks and running.has_mode and not sys.getprofile():
            # The last block ended in another thread, and a mode cannot remove itself while it runs.
            sys.setprofile(leave)
        if owner is EXEMPT:
            return func(*args, **kwargs)
        return _covered(op, func, types, args, kwargs)


MODE = Mode()


def _is_plain(x: Tensor, block: Block) -> bool:
    """Whether an activation of `x` is ours to compute, with no subclass or autocast to honour."""
    ours = type(x) is Tensor and "activation" in block.families and mark_of(x) is ACTIVATION
    return ours and not torch._C._is_any_autocast_enabled()


def _mark_for(op: _Op, args: Args, kwargs: Any) -> Mark:
    operands = args[:1] if op.name in rules.FIRST_OPERAND_ONLY else (*args, *kwargs.values())
    return lineage.derived(tensors_in(operands))


def _marked(result: Any, mark: Mark, args: Args) -> Any:
    if mark is not None:
        mark_result(args[:1] if result is None else result, mark)
    return result


def _covered(
    op: _Op, func: Func, types: Any, args: Args, kwargs: Any, in_call: bool = False
) -> Any:
    """Run an op that is not plainly exact."""
    block, rule = running.block or innermost(), op.rule
    mark = _mark_for(op, args, {name: x for name, x in kwargs.items() if name != "out"})
    is_product = rule is not None and rule.is_product
    if block is None or mark is None or (mark is WEIGHT and not running.block and not is_product):
        return _marked(func(*args, **kwargs), mark, args)
    if op.name in rules.ESCAPES:
        _check_escape(op.name, args[0], mark, in_call)
        return func(*args, **kwargs)
    if subclass := next((kind for kind in types if kind not in attention.PLAIN), None):
        # A quantised weight's own code is made of ops that can be covered in their turn.
        with setting(block=block, pooled=True), MODE:
            return _marked(subclass.__torch_function__(func, types, args, kwargs), mark, args)
    if (
        rule is None
        and inspect.isfunction(func)
        and "has_torch_function" in "".join(func.__code__.co_names)
    ):
        with MODE:
            return _opened_up(func)(*args, **kwargs)

    given = dict(kwargs)
    operands = (*args, *(given.pop(name) for name in _OPERANDS if name in given))
    given = {_NUMPY_NAMES.get(name, name): value for name, value in given.items()}
    if op.pools and mark is not WEIGHT and batch_axis.reduces_batch(op.name, operands, given):
        error = gap(f"the op {op.name} across the batch", lineage.PER_ROW)
        if op.name in rules.ALONG_AN_AXIS:
            report(error)
        elif error is not None:
            mark, running.pooled = error, True
    problem = ""
    if rule is not None:
        exact = rule.exact_if and rule.exact_if(args, kwargs)
        # A product of two stacks of matrices is attention written by hand.
        by_hand = op.name in ("matmul", "bmm", "baddbmm") and operands[-1].ndim > 2
        family = "attention" if by_hand else rule.family
        if exact or family not in block.families or _adds_integers(op, operands, given):
            return _marked(func(*args, **kwargs), mark, args)
        try:
            return _marked(_replaced(op, func, operands, given), mark, args)
        except (TypeError, ValueError) as error:  # a dtype or an option that the kernels lack
            problem = f" ({error})"
    result = func(*args, **kwargs)
    if mark is not WEIGHT or op.name.startswith(("dropout", "rand")):
        mark = _uncovered(op, problem, result, tensors_in([*args, *kwargs.values()]), in_call)
    return _marked(result, mark, args)


def _uncovered(op: _Op, problem: str, result: Any, operands: list[Tensor], in_call: bool) -> Mark:
    """Report an op that ran on torch's kernel, unless no row's value can have come from it."""
    written = tensors_in([result]) + (operands if op.in_place or result is None else [])
    floats = [x for x in written if x.is_floating_point() or x.is_complex()]
    if not floats:  # a comparison with a statistic is one too, and a module may branch on it
        mark = lineage.derived(operands) if in_call and running.pooled else ACTIVATION
        return mark if isinstance(mark, NotInvariantError) else ACTIVATION
    if op.name.startswith(rules.RANDOM):
        # Samplers draw noise of their own, and a model draws a number even if it drops no layer.
        if not in_call or (not result.ndim and getattr(next(callers()), "layerdrop", 1) == 0):
            return None
    elif not any(x.ndim for x in floats) or all(_is_summary(x) for x in operands or floats):
        running.pooled = True
        return gap(f"the op {op.name} across the batch", lineage.PER_ROW)
    report(gap(f"the op {op.name}{problem}", op.rule.remedy if op.rule else ""))
    return ACTIVATION


def _is_summary(x: Tensor) -> bool:
    return x.ndim < 2 and isinstance(mark_of(x), NotInvariantError)


def _check_escape(name: str, x: Tensor, mark: Mark, in_call: bool) -> None:
    """A value may leave torch to be logged, by a hook too, but not within a module's own code."""
    if not x.is_floating_point() or mark is WEIGHT:
        return
    if name in ("item", "tolist"):
        if in_call and isinstance(mark, NotInvariantError) and gap(name, hooks=False):
            report(mark)
    elif in_call or (running.block and name == "data_ptr"):
        report(gap(f"code outside torch, which reads a tensor through {name}", hooks=False))


def _adds_integers(op: _Op, operands: Args, kwargs: Any) -> bool:
    """Integers add up the same in any order. Their exponential or logarithm is a float, though."""
    dtypes = [x.dtype for x in tensors_in([*operands, *kwargs.values()])]
    integers = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return integers and op.rule is not None and op.rule.family != "activation"


@cache
def _opened_up(func: Any) -> Func:
    """Copy one of torch's Python functions so that the mode sees the ops that it is made of."""
    checks = [name for name in func.__code__.co_names if "has_torch_function" in name]
    names = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _replaced(op: _Op, func: Func, args: Args, kwargs: Any) -> Any:
    """Rules are written out of place and without autocast. This does the rest for all of them."""
    assert op.rule is not None and op.rule.run is not None
    target = kwargs.pop("out", None)
    if kwargs.pop("inplace", False) or op.in_place:
        func = getattr(Tensor, op.name, None) or getattr(functional, op.name, func)
        target, args = args[0], (args[0].clone() if wanted(*args) else args[0], *args[1:])
    if torch._C._is_any_autocast_enabled():
        args, kwargs = _autocast(op, args, kwargs)
        with torch._C._DisableAutocast():
            result = op.rule.run(func, *args, **kwargs)
    else:
        result = op.rule.run(func, *args, **kwargs)
    if target is None:
        return result
    for x, value in zip(tensors_in([target]), tensors_in([result]), strict=True):
        (x if x.shape == value.shape or x is args[0] else x.resize_(value.shape)).copy_(value)
    return target


def _autocast(op: _Op, args: Args, kwargs: Any) -> tuple[Args, Any]:
    device = tensors_in(args)[0].device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return args, kwargs
    if op.rule is not None and op.rule.is_product:
        dtype = torch.get_autocast_dtype(device)
    elif _has_autocast_policy(op.name, device) and "dtype" not in kwargs:
        dtype = torch.float32
    else:
        return args, kwargs
    return tuple(cast(x, dtype) for x in args), {n: cast(x, dtype) for n, x in kwargs.items()}


@cache
def _has_autocast_policy(name: str, device: str) -> bool:
    name = {"cross_entropy": "cross_entropy_loss", "rpow": "pow"}.get(name, name)
    overloads: list[str] = getattr(getattr(torch.ops.aten, name, None), "overloads", list)()
    names = (f"aten::{name}.{overload}".removesuffix(".default") for overload in overloads)
    known, key = torch._C._dispatch_has_kernel, f"Autocast{device.upper()}"
    return any(known(n) and torch._C._dispatch_has_kernel_for_dispatch_key(n, key) for n in names)


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Cast as autocast does, which leaves integers and fp64 alone."""
    if isinstance(x, list | tuple):
        return type(x)(cast(part, dtype) for part in x)
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype in (dtype, torch.float64):
        return x
    return _marked(x.to(dtype), WEIGHT if lineage.is_weight(mark_of(x)) else None, ())


def _mode_stack() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def join() -> None:
    """Watch this thread until the last block ends. A backward pass restores the modes itself."""
    if not running.has_mode and torch._C._current_graph_task_id() == -1:
        _set_mode(True)


def leave(*_: Any) -> None:
    """Stop watching this thread if no block is open."""
    if open_blocks or MODE in _mode_stack():
        if sys.getprofile() is leave:
            sys.setprofile(None)
        if running.has_mode and not open_blocks:
            _set_mode(False)


def _set_mode(enabled: bool) -> None:
    """Add or remove our mode beneath the others, which are then free to end in their own order."""
    others, running.has_mode = [mode for mode in _mode_stack() if mode is not MODE], enabled
    for _ in _mode_stack():
        torch._C._pop_torch_function_stack()
    # torch insists that a default device lies at the very bottom.
    at = int(bool(others) and type(others[0]).__name__ == "DeviceContext")
    for mode in [*others[:at], *[MODE] * enabled, *others[at:]]:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def mode_on() -> Iterator[None]:
    """Turn the mode on for a while. It is off, for one, throughout a backward pass."""
    if MODE in _mode_stack():
        yield
    else:
        with MODE:
            yield
