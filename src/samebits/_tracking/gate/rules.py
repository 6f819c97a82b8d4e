"""What can change in one case's bits, accuracy and drift. docs/gate.md states each rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samebits._records.record import Record, broken_claims, failed, faults, with_verdict
from samebits._records.wording import accuracy_problem, figure, listing

Kind = Literal["regression", "digest", "note", "improvement"]

DRIFT_GROWTH = 2  # 16-bit logits move in whole ULPs, so a doubling is the smallest step
UNSTEADY = frozenset({"rerun", "process"})  # who differs in these gives other bits in every run


@dataclass(frozen=True)
class Change:
    kind: Kind
    record: Record  # the new one, unless the case vanished
    text: str
    command: str | None = None  # replays the witness


def case_changes(old: Record | None, new: Record | None) -> Iterator[Change]:
    if new is None:
        assert old is not None
        if old.status != "skipped":
            yield Change("regression", old, "vanished from the new run")
    elif new.status == "skipped":
        if old and old.status != "skipped":
            yield Change("regression", new, f"now skipped: {new.reason}")
    elif new.status == "error":
        if old and old.status == "error":
            yield Change("note", new, f"still errors: {new.reason}")
        else:
            yield Change("regression", new, f"errors: {new.reason}")
    elif old is None or old.status != "ok":
        yield from _accuracy(None, new)
        yield from _newly_differing(None, new, broken_claims(new))
        if not failed(new):
            fixed = old is not None and old.status == "error"
            yield Change("improvement", new, "no longer errors" if fixed else "newly measured")
    else:
        yield from _accuracy(old, new)
        yield from _verdicts(old, new)
        yield from _drift(old, new)
        yield from _digests(old, new)


def _ungated(old: Record | None, new: Record) -> str | None:
    """Why this case's bits say nothing about a change in the code."""
    if new.control:
        return "it is a control"
    if old and UNSTEADY.intersection(with_verdict(old, "differs")):
        return "it already differed between reruns"
    return None


def _on_bits(
    kind: Kind, old: Record | None, new: Record, text: str, command: str | None = None
) -> Change:
    if why := _ungated(old, new):
        return Change("note", new, f"{text} (not gated: {why})", command)
    return Change(kind, new, text, command)


def _accuracy(old: Record | None, new: Record) -> Iterator[Change]:
    was_wrong = old is not None and old.accurate is False
    if new.accurate is False:
        problem = accuracy_problem(new) if new.accuracy else "wrong answer"
        if was_wrong:
            yield Change("note", new, f"still gives a {problem}")
        else:
            lost = "lost its accuracy, with a " if old and old.accurate else "gives a "
            yield Change("regression", new, f"{lost}{problem}")
    elif new.accurate and was_wrong:
        yield Change("improvement", new, "accurate again")

    earlier = faults(old) if old else []
    for name in faults(new):
        evidence = new.checks[name].evidence or "more error than rounding explains"
        if name in earlier:
            yield Change("note", new, f"{name} is still a fault: {evidence}")
        else:
            yield Change("regression", new, f"{name} is now a fault: {evidence}")
    cleared = [n for n, r in new.checks.items() if r.diagnosis in ("identical", "rounding")]
    if mended := [name for name in earlier if name in cleared]:
        yield Change("improvement", new, f"no longer has a fault in {listing(mended)}")


def _verdicts(old: Record, new: Record) -> Iterator[Change]:
    was_same, differed = with_verdict(old, "same"), with_verdict(old, "differs")
    same, differs = with_verdict(new, "same"), with_verdict(new, "differs")
    fresh_claims = [name for name in broken_claims(new) if name not in broken_claims(old)]
    yield from _newly_differing(old, new, [n for n in differs if n in was_same + fresh_claims])

    if still := [name for name in broken_claims(new) if name not in fresh_claims]:
        yield Change("note", new, f"still breaks its claim to {listing(still)}")
    if first := [name for name in differs if name not in was_same + differed + fresh_claims]:
        yield Change("note", new, f"differs in {listing(first)}, not checked before")
    if mended := [name for name in differed if name in same]:
        text = f"now gives the same bits in {listing(mended)}"
        yield _on_bits("improvement", old, new, text)
    # A pass that is no longer tested is lost too. Some checks belong to one kind of device.
    lost = [name for name in was_same if name not in same + differs]
    if lost and old.env.device_type == new.env.device_type:
        reasons = [new.checks[name].reason for name in lost if name in new.checks]
        because = f": {reasons[0]}" if reasons else ""
        yield _on_bits("regression", old, new, f"no longer checked for {listing(lost)}{because}")


def _newly_differing(old: Record | None, new: Record, names: list[str]) -> Iterator[Change]:
    for name in names:
        result, before = new.checks[name], old.checks.get(name) if old else None
        if before and before.verdict == "same":
            text = f"{name} went from same to differs"
            text += ", on a different sweep" if before.sizes != result.sizes else ""
        else:
            text = f"breaks its claim to {name}"
        witness = result.witness
        detail = witness.text if witness else result.evidence
        text += f": {detail}" if detail else ""
        yield _on_bits("regression", old, new, text, witness.command if witness else None)


def _drift(old: Record, new: Record) -> Iterator[Change]:
    before, after = old.max_logit_drift, new.max_logit_drift
    if before is None:
        return
    if after is None:
        yield Change("note", new, f"no longer has a logit drift; it was {figure(before)}")
    elif after > DRIFT_GROWTH * before:
        text = f"logit drift grew from {figure(before)} to {figure(after)}"
        text += f", past the bound of {DRIFT_GROWTH}×"
        text += ", on a different sweep" if old.sweep != new.sweep else ""
        yield _on_bits("regression", old, new, text)
    elif before > DRIFT_GROWTH * after:
        text = f"logit drift fell from {figure(before)} to {figure(after)}"
        yield _on_bits("improvement", old, new, text)


def _digests(old: Record, new: Record) -> Iterator[Change]:
    def changed(before: str | None, after: str | None) -> bool:
        return bool(before and after and before != after)

    if changed(old.input_digest, new.input_digest):
        yield Change("note", new, "other inputs, so the output digests cannot be compared")
    elif changed(old.output_digest, new.output_digest):
        text = f"output digest {old.output_digest} → {new.output_digest}"
        yield _on_bits("digest", old, new, text)
    elif old.sweep == new.sweep:
        # The output digest covers a few small calls. The checks' digests cover every swept size.
        names = [
            name
            for name, result in new.checks.items()
            if (before := old.checks.get(name))
            and before.verdict == result.verdict
            and changed(before.digest, result.digest)
        ]
        if names:
            yield _on_bits("digest", old, new, f"other bits in the schedules of {listing(names)}")
