"""Lists the reductions that ran in the blamed module, and picks a case that measures one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits._core.suites.ops import MIN_CONTEXT
from samebits._hf.loading import DTYPES

Shapes = tuple[tuple[int, ...], ...]

_PRODUCTS = ("linear", "addmm", "baddbmm", "matmul", "mm", "bmm", "einsum")
_ROW_OPS = {"softmax": "softmax", "log_softmax": "log_softmax", "rms_norm": "rmsnorm"}
_OTHERS = ("scaled_dot_product_attention", "layer_norm", "mean", "sum", "var", "logsumexp")


class OpCall(NamedTuple):
    name: str
    dtype: torch.dtype
    shapes: Shapes


@dataclass(frozen=True)
class BlamedOp:
    name: str  # torch's
    shapes: tuple[Shapes, Shapes]  # of its float arguments, in each run; none if it did not run
    dtypes: tuple[str | None, str | None]


class BlamedCase(NamedTuple):
    op: str
    dtype: str
    shape: dict[str, int]


class OpListener(TorchFunctionMode):
    """Adds each reduction that torch is asked for to `calls`."""

    def __init__(self, calls: list[OpCall]) -> None:
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name in (*_PRODUCTS, *_ROW_OPS, *_OTHERS):
            given = (*args, *(kwargs or {}).values())
            if floats := [x for x in given if isinstance(x, Tensor) and x.is_floating_point()]:
                device = floats[0].device.type
                cast = torch.is_autocast_enabled(device) and name in (*_PRODUCTS, _OTHERS[0])
                dtype = torch.get_autocast_dtype(device) if cast else floats[0].dtype
                self.calls.append(OpCall(name, dtype, tuple(tuple(x.shape) for x in floats)))
        return func(*args, **(kwargs or {}))


def blamed_ops(ours: Sequence[OpCall], theirs: Sequence[OpCall]) -> tuple[BlamedOp, ...]:
    """Pair the first call of each op in one run with that in the other."""

    def blamed(name: str) -> BlamedOp:
        a, b = (next((call for call in run if call.name == name), None) for run in (ours, theirs))
        shapes = a.shapes if a else (), b.shapes if b else ()
        return BlamedOp(name, shapes, (a and short_name(a.dtype), b and short_name(b.dtype)))

    return tuple(map(blamed, dict.fromkeys(call.name for call in (*ours, *theirs))))


def short_name(dtype: torch.dtype) -> str:
    names = (name for name, known in DTYPES.items() if known == dtype)
    return next(names, str(dtype).removeprefix("torch."))


def blamed_case(calls: Sequence[OpCall], kind: str) -> BlamedCase | None:
    """Return the first of the calls that is one of our ops, at its longest context."""
    # Linear attention multiplies tensors of the same shapes, but has no softmax.
    attends = any(call.name in ("softmax", "scaled_dot_product_attention") for call in calls)
    cases = [
        case for call in calls if call.dtype in DTYPES.values() and (case := _case(call, kind))
    ]
    if not (cases := [case for case in cases if attends or case.op != "attention"]):
        return None
    if cases[0].op == "attention":
        cases[0].shape["context"] = max(MIN_CONTEXT, *(c.shape.get("context", 0) for c in cases))
    return cases[0]


def _case(call: OpCall, kind: str) -> BlamedCase | None:
    name, dtype, shapes = call.name, short_name(call.dtype), call.shapes
    if name in _ROW_OPS or (name == "mean" and "rms" in kind.lower()):
        return BlamedCase(_ROW_OPS.get(name, "rmsnorm"), dtype, {"width": prod(shapes[0][-1:])})
    if name in _PRODUCTS[1:3]:  # the bias comes first
        shapes = shapes[1:]
    if len(shapes) < 2 or name == "einsum":
        return None
    x, y = shapes[:2]
    if name in _PRODUCTS and len(y) == 2:
        k, n = y[::-1] if name == "linear" else y
        return BlamedCase("matmul", dtype, {"k": k, "n": n})
    if len(x) == len(y) == 4:  # fused attention, or the product of queries and keys
        context = y[-1] if name in _PRODUCTS else y[-2]
        sizes = {"heads": x[1], "kv_heads": y[1], "head_dim": x[3], "context": context}
        return BlamedCase("attention", dtype, sizes)
    return None
