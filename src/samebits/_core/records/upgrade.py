"""Bringing the records of earlier releases up to date, once, as they are read."""

import shlex

from msgspec.structs import replace

from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import MAX_WAITED, CheckResult, Record, Timing


def upgraded(record: Record) -> Record:
    """Fill in the fields that the record's release did not have. A new record is unchanged."""
    if record.method.bits >= 3:
        return record
    return replace(
        record,
        checks={name: _upgraded_check(result) for name, result in record.checks.items()},
        timings=tuple(map(_upgraded_timing, record.timings)),
    )


def _upgraded_check(result: CheckResult) -> CheckResult:
    witness = result.witness
    if witness and witness.command and witness.case is None:
        result = replace(result, witness=replace(witness, case=_replayed_case(witness.command)))
    reason = result.reason or ""
    if result.verdict == "skipped" and not result.causes and reason.startswith("applies to"):
        result = replace(result, causes=(Cause(kind=Kind.NOT_APPLICABLE, detail=reason),))
    return result


def _replayed_case(command: str) -> str | None:
    """Return the case in a stored command, which was once the only field that named it."""
    try:
        words = shlex.split(command)
    except ValueError:
        return None
    return words[2] if words[:2] == ["samebits", "replay"] and words[2:] else None


def _upgraded_timing(timing: Timing) -> Timing:
    if (timing.waited or 0) <= MAX_WAITED:
        return timing
    ratios = dict.fromkeys(("vs_torch", "graph_vs_torch", "of_bandwidth", "of_matmul"))
    return replace(timing, disturbed=True, **ratios)
