"""Finds each new record's baseline, and the cases that a run should have held but does not.

The gate and the dashboard both use this. It goes by what each record says that its run selected,
in `Record.selected`, and never by the clock. A *scope* is that selection's suite and filters,
without its shard. Machines that have shared a run id are *partners*.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from samebits._core.groups import grouped
from samebits._core.records.files import last_of_each_case, time_of
from samebits._core.records.record import Record
from samebits._core.suites.selection import FILTERS, Selected
from samebits._gate.baseline import Baseline, hardware, next_baseline, with_earlier_verdicts
from samebits._gate.runs import Subject, subject

# Which cases a run must hold:
# "history": those that earlier runs of its scope held. The dashboard uses this.
# "whole": the same, or if its scope is new, those of the run that it replaces. For `compare`.
# "partial": none. For `compare --partial`.
Mode = Literal["history", "whole", "partial"]

# Why a case is missing:
# "unreported": its shard was lost. "vanished": the last run of its scope did not hold it.
# "retired": a later, complete run did not hold it either, so the suite has dropped it.
Absence = Literal["unreported", "vanished", "retired"]

_MOST_SHARDS = 10**6  # that --shard takes
_scope = cache(Selected.scope)


class Shortfall(NamedTuple):
    """A run holds fewer cases than it selected."""

    selected: Selected
    held: int
    lost_shards: list[int]
    machines: set[str]  # that took part


class Pair(NamedTuple):
    old: Baseline | None  # None for a new case
    new: Record | None  # None for one that vanished


@dataclass(eq=False)
class Track:
    """The history of one case in one suite, on one machine with one kind of hardware."""

    baseline: Baseline
    hardware: object
    suite: str | None = None
    scopes: set[Selected | None] = field(default_factory=set)  # that have selected the case
    run_number: int = 0  # of the last run that held it
    news: Pair | None = None  # the comparison that the dashboard shows as its latest change
    absence: Absence | None = None

    @property
    def record(self) -> Record:
        return self.baseline.last


@dataclass
class Outcome:
    """The comparisons to make for one run, and what the run lacks."""

    pairs: dict[Track, Pair] = field(default_factory=dict)
    shortfalls: list[Shortfall] = field(default_factory=list)
    away: set[str] = field(default_factory=set)  # machines that used to take part in such runs
    unjudged: int = 0  # earlier cases that an incomplete run lacks, and that did not newly vanish


class _Match(NamedTuple):
    record: Record
    source: Track | None  # of its baseline
    baseline: Baseline | None  # as it was before this run


class Ledger:
    """Holds every case's tracks. Add runs to it, oldest first."""

    def __init__(self) -> None:
        self.tracks: defaultdict[Subject, list[Track]] = defaultdict(list)
        self._partners: defaultdict[str, set[str]] = defaultdict(set)  # by machine
        self._runs = 0

    def add(self, run: Sequence[Record], mode: Mode = "history") -> Outcome:
        outcome, machines = Outcome(), {record.machine for record in run}
        suites = {record.selected.suite for record in run if record.selected}
        held = {(record.machine, subject(record)) for record in run}
        self._runs += 1
        for machine in machines:
            self._partners[machine] |= machines
        # All baselines are found before any track moves, so that none comes from this run.
        parts = [
            (scope, [self._match(record, mode) for record in last_of_each_case(records)])
            for (scope, *_), records in grouped(run, _part).items()
        ]
        for scope, matches in parts:
            records = [match.record for match in matches]
            if scope and mode != "partial":
                expected = self._selected_before(scope, records)
                if mode == "whole" and not expected:
                    expected = self._replaced(scope, matches, suites - {scope.suite})
                _note_absences(scope, records, expected, held, outcome)
            for match in matches:
                track, pair = self._advance(match, scope, mode, suites)
                outcome.pairs[track] = pair
            outcome.away.update(
                track.record.machine
                for record in records
                for track in self.tracks[subject(record)]
                if scope in track.scopes and track.record.machine in self._partners[record.machine]
            )
        outcome.away -= machines
        return outcome

    def _pool(self, record: Record) -> set[str]:
        """Return the machines that may run this case: any partner, if the run is sharded."""
        return self._partners[record.machine] if _is_sharded(record) else {record.machine}

    def _match(self, record: Record, mode: Mode) -> _Match:
        """Find the baseline. Prefer like hardware, then the same suite, pool and latest run."""
        pool, kind = self._pool(record), hardware(record)

        def preference(track: Track) -> tuple[bool, bool, bool, int, bool]:
            machine, alike = track.record.machine, track.hardware == kind
            own_machine = machine == record.machine
            return alike, _same_suite(track, record), machine in pool, track.run_number, own_machine

        tracks = self.tracks[subject(record)]
        source = max(tracks, key=preference) if tracks[1:] else next(iter(tracks), None)
        # `compare` takes an unrelated machine's record too, to report that it cannot compare.
        if source and (mode != "history" or _same_machine_or_hardware(source.record, record)):
            return _Match(record, source, source.baseline)
        return _Match(record, None, None)

    def _selected_before(self, scope: Selected, records: Sequence[Record]) -> list[Track]:
        """Return these machines' tracks that this scope, or a wider one, has selected."""
        pool = set.union(*map(self._pool, records))
        machines, device = {record.machine for record in records}, _device(records[0])
        return [
            track
            for tracks in self.tracks.values()
            for track in tracks
            if track.record.machine in (pool if _is_sharded(track.record) else machines)
            and _device(track.record) == device
            and (
                scope in track.scopes
                or any(
                    _narrows(scope, wider) and _keeps_case(scope, wider, track.record)
                    for wider in track.scopes
                )
            )
        ]

    def _replaced(
        self, scope: Selected, matches: Sequence[_Match], other_suites: set[str]
    ) -> list[Track]:
        """For a new scope, return the tracks of the last run with which it shares a case."""
        sources = [
            source
            for record, source, _ in matches
            if source and _same_machine_or_hardware(source.record, record)
            if source.suite not in other_suites
        ]
        last = max((source.run_number for source in sources), default=0)
        parts = {_part(source.record) for source in sources if source.run_number == last}
        return [
            track
            for tracks in self.tracks.values()
            for track in tracks
            if track.run_number == last and _part(track.record) in parts
            if _keeps_case(scope, track.record.selected, track.record)
        ]

    def _advance(
        self, match: _Match, scope: Selected | None, mode: Mode, suites: set[str]
    ) -> tuple[Track, Pair]:
        """Add the record to its own track. Return that track, and the pair that is to be judged."""
        record, source, old = match
        judged, carried, kind = record, None, hardware(record)
        track = self._own_track(record, kind)
        if source and old and source.hardware == kind:
            # A rerun may share its night's run id, and then builds on that night's record.
            earlier = track.record if track and track.run_number == self._runs else old.last
            if _same_suite(source, record):
                if mode == "partial" or _may_leave_out_checks(scope, earlier.selected, mode):
                    judged = with_earlier_verdicts(record, earlier, keep_wider=mode != "whole")
                carried = next_baseline(old, judged)
                if _is_sharded(record) and source is not track and source.run_number < self._runs:
                    source.news = None  # the case has moved here with its shard
                    source.scopes.discard(scope)
            elif mode != "whole" or source.suite in suites:  # this suite does not replace that one
                judged = with_earlier_verdicts(record, earlier, keep_wider=True)
        baseline = carried or next_baseline(None, record)
        if track is None:
            self.tracks[subject(record)].append(track := Track(baseline, kind))
        # A rerun updates its night's findings, so it is shown against that night's baseline.
        is_rerun = scope and any(_narrows(scope, wider) for wider in track.scopes - {scope})
        nights_baseline = track.news.old if is_rerun and track.news and track.news.new else None
        track.news = Pair(nights_baseline or old, judged)
        track.baseline, track.run_number, track.absence = baseline, self._runs, None
        track.suite = scope.suite if scope else track.suite
        track.scopes.add(scope)
        return track, Pair(old, judged)

    def _own_track(self, record: Record, kind: object) -> Track | None:
        for track in self.tracks[subject(record)]:
            here = track.record.machine == record.machine
            if here and _same_suite(track, record) and track.hardware == kind:
                return track
        return None


