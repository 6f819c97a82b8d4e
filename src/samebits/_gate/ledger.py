"""Which record each new one is judged against, and which cases a run should have held.

The gate and the dashboard both ask here. All that it knows of a run is `Record.selected`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Literal, NamedTuple

from msgspec.structs import replace

from samebits._core.groups import grouped
from samebits._core.records.files import last_of_each_case, time_of
from samebits._core.records.record import Record
from samebits._core.suites.selection import FILTERS, Selected
from samebits._gate.cover import narrowing
from samebits._gate.environment import bits_comparable, hardware, times_comparable
from samebits._gate.rules import Baseline
from samebits._gate.runs import Subject, subject

RETIRED_AFTER = timedelta(days=30)  # without a record, for a case or a machine
_scope = cache(Selected.scope)
_MOST_SHARDS = 10**6  # that --shard takes

# "history": a run answers only to earlier runs of its own suite and filters.
# "whole": failing those, it answers to the run that it is compared with, as `compare` has it.
# "partial": it need hold no case and no check.
Mode = Literal["history", "whole", "partial"]


class Pair(NamedTuple):
    old: Baseline | None  # None for a new case
    new: Record | None  # None for one that vanished


@dataclass(eq=False)
class Track:
    """One case of one suite, on one machine with one kind of hardware, from run to run."""

    baseline: Baseline
    suite: str | None = None
    scopes: set[Selected | None] = field(default_factory=set)  # that have chosen it
    posted: int = 0  # the number of the last run that held it
    news: Pair | None = None  # what the dashboard shows as its latest change
    vanished: bool = False

    @property
    def record(self) -> Record:
        return self.baseline.last


class Shortfall(NamedTuple):
    """A run holds fewer cases than it selected."""

    selected: Selected
    held: int
    lost_shards: list[int]
    machines: set[str]  # that took part
    unjudged: int  # earlier cases that are absent, but may have been in the lost shards


@dataclass
class Posting:
    """What the ledger made of one run."""

    pairs: dict[Track, Pair] = field(default_factory=dict)
    shortfalls: list[Shortfall] = field(default_factory=list)
    away: set[str] = field(default_factory=set)  # machines that used to take part in such runs


class Match(NamedTuple):
    """A record, the track that lends it a baseline, and that baseline as it was before the run."""

    record: Record
    lender: Track | None
    baseline: Baseline | None


class Ledger:
    """Takes runs, oldest first."""

    def __init__(self) -> None:
        self.tracks: defaultdict[Subject, list[Track]] = defaultdict(list)
        self._partners: defaultdict[str, set[str]] = defaultdict(set)  # that shared a run with it
        self._posted = 0

    def add(self, run: Sequence[Record], mode: Mode = "history") -> Posting:
        posting, machines = Posting(), {record.machine for record in run}
        suites = {record.selected.suite for record in run if record.selected}
        held = {(record.machine, subject(record)) for record in run}
        self._posted += 1
        for machine in machines:
            self._partners[machine] |= machines
        # Baselines are found before any track moves, so that none comes from the run itself.
        parts = [
            (scope, [self._match(record, mode) for record in last_of_each_case(records)])
            for (scope, *_), records in grouped(run, _part).items()
        ]
        for scope, matches in parts:
            records = [match.record for match in matches]
            posting.away.update(set(self._regulars(scope, records)) - machines)
            if scope and mode != "partial":
                expected = self._expected(scope, records)
                if mode == "whole" and not expected:
                    expected = self._replaced(scope, matches, suites - {scope.suite})
                _account(records, expected, held, posting)
            for match in matches:
                track, pair = self._follow(match, scope, mode, suites)
                posting.pairs[track] = pair
        return posting

    def _match(self, record: Record, mode: Mode) -> Match:
        """Prefer the machine's own record, unless the case moves about with its shard."""
        pool = self._partners[record.machine] if _sharded(record) else {record.machine}

        def rank(track: Track) -> tuple[bool, bool, bool, int, bool]:
            alike, machine = hardware(track.record) == hardware(record), track.record.machine
            mine = machine == record.machine
            return alike, _same_suite(track, record), machine in pool, track.posted, mine

        lender = max(self.tracks[subject(record)], key=rank, default=None)
        # Another machine's unlike record is no part of this machine's history.
        if lender and (mode != "history" or _akin(lender.record, record)):
            return Match(record, lender, lender.baseline)
        return Match(record, None, None)

    def _regulars(self, scope: Selected | None, records: Sequence[Record]) -> Iterator[str]:
        """Yield the partners of these machines that have measured these cases before."""
        for record in records:
            for track in self.tracks[subject(record)]:
                earlier = track.record
                if earlier.machine == record.machine:
                    continue
                shared = scope in track.scopes and earlier.machine in self._partners[record.machine]
                if shared and time_of(record) - time_of(earlier) < RETIRED_AFTER:
                    yield earlier.machine

    def _expected(self, scope: Selected, records: Sequence[Record]) -> list[Track]:
        """Return the tracks that this suite, with these filters or fewer, has chosen here."""
        machines, first = {record.machine for record in records}, records[0]
        return [
            track
            for tracks in self.tracks.values()
            for track in tracks
            if track.record.machine in machines or (_sharded(first) and _sharded(track.record))
            if _device(track.record) == _device(first)
            if scope in track.scopes
            or any(_within(scope, s) and _admits(scope, s, track.record) for s in track.scopes)
        ]

    def _replaced(self, scope: Selected, matches: Sequence[Match], beside: set[str]) -> list[Track]:
        """Return the tracks of the last run that had cases in common with a new selection."""
        lenders = [m.lender for m in matches if m.lender and _akin(m.lender.record, m.record)]
        posted = max((track.posted for track in lenders if track.suite not in beside), default=0)
        parts = {_part(track.record) for track in lenders if track.posted == posted}
        return [
            track
            for tracks in self.tracks.values()
            for track in tracks
            if track.posted == posted and _part(track.record) in parts and track.suite not in beside
            if _admits(scope, track.record.selected, track.record)
        ]

    def _follow(
        self, match: Match, scope: Selected | None, mode: Mode, suites: set[str]
    ) -> tuple[Track, Pair]:
        """Move the record's own track on, and return the pair that is to be judged."""
        (record, lender, old), judged = match, match.record
        tracks = self.tracks[subject(record)]
        ours = (t for t in tracks if t.record.machine == record.machine and _same_suite(t, record))
        track = next((t for t in ours if hardware(t.record) == hardware(record)), None)
        baseline = None
        if lender and old and hardware(old.last) == hardware(record):
            earlier = track.record if track and track.posted == self._posted else old.last
            if _same_suite(lender, record):
                if mode == "partial" or _chose_fewer_checks(scope, earlier.selected, mode):
                    judged = _filled(record, earlier, wider_too=mode != "whole")
                baseline = _advanced(old, judged)
                if _sharded(record) and lender is not track and lender.posted < self._posted:
                    lender.news = None  # the case has moved on to this machine
            elif mode != "whole" or lender.suite in suites:
                judged = _filled(record, earlier, wider_too=True)
        baseline = baseline or _advanced(None, record)
        if track is None:
            tracks.append(track := Track(baseline))
        # A rerun updates its night's findings, so it keeps that night's baseline.
        night = track.news.old if track.news and track.news.new else None
        rerun = scope and any(s != scope and _within(scope, s) for s in track.scopes)
        recent = rerun and night and time_of(record) - time_of(night.last) < RETIRED_AFTER
        track.news = Pair(night if recent else old, judged)
        track.baseline, track.posted, track.vanished = baseline, self._posted, False
        track.suite = scope.suite if scope else track.suite
        track.scopes.add(scope)
        return track, Pair(old, judged)


