"""samebits show"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits._core.errors import UsageError
from samebits._core.groups import grouped
from samebits._core.records.files import latest_run, read_records
from samebits._core.records.record import CheckResult, Record, Timing, speed_ratio, with_verdict
from samebits._core.text import duration, figure
from samebits._report.cover import drift_note, not_finite, tried_lines
from samebits._report.wording import accuracy_problem, heading, speculation_sentence


def command(
    results: Annotated[Path, Argument(help="A file of records. Its latest run is shown.")],
    case: Annotated[
        str, Option(metavar="TEXT", help="Only cases whose id holds this, such as matmul/torch.")
    ] = "",
) -> None:
    """Show every check, witness and timing of a run."""
    from samebits._report.terminal import say, warn

    records = [r for r in latest_run(read_records(results, warn)) if case in r.case]
    if not records:
        raise UsageError(f"{results} holds no record" + (f" of a case like {case!r}" * bool(case)))
    for own in grouped(records, lambda record: record.machine).values():
        say(f"Run {own[0].run} on {heading(own[0])}", "bold")
        for record in own:
            say()
            _show(record)


def _show(record: Record) -> None:
    from samebits._report.run import show_witness
    from samebits._report.terminal import say, say_verbatim, table

    say(record.case + (f" (emulated {record.emulated})" if record.emulated else ""), "bold")
    if record.reason:
        say(f"{record.status}: {record.reason}", indent=2)
    if record.traceback:
        say_verbatim(record.traceback)
    if record.status != "ok":
        return
    if record.accuracy and record.accurate:
        bound = figure(record.accuracy.bound)
        say(f"error against fp64: {figure(record.error)}, within the bound of {bound}", indent=2)
    elif record.accuracy:
        say(accuracy_problem(record), "bold red", indent=2)
    elif record.op == "function":
        say("accuracy: not judged, since it has no reference", indent=2)
    if record.max_logit_drift is not None:
        say(f"max logit drift: {figure(record.max_logit_drift)}", indent=2)
    if note := drift_note(record):
        say(note, indent=2)
    if record.speculation:
        say(f"speculation: {speculation_sentence(record.speculation)}", indent=2)
    headers = ["  check", "verdict", ">differing", ">compared", ">max abs", ">max ULP"]
    table(headers, (_check_row(*item) for item in record.checks.items()))
    for line in tried_lines(record):
        say(line, indent=2)
    for name, own in record.checks.items():
        if own.diagnosis in ("fault", "inconclusive"):
            say(f"{name}: {own.diagnosis}: {own.evidence}", "bold red", indent=2)
    for check in with_verdict(record, "differs"):
        show_witness(record, check, check)
        result = record.checks[check]
        for note in filter(None, (result.reason, not_finite([result]))):
            say(note, indent=4)
    if record.timings:
        headers = ["  timing", ">median", ">spread", ">by graph", ">throughput", ">vs torch"]
        table([*headers, ">of copy", ">of matmul"], map(_timing_row, record.timings))


def _check_row(name: str, result: CheckResult) -> list[str]:
    ulp = "-" if result.max_ulp is None else f"{result.max_ulp:,}"
    figures = [f"{result.differing:,}", f"{result.compared:,}", figure(result.max_abs), ulp]
    return [f"  {name}", result.verdict, *(figures if result.compared else [""] * 4)]


def _timing_row(timing: Timing) -> list[str]:
    ratio = speed_ratio(timing)
    return [
        f"  {timing.label}",
        duration(timing.seconds),
        f"{timing.spread:.0%}",
        duration(timing.graph_seconds) if timing.graph_seconds else "-",
        f"{figure(timing.throughput)} {timing.unit}",
        f"{ratio:.2f}×" if ratio else "-",
        *("-" if x is None else f"{x:.0%}" for x in (timing.of_bandwidth, timing.of_matmul)),
    ]
