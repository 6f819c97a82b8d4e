"""Defines operations that Numba compiles straight to LLVM IR. `b` is always LLVM's IR builder."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

F32, F64, I8, I16, I32, I64 = ir.FloatType(), ir.DoubleType(), *map(ir.IntType, (8, 16, 32, 64))
FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def intrinsic_op(
    result: Callable[..., Any], operator: Any = None, on: Any = None
) -> Callable[..., Any]:
    """Make `emit(builder, *values)` callable in a kernel, or let it define `operator` `on` a type.

    `result` gives the result's type from the arguments' types. Each value carries its type as
    `.kind`, and a number is first cast to the `int` or `float` that `emit` is annotated with.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        casts = {int: types.int64, float: types.float32}
        wanted = [casts.get(p.annotation) for p in inspect.signature(emit).parameters.values()][1:]

        def signature(_: Any, args: Any, __: Any) -> Any:
            if on is None or isinstance(args[0], on):
                cast = (
                    to if to and isinstance(arg, types.Number) else arg
                    for arg, to in zip(args, wanted, strict=True)
                )
                return result(*args)(*cast)
            return None

        def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
            for value, kind in zip(values, called.args, strict=True):
                value.kind = kind
            # On Intel, LLVM would vectorise plain loops with half of each register.
            set.add(builder.function.attributes, '"prefer-vector-width"="512"')
            emitted = emit(builder, *values)
            return context.get_dummy_value() if called.return_type == types.void else emitted

        key = operator or emit
        typing = {"key": key, "generic": signature, "prefer_literal": True}
        infer_global(key, types.Function(type(emit.__name__, (AbstractTemplate,), typing)))
        lower_builtin(key, on or types.Any, *[types.Any] * (len(wanted) - 1))(lower)
        return emit

    return define


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def like(value: Any, element: Any) -> Any:
    """Return the type `element`, or a vector of it if `value` is a vector."""
    vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if vector else element


def filled(value: Any, number: float) -> Any:
    """Return a constant of `value`'s type."""
    return value.type([number] * value.type.count if hasattr(value.type, "count") else number)


def pick(builder: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    """Select lanes of two vectors, counted through the first and then the second."""
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))


def packed(builder: Any, kind: Any, members: Any) -> Any:
    aggregate = kind(ir.Undefined)
    for place, member in enumerate(members):
        aggregate = builder.insert_value(aggregate, member, place)
    return aggregate


def members(builder: Any, aggregate: Any) -> list[Any]:
    return [
        builder.extract_value(aggregate, place) for place in range(len(aggregate.type.elements))
    ]
