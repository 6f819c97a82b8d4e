"""Exports records to other tools. What was not measured is left out, never written as 0."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samebits._core.records.record import Record, Timing, shape_of, with_verdict
from samebits._gate.cover import untried, without_bits
from samebits._report.cover import gaps
from samebits._report.gate.summary import reach
from samebits._report.record import BUSY, case_name, oracle_name

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_TIMING_COLUMNS = (
    *("label", "phase", "size", "seconds", "spread", "samples", "throughput", "unit"),
    *("vs_torch", "graph_seconds", "graph_vs_torch"),
)
_ENV_COLUMNS = ("device_name", "threads", "torch", "triton", "cuda", "driver", "commit")


def differing_share(record: Record) -> float | None:
    """Return the share of all compared elements whose bits differed."""
    compared = sum(result.compared for result in record.checks.values())
    differing = sum(result.differing for result in record.checks.values())
    return differing / compared if compared else None


def to_csv(records: Sequence[Record]) -> str:
    """Write a row for each timing, or one for a case that has none."""
    checks = list(dict.fromkeys(name for record in records for name in record.checks))
    text = io.StringIO()
    writer = csv.writer(text)
    for number, record in enumerate(records):
        case = _case_columns(record, checks)
        caveats = {
            "emulated": record.emulated,
            "cover": reach([record]),
            "left_out": _left_out(record),
            "error_against": None if record.error is None else oracle_name(record),
            "kernel_version": record.kernel_version,
        }
        if number == 0:
            writer.writerow([*case, *_TIMING_COLUMNS, *caveats, "disturbed"])
        for timing in record.timings or [None]:
            figures = [getattr(timing, column, None) for column in _TIMING_COLUMNS]
            busy = BUSY if timing and timing.disturbed else None
            writer.writerow(map(_as_text, [*case.values(), *figures, *caveats.values(), busy]))
    return text.getvalue()


def _case_columns(record: Record, checks: Sequence[str]) -> dict[str, object]:
    verdicts = {name: result.verdict for name, result in record.checks.items()}
    return {
        "run": record.run,
        "time": record.env.time,
        "machine": record.machine,
        **{column: getattr(record.env, column) for column in _ENV_COLUMNS},
        "case": record.case,
        "op": record.op,
        "kernel": record.kernel,
        "dtype": record.dtype,
        "shape": shape_of(record),
        **{f"check_{name}": verdicts.get(name) for name in checks},
        "differing_share": differing_share(record),
        "max_logit_drift": record.max_logit_drift,
        "fp64_error": record.error,
        # Bare hex such as 12345e67 would be read as a number.
        "output_digest": record.output_digest and f"#{record.output_digest}",
    }


def _left_out(record: Record) -> str:
    notes = {name: gaps([result]) for name, result in record.checks.items()}
    notes |= {name: notes.get(name) or "not tried" for name in untried(record)}
    notes |= {"logprobs": "not given"} if without_bits(record) else {}
    return "; ".join(f"{name}: {note}" for name, note in notes.items() if note)


def _as_text(cell: object) -> object:
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky else cell


def to_github(records: Sequence[Record]) -> str:
    """Write github-action-benchmark's `customSmallerIsBetter`, which suits no throughput."""
    entries: list[dict[str, Any]] = []
    for name, record in _named(records):
        version, cover = record.env.torch, reach([record])
        notes = [version and f"torch {version}", cover and f"cover {cover}", _left_out(record)]
        extra = ", ".join([record.machine, *filter(None, notes)])
        for measure, unit, value in _numerics(record):
            entries.append({"name": f"{name} {measure}", "unit": unit, "value": value})
            entries[-1]["extra"] = extra
        for timing in _undisturbed(record):
            microseconds = timing.seconds * 1e6
            entries.append(
                {
                    "name": f"{name} {timing.label}",
                    "unit": "us",
                    "value": microseconds,
                    "range": f"± {microseconds * timing.spread / 2:.3g}",
                    "extra": extra,
                }
            )
    return _json(entries)


def to_bencher(records: Sequence[Record]) -> str:
    """Write the Bencher Metric Format, whose built-in `latency` is in nanoseconds."""
    benchmarks: dict[str, dict[str, Any]] = {}
    for name, record in _named(records):
        if measures := {measure: {"value": value} for measure, _, value in _numerics(record)}:
            benchmarks[name] = measures
        for timing in _undisturbed(record):
            benchmarks[f"{name} {timing.label}"] = {"latency": _latency(timing)}
    return _json(benchmarks)


def _undisturbed(record: Record) -> list[Timing]:
    """Leave out disturbed timings, since these tools would draw them and raise alerts on them."""
    return [timing for timing in record.timings if not timing.disturbed]


def _latency(timing: Timing) -> dict[str, float]:
    value = timing.seconds * 1e9
    half = value * timing.spread / 2
    return {"value": value, "lower_value": max(0.0, value - half), "upper_value": value + half}


def _named(records: Sequence[Record]) -> Iterator[tuple[str, Record]]:
    several = len({record.machine for record in records}) > 1
    for record in records:
        yield f"{record.machine}: " * several + case_name(record), record


def _numerics(record: Record) -> list[tuple[str, str, float]]:
    share = differing_share(record)
    differing_checks = None if share is None else len(with_verdict(record, "differs"))
    lost = sum(result.declined + result.cut for result in record.checks.values())
    measures = [
        ("differing-checks", "checks", differing_checks),
        ("differing-share", "share", share),
        ("max-logit-drift", "logits", record.max_logit_drift),
        ("fp64-error", "relative", record.error),
        ("lost-trials", "trials", lost or None),
        ("untried-checks", "checks", len(untried(record)) or None),
        ("disturbed-timings", "timings", sum(t.disturbed for t in record.timings) or None),
    ]
    return [(name, unit, value) for name, unit, value in measures if value is not None]


def _json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


# Each format's writer, and a pattern for the start of a file that it wrote.
_NAME = r'"[^\n]*/[^\n]*/[^\n]*/[^\n]*"'
FORMATS: dict[str, tuple[Callable[[Sequence[Record]], str], str]] = {
    "csv": (to_csv, "run,time,machine,device_name,"),
    "github-action-benchmark": (to_github, rf'\[\]\s*$|\[\s+{{\s+"name": {_NAME},\s+"unit": '),
    "bencher": (to_bencher, rf'{{}}\s*$|{{\s+{_NAME}: {{\s+"[\w-]+": {{\s+"value": '),
}
