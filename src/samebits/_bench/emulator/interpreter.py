"""Mends the places where Triton's interpreter does not compute what a GPU would."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    ReduceScanOpInterface,
    TensorHandle,
)

from samebits._bench.emulator import card, limits
from samebits._bench.emulator.dot import Product
from samebits._bench.emulator.formats import HELD_AS_INTEGERS, decode, encode
from samebits._bench.emulator.tensor_core import fma
from samebits._core.bits import digest
from samebits._core.gpus import GPUS

_stock = dict(vars(InterpreterBuilder))
_stock_dot = TritonSemantic.dot
_stock_reduce = ReduceScanOpInterface.apply
_stock_patch_tensor = interpreter._patch_lang_tensor
_stock_launch = GridExecutor.__call__
_modules_patched_this_launch: set[str] = set()


@contextmanager
def patched(gpu: str) -> Iterator[None]:
    builder = interpreter.interpreter_builder
    options = replace(
        builder.options,
        arch=f"sm{GPUS[gpu]}",
        max_num_imprecise_acc_default=2**30 if gpu == "h100" else 0,  # as the compiler has it
        sanitize_overflow=False,  # for speed: outside debug mode those checks are thrown away
    )
    replacements: dict[object, dict[str, Any]] = {
        builder: {"options": options},
        InterpreterBuilder: {
            "cast_impl": _cast,
            "create_fp_to_fp": _convert,
            "get_bf16": lambda builder, x: _cast(builder, builder.get_fp32(x), tl.bfloat16),
            "unary_op": _unary,
            "binary_op": _binary,
            "create_fadd": _add,
            "create_fma": _fma,
            "create_atomic_rmw": _atomic,
            "create_dot": partialmethod(_create_dot, gpu),
            "create_dot_scaled": _refuse_dot_scaled,
        },
        TritonSemantic: {"dot": _dot},
        ReduceScanOpInterface: {"apply": _reduce},
        GridExecutor: {"__call__": _launch},
        InterpretedFunction: {"__call__": _call_helper},
        Autotuner: {"_bench": _arbitrary_time},
        interpreter: {"_patch_lang_tensor": _patch_tensor},
    }
    limits.forget_caveats()
    with ExitStack() as stack:
        for owner, attributes in (*replacements.items(), *card.answers(gpu)):
            stack.enter_context(patch.multiple(owner, create=True, **attributes))
        yield


def _is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in HELD_AS_INTEGERS


def _values(handle: Any) -> np.ndarray:
    return decode(handle.data, handle.dtype.scalar.name)


def _widened(handle: Any) -> Any:
    return TensorHandle(_values(handle), tl.float32) if _is_narrow(handle.dtype) else handle


def _cast(builder: Any, source: Any, target: Any) -> Any:
    """The stock casts truncate to bf16, and mishandle carries and overflow in fp8."""
    if _is_narrow(target):
        return TensorHandle(encode(_values(source), target.scalar.name), target.scalar)
    return _stock["cast_impl"](builder, _widened(source), target)


def _convert(builder: Any, source: Any, target: Any, rounding: Any) -> Any:
    toward_zero = getattr(rounding, "name", None) == "RTZ"
    if toward_zero and _is_narrow(target):
        bits = encode(_values(source), target.scalar.name, toward_zero=True)
        return TensorHandle(bits, target.scalar)
    has_numpy_type = all(x.scalar.is_standard_floating() for x in (source.dtype, target))
    if _is_narrow(source.dtype) or _is_narrow(target) or (has_numpy_type and not toward_zero):
        return _cast(builder, source, target)
    return _stock["create_fp_to_fp"](builder, source, target, rounding)


def _unary(builder: Any, x: Any, op: Callable[..., np.ndarray]) -> Any:
    out = _stock["unary_op"](builder, _widened(x), op)
    return _cast(builder, out, x.dtype) if _is_narrow(x.dtype) else out


def _binary(builder: Any, x: Any, y: Any, op: Callable[..., np.ndarray]) -> Any:
    """The stock one works on bf16's raw bits, and gives a comparison its operands' type."""
    narrow = _is_narrow(x.dtype)
    out = _stock["binary_op"](builder, *(map(_widened, (x, y)) if narrow else (x, y)), op)
    if out.data.dtype == np.bool_:
        out.dtype = tl.int1
    elif narrow:
        return _cast(builder, out, x.dtype)
    return out


def _fma(builder: Any, *operands: Any) -> Any:
    dtype = operands[0].dtype.scalar
    wide = np.float32 if dtype.is_fp32() else np.float64
    out = fma(*(_values(x).astype(wide) for x in operands))
    return _cast(builder, TensorHandle(out, tl.float64), dtype)


def _reduce(reduction: Any, operands: Any) -> Any:
    """Reductions and scans of bf16 run in fp32, as numpy's sum of fp16 does."""
    if not isinstance(operands, tuple):
        return _reduce(reduction, (operands,))[0]
    cast = interpreter.interpreter_semantic.cast
    wide = tuple(cast(x, tl.float32) if _is_narrow(x.dtype) else x for x in operands)
    pairs = zip(_stock_reduce(reduction, wide), operands, strict=True)
    return tuple(cast(out, x.dtype) if _is_narrow(x.dtype) else out for out, x in pairs)


