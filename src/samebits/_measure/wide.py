"""Running the wide sweep, within limits that a slow or greedy kernel cannot overrun."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

from samebits._base import cuda
from samebits._base.errors import KernelError, describe
from samebits._checks.series import Round, Trial
from samebits._kernels.caller import ALTERED
from samebits._measure.subject import OutOfTime, Subject
from samebits._measure.targets import Target
from samebits._measure.verdicts import Step, Tally
from samebits._ops.sequences import SequenceOp
from samebits._records.environment import memory_limit

_SECONDS, _SEQUENCE_SECONDS = 60, 100
_JUDGED = ("batch", "cache")  # whose largest calls are also set against fp64


def allowance(target: Target) -> float:
    if target.sweep.wide_seconds is not None:
        return target.sweep.wide_seconds
    return _SEQUENCE_SECONDS if isinstance(target.subject.op, SequenceOp) else _SECONDS


def run_wide(tallies: Sequence[Tally], targets: Sequence[Target], seconds: float) -> Iterator[str]:
    """Round by round, and cheapest first. A check that differs needs no more. Yields progress."""
    steps = [
        (tally, Step(target, series, size), series.trial(size).sharpened(target.subject.op.sharp))
        for target in targets
        for tally in tallies
        for series in target.series(tally.check, wide=True)
        for size in series.sizes
    ]
    steps = [each for each in steps if _possible(each[1].target.subject, each[2])]
    steps.sort(key=lambda each: (each[1].series.round, _demands(each[1].target.subject, each[2])))
    deadline, pace = time.monotonic() + seconds, _Pace()
    with _memory_capped(targets[0].subject.op.device) as room:
        for number, (tally, step, trial) in enumerate(steps, start=1):
            if tally.total.differing:
                continue
            yield f"wide sweep {number}/{len(steps)}"
            subject, start = step.target.subject, time.monotonic()
            work, held = _demands(subject, trial)
            if held > room:
                tally.lose(step, cut=f"for memory {trial.change}")
            elif start + pace.seconds(step, work) >= deadline:
                tally.lose(step, cut=f"for time {trial.change}")
            else:
                subject.deadline = deadline
                if _attempt(tally, step, trial):
                    pace.note(step, work, time.monotonic() - start)
                tally.find_witness(seconds / 4)
                subject.deadline = math.inf


def _possible(subject: Subject, trial: Trial) -> bool:
    return not trial.other.first_batch or trial.other.process or subject.unused is not None


def _demands(subject: Subject, trial: Trial) -> tuple[int, int]:
    work, held = subject.op.demands(trial.other)
    before = [] if subject.baselines.get(("sensitive", trial.base)) else [trial.base]
    before += [trial.other.first_call] if trial.other.first_batch else []
    others = [subject.op.demands(schedule) for schedule in before]
    if trial.base.step == 1 and trial.base.tokens > 64:  # a long decode that a series shares
        others = []
    return work * trial.times + sum(w for w, _ in others), max([held, *(h for _, h in others)])


def _attempt(tally: Tally, step: Step, trial: Trial) -> bool:
    """Whether it ran. Whatever a kernel raises at a size that nobody asked for, it declines."""
    target, series = step.target, step.series
    try:
        if target.refusal:
            tally.lose(step, declined=target.refusal)
            return False
        differed = tally.attempt(step, trial, "sensitive")
        largest = series.round == Round.EDGES and step.size == series.sizes[-1]
        if not target.added and (differed or (largest and tally.check in _JUDGED)):
            tally.attempt(step, trial.sharpened(False), "realistic")
        return True
    except OutOfTime:
        tally.lose(step, cut=f"for time {trial.change}")
    except (NotImplementedError, KernelError) as error:
        if ALTERED in str(error) or (target.subject.op.device.type == "cuda" and cuda.is_broken()):
            raise
        tally.lose(step, declined=describe(error))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "alloc" not in str(error):
            raise
        tally.lose(step, cut=f"for memory {trial.change}")
    return False


class _Pace:
    """Foretells a trial's time, since a call cannot be stopped once it has begun."""

    def __init__(self) -> None:
        self._of_series: dict[int, float] = {}
        self._of_target: dict[Target, tuple[int, float]] = {}

    def seconds(self, step: Step, work: int) -> float:
        _, overall = self._of_target.get(step.target, (0, 0.0))
        return work * self._of_series.get(id(step.series), overall)

    def note(self, step: Step, work: int, seconds: float) -> None:
        # A first trial also draws inputs or compiles, which larger ones will not do again.
        known = id(step.series) in self._of_series
        self._of_series[id(step.series)] = seconds / work if known or step.size > 256 else 0.0
        if known and work > self._of_target.get(step.target, (0, 0.0))[0]:
            self._of_target[step.target] = work, seconds / work


@contextmanager
def _memory_capped(device: torch.device) -> Iterator[int]:
    """Yields the bytes that a trial may take. Past them, an allocation fails, as on a GPU.

    Linux would otherwise grant what a kernel asks for, and then kill the process.
    """
    room = memory_limit(device) // 2
    if device.type != "cpu" or sys.platform != "linux":
        yield room
        return
    import resource

    room = min(room, psutil.virtual_memory().available // 2)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + room
    if before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield room
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
