"""Accuracy against the reference that came with a function, for each output by itself."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.example import AnyFunction, Example, tensors_at
from samebits._bench.harness.accuracy import AccuracyJudge, multiple_for, row_errors
from samebits._bench.harness.function.widening import recast, recast_functions
from samebits._bench.ops.base import Outputs, rows_of
from samebits._bench.ops.function import FunctionOp
from samebits._bench.ops.function.arguments import Arguments, as_numbers
from samebits._bench.ops.function.calling import Raised, call
from samebits._bench.ops.function.results import Misfit, Part, as_columns, returned
from samebits._core.errors import UsageError
from samebits._core.flags import FULL_PRECISION, with_flags
from samebits._core.records.record import Accuracy
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

_WHO = "the reference"
_DECLARED_EPS = {"tf32": 2**-10, "reduced": 2**-7, "fp8": 2**-3}
# A reference may be exact whatever it is given, and an honest long sum in fp32 is not.
_FP32_STEPS = 16


@dataclass(frozen=True)
class Expected:
    part: Part
    exact: Tensor  # a row for each of the example's, in fp64
    plain_error: float  # the reference's own, in the example's dtypes


def expected_of(op: FunctionOp) -> list[Expected]:
    """For the outputs that the reference gives, which need not be all."""
    example, reference = op.example, op.example.reference
    assert reference is not None
    with with_flags(**FULL_PRECISION):
        exact = _in_wider(op, reference, torch.float64) or _in_wider(op, reference, torch.float32)
        try:
            plain = _outputs(op, reference, example)
        except (Raised, NotImplementedError) as refusal:
            if not exact:
                raise UsageError(f"on the example, {refusal}") from refusal
            plain = exact
    found = []
    for part, wide, own in zip(op.found.results.parts, exact or plain, plain, strict=False):
        if wide is not None and own is not None and part.width:
            rounded = own.to(part.stored).double() if part.stored.is_floating_point else own
            error = float(row_errors(rounded.nan_to_num(0, 0, 0), wide.nan_to_num(0, 0, 0)).max())
            found.append(Expected(part, wide, error))
    if not found:
        raise UsageError(f"{_WHO} gave no output")
    return found


def _in_wider(op: FunctionOp, reference: AnyFunction, dtype: torch.dtype) -> list[Tensor | None]:
    example = replace(op.example, args=recast(op.example.args, dtype))
    for function in recast_functions(reference, dtype, op.device):
        with suppress(Raised, NotImplementedError):
            return _outputs(op, function, example)
    return []


def _outputs(op: FunctionOp, reference: AnyFunction, example: Example) -> list[Tensor | None]:
    """In the order of the function's. None for an argument that the reference left unwritten."""
    results, args = op.found.results, Arguments(example).as_given()
    written = tensors_at(args, {*example.mutates} & {*example.batched})
    before = {id(x): as_numbers(x).to(torch.float64, copy=True) for x in written}
    out = call(reference, args, _WHO)
    try:
        count, tensors = len(returned(out, _WHO)), results.tensors(out, args, _WHO)
    except Misfit as misfit:
        raise UsageError(str(misfit)) from None
    if len(tensors) > len(results.parts):
        raise UsageError(f"{_WHO} gave {len(tensors)} outputs, not {len(results.parts)}")
    outputs: list[Tensor | None] = [None] * len(results.parts)
    for number, x in enumerate(tensors):
        place = number if number < count else number - len(tensors)  # written ones come last
        part = results.parts[place]
        shape = (example.rows, *part.row_shape)
        if x.shape != shape:
            raise UsageError(f"for {part.name}, {_WHO} gave shape {tuple(x.shape)}, not {shape}")
        if number < count or not as_numbers(x).double().equal(before[id(x)]):
            if not (x.is_complex() or x.is_quantized):  # so that its columns match the function's
                x = x.double() if part.stored.is_floating_point else x.to(part.dtype)
            outputs[place] = as_columns(x).to(op.device, torch.float64)
    return outputs


class ReferenceJudge(AccuracyJudge):
    """Realistic rows repeat the example's, so the reference is only ever given the example."""

    @property
    def _op(self) -> FunctionOp:
        assert isinstance(self.subject.op, FunctionOp)
        return self.subject.op

    @cached_property
    def _expected(self) -> list[Expected]:
        return expected_of(self._op) if self._op.example.reference else []

    @cached_property
    def _worst(self) -> dict[str, tuple[int, float, str]]:
        """By output: how many elements were wrongly not finite, the error, and the schedule."""
        return {}

    def unjudged(self) -> list[str]:
        judged = [each.part for each in self._expected]
        parts = self._op.found.results.parts
        return [part.name for part in parts if judged and part.width and part not in judged]

    def cover_other_checks(self, chosen: tuple[str, ...], sweep: Sweep) -> None:
        if self._expected:
            super().cover_other_checks(chosen, sweep)

    def judge(self, schedule: Schedule, outputs: Outputs) -> None:
        if schedule.variant or schedule in self._schedules or not self._expected:
            return
        self._schedules.add(schedule)
        distinct, own = schedule.distinct or schedule.filled, self._op.example.rows
        keys = [key % distinct % own for key in outputs.keys]
        if not (rows := self._new_rows(keys, outputs.values)):
            return
        values = rows_of(outputs.values, rows).double()
        for each in self._expected:
            got, exact = values[:, each.part.columns], each.exact[[keys[row] for row in rows]]
            # Where the reference is -inf or NaN, the function may be so too.
            alike = (got == exact) | (got.isnan() & exact.isnan())
            got, exact = got.where(~alike | got.isfinite(), 0), exact.nan_to_num(0, 0, 0)
            found = int((~got.isfinite()).sum()), float(row_errors(got, exact).max())
            known = self._worst.get(each.part.name)
            if known is None or found > known[:2]:
                self._worst[each.part.name] = *found, schedule.text()

    def result(self) -> tuple[Any, ...]:
        """That of the output which comes nearest to its bound."""
        judged = [self._of(each) for each in self._expected if each.part.name in self._worst]
        if not judged:
            return None, None, None
        error, details = max(judged, key=lambda each: (each[1].nonfinite, each[0] / each[1].bound))
        if details.nonfinite:
            return False, None, details
        return error <= details.bound, error, details

    def _of(self, expected: Expected) -> tuple[float, Accuracy]:
        part = expected.part
        dtypes = [*self._op.example.floats, part.stored]
        steps = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
        step = max([*steps, _DECLARED_EPS.get(self.precision, 0)]) or 2**-23
        least = step * _FP32_STEPS if step <= 2**-23 else step / 4
        plain_error = max(expected.plain_error, least)
        nonfinite, error, schedule = self._worst[part.name]
        return error, Accuracy(
            precision=self.precision,
            torch_error=plain_error,
            bound=plain_error * multiple_for(self.precision, self.wide),
            nonfinite=nonfinite,
            worst=f"{schedule}, in {part.name}",
        )