def _atomic(builder: Any, op: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
    """Addition is the only atomic that takes bf16."""
    if not _is_narrow(value.dtype):
        return _stock["create_atomic_rmw"](builder, op, pointers, value, mask, *order)
    memory, before = interpreter._interpreter, np.zeros_like(value.data)
    waiting = np.array(np.broadcast_to(mask.data, before.shape))
    while waiting.any():  # elements that share an address take turns
        turn = np.zeros_like(waiting)
        firsts = np.unique(pointers.data[waiting], return_index=True)[1]
        turn.flat[np.flatnonzero(waiting)[firsts]] = True
        before = memory.load(pointers.data, turn, before, before.dtype)
        total = _binary(builder, TensorHandle(before, value.dtype), value, np.add)
        memory.store(pointers.data, total.data, turn)
        waiting &= ~turn
    return TensorHandle(before, value.dtype)


class _PendingDot(TensorHandle):
    """The compiler turns `acc += tl.dot(a, b)` into `tl.dot(a, b, acc)`, which rounds otherwise.

    So a dot is worked out only at its first use, when it is known whether that is an addition.
    """

    def __init__(self, product: Product, acc: Any) -> None:
        self.product, self.acc, self.foldable = product, acc.data, False
        self.dtype = acc.dtype.scalar
        self.attr: dict[str, Any] = {}

    @cached_property
    def data(self) -> np.ndarray:
        self.foldable = False
        return self.product.added_to(self.acc)


def _create_dot(_: Any, gpu: str, a: Any, b: Any, acc: Any, precision: Any, imprecise: int) -> Any:
    formats = a.dtype.scalar.name, b.dtype.scalar.name
    return _PendingDot(
        Product(gpu, _values(a), _values(b), formats, precision.name, imprecise), acc
    )


def _dot(semantic: Any, a: Any, b: Any, acc: Any, *args: Any, **options: Any) -> Any:
    out = _stock_dot(semantic, a, b, acc, *args, **options)
    out.handle.foldable = acc is None and out.handle.product.max_imprecise == 0
    return out


def _add(builder: Any, x: Any, y: Any) -> Any:
    for dot, acc in ((y, x), (x, y)):
        if getattr(dot, "foldable", False) and dot is not acc:
            return _PendingDot(dot.product, acc)
    return _binary(builder, x, y, np.add)


def _refuse_dot_scaled(*_: Any) -> None:
    raise TypeError("tl.dot_scaled is not emulated")


def _arbitrary_time(tuner: Any, *_: Any, config: Any, **options: Any) -> list[str]:
    """Nothing can be timed, so each key takes a configuration by a hash, as a GPU might."""
    arguments = tuner.nargs | options
    key = [arguments.get(name) for name in tuner.keys]
    return [digest([f"{key} {config}"])]


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 converts a run-time loop bound in a way that numpy 2.4 rejects."""
    _stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _launch(executor: Any, *args: Any, **options: Any) -> Any:
    _modules_patched_this_launch.clear()
    limits.note_launch()
    with np.errstate(all="ignore"):  # a GPU overflows in silence
        return _stock_launch(executor, *args, **options)


def _call_helper(helper: Any, *args: Any, **options: Any) -> Any:
    """For speed only: the stock call patches the whole language again each time."""
    if helper.fn.__module__ not in _modules_patched_this_launch:
        _modules_patched_this_launch.add(helper.fn.__module__)
        interpreter._patch_lang(helper.fn)
    return helper.rewrite()(*args, **options)
