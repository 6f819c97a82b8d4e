"""Collects what changed in a set of cases, each against its baseline."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from samebits._core.groups import grouped
from samebits._core.records.record import Record
from samebits._gate.baseline import hardware, times_comparable
from samebits._gate.ledger import Ledger, Pair, Shortfall
from samebits._gate.rules import Change, Kind, case_changes
from samebits._gate.speed import speed_changes

_HARDWARE = ("device_name", "cpu", "cpu_capability", "threads")
_FIELDS = ("torch", "triton", "driver", "cuda", *_HARDWARE, "python", "samebits", "commit")
_NAMES = ("method", "kernel_version", *_FIELDS)
_values = attrgetter("method.bits", "kernel_version", *(f"env.{name}" for name in _FIELDS))


class EnvChange(NamedTuple):
    name: str  # a field of `Env` or one of its flags, "method" or "kernel_version"
    before: object
    after: object


@dataclass(frozen=True)
class Review:
    old: list[Record]
    new: list[Record]
    changes: list[Change]
    environment: list[EnvChange]
    cases: int  # including those that vanished
    compared: int  # of those, with a baseline on like hardware and by the same method
    elsewhere: int  # measured before only on other hardware
    remeasured: int  # last measured by another method
    untimed: int  # whose times cannot be compared with their baseline's
    speed_limit: float | None  # the logarithm of the slow-down at which a typical timing fails
    shortfalls: Sequence[Shortfall] = ()
    unjudged: int = 0  # earlier cases that an incomplete run lacks
    away: Sequence[str] = ()  # machines that took no part

    def of_kind(self, *kinds: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind in kinds]

    @property
    def inconclusive(self) -> bool:
        """Whether a regression could be hidden, because something could not be compared."""
        return bool(not self.compared or self.elsewhere or self.remeasured or self.unjudged)


def review(pairs: Iterable[Pair]) -> Review:
    pairs = list(pairs)
    changes = [change for pair in pairs for change in case_changes(*pair)]
    both = [(old, new) for old, new in pairs if old and new]
    ran = [(old.measured or old.last, new) for old, new in both if new.status != "skipped"]
    alike = [(old, new) for old, new in ran if hardware(old) == hardware(new)]
    compared = sum(old.method.bits == new.method.bits for old, new in alike)
    timed = [
        (old, new) for old, new in ran if old.status == "ok" and new.timings and not new.server
    ]
    timed_alike = [pair for pair in timed if times_comparable(*pair)]
    limits = []
    for machine_pairs in grouped(timed_alike, lambda pair: pair[1].machine).values():
        moved, machine_limits = speed_changes(machine_pairs)
        changes += moved
        limits += machine_limits
    return Review(
        old=[old.last for old, _ in pairs if old],
        new=[new for _, new in pairs if new],
        changes=changes,
        environment=_env_changes((old.last, new) for old, new in both),
        cases=len(pairs),
        compared=compared,
        elsewhere=len(ran) - len(alike),
        remeasured=len(alike) - compared,
        untimed=len(timed) - len(timed_alike),
        speed_limit=statistics.median(limits) if limits else None,
    )


def compare(
    history: Iterable[Sequence[Record]], new: Sequence[Record], partial: bool = False
) -> Review:
    """Review one run against the runs before it."""
    ledger = Ledger()
    for place, run in enumerate(history):
        # Stop at the new run. If it comes first, the user may just have given two runs one id.
        if run[0].run == new[0].run and (place or all(record in new for record in run)):
            break
        ledger.add(run)
    outcome = ledger.add(new, "partial" if partial else "whole")
    return replace(
        review(outcome.pairs.values()),
        shortfalls=outcome.shortfalls,
        unjudged=outcome.unjudged,
        away=sorted(outcome.away),
    )


def _env_changes(pairs: Iterable[tuple[Record, Record]]) -> list[EnvChange]:
    """Return each distinct change between the old and new records of these pairs."""
    # Cases of one run mostly share their environment, so the distinct pairs are few.
    distinct = dict.fromkeys(
        (_settings(old), _settings(new))
        for old, new in pairs
        if _values(old) != _values(new) or old.env.flags != new.env.flags
    )
    changes: dict[EnvChange, None] = {}
    for old, new in distinct:
        before, after = (
            dict(zip(_NAMES, values, strict=True), **dict(flags)) for values, flags in (old, new)
        )
        for name in before | after:
            if before.get(name) != after.get(name):
                changes[EnvChange(name, before.get(name), after.get(name))] = None
    return list(changes)


def _settings(record: Record) -> tuple[tuple[object, ...], tuple[tuple[str, str], ...]]:
    return _values(record), tuple(record.env.flags.items())
