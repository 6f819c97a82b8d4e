"""Accuracy against fp64. A kernel that returns zeros gives the same bits every time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.checks import series_of, why_skipped
from samebits._bench.checks.series import Trial
from samebits._bench.harness.subject import OutOfTime, Subject
from samebits._bench.ops.base import Outputs, rows_of
from samebits._core.bits import as_integers, count_nonfinite
from samebits._core.flags import FULL_PRECISION, with_flags
from samebits._core.pulse import beat
from samebits._core.records.record import Accuracy
from samebits._core.suites.case import Sweep
from samebits._core.suites.dtypes import PRECISIONS
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import Schedule

# In 16 bits the last rounding dominates and honest kernels hardly differ. In fp32 the error is
# that of the sum, which depends on how long its chains are. In fp8 it is that of the operands.
_MULTIPLES = {"fp32": 8, "fp8": 2.5}
_MULTIPLE = 4
_WIDE_SLACK = 4  # sums grow longer in the wide sweep than a kernel may have been written for
_WIDE_ROWS = 32
_FP8_GAIN = 1 / 16  # half of fp8's step. Rounding has no direction, so it stays far below this.
_BLOCK = 2**20  # fp64 elements at a time


class AccuracyJudge:
    """The worst row's relative error, for the kernel and for plain torch on the same rows."""

    def __init__(
        self,
        subject: Subject,
        where: str | None = None,
        dtype: torch.dtype | None = None,
        *,
        wide: bool = False,
    ) -> None:
        self.subject, self.where, self.wide = subject, where, wide
        self.precision = _lowest_precision(subject.kernel) or subject.op.dtype_name
        self.error, self.worst, self.nonfinite = 0.0, "", 0
        # Plain torch can be exact by luck on a tiny shape. No kernel is held to that.
        self.torch_error = torch.finfo(dtype or subject.op.dtype).eps / 4
        self._along = self._exact = 0.0  # Σ out·exact and Σ exact², each row scaled to length 1
        self._elements = 0
        self._schedules: set[Schedule] = set()
        self._judged: dict[Any, bytes] = {}

    def observe(self, trial: Trial, base: Outputs, other: Outputs, agreed: bool) -> None:
        self.judge(trial.base, base)
        if not agreed or not set(other.keys) <= set(base.keys):
            self.judge(trial.other, other)

    def cover_other_checks(self, chosen: tuple[str, ...], sweep: Sweep) -> None:
        """Sample the schedules of checks that were not chosen, so that no path goes unjudged."""
        op, kernel = self.subject.op, self.subject.kernel
        for check in checks_of(op.name):
            if check in (*chosen, "poison", "process") or why_skipped(check, kernel, op.device):
                continue
            for series in series_of(check, op, sweep):
                sizes = series.sizes
                for size in dict.fromkeys(sizes[:1] + sizes[len(sizes) // 2 :][:1] + sizes[-1:]):
                    trial = series.trial(size)
                    for schedule in (trial.base, trial.other):
                        if schedule not in self._schedules:
                            with suppress(NotImplementedError, OutOfTime):
                                self.judge(schedule, self.subject.outputs("realistic", schedule))

    def judge(self, schedule: Schedule, outputs: Outputs) -> None:
        if schedule in self._schedules or schedule.unseen == "nan":
            return
        self._schedules.add(schedule)
        keys = (
            [key % schedule.distinct for key in outputs.keys] if schedule.distinct else outputs.keys
        )
        rows = self._new_rows(keys, outputs.values)
        step = max(1, _BLOCK // outputs.values.shape[1])
        for start in range(0, len(rows), step):
            beat()
            block = rows[start : start + step]
            values = rows_of(outputs.values, block)
            exact, plain_error = self._reference([keys[row] for row in block])
            self.torch_error = max(self.torch_error, plain_error)
            nonfinite, error = count_nonfinite(values), float(row_errors(values, exact).max())
            if not self.nonfinite and (nonfinite or error > self.error or not self.worst):
                self.worst = schedule.text() + (f", in {self.where}" if self.where else "")
            self.error = max(self.error, error)
            self.nonfinite += nonfinite
            if self.precision == "fp8":
                weights = exact.norm(dim=1).square().clamp_min(1e-60).reciprocal()
                self._along += float((values * exact).sum(1) @ weights)
                self._exact += float(exact.square().sum(1) @ weights)
                self._elements += exact.numel()

    def _new_rows(self, keys: Sequence[Any], values: Tensor) -> list[int]:
        """Those whose bits have not been judged yet. The wide sweep samples its large calls."""
        rows = list(range(len(keys)))
        if self.wide:
            rows = rows[:: -max(1, len(rows) // _WIDE_ROWS)]
        bits = as_integers(values if not self.wide else rows_of(values, rows)).cpu().numpy()
        new = []
        for row, own in zip(rows, bits, strict=True):
            if self._judged.get(keys[row]) != (text := own.tobytes()):
                self._judged[keys[row]] = text
                new.append(row)
        return new

    def _reference(self, keys: Sequence[Any]) -> tuple[Tensor, float]:
        """The exact rows, and plain torch's worst error in them. Other kernels share both."""
        op, held = self.subject.op, self.subject.op.references
        found = {key: held.get((key, self.precision)) for key in keys}
        if missing := [key for key, known in found.items() if known is None]:
            with with_flags(**FULL_PRECISION):
                exact = op.reference(missing, "fp64")
                errors = row_errors(op.reference(missing, self.precision), exact).tolist()
            for key, row, error in zip(missing, exact, errors, strict=True):
                found[key] = row, error
                held.put((key, self.precision), (row, error), row.nbytes)
        rows = [known for key in keys if (known := found[key])]
        return torch.stack([row for row, _ in rows]), max(error for _, error in rows)

    def result(self) -> tuple[bool, float | None, Accuracy]:
        """Whether the kernel is accurate, its error, and the details."""
        # fp8's noise would hide a wrong scale. Among few elements, the noise is a scale too.
        gain = self._along / self._exact if self._exact and not self.nonfinite else 1.0
        skewed = abs(gain - 1) > _FP8_GAIN + self.torch_error / max(self._elements, 1) ** 0.5
        details = Accuracy(
            precision=self.precision,
            torch_error=self.torch_error,
            bound=self.torch_error * multiple_for(self.precision, self.wide),
            nonfinite=self.nonfinite,
            worst=self.worst,
            gain=gain if skewed else None,
        )
        if self.nonfinite:
            return False, None, details
        return self.error <= details.bound and not skewed, self.error, details


def multiple_for(precision: str, wide: bool) -> float:
    return _MULTIPLES.get(precision, _MULTIPLE) * (_WIDE_SLACK if wide else 1)


def _lowest_precision(kernel: Kernel) -> str | None:
    declared = {each.precision for each in (kernel, *kernel.parts.values())}
    return next((precision for precision in reversed(PRECISIONS) if precision in declared), None)


def row_errors(values: Tensor, exact: Tensor) -> Tensor:
    """‖values − exact‖ / ‖exact‖ for each row, or 0 where that is not finite."""
    size = exact.norm(dim=1)
    # A narrow row can come out near zero by chance, which says nothing of the kernel.
    size = size.clamp_min(size.mean() / 4).clamp_min(torch.finfo(torch.float32).tiny)
    return ((values - exact).norm(dim=1) / size).nan_to_num_(0.0, 0.0)
