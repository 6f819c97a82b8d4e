"""Every machine's runs, read in one pass. A year of whole records would not fit in memory."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from samebits._base.errors import UsageError
from samebits._records.files import Warn, read_records
from samebits._records.record import Env, Record, failed, with_verdict
from samebits._suites.ops import checks_of

State = Literal["failed", "differs", "partial", "same", "skipped"]
STATES: tuple[State, ...] = get_args(State)  # from the worst news down

RETIRED_AFTER = timedelta(days=30)


class Point(NamedTuple):
    """What the charts and the timeline need of one record."""

    time: datetime
    state: State
    same: tuple[str, ...]
    differs: tuple[str, ...]
    control: bool
    drift: float | None
    error: float | None
    input_digest: str | None
    output_digest: str | None
    seconds: dict[str, float]


@dataclass
class Machine:
    name: str
    envs: dict[str, Env] = field(default_factory=dict)  # by run
    ended: dict[str, datetime] = field(default_factory=dict)  # by run
    points: dict[str, dict[str, Point]] = field(default_factory=dict)  # by case, then run
    recent: dict[str, list[Record]] = field(default_factory=dict)  # each case's last two

    def add(self, record: Record, time: datetime) -> None:
        run, points = sys.intern(record.run), self.points.setdefault(record.case, {})
        if run in points and points[run].time > time:
            return  # the case was measured again within its run
        points[run] = _point(record, time)
        if run not in self.ended or time >= self.ended[run]:
            self.ended[run], self.envs[run] = time, record.env
        others = [other for other in self.recent.get(record.case, ()) if other.run != run]
        self.recent[record.case] = sorted([*others, record], key=lambda r: points[r.run].time)[-2:]

    def runs(self) -> list[str]:
        return sorted(self.ended, key=self.ended.__getitem__)

    def current(self) -> list[Record]:
        """Each case's latest record, so that a partial run does not hide the other cases."""
        last = max(self.ended.values())
        latest = (records[-1] for records in self.recent.values())
        return [record for record in latest if last - self.ended[record.run] <= RETIRED_AFTER]


def state_of(record: Record) -> State:
    if failed(record):
        return "failed"
    if record.status == "skipped":
        return "skipped"
    if with_verdict(record, "differs"):
        return "differs"
    # A kernel that passes only the few checks that were chosen has not earned trust.
    whole = record.checks.keys() >= set(checks_of(record.op))
    return "same" if whole and with_verdict(record, "same") else "partial"


def read_machines(paths: Sequence[Path], warn: Warn) -> list[Machine]:
    """The machines in these files and folders, the one that ran last first."""
    machines: dict[str, Machine] = {}
    for path in _files(paths):
        for record in read_records(path, warn):
            if record.machine not in machines:
                machines[record.machine] = Machine(record.machine)
            machines[record.machine].add(record, _time(record, path))
    if not machines:
        raise UsageError(f"there is no record in {', '.join(map(str, paths))}")
    return sorted(machines.values(), key=lambda own: max(own.ended.values()), reverse=True)


def _files(paths: Sequence[Path]) -> Iterable[Path]:
    for path in paths:
        yield from sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]


def _time(record: Record, path: Path) -> datetime:
    try:
        time = datetime.fromisoformat(record.env.time)
    except ValueError:
        raise UsageError(
            f"{path}: {record.case} has the time {record.env.time!r}, which is not ISO 8601"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _point(record: Record, time: datetime) -> Point:
    return Point(
        time,
        state_of(record),
        tuple(map(sys.intern, with_verdict(record, "same"))),
        tuple(map(sys.intern, with_verdict(record, "differs"))),
        record.control,
        record.max_logit_drift,
        record.error,
        record.input_digest,
        record.output_digest,
        {sys.intern(timing.label): timing.seconds for timing in record.timings},
    )
