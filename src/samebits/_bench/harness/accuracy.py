"""Judging accuracy against a reference, since a kernel that returns zeros is invariant too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits._bench.ops.base import Expected, Target
from samebits._bench.ops.outputs import Outputs, rows_of
from samebits._bench.ops.reference import row_errors
from samebits._core.bits import as_integers, count_nonfinite
from samebits._core.pulse import beat
from samebits._core.records.record import Accuracy
from samebits._core.suites.schedule import Schedule

# The bound, as a multiple of plain torch's error. In 16 bits the last rounding dominates, and in
# fp8 that of the operands, so right kernels err alike. In fp32 the order of the sum matters more.
_MULTIPLES = {"fp32": 8, "fp8": 2.5}
_MULTIPLE = 4
_WIDE_SLACK = 4  # sums grow longer in the wide sweep than a kernel may have been written for
_WIDE_ROWS = 32  # judged in a wide call whose rows are all distinct
_FP8_GAIN = 1 / 16  # half of fp8's step. Rounding has no direction, so it stays far below this.
_BLOCK = 2**20  # fp64 elements at a time


@dataclass
class _Worst:
    """One output's worst relative error in a row, for the kernel and for plain torch."""

    plain_error: float
    error: float = 0.0
    nonfinite: int = 0
    schedule: Schedule | None = None
    along: float = 0.0  # Σ out·exact, with each exact row scaled to length 1
    rows: float = 0.0  # Σ exact², likewise
    elements: int = 0

    def add(self, values: Tensor, expected: Expected, schedule: Schedule) -> None:
        values, exact = values[:, expected.columns].double(), expected.exact
        if count_nonfinite(exact):  # there, the kernel may be -inf or NaN too
            alike = (values == exact) | (values.isnan() & exact.isnan())
            values, exact = values.where(~alike | values.isfinite(), 0), exact.nan_to_num(0, 0, 0)
        nonfinite, error = count_nonfinite(values), float(row_errors(values, exact).max())
        if not self.nonfinite and (nonfinite or error > self.error or not self.schedule):
            self.schedule = schedule
        self.plain_error = max(self.plain_error, expected.plain_error)
        self.error, self.nonfinite = max(self.error, error), self.nonfinite + nonfinite
        squares = torch.linalg.vecdot(exact, exact)
        weights = squares.clamp_min(1e-60).reciprocal()
        self.along += float(torch.linalg.vecdot(values, exact) @ weights)
        self.rows += float(squares @ weights)
        self.elements += exact.numel()

    @property
    def wrong_gain(self) -> float | None:
        """The outputs' mean scale against the exact ones, if noise cannot explain it.

        An error bound wide enough for fp8 would hide a wrong scale.
        """
        gain = self.along / self.rows if self.rows and not self.nonfinite else 1.0
        return gain if abs(gain - 1) > _FP8_GAIN + self.plain_error / self.elements**0.5 else None


class AccuracyJudge:
    """A judge compares one target's outputs on realistic inputs with the right ones."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.precision = target.kernel.precision or target.op.dtype_name
        self.schedules: set[Schedule] = set()  # the schedules judged so far
        self._worst: dict[tuple[bool, str | None], _Worst] = {}  # by `wide` and output
        self._bits: dict[Any, int] = {}  # a hash of the last row that was judged, by key

    def judge(self, schedule: Schedule, outputs: Outputs, *, wide: bool = False) -> None:
        op = self.target.op
        if schedule in self.schedules or not (schedule.is_finite and op.has_reference(schedule)):
            return
        self.schedules.add(schedule)
        distinct = schedule.distinct
        keys = [key % distinct for key in outputs.keys] if distinct else outputs.keys
        rows = self._new_rows(keys, outputs.values, sampled=wide and not distinct)
        # Plain torch can be exact by luck on a tiny shape. No kernel is held to that.
        least = torch.finfo(self.target.exactness or op.dtype).eps / 4
        step = max(1, _BLOCK // outputs.values.shape[1])
        for block in (rows[start : start + step] for start in range(0, len(rows), step)):
            beat()
            values = rows_of(outputs.values, block)
            for expected in op.expected([keys[row] for row in block], self.precision):
                worst = self._worst.setdefault((wide, expected.output), _Worst(least))
                worst.add(values, expected, schedule)

    def _new_rows(self, keys: Sequence[Any], values: Tensor, *, sampled: bool) -> list[int]:
        """Return the rows whose bits have not been judged yet."""
        bits = as_integers(values).cpu().numpy()
        rows = []
        for row in range(len(keys))[:: -max(1, len(keys) // _WIDE_ROWS) if sampled else 1]:
            if self._bits.get(keys[row]) != (row_hash := hash(bits[row].tobytes())):
                self._bits[keys[row]] = row_hash
                rows.append(row)
        return rows

    def findings(self) -> Iterable[tuple[bool, float, Accuracy]]:
        """Yield, for each output, whether it was in the wide sweep, its error and the details."""
        multiple = _MULTIPLES.get(self.precision, _MULTIPLE)
        for (wide, output), worst in self._worst.items():
            details = Accuracy(
                precision=self.precision,
                torch_error=worst.plain_error,
                bound=worst.plain_error * multiple * (_WIDE_SLACK if wide else 1),
                nonfinite=worst.nonfinite,
                schedule=worst.schedule.text() if worst.schedule else None,
                target=self.target.name,
                output=output,
                gain=worst.wrong_gain if self.precision == "fp8" else None,
            )
            yield wide, worst.error, details


def accuracy_fields(judges: Iterable[AccuracyJudge]) -> dict[str, Any]:
    """Return the figures of the first wrong answer, or else those of the case's basic sweep."""
    findings = [finding for judge in judges for finding in judge.findings()]
    for _, error, details in findings:
        if details.nonfinite or error > details.bound or details.gain is not None:
            shown = None if details.nonfinite else error
            return {"accurate": False, "error": shown, "accuracy": details}
    basic = [(error, details) for wide, error, details in findings if not (wide or details.target)]
    if not basic:
        return {}
    error, details = max(basic, key=lambda finding: finding[0] / finding[1].bound)
    return {"accurate": True, "error": error, "accuracy": details}
