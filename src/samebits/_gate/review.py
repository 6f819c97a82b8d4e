"""What changed in a set of cases, each against its baseline."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from samebits._core.records.record import Record
from samebits._core.text import plural
from samebits._gate.environment import env_changes, hardware, other_method, timed_alike
from samebits._gate.ledger import Ledger, Pair
from samebits._gate.rules import Change, Kind, case_changes
from samebits._gate.speed import speed_changes


@dataclass(frozen=True)
class Review:
    old: list[Record]
    new: list[Record]
    cases: int  # those that vanished too
    elsewhere: int  # of those, measured before only on other hardware
    remeasured: int  # of those, measured before by another method
    changes: list[Change]
    environment: list[str]
    remarks: list[str] = field(default_factory=list)  # on what was and was not compared

    def of_kind(self, *kinds: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind in kinds]


def review(pairs: Iterable[Pair]) -> Review:
    pairs = list(pairs)
    both = [(old, new) for old, new in pairs if old and new]
    elsewhere = sum(hardware(old.last) != hardware(new) for old, new in both)
    measured = [(old.measured, new) for old, new in both if old.measured and new.timings]
    timed = [(old, new) for old, new in measured if timed_alike(old, new) and not new.server]
    slowdowns, remarks = speed_changes(timed)
    if untimed := sum(not timed_alike(*pair) for pair in measured):
        remarks.append(
            f"Speed was not compared in {plural(untimed, 'case')}, because the hardware, the "
            "thread count or samebits' timer differs."
        )
    if any(new.server for _, new in measured):
        remarks.append("A server's speed is not gated, since its load is not known.")
    remeasured = [(o.measured, n) for o, n in both if o.measured and other_method(o.measured, n)]
    methods = {f"method {old.method.bits} → {new.method.bits}" for old, new in remeasured}
    return Review(
        [old.last for old, _ in pairs if old],
        [new for _, new in pairs if new],
        len(pairs),
        elsewhere,
        len(remeasured),
        [change for pair in pairs for change in case_changes(*pair)] + slowdowns,
        sorted(methods) + env_changes((old.last.env, new.env) for old, new in both),
        remarks,
    )


def compare(
    history: Iterable[Sequence[Record]], new: Sequence[Record], whole: bool = True
) -> Review:
    """One run against the runs before it."""
    ledger = Ledger()
    for run in _before(history, new):
        ledger.add(run)
    return review(ledger.add(new, whole).pairs.values())


def _before(
    history: Iterable[Sequence[Record]], new: Sequence[Record]
) -> Iterator[Sequence[Record]]:
    """A history may already hold the new run. But two lone runs may also have been given one id."""
    for place, run in enumerate(history):
        if run[0].run == new[0].run and (place or all(record in new for record in run)):
            return
        yield run