def _note_absences(
    scope: Selected,
    records: Sequence[Record],
    expected: Sequence[Track],
    held: set[tuple[str, Subject]],
    outcome: Outcome,
) -> None:
    """Mark the expected tracks that `records`, one part of a run, do not hold."""
    machines, missing = {record.machine for record in records}, _shortfall(records)
    outcome.shortfalls += [missing] if missing else []
    absent = [
        track
        for track in expected
        if track.absence != "retired" and (track.record.machine, subject(track.record)) not in held
        if held.isdisjoint((machine, subject(track.record)) for machine in machines)
    ]
    for tracks in grouped(absent, lambda track: subject(track.record)).values():
        latest = max(tracks, key=lambda track: track.run_number)
        if missing and missing.lost_shards:  # the case may have been in one of those
            latest.absence = latest.absence or "unreported"
            outcome.away.add(latest.record.machine)
            outcome.unjudged += 1
        elif latest.absence != "vanished":
            for track in tracks:
                track.absence, track.news = "vanished", None
            latest.news = outcome.pairs[latest] = Pair(latest.baseline, None)
        elif missing:
            outcome.unjudged += 1
        elif scope in latest.scopes:  # and not a rerun, which leaves its night's findings standing
            for track in tracks:
                track.absence, track.news = "retired", None


