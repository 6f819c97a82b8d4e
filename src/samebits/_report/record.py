"""Filling in a record's text fields from its data, before it is stored or returned."""

from msgspec.structs import replace

from samebits._core.records.cause import Cause, Kind, find_cause
from samebits._core.records.record import Accuracy, CheckResult, Record
from samebits._core.suites.ops import OPS
from samebits._core.text import plural
from samebits._report.causes import cause_text, causes_text
from samebits._report.cover import check_cover, drift_note
from samebits._report.witness import target_name, witness_text
from samebits._report.wording import HOW_TO_NARROW, replay_command


def worded(record: Record) -> Record:
    """Return the record with its text fields filled in. One without data keeps its old text."""
    reason = causes_text(record.causes, record.dtype) or record.reason
    if record.status == "error" and any(c.kind == Kind.RAISED and c.stage for c in record.causes):
        reason = f"{reason}. {HOW_TO_NARROW}"
    return replace(
        record,
        checks={name: _worded_check(record, name) for name in record.checks},
        accuracy=record.accuracy and _worded_accuracy(record.accuracy),
        reason=reason,
        drift_note=drift_note(record),
    )


def _worded_check(record: Record, name: str) -> CheckResult:
    result = record.checks[name]
    if record.op not in OPS:
        return replace(result, reason=causes_text(result.causes) or result.reason)
    witness, cover = result.witness, check_cover(result)
    if witness and witness.row is not None:
        command = replay_command(record, name)
        witness = replace(witness, text=witness_text(name, witness), command=command)
    if cover and find_cause(record.causes, Kind.NOT_WIDENED):
        cover += f", in {record.dtype} only"
    reason = "; ".join(_check_cause(result, cause) for cause in result.causes)
    return replace(
        result, witness=witness, cover=cover or result.cover, reason=reason or result.reason
    )


def _check_cause(result: CheckResult, cause: Cause) -> str:
    """Word a cause with the number of trials that it cost."""
    trials = plural(result.trials, "trial")
    if cause.kind == Kind.DECLINED:
        where = f", in {target_name(cause.stage)}" if cause.stage else ""
        return f"the kernel declined {result.declined:,} of {trials}: {cause.detail}{where}"
    if cause.kind == Kind.MEMORY:
        return f"{result.cut_for_memory:,} of {trials} cut for memory"
    if cause.kind == Kind.TIME_LIMIT:
        return f"{result.cut - result.cut_for_memory:,} of {trials} cut for time"
    return cause_text(cause)


def _worded_accuracy(accuracy: Accuracy) -> Accuracy:
    places = [accuracy.target and target_name(accuracy.target), accuracy.output]
    worst = ", in ".join(filter(None, [accuracy.schedule, *places]))
    return replace(accuracy, worst=worst or accuracy.worst)
