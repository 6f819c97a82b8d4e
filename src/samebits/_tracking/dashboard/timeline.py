"""What happened on a machine: in its latest runs in full, and in all its runs in brief."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from itertools import pairwise
from typing import Any

from samebits._records.record import Record
from samebits._records.wording import grouped, listing, plural
from samebits._tracking.dashboard.history import STATES, Machine, Point
from samebits._tracking.gate.comparison import Comparison, compare
from samebits._tracking.gate.environment import env_changes
from samebits._tracking.gate.rules import UNSTEADY

_MAX_SUITES = 3


@dataclass
class Event:
    """One run, and what was new in it."""

    run: str
    time: str
    environment: list[str]
    differing: list[tuple[str, str]] = field(default_factory=list)  # each case, and its checks
    failing: list[str] = field(default_factory=list)
    other_bits: list[str] = field(default_factory=list)

    @property
    def eventful(self) -> bool:
        return bool(self.environment or self.differing or self.failing or self.other_bits)

    @property
    def findings(self) -> str:
        counts = {
            "went from same to differs": len(self.differing),
            "began to fail": len(self.failing),
            "got a new output digest": len(self.other_bits),
        }
        found = [f"{plural(count, 'case')} {text}" for text, count in counts.items() if count]
        return "; ".join(found) or "no new difference, failure or digest"


def latest_comparisons(machine: Machine, machines: Sequence[Machine]) -> list[Comparison]:
    """The latest run against what came before it, and likewise any other suite's latest run."""
    by_run = grouped(machine.current(), lambda record: record.run)
    comparisons = []
    for run in reversed(machine.runs()):
        new = by_run.get(run, [])
        if new and len(new) == sum(run in points for points in machine.points.values()):
            old = [machine.recent[r.case][0] for r in new if len(machine.recent[r.case]) == 2]
            if old:
                previous = max((record.run for record in old), key=machine.ended.__getitem__)
                old += _vanished(machine, previous, run, machines)
                comparisons.append(compare(old, new))
    return comparisons[:_MAX_SUITES]


def _vanished(
    machine: Machine, previous: str, run: str, machines: Sequence[Machine]
) -> Iterator[Record]:
    for case, records in machine.recent.items():
        moved = any(run in other.points.get(case, ()) for other in machines)
        if records[-1].run == previous and not moved:
            yield records[-1]


def events(machine: Machine) -> list[Event]:
    """One for each run, oldest first."""
    runs = machine.runs()
    found = {
        run: Event(
            run,
            f"{machine.ended[run].astimezone(UTC):%Y-%m-%d %H:%M:%S}",
            env_changes([(machine.envs[before], machine.envs[run])], commit=False),
        )
        for before, run in pairwise([runs[0], *runs])
    }
    for case, points in machine.points.items():
        in_order = sorted(points.items(), key=lambda item: item[1].time)
        measured = None  # the last point with verdicts, which may lie before an error
        for (_, before), (run, point) in pairwise(in_order):
            measured = before if before.same or before.differs else measured
            if point.state == "failed" and before.state != "failed":
                found[run].failing.append(case)
            if measured and not point.control and UNSTEADY.isdisjoint(measured.differs):
                if checks := [name for name in point.differs if name in measured.same]:
                    found[run].differing.append((case, listing(checks)))
                if _other_bits(measured, point):
                    found[run].other_bits.append(case)
    return list(found.values())


def _other_bits(old: Point, new: Point) -> bool:
    comparable = old.output_digest and new.output_digest and old.input_digest == new.input_digest
    return bool(comparable) and old.output_digest != new.output_digest


def history_data(machine: Machine, found: Sequence[Event], cases: Sequence[str]) -> dict[str, Any]:
    """For the charts: columns of figures for each case, in the order of `cases`."""
    place = {event.run: number for number, event in enumerate(found)}
    other_bits = {(case, event.run) for event in found for case in event.other_bits}

    def short(value: float | None) -> float | None:
        return None if value is None else float(f"{value:.3g}")

    def columns(case: str) -> dict[str, Any]:
        runs = sorted(machine.points[case], key=place.__getitem__)
        points = [machine.points[case][run] for run in runs]
        labels = dict.fromkeys(label for point in reversed(points) for label in point.seconds)
        return {
            "runs": [place[run] for run in runs],
            "states": [STATES.index(point.state) for point in points],
            "otherBits": [place[run] for run in runs if (case, run) in other_bits],
            "drift": [short(point.drift) for point in points],
            "error": [short(point.error) for point in points],
            "seconds": [
                [label, [short(point.seconds.get(label)) for point in points]] for label in labels
            ],
        }

    return {
        "states": STATES,
        "runs": [{"id": e.run, "time": e.time, "changes": e.environment} for e in found],
        "cases": [columns(case) for case in cases],
    }
