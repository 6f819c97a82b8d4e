"""A function at higher precision: its arguments widened to fp32, and its reference in fp64."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import call
from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.example import AnyFunction, Example, tensors_at
from samebits._bench.ops.base import Expected
from samebits._bench.ops.function.arguments import Arguments
from samebits._bench.ops.function.results import Misfit, Results, Survey, survey
from samebits._bench.ops.outputs import as_columns
from samebits._bench.ops.reference import row_errors
from samebits._core import draws
from samebits._core.bits import as_numbers, is_dense, is_real
from samebits._core.errors import KernelError, Raised, Unsupported, UsageError, describe
from samebits._core.flags import FULL_PRECISION, with_flags
from samebits._core.records.environment import memory_limit

_LOW_BITS = {torch.bfloat16: 16, torch.float16: 13}
_MEMORY_SHARE = 1 / 16  # a function's own tensors are widened only if they take less than this
_WHO = "the reference"
_DECLARED_EPS = {"tf32": 2**-10, "reduced": 2**-7, "fp8": 2**-3}
# A reference may be exact whatever it is given, and an honest long sum in fp32 is not.
_FP32_STEPS = 16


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
    """Return the function, or a copy with widened weights, whichever works in fp32."""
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
    """Count the function's outputs that are in 16 bits."""
    return sum(part.stored in _LOW_BITS for part in function.results.parts)


def _why_unlike(narrow: Survey, wide: Survey) -> str | None:
    """Say why the call in fp32 cannot stand in for the call in 16 bits, if it cannot."""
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


def expected_of(example: Example, results: Results, precision: str) -> list[Expected]:
    """Return the outputs that the reference gives. It may give fewer than the function does."""
    assert example.reference is not None
    with with_flags(**FULL_PRECISION):
        exact = _in_wider(example, results, torch.float64)
        exact = exact or _in_wider(example, results, torch.float32)
        try:
            plain = _outputs(example.reference, example, results)
        except (Raised, NotImplementedError) as refusal:
            if not exact:
                raise UsageError(f"on the example, {refusal}") from refusal
            plain = exact
    expected = []
    for part, wide, narrow in zip(results.parts, exact or plain, plain, strict=False):
        if wide is None or narrow is None or not part.width:
            continue
        rounded = narrow.to(part.stored).double() if part.stored.is_floating_point else narrow
        error = float(row_errors(rounded.nan_to_num(0, 0, 0), wide.nan_to_num(0, 0, 0)).max())
        floats = [dtype for dtype in (*example.floats, part.stored) if dtype.is_floating_point]
        steps = [_DECLARED_EPS.get(precision, 0), *(torch.finfo(dtype).eps for dtype in floats)]
        step = max(steps) or 2**-23
        least = step * _FP32_STEPS if step <= 2**-23 else step / 4
        expected.append(Expected(wide, max(error, least), part.columns, part.name))
    if not expected:
        raise UsageError(f"{_WHO} gave no output")
    return expected


def _in_wider(example: Example, results: Results, dtype: torch.dtype) -> list[Tensor | None]:
    wider = replace(example, args=recast(example.args, dtype))
    for reference in recast_functions(example.reference, dtype, example.device):
        with suppress(Raised, NotImplementedError):
            return _outputs(reference, wider, results)
    return []


def _outputs(reference: AnyFunction, example: Example, results: Results) -> list[Tensor | None]:
    """Return the reference's outputs in the function's order, with None for those it lacks."""
    args = Arguments(example).as_given()
    written = tensors_at(args, {*example.mutates} & {*example.batched})
    before = {id(x): as_numbers(x).to(torch.float64, copy=True) for x in written}
    out = call(_WHO, example.device, reference, *args)
    try:
        count, tensors = len(results.returned(out, _WHO)), results.tensors(out, args, _WHO)
    except Misfit as misfit:
        raise UsageError(str(misfit)) from None
    if len(tensors) > len(results.parts):
        raise UsageError(f"{_WHO} gave {len(tensors)} outputs, not {len(results.parts)}")
    outputs: list[Tensor | None] = [None] * len(results.parts)
    for number, x in enumerate(tensors):
        place = number if number < count else number - len(tensors)  # written ones come last
        part = results.parts[place]
        shape = (example.rows, *[example.tokens] * bool(example.sequence), *part.row_shape)
        if x.shape != shape:
            raise UsageError(f"for {part.name}, {_WHO} gave shape {tuple(x.shape)}, not {shape}")
        if number < count or not as_numbers(x).double().equal(before[id(x)]):
            if not (x.is_complex() or x.is_quantized):  # so that its columns match the function's
                x = x.double() if part.stored.is_floating_point else x.to(part.dtype)
            outputs[place] = (
                as_columns(results.by_row(part.name, x, args)).to(example.device).double()
            )
    return outputs
