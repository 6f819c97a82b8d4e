"""Running the wide sweep, within limits that a slow or greedy kernel cannot overrun."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from operator import itemgetter

import psutil
import torch

from samebits._bench.adapters.caller import ALTERED
from samebits._bench.checks.series import Round, Series, Trial
from samebits._bench.harness.subject import OutOfTime, Subject
from samebits._bench.harness.targets import Target
from samebits._bench.harness.verdicts import CheckTally, SweepStep
from samebits._bench.ops.sequences import SequenceOp
from samebits._core import cuda
from samebits._core.errors import KernelError, RankLost, describe
from samebits._core.records.environment import memory_limit

_SECONDS, _SEQUENCE_SECONDS = 60, 100
_JUDGED = ("batch", "cache")  # whose largest calls are also set against fp64
# The checks in which engines' kernels most often switch. The rest get an eighth of their work.
_SWITCHING, _MINOR_SHARE = ("batch", "cache", "chunk", "chain", "tree", "page"), 8


def allowance(target: Target) -> float:
    if target.sweep.wide_seconds is not None:
        return target.sweep.wide_seconds
    return _SEQUENCE_SECONDS if isinstance(target.subject.op, SequenceOp) else _SECONDS


def run_wide(
    tallies: Sequence[CheckTally], targets: Sequence[Target], seconds: float
) -> Iterator[str]:
    """Yields progress. A check that differs needs no more."""
    steps = _in_order(tallies, targets)
    deadline, pace = time.monotonic() + seconds, _Pace()
    with _memory_capped(targets[0].subject.op.device) as room:
        for number, (tally, step, trial) in enumerate(steps, start=1):
            if tally.total.differing:
                continue
            yield f"wide sweep {number}/{len(steps)}"
            subject, start = step.target.subject, time.monotonic()
            work, held = _demands(subject, trial, subject.has_baseline("sensitive", trial.base))
            if held > room:
                tally.cut(step, trial, "memory")
            elif start + pace.seconds(step, work) >= deadline:
                tally.cut(step, trial, "time")
            else:
                subject.deadline = deadline
                if _attempt(tally, step, trial):
                    pace.note(step, work, time.monotonic() - start)
                tally.find_witness(seconds / 4)
                subject.deadline = math.inf


def _in_order(
    tallies: Sequence[CheckTally], targets: Sequence[Target]
) -> list[tuple[CheckTally, SweepStep, Trial]]:
    """The series climb side by side, each by the work that it has had.

    A slow kernel then loses the top of every series, and not the whole of the last few.
    """
    queue = [
        (spent, (tally, step, trial))
        for target, tally in product(targets, tallies)
        for series in target.series(tally.check, wide=True)
        for sharp in _kinds(target, series, tally.check)
        for spent, step, trial in _climb(target, series, sharp, tally.check)
    ]
    return [each for _, each in sorted(queue, key=itemgetter(0))]


def _kinds(target: Target, series: Series, check: str) -> tuple[bool, ...]:
    """Where few tokens are compared, each set of inputs misses flaws that the other shows."""
    if not target.subject.op.sharp:
        return (False,)
    return (True, False) if series.round <= Round.BANDS and check != "process" else (True,)


def _climb(
    target: Target, series: Series, sharp: bool, check: str
) -> Iterator[tuple[int, SweepStep, Trial]]:
    """Each step with the work up to it, which counts for more in a series that matters less."""
    subject, spent, base = target.subject, 0, None
    weight = _MINOR_SHARE ** ((check not in _SWITCHING) + (series.round == Round.REPEATS))
    for size in series.sizes:
        trial = series.trial(size).sharpened(sharp)
        if trial.other.first_batch and not (trial.other.process or subject.unused):
            return  # the kernel cannot start afresh
        spent, base = spent + weight * _demands(subject, trial, trial.base == base)[0], trial.base
        yield spent, SweepStep(target, series, size), trial


def _demands(subject: Subject, trial: Trial, has_base: bool) -> tuple[int, int]:
    before = [] if has_base else [trial.base]
    before += [trial.other.first_call] if trial.other.first_batch else []
    each = [subject.op.demands(schedule) for schedule in (*[trial.other] * trial.times, *before)]
    return sum(work for work, _ in each), max(held for _, held in each)


def _attempt(tally: CheckTally, step: SweepStep, trial: Trial) -> bool:
    """Whether it ran. Whatever a kernel raises at a size that nobody asked for, it declines."""
    target, series = step.target, step.series
    try:
        if target.refusal:
            tally.decline(step, target.refusal)
            return False
        differed = tally.attempt(step, trial, "sensitive")
        largest = series.round == Round.EDGES and step.size == series.sizes[-1]
        judged = largest and tally.check in _JUDGED and trial.base.sharp == target.subject.op.sharp
        if not target.added and (differed or judged):
            tally.attempt(step, trial.sharpened(False), "realistic")
        return True
    except OutOfTime:
        tally.cut(step, trial, "time")
    except RankLost:
        raise
    except (NotImplementedError, KernelError) as error:
        if ALTERED in str(error) or (target.subject.op.device.type == "cuda" and cuda.is_broken()):
            raise
        tally.decline(step, describe(error))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "alloc" not in str(error):
            raise
        tally.cut(step, trial, "memory")
    return False


class _Pace:
    """Foretells a trial's time, since a call cannot be stopped once it has begun."""

    def __init__(self) -> None:
        # Seconds for each unit of work.
        self._of_series: dict[int, float] = {}
        self._of_target: dict[Target, tuple[int, float]] = {}  # in its largest trial
        self._of_small_calls: dict[str, float] = {}  # by op

    def seconds(self, step: SweepStep, work: int) -> float:
        target, op = step.target, step.target.subject.op
        if target.added and target not in self._of_target:
            return op.demands(target.first_schedule)[0] * self._of_small_calls.get(op.name, 0.0)
        _, overall = self._of_target.get(target, (0, 0.0))
        return work * self._of_series.get(id(step.series), overall)

    def note(self, step: SweepStep, work: int, seconds: float) -> None:
        target, name, pace = step.target, step.target.subject.op.name, seconds / work
        # A first trial also draws inputs or compiles, which larger ones will not do again.
        known = id(step.series) in self._of_series
        self._of_series[id(step.series)] = pace if known or step.size > 256 else 0.0
        largest, _ = self._of_target.setdefault(target, (0, 0.0))
        if known and work > largest:
            self._of_target[target] = work, pace
        if step.size <= 16 and not target.added:
            self._of_small_calls[name] = min(pace, self._of_small_calls.get(name, pace))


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
