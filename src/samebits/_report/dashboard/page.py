"""What one machine's page shows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from msgspec.structs import replace

from samebits._core.records.record import Record, shape_of
from samebits._core.suites.dtypes import DTYPES
from samebits._core.suites.ops import OPS
from samebits._gate.environment import hardware
from samebits._gate.ledger import Track
from samebits._gate.review import Review, review
from samebits._gate.rules import Change
from samebits._gate.runs import time_of
from samebits._report.dashboard.history import Event, History, Machine, Point, State, state_of
from samebits._report.gate.summary import emulation, findings

RETIRED_AFTER = timedelta(days=30)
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
    points: dict[Event, Point]


@dataclass(frozen=True)
class Page:
    machine: Machine
    pool: list[str]  # the like machines with which it has shared a run, and itself
    cases: list[Standing]
    review: Review  # of the latest night of each suite
    events: list[Event]


def case_name(record: Record) -> str:
    return record.case + emulation(record)


def in_order(names: Iterable[str], usual: Collection[str]) -> list[str]:
    """The names that samebits knows in its own order, and then any others as they came."""
    present = dict.fromkeys(names)
    return [name for name in usual if name in present] + [n for n in present if n not in usual]


def by_record(changes: Iterable[Change]) -> dict[int, list[Change]]:
    """Each record's changes, worst first, under its `id`."""
    found: dict[int, list[Change]] = {}
    for own in (own for finding in findings(changes) for own in finding.cases):
        found.setdefault(id(own[0].record), []).extend(own)
    return found


def page_of(machine: Machine, history: History) -> Page:
    partners = (history.machines[name] for name in history.ledger.partners[machine.name])
    pool = {other.name for other in partners if other.hardware & machine.hardware}
    events = [event for event in history.events if event.machines & pool]
    oldest = events[-1].time - RETIRED_AFTER
    nights = [n for n in history.ledger.nights if n.machines & pool and n.ended >= oldest]
    found = review(pair for night in nights for pair in night.pairs.values())
    changes = by_record(found.changes)

    tracks = _tracks(machine, pool, history)
    current = [(track, own) for track, own in tracks if time_of(track.record) >= oldest]
    records = _with_model_speeds([track.record for track, _ in current])
    cases = []
    for number, place in enumerate(_arrangement(records)):
        (track, own), record = current[place], records[place]
        age = history.events[-1].time - time_of(record)
        outdated = f"last ran {time_of(record):%Y-%m-%d}" if age > _STALE_AFTER else None
        points = {event: point for one in own for event, point in history.points[one].items()}
        cases.append(
            Standing(
                number,
                record,
                state_of(record),
                "vanished" if track.vanished else outdated,
                changes.get(id(track.record), []),
                points,
            )
        )
    return Page(machine, sorted(pool), cases, found, events)


def _tracks(
    machine: Machine, pool: set[str], history: History
) -> Iterator[tuple[Track, list[Track]]]:
    """For each case its latest track in the pool, and with it those that lead up to it."""
    for tracks in history.ledger.tracks.values():
        ours = [
            track
            for track in tracks
            if track.record.machine in pool and hardware(track.record) in machine.hardware
        ]
        if ours:
            latest = max(ours, key=lambda track: time_of(track.record))
            own = [track for track in ours if track.record.machine == machine.name]
            shown = next((track for track in own if track.record.run == latest.record.run), latest)
            yield shown, [*own, shown]


def _with_model_speeds(records: Sequence[Record]) -> list[Record]:
    """A model's stock and invariant runs are separate commands, so neither holds their ratio."""

    def path(record: Record, label: str) -> tuple[object, ...]:
        return record.dtype, shape_of(record), hardware(record), label

    stock = {
        path(record, timing.label): timing.seconds
        for record in records
        if (record.op, record.kernel) == ("model", "torch")
        for timing in record.timings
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
    """Their places, by op, dtype, shape and kernel, however the shards came in."""
    ops = in_order(sorted(record.op for record in records), OPS)
    dtypes = in_order(sorted(record.dtype for record in records), DTYPES)
    kernels = in_order(sorted(record.kernel for record in records), USUAL_KERNELS)
    keys = [
        (ops.index(r.op), dtypes.index(r.dtype), shape_of(r), kernels.index(r.kernel))
        for r in records
    ]
    return sorted(range(len(records)), key=keys.__getitem__)
