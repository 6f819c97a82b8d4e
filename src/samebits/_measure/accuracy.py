"""Accuracy against fp64. A kernel that returns zeros gives the same bits every time."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from samebits._base.bits import count_nonfinite
from samebits._base.flags import FULL_PRECISION, with_flags
from samebits._checks import series_of, why_skipped
from samebits._checks.series import Trial
from samebits._measure.subject import Subject
from samebits._ops.base import Outputs
from samebits._records.record import Accuracy
from samebits._suites.case import Sweep
from samebits._suites.ops import checks_of
from samebits._suites.schedule import Schedule

# In 16 bits the last rounding dominates and honest kernels hardly differ. In fp32 the error is
# that of the sum, which depends on how long its chains are.
_MULTIPLE = 4
_FP32_MULTIPLE = 8
_BLOCK = 2**20  # fp64 elements at a time


class AccuracyJudge:
    """The worst row's relative error, for the kernel and for plain torch on the same rows."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        op = subject.op
        self.precision = subject.kernel.precision or op.dtype_name
        self.error, self.worst, self.nonfinite = 0.0, "", 0
        # Plain torch can be exact by luck on a tiny shape. No kernel is held to that.
        self.torch_error = torch.finfo(op.dtype).eps / 4
        self._schedules: set[Schedule] = set()
        self._keys: set[Any] = set()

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
                            with suppress(NotImplementedError):
                                self.judge(schedule, self.subject.outputs("realistic", schedule))

    def judge(self, schedule: Schedule, outputs: Outputs) -> None:
        if schedule in self._schedules or schedule.unseen == "nan":
            return
        self._schedules.add(schedule)
        step = max(1, _BLOCK // outputs.values.shape[1])
        for start in range(0, len(outputs.keys), step):
            keys, values = outputs.keys[start : start + step], outputs.values[start : start + step]
            with with_flags(**FULL_PRECISION):
                exact = self.subject.op.reference(keys, "fp64")
                if not self._keys.issuperset(keys):
                    self._keys.update(keys)
                    plain = self.subject.op.reference(keys, self.precision)
                    self.torch_error = max(self.torch_error, _worst_row(plain, exact))
            nonfinite, error = count_nonfinite(values), _worst_row(values, exact)
            if not self.nonfinite and (nonfinite or error > self.error or not self.worst):
                self.worst = schedule.text()
            self.error = max(self.error, error)
            self.nonfinite += nonfinite

    def result(self) -> tuple[bool, float | None, Accuracy]:
        """Whether the kernel is accurate, its error, and the details."""
        bound = self.torch_error * (_FP32_MULTIPLE if self.precision == "fp32" else _MULTIPLE)
        details = Accuracy(
            precision=self.precision,
            torch_error=self.torch_error,
            bound=bound,
            nonfinite=self.nonfinite,
            worst=self.worst,
        )
        if self.nonfinite:
            return False, None, details
        return self.error <= bound, self.error, details


def _worst_row(values: Tensor, exact: Tensor) -> float:
    """The largest ‖values − exact‖ / ‖exact‖ among the finite rows."""
    size = exact.norm(dim=1)
    # A narrow row can come out near zero by chance, which says nothing of the kernel.
    size = size.clamp_min(size.mean() / 4).clamp_min(torch.finfo(torch.float32).tiny)
    return float(((values - exact).norm(dim=1) / size).nan_to_num_(0.0, 0.0).max())