def _sharded(record: Record) -> bool:
    return record.selected is not None and record.selected.shard[1] > 1


def _part(record: Record) -> tuple[Selected | None, object, str | None]:
    """Return a key that is equal for the records that one selection's commands wrote in a run."""
    scope = record.selected and _scope(record.selected)
    return scope, _device(record), None if _sharded(record) else record.machine


def _device(record: Record) -> object:
    """A suite lists other kernels for a GPU than for a CPU."""
    return record.env.device_type, record.emulated


def _akin(old: Record, new: Record) -> bool:
    return old.machine == new.machine or hardware(old) == hardware(new)


def _same_suite(track: Track, record: Record) -> bool:
    return record.selected is None or track.suite in (None, record.selected.suite)


def _within(scope: Selected, wider: Selected | None) -> bool:
    """Whether `scope` is `wider`, or adds filters to it."""
    if wider is None or scope.suite != wider.suite:
        return False
    return all(getattr(wider, name) in ((), getattr(scope, name)) for name in FILTERS)


def _admits(scope: Selected, earlier: Selected | None, record: Record) -> bool:
    """Whether the filters that `scope` adds to an earlier selection are sure to keep its case."""
    added = (name for name in FILTERS if getattr(scope, name) and not getattr(earlier, name, ()))
    return all(
        name in ("op", "kernel", "dtype") and getattr(record, name) in getattr(scope, name)
        for name in added
    )


