"""What one machine's page shows. Every record here has been made public."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from msgspec.structs import replace

from samebits._core.groups import grouped
from samebits._core.records.files import time_of
from samebits._core.records.record import Record, shape_of
from samebits._core.suites.dtypes import DTYPES
from samebits._core.suites.ops import OPS
from samebits._gate.environment import hardware
from samebits._gate.ledger import RETIRED_AFTER, Track
from samebits._gate.review import Review, review
from samebits._gate.rules import Change
from samebits._gate.runs import subject
from samebits._report.dashboard.history import Event, History, Point, State, state_of
from samebits._report.gate.public import public_text
from samebits._report.gate.summary import case_name, worst_first

_STALE_AFTER = timedelta(hours=42)  # two nights, however early the second one ended
USUAL_KERNELS = ("torch", "portable", "cpu", "triton", "invariant")


@dataclass(frozen=True)
class Standing:
    """A case as it stands today."""

    number: int  # its place on the page
    record: Record
    state: State
    outdated: str | None  # why the record may no longer hold
    changes: list[Change]
    points: list[Point]
    earlier: list[Record]


@dataclass(frozen=True)
class Page:
    name: str
    latest: Record
    missed: str | None  # a run in which the machine was expected
    days_behind: int  # the newest run of any machine
    cases: list[Standing]
    review: Review  # of each case's latest change
    events: list[Event]


def in_order(names: Iterable[str], usual: Collection[str]) -> list[str]:
    """Return the names that samebits knows in its own order, and then any others as they came."""
    present = dict.fromkeys(names)
    return [name for name in usual if name in present] + [n for n in present if n not in usual]


def page_of(name: str, history: History) -> Page:
    machine, publisher = history.machines[name], history.publisher
    ended = machine.events[-1].time
    newest = max(other.events[-1].time for other in history.machines.values())
    live = [
        tracks
        for every in history.ledger.tracks.values()
        if (tracks := _live([t for t in every if t.record.machine == name]))
        and ended - time_of(tracks[0].record) <= RETIRED_AFTER
    ]
    news = (track.news for tracks in live for track in tracks if track.news)
    outcome = publisher.review(review(news, machine.shortfalls))
    changes = grouped(worst_first(outcome.changes), lambda change: case_name(change.record))
    shown = list(map(_shown, live))
    records = _with_model_speeds([publisher.record(track.record) for track in shown])
    cases = []
    for number, place in enumerate(_arrangement(records)):
        track, record, key = shown[place], records[place], subject(shown[place].record)
        stale = newest - time_of(record) > _STALE_AFTER
        outdated = (
            "vanished" if track.vanished else stale and f"last ran {time_of(record):%Y-%m-%d}"
        )
        earlier = [publisher.record(r) for r in machine.recent[key] if r.run != track.record.run]
        case_changes, points = changes.get(case_name(record), []), machine.points[key]
        standing = record, state_of(record), outdated or None, case_changes, points, earlier
        cases.append(Standing(number, *standing))
    latest = publisher.record(max((recent[-1] for recent in machine.recent.values()), key=time_of))
    missed, days = machine.missed and public_text(machine.missed), (newest - ended) / timedelta(1)
    return Page(latest.machine, latest, missed, int(days + 0.25), cases, outcome, machine.events)


def _live(tracks: Sequence[Track]) -> list[Track]:
    """Return a case's track in each suite that still has it on today's hardware, latest first."""
    tracks = sorted(tracks, key=lambda track: -track.posted)
    return [
        track
        for track in tracks
        if hardware(track.record) == hardware(tracks[0].record)
        and time_of(tracks[0].record) - time_of(track.record) <= RETIRED_AFTER
    ]


def _shown(tracks: Sequence[Track]) -> Track:
    """A small suite's `same` must not hide what a larger one has just found."""
    latest = time_of(tracks[0].record)
    fresh = [track for track in tracks if latest - time_of(track.record) <= _STALE_AFTER]
    bad_news = {"failed": 0, "differs": 1}
    return min(fresh, key=lambda track: (track.vanished, bad_news.get(state_of(track.record), 2)))


def _with_model_speeds(records: Sequence[Record]) -> list[Record]:
    """A model's stock and invariant runs are separate commands, so neither holds their ratio."""

    def path(record: Record, label: str) -> tuple[object, ...]:
        return record.dtype, shape_of(record), hardware(record), label

    stock = {
        path(record, timing.label): timing.seconds
        for record in records
        if (record.op, record.kernel) == ("model", "torch")
        for timing in record.timings
        if not timing.disturbed
    }

    def compared(record: Record) -> Record:
        timings = [
            replace(timing, vs_torch=stock[key] / timing.seconds)
            if (key := path(record, timing.label)) in stock and timing.seconds > 0
            else timing
            for timing in record.timings
        ]
        return replace(record, timings=tuple(timings))

    return [compared(record) if record.op == "model" else record for record in records]


def _arrangement(records: Sequence[Record]) -> list[int]:
    """Return the records' places by op, dtype, shape and kernel, however the shards came in."""
    ops = in_order(sorted(record.op for record in records), OPS)
    dtypes = in_order(sorted(record.dtype for record in records), DTYPES)
    kernels = in_order(sorted(record.kernel for record in records), USUAL_KERNELS)
    keys = [
        (ops.index(r.op), dtypes.index(r.dtype), shape_of(r), kernels.index(r.kernel))
        for r in records
    ]
    return sorted(range(len(records)), key=keys.__getitem__)
