"""Prints one record in full, for `samebits show`. None of a record's text is trusted."""

import shlex
import textwrap

from samebits._core.records.record import (
    CheckResult,
    Record,
    Timing,
    oracle_dtype,
    speed_ratio,
    with_verdict,
)
from samebits._core.suites.case import split_case
from samebits._core.suites.ops import DECODER_OPS
from samebits._core.text import duration, figure
from samebits._report.cover import not_finite, tried_lines
from samebits._report.record import (
    BUSY,
    accuracy_problem,
    case_name,
    oracle_name,
    speculation_sentence,
)
from samebits._report.terminal import say, say_command, say_verbatim, table
from samebits._report.witness import replay_command


def show_record(record: Record) -> None:
    say(case_name(record), "bold")
    if record.reason:
        say(f"{'note' if record.status == 'ok' else record.status}: {record.reason}", indent=2)
    if record.traceback:  # behind a bar, so that no line of it can pass for a command
        say_verbatim(textwrap.indent(record.traceback, "| ", lambda _: True), indent=2)
    if record.status != "ok":
        return
    if record.accuracy and record.accurate:
        error, bound = figure(record.error), figure(record.accuracy.bound)
        say(f"error against {oracle_name(record)}: {error}, within the bound of {bound}", indent=2)
    elif record.accuracy:
        say(accuracy_problem(record), "bold red", indent=2)
    elif oracle_dtype(record) is None:
        say("accuracy: not judged, since it has no reference", indent=2)
    if record.max_logit_drift is not None:
        say(f"max logit drift: {figure(record.max_logit_drift)}", indent=2)
    if record.drift_note:
        say(record.drift_note, indent=2)
    if record.speculation:
        say(f"speculation: {speculation_sentence(record.speculation)}", indent=2)
    headers = ["  check", "verdict", ">differing", ">compared", ">max abs", ">max ULP"]
    table(headers, (_check_row(*item) for item in record.checks.items()))
    for line in tried_lines(record):
        say(line, indent=2)
    for name, result in record.checks.items():
        if result.diagnosis in ("fault", "inconclusive"):
            say(f"{name}: {result.diagnosis}: {result.evidence}", "bold red", indent=2)
    for check in with_verdict(record, "differs"):
        _show_witness(record, check)
    if record.timings:
        headers = ["  timing", ">median", ">spread", ">by graph", ">throughput", ">vs torch"]
        table([*headers, ">of copy", ">of matmul"], map(_timing_row, record.timings))
    if any(timing.disturbed for timing in record.timings):
        say(f"busy: that time is too long and has no ratio, because {BUSY}.", indent=2)


def _show_witness(record: Record, check: str) -> None:
    result = record.checks[check]
    if result.witness:
        say(f"{check}: {result.witness.text}", indent=2)
    if replay := replay_command(record, check):
        say_command(replay)
    # The witness may be at an added shape, or in one part of a set of kernels.
    parts = split_case(result.witness.case or "") if result.witness else None
    if replay and check == "batch" and parts and parts["op"] in DECODER_OPS:
        options = parts | {"device": record.env.device_type, "emulate": record.emulated}
        words = (word for key, value in options.items() if value for word in (f"--{key}", value))
        say_command(shlex.join(["samebits", "explain", *words]))
    for note in filter(None, (result.reason, not_finite([result]))):
        say(f"{check}: {note}", indent=2)


def _check_row(name: str, result: CheckResult) -> list[str]:
    ulp = "-" if result.max_ulp is None else f"{result.max_ulp:,}"
    figures = [f"{result.differing:,}", f"{result.compared:,}", figure(result.max_abs), ulp]
    return [f"  {name}", result.verdict, *(figures if result.compared else [""] * 4)]


def _timing_row(timing: Timing) -> list[str]:
    ratio, shares = speed_ratio(timing), (timing.of_bandwidth, timing.of_matmul)
    return [
        f"  {timing.label}",
        duration(timing.seconds),
        f"{timing.spread:.0%}",
        duration(timing.graph_seconds) if timing.graph_seconds else "-",
        "-" if timing.disturbed else f"{figure(timing.throughput)} {timing.unit}",
        "busy" if timing.disturbed else f"{ratio:.2f}×" if ratio else "-",
        *("-" if share is None or timing.disturbed else f"{share:.0%}" for share in shares),
    ]
