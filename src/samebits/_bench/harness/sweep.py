"""Running a case's steps: its checks, its accuracy, and the drift of its own outputs.

One rule holds at every size and shape. NotImplementedError declines a trial, and any other
exception fails the case. `Subject.outputs` makes the two exceptions to it.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from msgspec import structs

from samebits._bench.checks import why_skipped
from samebits._bench.harness.accuracy import AccuracyJudge, accuracy_fields
from samebits._bench.harness.drift import largest_change, logit_change
from samebits._bench.harness.steps import Step, accuracy_steps, basic_steps, wide_steps
from samebits._bench.harness.subject import OutOfTime, Subject
from samebits._bench.harness.verdicts import CheckTally
from samebits._bench.harness.witness import locate, shrink, witness_of
from samebits._bench.ops.base import Target
from samebits._bench.ops.outputs import shared_rows
from samebits._bench.ops.series import Tier, Trial
from samebits._core.bits import Difference, digest
from samebits._core.errors import KernelError, NotEmulated, describe
from samebits._core.records.cause import Cause, Kind, cause_of
from samebits._core.records.environment import memory_limit
from samebits._core.records.record import WIDENED, CheckResult
from samebits._core.suites.case import Sweep
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import INPUTS

_TELL_EVERY = 0.5  # seconds
_ACCURACY = "accuracy"  # the last stage, whose steps are judged and not compared


@dataclass(frozen=True)
class Limit:
    """A limit is a time at which trials are cut, with the cause that is then recorded."""

    deadline: float
    cause: Cause

    def share(self, share: float) -> "Limit":
        """Return a limit at this share of the remaining time. The safety limit is not divided."""
        if self.cause.kind == Kind.SAFETY_LIMIT:
            return self
        now = time.monotonic()
        return replace(self, deadline=now + (self.deadline - now) * share)


class Sweeper:
    """A sweeper runs one case. Make it before the kernel's first call, and call `run` once."""

    def __init__(self, subject: Subject, sweep: Sweep, on_stage: Callable[[str], None]) -> None:
        op, kernel = subject.op, subject.kernel
        self._on_stage, self._sweep = on_stage, op.fitted(sweep)
        self._main = Target(op, kernel, self._sweep, tiers=op.tiers)
        self._subjects = {self._main: subject}
        for target in op.further_targets(kernel, self._sweep):
            fresh = subject.fresh_kernel if target.kernel.function is kernel.function else None
            self._subjects[target] = Subject(target.op, target.kernel, subject.child, fresh)
        self._judges = {target: AccuracyJudge(target) for target in self._subjects}
        self._drifts: list[float] = []  # if the op gives logits
        self._realistic: set[tuple[str, Target, Trial]] = set()  # the realistic trials so far
        self._room = math.inf
        self.cuts: set[Cause] = set()  # the limits that have cut a trial

    def run(self, checks: tuple[str, ...], limit: Limit) -> dict[str, Any]:
        """Return a record's fields. Every check gets its basic sweep before any gets the wide."""
        op, kernel, sweep = self._main.op, self._main.kernel, self._sweep
        fields = {
            "input_digest": digest(part for inputs in INPUTS for part in op.sample(inputs)),
            "output_digest": self._output_digest(),
        }
        obstacles = {check: why_skipped(check, kernel, op.device) for check in checks}
        if kernel.example and len(checks) == len(checks_of(op.name)):
            # Unless they are named, a function has these checks only if it has a sequence.
            checks = tuple(x for x in checks if not (obstacles[x] and CHECKS[x].needs == "tokens"))
        tallies = [CheckTally(check) for check in checks if not obstacles[check]]
        child = self._subjects[self._main].child
        if child and any(tally.check == "process" for tally in tallies):
            child.launch(wide=sweep.is_wide)  # they import torch while the first checks run
        for number, tally in enumerate(tallies):
            self._on_stage(tally.check)
            share = limit.share(1 / (len(tallies) - number + 1))
            self._run_steps(tally, basic_steps(tally.check, self._subjects), share)

        wide_limit = limit.share(3 / 4)
        if (seconds := sweep.wide_seconds) is not None:
            asked = Limit(time.monotonic() + seconds, Cause(kind=Kind.TIME_LIMIT, limit=seconds))
            wide_limit = min(asked, wide_limit, key=lambda limit: limit.deadline)
        used = {target for target in self._subjects if not target.added}
        agreeing = [tally for tally in tallies if not tally.witness]
        with _memory_capped(op.device, sweep.is_wide) as self._room:
            for number, tally in enumerate(agreeing):
                shares = [CHECKS[later.check].share for later in agreeing[number:]]
                steps = wide_steps(tally.check, self._subjects, sweep)
                self._run_steps(tally, steps, wide_limit.share(shares[0] / sum(shares)))
                used |= {step.target for step in steps}
            self._on_stage(_ACCURACY)
            # A small added shape is judged even if no check went there.
            subjects = {
                target: subject
                for target, subject in self._subjects.items()
                if target in used or sweep.wide_work is None
            }
            self._run_steps(CheckTally(_ACCURACY), accuracy_steps(checks, subjects, sweep), limit)
        for subject in self._subjects.values():
            subject.caller.check_weights()
            subject.baselines.clear()

        results = {tally.check: tally.result(op.caveats(tally.check)) for tally in tallies}
        for check, obstacle in obstacles.items():
            cause = Cause(kind=Kind.NOT_APPLICABLE, detail=obstacle)
            results.setdefault(check, CheckResult(verdict="skipped", causes=(cause,)))
        measured = {
            "checks": {check: results[check] for check in checks},
            "max_logit_drift": largest_change(self._drifts),
        }
        return fields | measured | accuracy_fields(self._judges.values())

    def _output_digest(self) -> str:
        """Digest the outputs of the op's first calls. A kernel must take at least one of them."""
        subject, digests, refusal = self._subjects[self._main], [], None
        for schedule in subject.op.signature():
            try:
                digests += [subject.baseline(inputs, schedule).digest for inputs in INPUTS]
                self._judges[self._main].judge(schedule, subject.baseline("realistic", schedule))
            except NotEmulated:
                raise
            except NotImplementedError as error:
                refusal = error
        if not digests and refusal:
            raise refusal
        return digest(digests)

    def _run_steps(self, tally: CheckTally, steps: Sequence[Step], limit: Limit) -> None:
        """Run the steps, and find a witness if any differed."""
        told = -math.inf
        with self._until(limit.deadline):
            for number, step in enumerate(steps, start=1):
                if step.wide and tally.total.differing:
                    break  # a check that differs needs no more
                if (step.wide or number > 1) and time.monotonic() - told > _TELL_EVERY:
                    self._on_stage(f"{tally.check} {number}/{len(steps)}")
                    told = time.monotonic()
                differed = self._attempt(tally, step, limit)
                if differed and step.trial.other.is_finite:  # it may be a wrong answer too
                    trial = step.trial.sharpened(False)
                    self._attempt(tally, replace(step, trial=trial, inputs="realistic"), limit)
        if tally.smallest and not tally.witness:
            # The search for a witness may overrun the caller's time limit by a sixteenth.
            with self._until(max(limit.deadline, time.monotonic() + (limit.cause.limit or 0) / 16)):
                self._find_witness(tally)

    @contextmanager
    def _until(self, deadline: float) -> Iterator[None]:
        for subject in self._subjects.values():
            subject.deadline = deadline
        yield
        for subject in self._subjects.values():
            subject.deadline = math.inf

    def _attempt(self, tally: CheckTally, step: Step, limit: Limit) -> bool:
        """Run a step, and return whether its sides differed."""
        check = tally.check
        if step.inputs == "realistic":
            if (check, step.target, step.trial) in self._realistic:
                return False
            self._realistic.add((check, step.target, step.trial))
        try:
            if step.wide and step.demands()[1] > self._room:
                raise MemoryError
            return self._judge(step) if check == _ACCURACY else self._compare(tally, step)
        except NotEmulated:
            raise
        except NotImplementedError as refusal:
            cause = Cause(kind=Kind.DECLINED, detail=describe(refusal), stage=step.target.name)
        except OutOfTime:
            self.cuts.add(cause := limit.cause)
        except KernelError as error:
            error.cause = _during(error, check, step.target)  # type: ignore[attr-defined]
            raise
        except (MemoryError, RuntimeError) as error:  # in samebits, outside the kernel
            if not (step.wide and _is_out_of_memory(error)):
                raise
            cause = Cause(kind=Kind.MEMORY)
        tally.lose(step, cause)
        return False

    def _judge(self, step: Step) -> bool:
        judge, schedule = self._judges[step.target], step.trial.base
        if schedule not in judge.schedules:
            outputs = self._subjects[step.target].outputs("realistic", schedule)
            judge.judge(schedule, outputs, wide=step.series.tier != Tier.LISTED)
        return False

    def _compare(self, tally: CheckTally, step: Step) -> bool:
        subject, judge, trial = self._subjects[step.target], self._judges[step.target], step.trial
        base, total = subject.baseline(step.inputs, trial.base), Difference()
        digests = [] if step.wide else [base.digest]
        for _ in range(trial.times):
            other = subject.outputs(step.inputs, trial.other)
            keys, a, b = shared_rows(base, other)
            total += (difference := subject.op.difference(a, b))
            if step.inputs == "realistic":
                wide = step.series.tier != Tier.LISTED
                judge.judge(trial.base, base, wide=wide)
                if difference.differing or len(keys) < len(other.keys):
                    judge.judge(trial.other, other, wide=wide)
                if step.target is self._main and subject.op.as_logits:
                    agreed = not difference.differing
                    self._drifts.append(logit_change(subject.op, a, b, agreed=agreed))
            if unlike := base.fusable ^ other.fusable if not trial.other.process else None:
                cause = Cause(kind=Kind.MAY_FUSE, detail=min(kernel for kernel, _ in unlike))
                tally.causes.setdefault(cause.kind, cause)
            if difference.differing:
                digests += [] if step.wide else [other.digest]
                if not tally.smallest or (not step.wide and step.size < tally.smallest[0].size):
                    tally.smallest = step, locate(trial, step.inputs, keys, a, b)
                break
        tally.digests += digests
        tally.add(step, total)
        return bool(total.differing)

    def _find_witness(self, tally: CheckTally) -> None:
        assert tally.smallest is not None
        step, mismatch = tally.smallest
        targets = [step.target]
        if step.target is self._main:  # rounding can hide the first size that differs
            targets += [target for target in self._subjects if target.name == WIDENED]
        shrunk = {target: shrink(self._subjects[target], step, mismatch) for target in targets}
        target = min(targets, key=lambda target: shrunk[target].trial.other.batch)
        tally.witness = witness_of(self._subjects[target], shrunk[target], target.name)


def _during(error: KernelError, check: str, target: Target) -> Cause:
    """Return the error's cause, with the check and the target in which the sweep met it."""
    cause = cause_of(error)
    stage = f"{check}, in {target.name.lstrip('-')}" if target.name else check
    return structs.replace(cause, stage=cause.stage or stage)


def _is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error)


@contextmanager
def _memory_capped(device: torch.device, wanted: bool) -> Iterator[int]:
    """Yield the bytes that a trial may take, and make larger allocations fail as on a GPU.

    Linux would otherwise grant what a kernel asks for, and then kill the process.
    """
    room = memory_limit(device) // 2
    if not wanted or device.type != "cpu" or sys.platform != "linux":
        yield room
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    if before[0] == resource.RLIM_INFINITY:
        cap = psutil.Process().memory_info().data + room
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield room
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
