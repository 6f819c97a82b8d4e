"""Builds the messages of `assert_same_bits` and `assert_invariant`."""

from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import Record, barely_tried, inconclusive, unproven, with_verdict
from samebits._report.cover import left_out, not_finite, tried_lines
from samebits._report.record import accuracy_problem
from samebits._report.witness import witness_lines

_HOW_TO_PASS = (
    "A check that could not be tried is no pass. Leave it out of `checks`, or list the sizes that "
    "the kernel takes in the sweep keys batch, sizes and lengths."
)


def failure_message(record: Record, *, named: bool) -> str | None:
    """Say why the record is no pass, if so. `named` says that the caller chose its checks."""
    problems = [] if record.status == "ok" else [f"{record.status}: {record.reason}"]
    if record.status == "ok" and find_cause(record.causes, Kind.SAFETY_LIMIT):
        problems.append("it was not finished; lower the sweep key wide_work, or set wide_seconds")
    problems += [accuracy_problem(record)] if record.accurate is False else []
    for name in with_verdict(record, "differs"):
        problems += witness_lines(record, name)
    # The decoder's schedules belong to every check, so its drift counts only if none was left out.
    if record.max_logit_drift and not named and not with_verdict(record, "differs"):
        problems.append("its logits drift in the built-in decoder")
    doubts = with_verdict(record, "skipped") if named else unproven(record)
    for name in doubts:
        result = record.checks[name]
        if result.compared and name in barely_tried(record):
            problems.append(f"{name} was barely tried: {left_out([result])}")
        else:
            problems.append(f"{name} was skipped: {result.reason}")
    if not problems and inconclusive(record):
        problems.append("it is inconclusive")
    if not problems:
        return None
    notes = [doubts and _HOW_TO_PASS, record.status == "ok" and record.reason, record.drift_note]
    lines = [record.case, *problems, *(note for note in notes if isinstance(note, str))]
    return "\n  ".join(lines + tried_lines(record))


def shortfall(record: Record) -> str | None:
    """Say what a record that passes has left out, if anything."""
    by_check = {name: left_out([result]) for name, result in record.checks.items()}
    limits = [f"{name}: {text}" for name, text in by_check.items() if text]
    limits += filter(None, [not_finite(record.checks.values()), record.reason])
    return f"samebits: {record.case} was not fully tried. {'; '.join(limits)}" if limits else None
