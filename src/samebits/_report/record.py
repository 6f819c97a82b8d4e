"""Filling in a record's text fields from its data, before it is stored or returned."""

from msgspec.structs import replace

from samebits._core.records.record import Record
from samebits._report.causes import causes_text
from samebits._report.cover import drift_note


def worded(record: Record) -> Record:
    checks = {
        name: replace(result, reason=causes_text(result.causes) or result.reason)
        for name, result in record.checks.items()
    }
    reason = causes_text(record.causes) or record.reason
    return replace(record, checks=checks, reason=reason, drift_note=drift_note(record))
