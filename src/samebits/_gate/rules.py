"""What can change in one case's bits, accuracy and drift. See docs/reference/gate.md."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from samebits._core.records.record import Record, broken_claims, failed, faults, with_verdict
from samebits._core.text import figure, listing
from samebits._gate.cover import applies, narrowing, oracle
from samebits._gate.environment import hardware, other_method
from samebits._report.cover import gaps
from samebits._report.wording import accuracy_problem, left_out

Kind = Literal["regression", "digest", "failing", "note", "improvement"]
# Worst first. Each reads after a kernel's name.
Topic = Literal[
    "gives a wrong answer",
    "crashes",
    "has a fault",
    "breaks a claim",
    "began to differ",
    "vanished",
    "is now skipped",
    "is checked less",
    "drifts more",
    "got slower",
    "has other output bits",
    "changed",
    "improved",
    "got faster",
    "is new",
]
TOPICS: tuple[Topic, ...] = get_args(Topic)

DRIFT_GROWTH = 2  # 16-bit logits move in whole ULPs, so a doubling is the smallest step
_UNSTEADY = frozenset({"rerun", "process"})  # who differs in these gives other bits in every run
_EVIDENCE = ("text", "tokens", "logprobs")  # what a server's replies hold, weakest first
_ELSEWHERE = "the earlier record is from other hardware"
_REMEASURED = "the change of method could explain it"


@dataclass(frozen=True)
class Change:
    kind: Kind
    topic: Topic
    record: Record  # the new one, unless the case vanished
    text: str
    check: str | None = None  # that shows it

    @property
    def command(self) -> str | None:
        """Replays the witness."""
        result = self.record.checks.get(self.check or "")
        return result.witness.command if result and result.witness else None


class Baseline(NamedTuple):
    """What a case's next record is judged against."""

    last: Record
    measured: Record | None  # the last with status ok, holding each check's last verdict


def case_changes(old: Baseline | None, new: Record | None) -> Iterator[Change]:
    last, measured = old or (None, None)
    if new is None:
        assert last is not None
        if last.status != "skipped":
            yield Change("regression", "vanished", last, "vanished from the new run")
    elif new.status == "skipped":
        if last and last.status != "skipped":
            change = Change("regression", "is now skipped", new, f"now skipped: {new.reason}")
            yield change if hardware(last) == hardware(new) else _excused(change, _ELSEWHERE)
    elif new.status == "error":
        if last and last.status == "error":
            yield Change("failing", "crashes", new, f"still errors: {new.reason}")
        else:
            yield Change("regression", "crashes", new, f"errors: {new.reason}")
    else:
        yield from _accuracy(measured, new)
        yield from _faults(measured, new)
        yield from _claims(measured, new)
        if last and measured:
            for change in _on_bits(last if last.status == "ok" else measured, measured, new):
                why = _ungated(measured, new, change)
                yield _excused(change, why) if why and change.kind != "note" else change
        if not failed(new) and last is None:
            yield Change("improvement", "is new", new, "newly measured")
        elif not failed(new) and last and last.status != "ok":
            text = "no longer errors" if last.status == "error" else "no longer skipped"
            yield Change("improvement", "improved", new, text)


def _ungated(old: Record, new: Record, change: Change) -> str | None:
    """Why this change in the bits says nothing about a change in the code."""
    if new.control:
        return "it is a control"
    if hardware(old) != hardware(new):
        return _ELSEWHERE
    if _UNSTEADY.intersection(with_verdict(old, "differs")):
        return "it already differed between reruns"
    if other_method(old, new) and not _beyond_method(old, new, change):
        return _REMEASURED
    return None


def _beyond_method(old: Record, new: Record, change: Change) -> bool:
    """Whether the earlier method would have seen this change too."""
    if change.topic == "is checked less":
        return True
    if _differ(old.input_digest, new.input_digest):
        return False
    if _differ(old.output_digest, new.output_digest):  # so the kernel's own bits have moved
        return True
    if change.topic != "began to differ":
        return False
    result = new.checks[change.check or ""]
    sharp = result.witness and result.witness.other.get("sharp")
    # A check that differs in its basic sweep never gets to the wide one.
    return not (result.wide or sharp or _other_sweep(old, new))


def _differ(before: str | None, after: str | None) -> bool:
    return bool(before and after and before != after)


def _other_sweep(old: Record, new: Record) -> bool:
    """A release may add keys to the sweep, which older records then lack."""
    if not other_method(old, new):
        return old.sweep != new.sweep
    return any(new.sweep.get(key) != value for key, value in old.sweep.items())


def _conditions(old: Record, new: Record) -> str:
    """What else changed, to stand after a finding."""
    if other_method(old, new):
        return ", by another method"
    if _differ(old.input_digest, new.input_digest):
        return ", on other inputs"
    return ", on a different sweep" if _other_sweep(old, new) else ""


def _excused(change: Change, why: str) -> Change:
    return replace(change, kind="note", text=f"{change.text} (not gated: {why})")


def wrong_answer(record: Record) -> str:
    if not record.accuracy:
        return "wrong answer"
    return accuracy_problem(record).replace("against fp64", f"against {oracle(record)}", 1)


def _accuracy(old: Record | None, new: Record) -> Iterator[Change]:
    was = old.accurate if old else None
    if new.accurate is False:
        lead = {False: "still gives a", True: "lost its accuracy, with a", None: "gives a"}[was]
        if old and was and other_method(old, new):
            lead = "passed by samebits' other method, and by this one gives a"
        kind: Kind = "failing" if was is False else "regression"
        yield Change(kind, "gives a wrong answer", new, f"{lead} {wrong_answer(new)}")
    elif new.accurate and was is False:
        yield Change("improvement", "improved", new, "accurate again")


