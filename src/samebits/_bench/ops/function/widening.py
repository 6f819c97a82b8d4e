"""The same function in fp32, where no last rounding hides a change of order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.example import AnyFunction, Example, is_real
from samebits._bench.ops.function.arguments import Arguments, is_dense
from samebits._bench.ops.function.survey import Survey, survey
from samebits._core import draws
from samebits._core.errors import KernelError, Unsupported, UsageError, describe
from samebits._core.records.environment import memory_limit

_LOW_BITS = {torch.bfloat16: 16, torch.float16: 13}
_MEMORY_SHARE = 1 / 16  # for the tensors that a function holds, before they are widened


def recast(thing: Any, dtype: torch.dtype, *, fill: bool = False) -> Any:
    """Return a copy whose floats are widened to `dtype`, with random low bits if `fill`."""

    def convert(x: Tensor) -> Tensor:
        if not (is_dense(x) and is_real(x)) or x.element_size() >= dtype.itemsize:
            return x
        wide = x.detach().to(dtype)
        if fill:
            low = draws.integers(f"low bits {x.shape}", 2 ** _LOW_BITS[x.dtype], x.numel())
            filled = wide.view(torch.int32) | low.view(x.shape).to(x.device, torch.int32)
            wide.copy_(filled.view(dtype).where(wide.isfinite() & (wide != 0), wide))
        return wide

    def recast_part(part: Any) -> Any:
        if isinstance(part, torch.dtype):  # such as an out_dtype
            return dtype if part in _LOW_BITS else part
        return with_tensors(convert, part) if tensors_in(part) else part

    return tuple(map(recast_part, thing)) if isinstance(thing, tuple) else recast_part(thing)


def recast_functions(
    function: Any, dtype: torch.dtype, device: torch.device, *, fill: bool = False
) -> Iterator[AnyFunction]:
    """Yield the function, and then a copy in which the weights that it holds are widened."""
    yield function
    held = [x for x in tensors_in(function) if is_real(x) and x.element_size() < dtype.itemsize]
    if 0 < sum(x.nbytes for x in held if is_dense(x)) <= _MEMORY_SHARE * memory_limit(device):
        yield recast(function, dtype, fill=fill)


def widened(
    function: AnyFunction, example: Example, narrow: Survey, wanted: bool
) -> tuple[AnyFunction, Example] | None:
    """Return the function and example in fp32, or None if nothing is in 16 bits.

    Raises Unsupported, with the reason, if the function does not take fp32.
    """
    if not _coarse(narrow) and not _LOW_BITS.keys() & example.floats:
        return None
    if not wanted:
        raise Unsupported("widen_args is off")
    args = recast(example.args, torch.float32, fill=True)
    wide = replace(example, args=args, reference=None, variants={})
    function, variants = _taking(function, wide, narrow), {}
    for name, variant in example.variants.items():
        try:
            variants[name] = _taking(variant, wide, narrow)
        except Unsupported:
            variants[name] = _decline
    return function, replace(wide, variants=variants)


def _taking(function: AnyFunction, wide: Example, narrow: Survey) -> AnyFunction:
    """Return the form of the function that computes the same thing from the widened example."""
    reason = None
    for candidate in recast_functions(function, torch.float32, wide.device, fill=True):
        try:
            reason = _why_unlike(narrow, survey(candidate, Arguments(wide)))
        except (KernelError, UsageError, NotImplementedError) as error:
            reason = f"given fp32, {describe(error)}"
        if not reason:
            return candidate
    raise Unsupported(reason)


def _decline(*_: Any) -> None:
    raise Unsupported("a variant does not take fp32")


def _coarse(function: Survey) -> int:
    return sum(part.stored in _LOW_BITS for part in function.results.parts)


def _why_unlike(narrow: Survey, wide: Survey) -> str | None:
    if _coarse(wide) and _coarse(wide) == _coarse(narrow):
        return "given fp32, the function still rounds its outputs to 16 bits"
    if narrow.on_example.shape != wide.on_example.shape:
        return "given fp32, the function gives outputs of another shape"
    # A kernel that never looks at dtypes reads fp32 as 16-bit noise, and leaves memory unwritten.
    for part in narrow.results.parts:
        a, b = (side.on_example[:, part.columns].double() for side in (narrow, wide))
        if part.width and part.stored.is_floating_point:
            size = float(a.nan_to_num(0, 0, 0).abs().mean())
            if torch.isclose(b, a, rtol=0.25, atol=size / 4, equal_nan=True).double().mean() < 0.6:
                return "given fp32, the function gives quite other values"
    return None
