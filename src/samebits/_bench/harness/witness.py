"""Narrowing a trial that differed down to the smallest one that does."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from torch import Tensor

from samebits._bench.harness.steps import Step
from samebits._bench.harness.subject import OutOfTime, Subject
from samebits._bench.ops.outputs import shared_rows
from samebits._bench.ops.series import Trial
from samebits._core.bits import first_difference, same_bits
from samebits._core.records.record import Witness
from samebits._core.suites.schedule import Inputs
from samebits._core.suites.shapes import shape_text

_SCAN = 6  # a gap this narrow is searched size by size, so that nothing in it is missed


@dataclass(frozen=True)
class Mismatch:
    """The first element in which a trial's two sides differed."""

    trial: Trial
    inputs: Inputs
    key: Hashable
    column: int
    values: tuple[str, str]


def locate(trial: Trial, inputs: Inputs, keys: list[Hashable], a: Tensor, b: Tensor) -> Mismatch:
    row, column = first_difference(a, b)
    values = repr(a[row, column].item()), repr(b[row, column].item())
    return Mismatch(trial, inputs, keys[row], column, values)


def shrink(subject: Subject, step: Step, mismatch: Mismatch) -> Mismatch:
    """Bisect between the first size that differed and the last that did not."""

    def attempt(trial: Trial) -> Mismatch | None:
        trial = trial.sharpened(step.trial.base.sharp)
        with suppress(NotImplementedError, OutOfTime):
            base = subject.baseline(step.inputs, trial.base)
            for _ in range(trial.times):
                keys, a, b = shared_rows(base, subject.outputs(step.inputs, trial.other))
                if not same_bits(a, b):
                    return locate(trial, step.inputs, keys, a, b)
        return None

    series, size = step.series, step.size
    agrees = max((swept for swept in series.sizes if swept < size), default=series.least - 1)
    while size - agrees > 1:
        # The very smallest is tried first, since a kernel that varies mostly varies everywhere.
        step_up = size - agrees <= _SCAN or agrees < series.least
        probe = agrees + 1 if step_up else (agrees + size) // 2
        if smaller := attempt(series.trial(probe)):
            size, mismatch = probe, smaller
        else:
            agrees = probe
    mismatch = (series.adjacent and attempt(series.adjacent(size))) or mismatch
    other = mismatch.trial.other
    if other == mismatch.trial.base or other.process or other.first_batch:
        return mismatch
    # A kernel that varies from run to run differs in any trial, but not because of what it changes.
    return attempt(Trial(other, other)) or mismatch


def witness_of(subject: Subject, mismatch: Mismatch, target: str | None = None) -> Witness:
    op, spec, trial = subject.op, subject.kernel.spec, mismatch.trial
    shape = shape_text(op.name, op.shape, replayable=True)
    return Witness(
        inputs=mismatch.inputs,
        base=msgspec.to_builtins(op.explicit(trial.base)),
        other=msgspec.to_builtins(op.explicit(trial.other)),
        values=mismatch.values,
        case=spec and f"{op.name}/{spec}/{op.dtype_name}/{shape}",
        target=target,
        **op.describe(mismatch.key, mismatch.column, trial.other),
    )