def _faults(old: Record | None, new: Record) -> Iterator[Change]:
    earlier = faults(old) if old else []
    for name in faults(new):
        evidence = new.checks[name].evidence or "more error than rounding explains"
        kind: Kind = "failing" if name in earlier else "regression"
        text = f"{name} is {'still' if name in earlier else 'now'} a fault: {evidence}"
        yield Change(kind, "has a fault", new, text, name)
    cleared = [n for n, r in new.checks.items() if r.diagnosis in ("identical", "rounding")]
    if mended := [name for name in earlier if name in cleared]:
        text = f"no longer has a fault in {listing(mended)}"
        yield Change("improvement", "improved", new, text, mended[0])


def _claims(old: Record | None, new: Record) -> Iterator[Change]:
    """A claim holds on any hardware, so breaking one always counts."""
    earlier = broken_claims(old) if old else []
    for name in broken_claims(new):
        if name not in earlier:
            change = _newly_differing("breaks a claim", old, new, name)
            yield _excused(change, "it is a control") if new.control else change
    if still := [name for name in broken_claims(new) if name in earlier]:
        text = f"still breaks its claim to {listing(still)}"
        yield Change("failing", "breaks a claim", new, text, still[0])


def _newly_differing(topic: Topic, old: Record | None, new: Record, name: str) -> Change:
    result, before = new.checks[name], old.checks.get(name) if old else None
    text = f"breaks its claim to {name}"
    if old and before and before.verdict == "same":
        text = f"{name} went from same to differs{_conditions(old, new)}"
    detail = result.witness.text if result.witness else result.evidence
    return Change("regression", topic, new, f"{text}: {detail}" if detail else text, name)


def _on_bits(last: Record, measured: Record, new: Record) -> Iterator[Change]:
    yield from _verdicts(measured, new)
    yield from _cover(last, new)
    if not new.server:  # its drift depends on the order in which requests happened to arrive
        yield from _drift(measured, new)
    yield from _digests(measured, new)


def _verdicts(old: Record, new: Record) -> Iterator[Change]:
    was_same, differed = with_verdict(old, "same"), with_verdict(old, "differs")
    unclaimed = [name for name in with_verdict(new, "differs") if name not in new.claims]
    for name in unclaimed:
        if name in was_same:
            yield _newly_differing("began to differ", old, new, name)
    if first := [name for name in unclaimed if name not in was_same + differed]:
        text = f"differs in {listing(first)}, not checked before"
        yield Change("note", "changed", new, text, first[0])
    same = [name for name in with_verdict(new, "same") if name in differed]
    if mended := [n for n in same if not narrowing(n, old.checks[n], new.checks[n])]:
        text = f"now gives the same bits in {listing(mended)}"
        for name in mended:
            result = new.checks[name]
            if notes := ", ".join(filter(None, [result.cover, gaps([result])])):
                text += f"; {name}: {notes}"
        yield Change("improvement", "improved", new, text, mended[0])


def _cover(old: Record, new: Record) -> Iterator[Change]:
    """A pass that is no longer tested, or hardly, is lost too."""

    def lost(text: str, check: str | None = None) -> Change:
        return Change("regression", "is checked less", new, text, check)

    tried = with_verdict(new, "same") + with_verdict(new, "differs")
    gone = [name for name in with_verdict(old, "same") if name not in tried]
    if gone := [n for n in gone if hardware(old) == hardware(new) or applies(new, n)]:
        reasons = [new.checks[name].reason for name in gone if name in new.checks]
        because = f": {reasons[0]}" if reasons else ""
        yield lost(f"no longer checked for {listing(gone)}{because}", gone[0])
    for name, result in new.checks.items():
        if name in old.checks and (how := narrowing(name, old.checks[name], result)):
            counts = left_out([result])
            yield lost(f"{name} says less: {how}" + (f" ({counts})" if counts else ""), name)
    if old.server and new.server:
        before, after = old.server.evidence, new.server.evidence
        if _EVIDENCE.index(after) < _EVIDENCE.index(before):
            yield lost(f"its replies now hold only {after}, and held {before}")


def _drift(old: Record, new: Record) -> Iterator[Change]:
    before, after = old.max_logit_drift, new.max_logit_drift
    if before is None:
        return
    if after is None:
        text = f"no longer has a logit drift; it was {figure(before)}"
        yield Change("note", "changed", new, text)
    elif after > DRIFT_GROWTH * before:
        text = f"logit drift grew from {figure(before)} to {figure(after)}"
        text += f", past the bound of {DRIFT_GROWTH}×{_conditions(old, new)}"
        yield Change("regression", "drifts more", new, text)
    elif before > DRIFT_GROWTH * after:
        text = f"logit drift fell from {figure(before)} to {figure(after)}"
        yield Change("improvement", "improved", new, text)


def _digests(old: Record, new: Record) -> Iterator[Change]:
    if _differ(old.input_digest, new.input_digest):
        text = "other inputs, so the output digests cannot be compared"
        yield Change("note", "changed", new, text)
    elif _differ(old.output_digest, new.output_digest):
        text = f"output digest {old.output_digest} → {new.output_digest}"
        yield Change("digest", "has other output bits", new, text)
    elif old.sweep == new.sweep and not other_method(old, new):
        # The output digest covers a few small calls. The checks' digests cover every trial.
        names = [
            name
            for name, result in new.checks.items()
            if (before := old.checks.get(name))
            and _differ(before.digest, result.digest)
            and (before.verdict, before.sizes) == (result.verdict, result.sizes)
            and left_out([before]) == left_out([result])
        ]
        if names:
            text = f"other bits in the schedules of {listing(names)}"
            yield Change("digest", "has other output bits", new, text, names[0])
