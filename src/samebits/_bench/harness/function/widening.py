"""The same function in fp32, where no last rounding hides a change of order."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.example import AnyFunction, Example, is_real
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.function import FunctionOp
from samebits._bench.ops.function.arguments import is_dense
from samebits._core import draws
from samebits._core.errors import KernelError, Unsupported, UsageError, describe
from samebits._core.records.environment import memory_limit

WIDENED = "-widened"  # after the dtype, in a replay command
NAME = "the fp32-widened arguments"
_LOW_BITS = {torch.bfloat16: 16, torch.float16: 13}
_MEMORY_SHARE = 1 / 16  # for the tensors that a function holds, before they are widened


def recast(thing: Any, dtype: torch.dtype, *, fill: bool = False) -> Any:
    """A copy whose floats are at least as wide as `dtype`, with random low bits if `fill`."""

    def convert(x: Tensor) -> Tensor:
        if not (is_dense(x) and is_real(x)) or x.element_size() >= dtype.itemsize:
            return x
        wide = x.detach().to(dtype)
        if fill:
            low = draws.integers(f"low bits {x.shape}", 2 ** _LOW_BITS[x.dtype], x.numel())
            filled = wide.view(torch.int32) | low.view(x.shape).to(x.device, torch.int32)
            wide.copy_(filled.view(dtype).where(wide.isfinite() & (wide != 0), wide))
        return wide

    def one(part: Any) -> Any:
        if isinstance(part, torch.dtype):  # such as an out_dtype
            return dtype if part in _LOW_BITS else part
        return with_tensors(convert, part) if tensors_in(part) else part

    return tuple(map(one, thing)) if isinstance(thing, tuple) else one(thing)


def recast_functions(
    function: AnyFunction, dtype: torch.dtype, device: torch.device, *, fill: bool = False
) -> Iterator[AnyFunction]:
    """The function, and then a copy with the weights that it holds widened, as in a module."""
    yield function
    held = [x for x in tensors_in(function) if is_real(x) and x.element_size() < dtype.itemsize]
    if 0 < sum(x.nbytes for x in held if is_dense(x)) <= _MEMORY_SHARE * memory_limit(device):
        yield recast(function, dtype, fill=fill)


def widened(subject: Subject, wanted: bool = True) -> Subject | None:
    """None if nothing is in 16 bits. Raises Unsupported, with the reason, if it cannot be done."""
    op = subject.op
    assert isinstance(op, FunctionOp)
    if not _coarse(op) and not _LOW_BITS.keys() & op.example.floats:
        return None
    if not wanted:
        raise Unsupported("widen_args is off")
    example = replace(op.example, args=recast(op.example.args, torch.float32, fill=True))
    variants = {name: _taking(each, op, example) for name, each in example.variants.items()}
    example, reason = replace(example, reference=None, variants=variants), ""
    for function in recast_functions(op.function, torch.float32, op.device, fill=True):
        wide = FunctionOp(function, example, op.shape, op.dtype_name + WIDENED, op.device)
        kernel = replace(subject.kernel, function=function, example=example)
        unused = subject.unused if function is op.function else None
        found = Subject(wide, kernel, subject.child, unused)
        try:
            reason = _why_unlike(op, wide)
        except (KernelError, UsageError, NotImplementedError) as error:
            reason = f"given fp32, {describe(error)}"
        if not reason:
            return found
    raise Unsupported(reason)


def _taking(variant: AnyFunction, op: FunctionOp, example: Example) -> AnyFunction:
    """A variant that cannot follow the function into fp32 declines those trials."""
    for function in recast_functions(variant, torch.float32, op.device, fill=True):
        with suppress(KernelError, UsageError, NotImplementedError):
            alone = FunctionOp(function, replace(example, variants={}), op.shape, "", op.device)
            if not _why_unlike(op, alone):
                return function
    return _decline


def _decline(*_: Any) -> None:
    raise Unsupported("a variant does not take fp32")


def _coarse(op: FunctionOp) -> int:
    return sum(part.stored in _LOW_BITS for part in op.found.results.parts)


def _why_unlike(op: FunctionOp, wide: FunctionOp) -> str:
    own, other = op.found.on_example.double(), wide.found.on_example.double()
    if _coarse(wide) and _coarse(wide) == _coarse(op):
        return "given fp32, the function still rounds its outputs to 16 bits"
    if own.shape != other.shape:
        return "given fp32, the function gives outputs of another shape"
    # A kernel that never looks at dtypes reads fp32 as 16-bit noise, and leaves memory unwritten.
    for part in op.found.results.parts:
        a, b = own[:, part.columns], other[:, part.columns]
        if part.width and part.stored.is_floating_point:
            size = float(a.nan_to_num(0, 0, 0).abs().mean())
            if torch.isclose(b, a, rtol=0.25, atol=size / 4, equal_nan=True).double().mean() < 0.6:
                return "given fp32, the function gives quite other values"
    return ""
