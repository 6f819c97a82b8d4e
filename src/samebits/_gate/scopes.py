"""Compares the suites, filters and shards that runs selected. See `ledger` for the terms."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from samebits._core.records.files import time_of
from samebits._core.records.record import Record
from samebits._core.suites.selection import FILTERS, Selected
from samebits._gate.runs import subject

_MOST_SHARDS = 10**6  # that --shard takes
_scope = cache(Selected.scope)


class Shortfall(NamedTuple):
    """A run holds fewer cases than it selected."""

    selected: Selected
    held: int
    lost_shards: list[int]
    machines: set[str]  # that took part


def scope_of(record: Record) -> Selected | None:
    return record.selected and _scope(record.selected)


def is_sharded(record: Record) -> bool:
    return record.selected is not None and record.selected.shard[1] > 1


def narrows(scope: Selected, wider: Selected | None) -> bool:
    """Whether `scope` is `wider`, or adds filters to it."""
    if wider is None or scope.suite != wider.suite:
        return False
    return all(getattr(wider, name) in ((), getattr(scope, name)) for name in FILTERS)


def keeps_case(scope: Selected, earlier: Selected | None, record: Record) -> bool:
    """Whether the filters that `scope` adds to an earlier selection are sure to keep its case."""
    added = (name for name in FILTERS if getattr(scope, name) and not getattr(earlier, name, ()))
    return all(
        name in ("op", "kernel", "dtype") and getattr(record, name) in getattr(scope, name)
        for name in added
    )


def shortfall(records: Sequence[Record]) -> Shortfall | None:
    """Return what is missing from the records of one scope in one run, if anything is."""
    selected, held = max(records, key=time_of).selected, len(set(map(subject, records)))
    if selected is None or held >= selected.cases:
        return None
    reported = {record.selected.shard[0] for record in records if record.selected}
    lost = set(range(1, min(selected.shard[1], _MOST_SHARDS) + 1)) - reported
    return Shortfall(selected, held, sorted(lost), {record.machine for record in records})
