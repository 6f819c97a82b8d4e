"""What the reference that came with a function gives on the example, output by output."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from samebits._bench.adapters.caller import call
from samebits._bench.adapters.example import AnyFunction, Example, tensors_at
from samebits._bench.ops.base import Expected, as_columns, as_numbers
from samebits._bench.ops.function.arguments import Arguments
from samebits._bench.ops.function.results import Misfit, Results
from samebits._bench.ops.function.widening import recast, recast_functions
from samebits._bench.ops.reference import row_errors
from samebits._core.errors import Raised, UsageError
from samebits._core.flags import FULL_PRECISION, with_flags

_WHO = "the reference"
_DECLARED_EPS = {"tf32": 2**-10, "reduced": 2**-7, "fp8": 2**-3}
# A reference may be exact whatever it is given, and an honest long sum in fp32 is not.
_FP32_STEPS = 16


def expected_of(example: Example, results: Results, precision: str) -> list[Expected]:
    """Return the outputs that the reference gives, which need not be all of the function's."""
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
    """Return them in the function's order, with None for an argument that was left unwritten."""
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
