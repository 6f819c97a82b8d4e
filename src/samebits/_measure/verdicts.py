"""Running a check: every trial on both kinds of input, then a search for the smallest witness."""

import shlex
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from statistics import median_low

import msgspec
from torch import Tensor

from samebits._base.bits import Difference, difference, digest, first_difference, same_bits
from samebits._base.errors import describe
from samebits._checks import series_of, why_skipped
from samebits._checks.series import Series, Trial
from samebits._measure.subject import Subject, shared_rows
from samebits._ops.base import Outputs
from samebits._records.record import CheckResult, Witness
from samebits._suites.case import Sweep
from samebits._suites.schedule import INPUTS, Inputs
from samebits._suites.shapes import shape_text

# Told of every trial on realistic inputs: its two sides, and whether they agreed.
Observer = Callable[[Trial, Outputs, Outputs, bool], None]

_SCAN = 6  # a gap this narrow is searched size by size, so that nothing in it is missed


@dataclass(frozen=True)
class Mismatch:
    """The first element in which a trial's two sides differed."""

    trial: Trial
    inputs: Inputs
    key: Hashable
    column: int
    values: tuple[str, str]

    @property
    def place(self) -> str:
        return f"row {self.key}" if isinstance(self.key, int) else str(self.key)


def locate(trial: Trial, inputs: Inputs, keys: list[Hashable], a: Tensor, b: Tensor) -> Mismatch:
    row, column = first_difference(a, b)
    values = repr(a[row, column].item()), repr(b[row, column].item())
    return Mismatch(trial, inputs, keys[row], column, values)


def run_check(subject: Subject, check: str, sweep: Sweep, observe: Observer) -> CheckResult:
    if reason := why_skipped(check, subject.kernel, subject.op.device):
        return CheckResult(verdict="skipped", reason=reason)
    all_series = series_of(check, subject.op, sweep)
    total, sizes, digests = Difference(), set(), []
    tried, refusals = 0, []
    first: tuple[int, Series, Mismatch] | None = None
    differed: set[Trial] = set()
    for inputs in INPUTS:
        for series, size in ((each, size) for each in all_series for size in each.sizes):
            trial = series.trial(size)
            if inputs == "realistic" and sweep.realistic == "fewer" and trial not in differed:
                if size != median_low(series.sizes):
                    continue
                count = min(trial.base.count, trial.other.count)
                trial = replace(trial, base=trial.base.but(count=count))
            tried += 1
            try:
                base = subject.baseline(inputs, trial.base)
                for _ in range(trial.times):
                    other = subject.outputs(inputs, trial.other)
                    keys, a, b = shared_rows(base, other)
                    found = difference(a, b)
                    total += found
                    if found.differing:
                        differed.add(trial)
                        digests.append(other.digest)
                        if first is None or size < first[0]:
                            first = size, series, locate(trial, inputs, keys, a, b)
                    if inputs == "realistic":
                        observe(trial, base, other, not found.differing)
            except NotImplementedError as refusal:
                refusals.append(describe(refusal))
                continue
            sizes.add(size)
            digests.append(base.digest)
    if not total.compared:
        reason = refusals[0] if refusals else "the sweep holds no size that this check can use"
        return CheckResult(verdict="skipped", reason=reason)
    if refusals:
        reason = f"the kernel declined {len(refusals)} of {tried} trials: {refusals[0]}"
    return CheckResult(
        verdict="differs" if total.differing else "same",
        reason=reason,
        compared=total.compared,
        differing=total.differing,
        nonfinite=total.nonfinite,
        max_abs=total.max_abs,
        max_ulp=total.max_ulp,
        sizes=tuple(sorted(sizes)),
        digest=digest(digests),
        witness=first and _witness(subject, check, _shrink(subject, *first)),
    )


def _attempt(subject: Subject, trial: Trial, inputs: Inputs) -> Mismatch | None:
    try:
        base = subject.baseline(inputs, trial.base)
        for _ in range(trial.times):
            keys, a, b = shared_rows(base, subject.outputs(inputs, trial.other))
            if not same_bits(a, b):
                return locate(trial, inputs, keys, a, b)
    except NotImplementedError:
        pass
    return None


def _shrink(subject: Subject, size: int, series: Series, found: Mismatch) -> Mismatch:
    """Close the gap between the first size that differed and the last that did not."""
    agrees = max((swept for swept in series.sizes if swept < size), default=series.least - 1)
    while size - agrees > 1:
        # The very smallest is tried first, since a kernel that varies mostly varies everywhere.
        step_up = size - agrees <= _SCAN or agrees < series.least
        probe = agrees + 1 if step_up else (agrees + size) // 2
        if smaller := _attempt(subject, series.trial(probe), found.inputs):
            size, found = probe, smaller
        else:
            agrees = probe
    adjacent = series.adjacent and _attempt(subject, series.adjacent(size), found.inputs)
    return adjacent or found


def _witness(subject: Subject, check: str, found: Mismatch) -> Witness:
    op, spec, trial = subject.op, subject.kernel.spec, found.trial
    case = f"{op.name}/{spec}/{op.dtype_name}/{shape_text(op.name, op.shape, replayable=True)}"
    words = ["samebits", "replay", case, check, trial.base.text(), trial.other.text()]
    words += ["--device", op.device.type, *(["--realistic"] * (found.inputs == "realistic"))]
    return Witness(
        text=f"{found.place} changes {trial.change}",
        inputs=found.inputs,
        base=msgspec.to_builtins(trial.base),
        other=msgspec.to_builtins(trial.other),
        column=found.column,
        values=found.values,
        command=shlex.join(words) if spec else None,
    )
