"""Collects what one machine's page shows, with private details removed."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from samebits._core.groups import grouped
from samebits._core.records.files import time_of
from samebits._core.records.record import (
    Record,
    agreed_sizes,
    mean_speed,
    shape_of,
    speed_ratio,
    with_verdict,
)
from samebits._core.suites.dtypes import DTYPES
from samebits._core.suites.ops import OPS
from samebits._gate.baseline import bits_comparable, hardware
from samebits._gate.cover import tried_as_much
from samebits._gate.ledger import Absence, Track
from samebits._gate.review import Review, review
from samebits._gate.rules import Change, Topic
from samebits._gate.runs import subject
from samebits._report.dashboard.history import STATES, Event, History, Point, State, state_of
from samebits._report.gate.changes import env_text, title
from samebits._report.gate.public import public_text
from samebits._report.gate.summary import day, omissions, reach, worst_first
from samebits._report.record import case_name, kernel_name, oracle_name

USUAL_KERNELS = ("torch", "portable", "cpu", "triton", "invariant")
_ABSENCES: dict[Absence | None, str] = {"vanished": "vanished", "unreported": "its shard was lost"}


@dataclass(frozen=True)
class CaseView:
    """A case as it stands today."""

    number: int  # its place on the page
    record: Record
    state: State
    absence: str | None  # why the last run that should have held it did not
    changes: list[Change]
    points: list[Point]
    earlier: list[Record]

    @property
    def has_changed(self) -> bool:
        return any(c.kind not in ("failing", "note") and c.topic != Topic.NEW for c in self.changes)


@dataclass(frozen=True)
class Page:
    name: str
    latest: Record
    missed: list[str]  # the runs since its last one that expected this machine
    cases: list[CaseView]
    review: Review  # of each case's latest change
    events: list[Event]


def in_order(names: Iterable[str], usual: Collection[str]) -> list[str]:
    """Return the names that samebits knows in its own order, and then any others as they came."""
    present = dict.fromkeys(names)
    return [name for name in usual if name in present] + [n for n in present if n not in usual]


def page_of(name: str, history: History) -> Page:
    machine, publisher = history.machines[name], history.publisher
    by_case = [_current(tracks, name) for tracks in history.ledger.tracks.values()]
    news = review(track.news for tracks in by_case for track in tracks if track.news)
    news = publisher.review(dataclasses.replace(news, shortfalls=machine.shortfalls))
    changes = grouped(worst_first(news.changes), lambda change: case_name(change.record))
    shown = [min(tracks, key=_worst_news) for tracks in by_case if tracks]
    records = _with_model_speeds([publisher.record(track.record) for track in shown])
    cases = []
    for number, place in enumerate(_arrangement(records)):
        track, record = shown[place], records[place]
        recent = machine.recent[subject(track.record)]
        view = CaseView(
            number=number,
            record=record,
            state=state_of(record),
            absence=_ABSENCES.get(track.absence),
            changes=changes.get(case_name(record), []),
            points=machine.points[subject(track.record)],
            earlier=[publisher.record(past) for past in recent if past.run != track.record.run],
        )
        cases.append(view)
    latest = publisher.record(max((recent[-1] for recent in machine.recent.values()), key=time_of))
    missed = list(map(public_text, machine.missed))
    return Page(latest.machine, latest, missed, cases, news, machine.events)


def _current(tracks: Sequence[Track], machine: str) -> list[Track]:
    """Return the case's tracks on this machine that still count, the latest first.

    Each suite has a track of its own. An earlier one counts until the case is tried as much again,
    so that a small suite's `same` does not hide what a larger suite found.
    """
    here = [track for track in tracks if track.record.machine == machine]
    here.sort(key=lambda track: -track.run_number)

    def replaced(old: Track) -> bool:
        return any(
            not bits_comparable(old.record, new.record) or tried_as_much(new.record, old.record)
            for new in here
            if new.run_number > old.run_number
        )

    return [track for track in here if track.absence != "retired" and not replaced(track)]


def _worst_news(track: Track) -> tuple[bool, int]:
    """Return a sort key that prefers a track that has not vanished, and then the worst verdict."""
    return track.absence == "vanished", {"failed": 0, "differs": 1}.get(state_of(track.record), 2)


def _with_model_speeds(records: Sequence[Record]) -> list[Record]:
    """Give each model its ratio to the stock model, which a separate command measured."""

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


def case_data(case: CaseView) -> dict[str, Any]:
    """Return what the page's scripts filter and draw of a case, for JSON."""
    record = case.record
    copied = ("run", "op", "dtype", "model", "emulated", "control", "kernel_version")
    figures = ("label", "phase", "size", "throughput", "unit", "disturbed")
    return {field: getattr(record, field) for field in copied} | {
        "name": case_name(record),
        "kernel": kernel_name(record),
        "bare_kernel": record.kernel,
        "shape": shape_of(record),
        "state": case.state,
        "absence": case.absence,
        "day": day(record),
        "differs": with_verdict(record, "differs"),
        "reach": reach([record]),
        "largest": {what: max(sizes) for what, sizes in agreed_sizes(record).items() if sizes},
        "omissions": record.reason if case.state == "skipped" else "; ".join(omissions([record])),
        "changed": case.has_changed,
        "regressed": any(change.kind == "regression" for change in case.changes),
        "drift": record.max_logit_drift,
        "oracle": oracle_name(record),
        "speed": mean_speed(record.timings),
        "timings": [
            {field: getattr(timing, field) for field in figures} | {"speed": speed_ratio(timing)}
            for timing in record.timings
        ],
    }


def history_data(page: Page) -> dict[str, Any]:
    """Return each case's figures from run to run, in the page's order, for JSON."""
    marks: dict[str, list[dict[str, Any]]] = {}
    for place, event in enumerate(page.events):
        bad_news = (change for change in event.changes if change.kind != "improvement")
        for name, (worst, *_) in grouped(bad_news, lambda c: case_name(c.record)).items():
            view = {"run": worst.record.run, "check": next(iter(worst.checks), None)}
            mark = {"x": place, "kind": worst.kind, "topic": title(worst), "view": view}
            marks.setdefault(name, []).append(mark)

    def short(values: Iterable[float | None]) -> list[float | None]:
        return [value and float(f"{value:.3g}") for value in values]

    def columns(case: CaseView) -> dict[str, Any]:
        seconds = [point.seconds or {} for point in case.points]
        return {
            "runs": [point.event for point in case.points],
            "states": [STATES.index(point.state) for point in case.points],
            "changes": marks.get(case_name(case.record), []),
            "drift": short(point.drift for point in case.points),
            "error": short(point.error for point in case.points),
            "seconds": [
                [label, short([times.get(label) for times in seconds])]
                for label in dict.fromkeys(label for times in reversed(seconds) for label in times)
            ],
        }

    runs = [
        {
            "id": event.run,
            "time": f"{event.time:%Y-%m-%d %H:%M}",
            "changes": [
                {"text": env_text(change), "brief": env_text(change, brief=True)}
                for change in event.environment
            ],
        }
        for event in page.events
    ]
    return {"states": STATES, "runs": runs, "cases": [columns(case) for case in page.cases]}
