"""From a trial that differed to the smallest one that does, and the command that replays it."""

import shlex
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec
from torch import Tensor

from samebits._bench.checks.series import Series, Trial
from samebits._bench.harness.subject import OutOfTime, Subject, shared_rows
from samebits._bench.ops.base import Op
from samebits._core.bits import first_difference, same_bits
from samebits._core.errors import KernelError, RankLost
from samebits._core.gpus import emulated_gpu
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
    part: str | None  # which of several outputs

    @property
    def place(self) -> str:
        row = f"row {self.key}" if isinstance(self.key, int) else str(self.key)
        return f"{row} of {self.part}" if self.part else row


def locate(
    op: Op, trial: Trial, inputs: Inputs, keys: list[Hashable], a: Tensor, b: Tensor
) -> Mismatch:
    row, column = first_difference(a, b)
    values = repr(a[row, column].item()), repr(b[row, column].item())
    part, column = op.part_at(column)
    return Mismatch(trial, inputs, keys[row], column, values, part)


def shrink(subject: Subject, size: int, series: Series, found: Mismatch) -> Mismatch:
    """Close the gap between the first size that differed and the last that did not."""

    def attempt(trial: Trial) -> Mismatch | None:
        trial = trial.sharpened(found.trial.base.sharp)
        try:
            base = subject.baseline(found.inputs, trial.base)
            for _ in range(trial.times):
                keys, a, b = shared_rows(base, subject.outputs(found.inputs, trial.other))
                if not same_bits(a, b):
                    return locate(subject.op, trial, found.inputs, keys, a, b)
        except (NotImplementedError, OutOfTime):
            pass
        except KernelError as error:
            if not series.round or isinstance(error, RankLost):
                raise
        return None

    agrees = max((swept for swept in series.sizes if swept < size), default=series.least - 1)
    while size - agrees > 1:
        # The very smallest is tried first, since a kernel that varies mostly varies everywhere.
        step_up = size - agrees <= _SCAN or agrees < series.least
        probe = agrees + 1 if step_up else (agrees + size) // 2
        if smaller := attempt(series.trial(probe)):
            size, found = probe, smaller
        else:
            agrees = probe
    return (series.adjacent and attempt(series.adjacent(size))) or found


def witness_of(subject: Subject, check: str, found: Mismatch, where: str | None) -> Witness:
    """`where` names the subject, if it is not the case's own."""
    op, spec, trial = subject.op, subject.kernel.spec, found.trial
    case = f"{op.name}/{spec}/{op.dtype_name}/{shape_text(op.name, op.shape, replayable=True)}"
    base, other = op.explicit(trial.base), op.explicit(trial.other)
    words = ["samebits", "replay", case, check, base.text(), other.text()]
    words += ["--device", op.device.type, *(["--realistic"] * (found.inputs == "realistic"))]
    words += ["--emulate", gpu] if (gpu := emulated_gpu()) else []
    return Witness(
        text=f"{found.place} changes {trial.change}" + (f", in {where}" if where else ""),
        inputs=found.inputs,
        base=msgspec.to_builtins(base),
        other=msgspec.to_builtins(other),
        column=found.column,
        values=found.values,
        case=case if spec else None,
        command=shlex.join(words) if spec else None,
    )
