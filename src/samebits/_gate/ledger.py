"""Which record each new one is judged against. The gate and the dashboard both ask here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from samebits._core.records.record import Record, shape_of
from samebits._gate.cover import narrowing
from samebits._gate.environment import hardware
from samebits._gate.rules import Baseline
from samebits._gate.runs import subject, time_of

_SAME_DAY = timedelta(hours=12)
_STILL_OPEN = timedelta(hours=36)  # until then a rerun updates its night's findings


class Pair(NamedTuple):
    old: Baseline | None  # None for a new case
    new: Record | None  # None for one that vanished


@dataclass(eq=False)
class Track:
    """One case on one kind of hardware, followed from run to run and from machine to machine."""

    baseline: Baseline
    vanished: bool = False

    @property
    def record(self) -> Record:
        return self.baseline.last


@dataclass(eq=False)
class Night:
    """A whole run, as its reruns have updated it."""

    ended: datetime
    machines: set[str]
    expected: list[Track]  # of the next such run
    pairs: dict[Track, Pair] = field(default_factory=dict)


class Posting(NamedTuple):
    """One run in the ledger."""

    pairs: dict[Track, Pair]
    rerun_of: int  # how many cases the night has, if the run measured only a part of it


Match = tuple[Record, Baseline | None, Track | None]


class Ledger:
    """Takes runs, oldest first."""

    def __init__(self) -> None:
        self.tracks: dict[tuple[str, str | None], list[Track]] = {}  # by subject
        self.nights: list[Night] = []  # that no later one has replaced
        self.partners: dict[str, set[str]] = {}  # for each machine, those that shared a run with it

    def add(self, run: Sequence[Record], whole: bool | None = None) -> Posting:
        """What each record follows. Unless told whether the run is whole, the ledger infers it."""
        machines, ended = {record.machine for record in run}, max(map(time_of, run))
        for machine in machines:
            self.partners.setdefault(machine, set()).update(machines)
        near = set().union(*(self.partners[machine] for machine in machines))
        previous = self._previous_night(run, near, any_will_do=bool(whole))
        if whole is None:
            whole = not (previous and _is_rerun(run, previous, ended))
        pairs = self._follow(run, whole)
        night = Night(ended, machines, list(pairs))

        if previous and whole:
            pairs |= _vanish(previous.expected, list(pairs))
        if previous and previous.machines & near:
            if whole:
                self.nights.remove(previous)
            elif ended - previous.ended <= _STILL_OPEN:
                night = previous
                night.machines |= machines
        for track, pair in pairs.items():
            before = night.pairs.get(track, pair).old or pair.old
            for other in self.nights:
                other.pairs.pop(track, None)
            night.pairs[track] = Pair(before, pair.new)
        self.nights = [other for other in self.nights if other.pairs and other is not night]
        self.nights.append(night)
        return Posting(pairs, len(previous.expected) if previous and not whole else 0)

    def _previous_night(
        self, run: Sequence[Record], near: set[str], any_will_do: bool
    ) -> Night | None:
        """The one most like `run`: of the same cases, on the same machines or else on like ones."""
        subjects, kinds = set(map(subject, run)), set(map(hardware, run))
        emulations = {record.emulated for record in run}
        ranked = []
        for night in self.nights:
            records = [track.record for track in night.expected]
            shared = len(subjects.intersection(map(subject, records)))
            here, alike = bool(night.machines & near), not kinds.isdisjoint(map(hardware, records))
            could_be = any_will_do and any(record.emulated in emulations for record in records)
            if could_be or (shared and (here or alike)):
                ranked.append(((shared > 0, here, alike, shared, night.ended), night))
        return max(ranked, key=lambda item: item[0])[1] if ranked else None

    def _follow(self, run: Sequence[Record], whole: bool) -> dict[Track, Pair]:
        pairs = {}
        for record, old, track in list(self._matches(run)):
            like = old if old and hardware(old.last) == hardware(record) else None
            if like and not whole:
                record = _filled(record, like.last)
            baseline = _advanced(like, record)
            if track is None:
                track = Track(baseline)
                self.tracks.setdefault(subject(record), []).append(track)
            track.baseline, track.vanished = baseline, False
            pairs[track] = Pair(old, record)
        return pairs

    def _matches(self, run: Sequence[Record]) -> Iterator[Match]:
        """A case moves only between like machines that share runs, as a shard does. Any other
        machine lends its latest record once, and keeps its track."""
        measured, taken = {(record.machine, subject(record)) for record in run}, set()
        for record in run:
            tracks = self.tracks.get(subject(record), [])
            like = [track for track in tracks if hardware(track.record) == hardware(record)]
            sources = [
                machine
                for machine in self.partners[record.machine]
                if machine == record.machine or (machine, subject(record)) not in measured
            ]
            free = [t for t in like if t.record.machine in sources and t not in taken]
            last = max(free or like or tracks, key=lambda t: time_of(t.record), default=None)
            taken.add(last if free else None)
            yield record, last.baseline if last else None, last if free else None


def _is_rerun(run: Sequence[Record], night: Night, ended: datetime) -> bool:
    """A record does not say whether its run was whole, so this is inferred."""

    def axes(record: Record) -> tuple[str, ...]:
        return record.op, record.kernel, record.dtype, shape_of(record)

    expected, measured = [track.record for track in night.expected], set(map(subject, run))
    chosen = [set(values) for values in zip(*map(axes, run), strict=True)]
    absent = [record for record in expected if subject(record) not in measured]
    # As by --op, --kernel, --dtype or --shape: each absent case has a value that the run lacks.
    narrowed = bool(absent) and not any(all(map(set.__contains__, chosen, axes(r))) for r in absent)
    share = min(len(run), len(expected) - len(absent)) / len(expected)
    if ended - night.ended > _SAME_DAY:
        return share < (1 / 2 if narrowed else 1 / 5)
    checks = {subject(record): record.checks.keys() for record in expected}
    fewer_checks = all(r.checks.keys() < checks.get(subject(r), set()) for r in run if r.checks)
    return narrowed or share <= 1 / 2 or (fewer_checks and any(r.checks for r in run))


def _vanish(expected: Sequence[Track], measured: Sequence[Track]) -> dict[Track, Pair]:
    """A case that moved to other hardware is on another track, and has not vanished."""
    arrived = Counter(subject(track.record) for track in set(measured) - set(expected))
    present, pairs = set(measured), {}
    for track in expected:
        if track not in present:
            arrived[subject(track.record)] -= 1
            if arrived[subject(track.record)] < 0:
                track.vanished, pairs[track] = True, Pair(track.baseline, None)
    return pairs


def _filled(rerun: Record, old: Record) -> Record:
    """A rerun of fewer checks or sizes leaves the others' verdicts standing."""
    kept = {
        name: result
        for name, result in old.checks.items()
        if name not in rerun.checks
        or (rerun.sweep != old.sweep and narrowing(name, result, rerun.checks[name]))
    }
    if rerun.status != "ok" or not kept:
        return rerun
    drifts = [r.max_logit_drift for r in (old, rerun) if r.max_logit_drift is not None]
    checks = old.checks | rerun.checks | kept
    return replace(rerun, checks=checks, max_logit_drift=max(drifts, default=None))


def _advanced(old: Baseline | None, new: Record) -> Baseline:
    """An error or a skip in between must not hide a change."""
    measured = old.measured if old else None
    if new.status != "ok":
        return Baseline(new, measured)
    verdicts = {name: result for name, result in new.checks.items() if result.verdict != "skipped"}
    earlier = measured.checks if measured else {}
    return Baseline(new, replace(new, checks=earlier | verdicts))
