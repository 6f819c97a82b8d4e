"""All of a case's checks, and its accuracy."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from samebits._bench.checks import why_skipped
from samebits._bench.harness.accuracy import AccuracyJudge
from samebits._bench.harness.function.reference import ReferenceJudge
from samebits._bench.harness.function.subjects import limited
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.targets import Target, targets_of
from samebits._bench.harness.verdicts import CheckTally, run_basic
from samebits._bench.harness.wide import allowance, run_wide
from samebits._bench.ops.base import Op
from samebits._bench.ops.function import FunctionOp
from samebits._bench.ops.sequences import SequenceOp, ending_at
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.bits import digest
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import CheckResult
from samebits._core.suites.case import Case
from samebits._core.suites.schedule import INPUTS, Schedule

_TELL_EVERY = 0.5  # seconds


def run_checks(
    subject: Subject, case: Case, deadline: float, on_stage: Callable[[str], None]
) -> tuple[dict[str, Any], bool]:
    """A record's fields, and whether `deadline` cut any trial.

    Every check gets its basic sweep before any gets the wide one.
    """
    op, targets = subject.op, targets_of(subject, case.sweep)
    own, basic = targets[0], [target for target in targets if target.basic]
    results: dict[str, Any] = {
        "input_digest": digest(part for inputs in INPUTS for part in op.sample(inputs)),
        "output_digest": _output_digest(subject, own.judge),
    }
    skipped = {check: why_skipped(check, subject.kernel, op.device) for check in case.checks}
    tallies = {
        check: CheckTally(check, op.untried(check)) for check in case.checks if not skipped[check]
    }
    for number, (check, tally) in enumerate(tallies.items()):
        on_stage(check)
        # Under a limit, each check gets an equal share of what is left, and so does the rest.
        share = (deadline - time.monotonic()) / (len(tallies) - number + 1)
        end = time.monotonic() + share
        for target in basic:
            _tell((f"{check} {tally.trials}" for _ in run_basic(tally, target, end)), on_stage)
        tally.find_witness(share / 4)

    on_stage("accuracy")
    for target in basic:
        target.subject.deadline = deadline
        target.judge.cover_other_checks(case.checks, target.sweep)
    seconds = min(allowance(own), (deadline - time.monotonic()) / 2)
    hurried = any("time" in tally.cuts for tally in tallies.values())
    _tell(run_wide(list(tallies.values()), targets, seconds), on_stage)
    # What the wide sweep cuts to fit its own allowance, no longer limit would bring back.
    hurried |= seconds < allowance(own) and any("time" in tally.cuts for tally in tallies.values())
    for target in targets[1:]:
        target.subject.caller.check_weights()
    subject.baselines.clear()

    results["checks"] = {
        check: CheckResult(
            verdict="skipped",
            reason=reason,
            causes=(Cause(kind=Kind.NOT_APPLICABLE, detail=reason),),
        )
        if reason
        else tallies[check].result()
        for check, reason in skipped.items()
    }
    if isinstance(op, FunctionOp) and isinstance(own.judge, ReferenceJudge):
        results["checks"], notes = limited(op, results["checks"], own.judge.unjudged())
        results["reason"] = "; ".join(notes)
    results["accurate"], results["error"], results["accuracy"] = _accuracy(targets)
    return results | {"max_logit_drift": own.meter and own.meter.drift}, hurried


def _tell(stages: Iterable[str], on_stage: Callable[[str], None]) -> None:
    last = time.monotonic()
    for stage in stages:
        if time.monotonic() - last > _TELL_EVERY:
            on_stage(stage)
            last = time.monotonic()


def _accuracy(targets: list[Target]) -> tuple[Any, ...]:
    """The case's own figures, unless a part or a large call is where it is wrong."""
    judges = [
        judge for each in targets if not each.added for judge in (each.judge, each.wide_judge)
    ]
    verdicts = [judge.result() for judge in judges]
    return next((verdict for verdict in verdicts if verdict[0] is False), verdicts[0])


def _output_digest(subject: Subject, judge: AccuracyJudge) -> str:
    """Of a few schedules that no suite or choice of checks changes. Every kernel must take one."""
    digests, refusal = [], None
    for schedule in signature(subject.op):
        try:
            digests += [subject.baseline(inputs, schedule).digest for inputs in INPUTS]
            judge.judge(schedule, subject.baseline("realistic", schedule))
        except NotImplementedError as error:
            refusal = error
    if not digests and refusal:
        raise refusal
    return digest(digests)


def signature(op: Op) -> list[Schedule]:
    """A kernel's first calls in every case."""
    if isinstance(op, SequenceOp):
        context = op.shape["context"]
        return [ending_at(context, 1), ending_at(context, 5), ending_at(8, 8)]
    if isinstance(op, FunctionOp):
        return [Schedule(count=op.example.rows, batch=op.example.rows)]
    # One rank goes first, so that it alone compiles what a cache then gives to the others.
    return [Schedule(count=2, ranks=int(isinstance(op, TPMatmul))), Schedule(count=16, batch=16)]