def _part(record: Record) -> tuple[Selected | None, object, str | None]:
    """Return a key that is equal for all that one command, or one set of shards, wrote in a run."""
    scope = record.selected and _scope(record.selected)
    return scope, _device(record), None if _is_sharded(record) else record.machine


def _device(record: Record) -> object:
    """Return the kind of device, since a suite lists other kernels for a GPU than for a CPU."""
    return record.env.device_type, record.emulated


def _same_machine_or_hardware(old: Record, new: Record) -> bool:
    return old.machine == new.machine or hardware(old) == hardware(new)


def _same_suite(track: Track, record: Record) -> bool:
    return record.selected is None or track.suite in (None, record.selected.suite)


def _may_leave_out_checks(scope: Selected | None, earlier: Selected | None, mode: Mode) -> bool:
    """Whether `--check` excuses absent checks. For `compare`, a shortened list does not."""
    if scope is None:  # it selected just the checks that it holds
        return True
    shortened = earlier is not None and not set(earlier.check) <= set(scope.check)
    return bool(scope.check) and not (shortened and mode == "whole")


def _is_sharded(record: Record) -> bool:
    return record.selected is not None and record.selected.shard[1] > 1


def _narrows(scope: Selected, wider: Selected | None) -> bool:
    """Whether `scope` is `wider`, or adds filters to it."""
    if wider is None or scope.suite != wider.suite:
        return False
    return all(getattr(wider, name) in ((), getattr(scope, name)) for name in FILTERS)


def _keeps_case(scope: Selected, earlier: Selected | None, record: Record) -> bool:
    """Whether the filters that `scope` adds to an earlier selection are sure to keep its case."""
    added = (name for name in FILTERS if getattr(scope, name) and not getattr(earlier, name, ()))
    return all(
        name in ("op", "kernel", "dtype") and getattr(record, name) in getattr(scope, name)
        for name in added
    )


def _shortfall(records: Sequence[Record]) -> Shortfall | None:
    """Return what is missing from the records of one scope in one run, if anything is."""
    selected, held = max(records, key=time_of).selected, len(set(map(subject, records)))
    if selected is None or held >= selected.cases:
        return None
    reported = {record.selected.shard[0] for record in records if record.selected}
    lost = set(range(1, min(selected.shard[1], _MOST_SHARDS) + 1)) - reported
    return Shortfall(selected, held, sorted(lost), {record.machine for record in records})