def _chose_fewer_checks(scope: Selected | None, earlier: Selected | None, mode: Mode) -> bool:
    if scope is None:  # it selected just the checks that it holds
        return True
    dropped = earlier is not None and not set(earlier.check) <= set(scope.check)
    return bool(scope.check) and not (dropped and mode == "whole")


def _account(
    records: Sequence[Record],
    expected: Sequence[Track],
    held: set[tuple[str, Subject]],
    posting: Posting,
) -> None:
    """Post what one selection lacks. While a shard is lost, no case is known to have vanished."""
    selected, machines = max(records, key=time_of).selected, {r.machine for r in records}
    assert selected is not None
    absent = [
        track
        for track in expected
        if held.isdisjoint((m, subject(track.record)) for m in (*machines, track.record.machine))
    ]
    by_case = grouped((t for t in absent if not t.vanished), lambda track: subject(track.record))
    latest = [max(tracks, key=lambda track: track.posted) for tracks in by_case.values()]
    if (count := len(set(map(subject, records)))) < selected.cases:
        shards = {record.selected.shard[0] for record in records if record.selected}
        lost = sorted(set(range(1, min(selected.shard[1], _MOST_SHARDS) + 1)) - shards)
        unjudged = len(latest) if lost else 0
        posting.shortfalls.append(Shortfall(selected, count, lost, machines, unjudged))
        if lost:
            posting.away.update({t.record.machine for t in latest} - {m for m, _ in held})
            return
    for track in absent:
        track.vanished, track.news = True, None  # it is news for one run
    for track in latest:
        track.news = posting.pairs[track] = Pair(track.baseline, None)


def _filled(rerun: Record, old: Record, wider_too: bool) -> Record:
    """Leave standing the verdicts of checks that a rerun left out, or tried at far fewer sizes."""
    wider_too &= rerun.sweep != old.sweep
    kept = {
        name: result
        for name, result in old.checks.items()
        if name not in rerun.checks or (wider_too and narrowing(name, result, rerun.checks[name]))
    }
    if not kept or rerun.status != "ok" or not bits_comparable(old, rerun):
        return rerun
    drifts = [r.max_logit_drift for r in (old, rerun) if r.max_logit_drift is not None]
    checks = old.checks | rerun.checks | kept
    return replace(rerun, checks=checks, max_logit_drift=max(drifts, default=None))


def _advanced(old: Baseline | None, new: Record) -> Baseline:
    """Return the next baseline. An error, a skip or a busy night must not hide a later change."""
    measured = old.measured if old else None
    if new.status != "ok":
        return Baseline(new, measured)
    checks = {name: result for name, result in new.checks.items() if result.verdict != "skipped"}
    timings = {timing.label: timing for timing in new.timings if not timing.disturbed}
    if measured and bits_comparable(measured, new):
        checks = measured.checks | checks
        if times_comparable(measured, new) and measured.input_digest == new.input_digest:
            timings = {timing.label: timing for timing in measured.timings} | timings
    return Baseline(new, replace(new, checks=checks, timings=tuple(timings.values())))
