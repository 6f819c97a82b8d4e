"""Finds the changes in one case's bits, accuracy and drift. See docs/reference/gate.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Literal

from samebits._core.records.record import Record, broken_claims, failed, faults, with_verdict
from samebits._gate.baseline import Baseline, bits_comparable, hardware
from samebits._gate.cover import narrowing

Kind = Literal["regression", "failing", "digest", "note", "improvement"]
Excuse = Literal["control", "hardware", "unsteady"]

DRIFT_GROWTH = 2  # 16-bit logits move in whole ULPs, so a doubling is the smallest step
_UNSTEADY = frozenset({"rerun", "process"})  # a kernel that differs in these never repeats its bits
_EVIDENCE = ("text", "tokens", "logprobs")  # what a server's replies hold, weakest first


class Topic(IntEnum):
    """What happened to a case, worst first."""

    WRONG = auto()
    CRASH = auto()
    FAULT = auto()
    BROKEN_CLAIM = auto()
    BEGAN_TO_DIFFER = auto()
    VANISHED = auto()
    SKIPPED = auto()
    CHECKS_LOST = auto()
    CHECK_NARROWED = auto()
    WEAKER_EVIDENCE = auto()
    DRIFT = auto()
    SPEED = auto()
    OTHER_BITS = auto()
    FIRST_CHECKED = auto()
    DRIFT_LOST = auto()
    OTHER_INPUTS = auto()
    RUNS_AGAIN = auto()
    SAME_AGAIN = auto()
    NEW = auto()


@dataclass(frozen=True)
class Change:
    kind: Kind
    topic: Topic
    old: Record | None
    record: Record  # the new one, unless the case vanished
    checks: Sequence[str] = ()  # that show it
    times: Sequence[tuple[str, float, float]] = ()  # a timing's label, and its old and new seconds
    excuse: Excuse | None = None  # why a regression is only a note


def case_changes(baseline: Baseline | None, new: Record | None) -> Iterator[Change]:
    """Yield all that changed but speed. A new case has no `baseline`, a vanished one no `new`."""
    last, measured = baseline or (None, None)
    if new is None:
        if last and last.status != "skipped":
            yield Change("regression", Topic.VANISHED, last, last)
    elif new.status == "skipped":
        if last and last.status != "skipped":
            change = Change("regression", Topic.SKIPPED, last, new)
            yield _excused(change, None if hardware(last) == hardware(new) else "hardware")
    elif new.status == "error":
        known = last and last.status == "error" and bits_comparable(last, new)
        yield Change("failing" if known else "regression", Topic.CRASH, last, new)
    else:
        comparable = measured if measured and bits_comparable(measured, new) else None
        yield from _failures(comparable, new)
        # A new method starts a new baseline, since it has other inputs and trials.
        if last and measured and measured.method.bits == new.method.bits:
            for change in _bit_changes(last if last.status == "ok" else measured, measured, new):
                yield _excused(change, _excuse(measured, new))
        if (last is None or last.status != "ok") and not failed(new):
            yield Change("improvement", Topic.RUNS_AGAIN if last else Topic.NEW, last, new)


def _excuse(old: Record, new: Record) -> Excuse | None:
    """Return why a change in these bits says nothing about a change in the code."""
    if new.control:
        return "control"
    if hardware(old) != hardware(new):
        return "hardware"
    return "unsteady" if _UNSTEADY.intersection(with_verdict(old, "differs")) else None


def _excused(change: Change, excuse: Excuse | None) -> Change:
    return replace(change, kind="note", excuse=excuse) if excuse else change


def _failures(old: Record | None, new: Record) -> Iterator[Change]:
    """Yield wrong answers, faults and broken claims, which fail even without a baseline."""
    was_wrong = old is not None and old.accurate is False
    if new.accurate is False:
        yield Change("failing" if was_wrong else "regression", Topic.WRONG, old, new)
    elif new.accurate and was_wrong:
        yield Change("improvement", Topic.WRONG, old, new)

    earlier = faults(old) if old else []
    for name in faults(new):
        yield Change("failing" if name in earlier else "regression", Topic.FAULT, old, new, [name])
    cleared = ("identical", "rounding")
    if mended := [n for n in earlier if n in new.checks and new.checks[n].diagnosis in cleared]:
        yield Change("improvement", Topic.FAULT, old, new, mended)

    broken = broken_claims(new)
    still = [name for name in broken if old and name in broken_claims(old)]
    for name in broken:
        if name not in still:
            change = Change("regression", Topic.BROKEN_CLAIM, old, new, [name])
            yield _excused(change, "control" if new.control else None)
    if still:
        yield Change("failing", Topic.BROKEN_CLAIM, old, new, still)


def _bit_changes(last: Record, measured: Record, new: Record) -> Iterator[Change]:
    same_checks = last.checks == new.checks  # as on most nights
    if not same_checks or last.server:
        yield from _verdicts(measured, new)
        yield from _cover(last, new)
    if not new.server:  # its drift depends on the order in which requests happened to arrive
        yield from _drift(measured, new)
    yield from _digests(measured, new, same_checks)


def _verdicts(old: Record, new: Record) -> Iterator[Change]:
    first, mended = [], []
    for name, result in new.checks.items():
        was = old.checks[name].verdict if name in old.checks else "skipped"
        if result.verdict == "differs" and name not in new.claims:
            if was == "same":
                yield Change("regression", Topic.BEGAN_TO_DIFFER, old, new, [name])
            elif was == "skipped":
                first.append(name)
        elif (was, result.verdict) == ("differs", "same") and not narrowing(
            name, old.checks[name], result
        ):
            mended.append(name)
    if first:
        yield Change("note", Topic.FIRST_CHECKED, old, new, first)
    if mended:
        yield Change("improvement", Topic.SAME_AGAIN, old, new, mended)


def _cover(old: Record, new: Record) -> Iterator[Change]:
    """Yield the checks that used to be `same`, and are now left out or try much less."""
    tried = {name: result for name, result in new.checks.items() if result.verdict != "skipped"}
    if lost := [name for name in with_verdict(old, "same") if name not in tried]:
        yield Change("regression", Topic.CHECKS_LOST, old, new, lost)
    for name, result in tried.items():
        if name in old.checks and narrowing(name, old.checks[name], result):
            yield Change("regression", Topic.CHECK_NARROWED, old, new, [name])
    if old.server and new.server:
        before, after = (_EVIDENCE.index(server.evidence) for server in (old.server, new.server))
        if after < before:
            yield Change("regression", Topic.WEAKER_EVIDENCE, old, new)


def _drift(old: Record, new: Record) -> Iterator[Change]:
    before, after = old.max_logit_drift, new.max_logit_drift
    if before is None:
        return
    if after is None:
        yield Change("note", Topic.DRIFT_LOST, old, new)
    elif max(before, after) > DRIFT_GROWTH * min(before, after):
        yield Change("regression" if after > before else "improvement", Topic.DRIFT, old, new)


def _digests(old: Record, new: Record, same_checks: bool) -> Iterator[Change]:
    if _differ(old.input_digest, new.input_digest):
        yield Change("note", Topic.OTHER_INPUTS, old, new)
    elif _differ(old.output_digest, new.output_digest):
        yield Change("digest", Topic.OTHER_BITS, old, new)
    elif not same_checks and old.sweep == new.sweep:
        # The output digest covers a few small calls. The checks' digests cover every trial.
        names = [
            name
            for name, after in new.checks.items()
            if (before := old.checks.get(name))
            and before.digest != after.digest
            and (before.digest and after.digest)
            and (before.verdict, before.sizes) == (after.verdict, after.sizes)
            and (before.declined, before.cut) == (after.declined, after.cut)
        ]
        if names:
            yield Change("digest", Topic.OTHER_BITS, old, new, names)


def _differ(before: str | None, after: str | None) -> bool:
    return before != after and bool(before and after)
