"""Every run through the gate's ledger, keeping of the past only what the pages show."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from samebits._core.records.record import Record, failed, with_verdict
from samebits._gate.cover import untried, without_bits
from samebits._gate.environment import hardware
from samebits._gate.ledger import Ledger, Track
from samebits._gate.review import review
from samebits._gate.rules import Change
from samebits._gate.runs import time_of

State = Literal["failed", "differs", "partial", "same", "skipped"]
STATES: tuple[State, ...] = get_args(State)  # from the worst news down


class Point(NamedTuple):
    """What the charts need of one record."""

    state: State
    change: Change | None  # the worst, if it regressed or got other bits
    drift: float | None = None
    error: float | None = None
    seconds: dict[str, float] | None = None


@dataclass(frozen=True, eq=False)
class Event:
    """One run, and what was new in it."""

    run: str
    time: datetime
    machines: set[str]
    cases: int
    rerun_of: int
    environment: list[str]
    changes: list[Change]


@dataclass
class Machine:
    name: str
    latest: Record
    hardware: set[tuple[object, ...]] = field(default_factory=set)


@dataclass
class History:
    ledger: Ledger = field(default_factory=Ledger)
    events: list[Event] = field(default_factory=list)
    machines: dict[str, Machine] = field(default_factory=dict)  # in the order of their first runs
    points: dict[Track, dict[Event, Point]] = field(default_factory=dict)


def state_of(record: Record) -> State:
    if failed(record):
        return "failed"
    if record.status == "skipped":
        return "skipped"
    if with_verdict(record, "differs"):
        return "differs"
    whole = not (untried(record) or without_bits(record))
    return "same" if whole and with_verdict(record, "same") else "partial"


def read_history(runs: Iterable[list[Record]]) -> History:
    history = History()
    for run in runs:
        pairs, rerun_of = history.ledger.add(run)
        found = review(pairs.values())
        changes = found.of_kind("regression") + found.of_kind("digest")
        worst = {id(change.record): change for change in reversed(changes)}
        event = Event(
            run[0].run,
            max(map(time_of, run)),
            {record.machine for record in run},
            len(run),
            rerun_of,
            [change for change in found.environment if not change.startswith("commit ")],
            changes + [c for c in found.of_kind("improvement") if c.topic != "is new"],
        )
        history.events.append(event)
        for track, (_, new) in pairs.items():
            change = worst.get(id(track.record))
            point = _point(new, change) if new else Point("skipped", change)
            history.points.setdefault(track, {})[event] = point
        for record in sorted(run, key=lambda record: record.machine):
            machine = history.machines.setdefault(record.machine, Machine(record.machine, record))
            machine.latest = record
            machine.hardware.add(hardware(record))
    return history


def _point(record: Record, change: Change | None) -> Point:
    seconds = {sys.intern(timing.label): timing.seconds for timing in record.timings}
    return Point(state_of(record), change, record.max_logit_drift, record.error, seconds)
