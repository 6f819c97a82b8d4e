"""Puts every run through the gate, and keeps for each machine only what its page shows."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from samebits._core.records.files import time_of
from samebits._core.records.record import Record, failed, inconclusive, with_verdict
from samebits._gate.cover import untried, without_bits
from samebits._gate.ledger import Ledger, Pair, Shortfall
from samebits._gate.review import EnvChange, review
from samebits._gate.rules import Change, Topic
from samebits._gate.runs import Subject, subject
from samebits._report.gate.public import Publisher, public_text
from samebits._report.gate.summary import worst_first

# "partial": too little was tried. "narrow": same in `batch` and all else that was chosen, but
# some checks were not chosen.
State = Literal["failed", "differs", "partial", "narrow", "same", "skipped"]
STATES: tuple[State, ...] = get_args(State)  # from the worst news down
KEPT_RECORDS = 3  # of each case, so that a link to a recent night's cell still opens that night's


class Event(NamedTuple):
    """One run on one machine, and what was new in it."""

    run: str
    time: datetime
    cases: int
    environment: list[EnvChange]
    changes: list[Change]


class Point(NamedTuple):
    """What the charts need of one record."""

    event: int  # its place in the machine's events
    state: State
    drift: float | None = None
    error: float | None = None
    seconds: dict[str, float] | None = None


@dataclass
class Machine:
    events: list[Event] = field(default_factory=list)
    points: dict[Subject, list[Point]] = field(default_factory=lambda: defaultdict(list))
    recent: dict[Subject, deque[Record]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=KEPT_RECORDS))
    )
    shortfalls: Sequence[Shortfall] = ()  # of its last run
    missed: list[str] = field(default_factory=list)  # the runs since then that expected it


@dataclass
class History:
    ledger: Ledger = field(default_factory=Ledger)
    publisher: Publisher = field(default_factory=Publisher)
    machines: dict[str, Machine] = field(default_factory=dict)
    runs: int = 0


def state_of(record: Record) -> State:
    if failed(record):
        return "failed"
    if record.status == "skipped":
        return "skipped"
    if with_verdict(record, "differs"):
        return "differs"
    same, missed = with_verdict(record, "same"), untried(record)
    if not same or without_bits(record) or (record.causes and inconclusive(record)):
        return "partial"
    if not missed:
        return "same"
    return "narrow" if "batch" in same and record.checks.keys().isdisjoint(missed) else "partial"


def read_history(runs: Iterable[list[Record]]) -> History:
    history = History()
    for run in runs:
        history.runs += 1
        outcome = history.ledger.add(run)
        for name in dict.fromkeys(record.machine for record in run):
            machine = history.machines.setdefault(name, Machine())
            pairs = [pair for track, pair in outcome.pairs.items() if track.record.machine == name]
            _add_event(machine, pairs, history.publisher)
            machine.shortfalls = [gap for gap in outcome.shortfalls if name in gap.machines]
            machine.missed = []
        for name in outcome.away:
            history.machines[name].missed.append(run[0].run)
    return history


def _add_event(machine: Machine, pairs: list[Pair], publisher: Publisher) -> None:
    reviewed, place = review(pairs), len(machine.events)
    news = reviewed.of_kind("regression", "digest", "improvement")
    news = worst_first(change for change in news if change.topic is not Topic.NEW)
    shown = publisher.review(replace(reviewed, old=[], new=[], changes=news))
    environment = [change for change in shown.environment if change.name != "commit"]
    run, ended = public_text(reviewed.new[0].run), max(map(time_of, reviewed.new))
    machine.events.append(Event(run, ended, len(reviewed.new), environment, shown.changes))
    for old, new in pairs:
        if new:
            seconds = {sys.intern(t.label): t.seconds for t in new.timings if not t.disturbed}
            point = Point(place, state_of(new), new.max_logit_drift, new.error, seconds)
            machine.points[subject(new)].append(point)
            machine.recent[subject(new)].append(new)
        elif old:
            machine.points[subject(old.last)].append(Point(place, "skipped"))
