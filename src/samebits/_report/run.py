"""Prints the result of `samebits run`: a table, a few lines of conclusion, and one next step."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from samebits._core.groups import grouped
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import (
    Record,
    broken_claims,
    failed,
    inconclusive,
    mean_speed,
    shape_of,
    unproven,
    was_cut,
    with_verdict,
)
from samebits._core.text import figure, listing, plural
from samebits._report.causes import cause_text
from samebits._report.cover import gaps, record_cover
from samebits._report.record import BUSY, accuracy_problem, drift_note, heading
from samebits._report.terminal import Cell, printable, say, say_command, table

_NAME_WIDTH, _BITS_WIDTH = 20, 38  # a longer name gets a line to itself
_MOST_LISTED = 3  # kernels or cases that get a sentence each. Any more are summed up
# The checks that matter most to an inference engine are named first.
_CHECK_ORDER = ("rerun", "batch", "cache", "chain", "tree")
_LEGEND = {
    "error": "error: against a wider dtype.",
    "drift": "drift: largest change in a logit.",
    "speed": "speed: times torch's, on average.",
    "*": "*: with a caveat, which `show` gives.",
}


def summarise(records: Sequence[Record]) -> None:
    say(heading(records[0]), "bold")
    say()
    _table([record for record in records if record.status != "skipped"])
    for line in (*_verdicts([r for r in records if r.status == "ok"]), *_omissions(records)):
        say(line)
    doubts = [record for record in records if inconclusive(record) and not failed(record)]
    for word, style, cases in (
        ("inconclusive", "yellow", doubts),
        ("failed", "bold red", list(filter(failed, records))),
    ):
        if cases:
            say(f"{plural(len(cases), 'case')} {word}:", style)
        for record in cases[:_MOST_LISTED]:
            say(f"{record.case}: {_problem(record)}", indent=2)
        if cases[_MOST_LISTED:]:
            say(f"and {len(cases) - _MOST_LISTED:,} more.", indent=2)


def show_reuse(reused: int, outdated: int, cases: int) -> None:
    text = f"Reused {reused} of {plural(cases, 'case')} from earlier in this run."
    if outdated:
        text += f" For {outdated}, code, settings or environment had changed."
    say(text)


def next_step(
    records: Sequence[Record],
    planned: int,
    path: Path,
    stopped: str | None,
    resume: Sequence[str],
    full: Sequence[str] | None,
) -> None:
    """End with one command: to `resume`, to run the `full` suite after `quick`, or to show."""
    cut = sum(map(was_cut, records))
    findings = any(
        failed(r) or inconclusive(r) or with_verdict(r, "differs") or drift_note(r) for r in records
    )
    if full and not (stopped or cut):
        say("The suite quick tries few sizes, so confirm a `same` with the suite full.")
    say()
    if stopped:
        cause = "Interrupted" if stopped == "interrupt" else "The time limit ran out"
        text, command = f"{cause} after {len(records) - cut} of {planned} cases. To go on:", resume
    elif cut:
        text = f"The case limit cut {plural(cut, 'case')} short. To measure in full:"
        command = [*resume, "--case-limit", "inf"]
    elif full and not findings:
        text, command = f"Saved {plural(len(records), 'record')} in {path}. To confirm:", full
    else:
        text = "For an example of each difference, and every caveat and timing:"
        command = ["samebits", "show", str(path)]
    say(text)
    say_command(shlex.join(command))


def _table(records: Sequence[Record]) -> None:
    if not records:
        return
    figures = {record.case: _figures(record) for record in records}
    names = ("error", "drift", "peak", "speed")
    columns = [name for name in names if any(row[name] != "-" for row in figures.values())]
    rows: list[Sequence[Cell]] = []
    for (op, shape), alike in grouped(records, lambda r: (r.op, shape_of(r))).items():
        rows.append([Text.assemble((printable(op), "bold"), "  ", (printable(shape), "dim"))])
        for kernel, cases in grouped(alike, lambda record: record.kernel).items():
            fits = len(kernel) <= _NAME_WIDTH
            rows += [] if fits else [[f"  {kernel}"]]
            for record in cases:
                cells = (figures[record.case][name] for name in columns)
                rows.append([f"  {kernel}" * fits, record.dtype, _bits(record), *cells])
    bits = f"bits, on an emulated {records[0].emulated}" if records[0].emulated else "bits"
    table(["kernel", "dtype", bits, *(f">{name}" for name in columns)], rows)
    columns += ["*"] * any(map(_has_caveat, records))
    if legend := " ".join(_LEGEND[name] for name in columns if name in _LEGEND):
        say(legend, "dim")
    say()


def _figures(record: Record) -> dict[str, Cell]:
    peak = max(record.timings, key=lambda timing: timing.throughput, default=None)
    speed, busy = mean_speed(record.timings), _disturbed(record)
    return {
        "error": Text("WRONG", "bold red") if record.accurate is False else figure(record.error),
        "drift": figure(record.max_logit_drift),
        "peak": f"{figure(peak.throughput)} {peak.unit}" if peak and not busy else "-",
        "speed": "busy" if busy else f"{speed:.2f}×" if speed else "-",
    }


def _disturbed(record: Record) -> bool:
    return any(timing.disturbed for timing in record.timings)


def _has_caveat(record: Record) -> bool:
    """Whether the case is `same`, but with trials left out or a limit on what that shows."""
    agreed = [record.checks[name] for name in with_verdict(record, "same")]
    limited = record.causes or gaps(agreed) or any(result.causes for result in agreed)
    return bool(agreed and limited) and not (
        with_verdict(record, "differs") or inconclusive(record)
    )


def _bits(record: Record) -> Text:
    if record.status == "error":
        return Text("ERROR", "bold red")
    same, differs = with_verdict(record, "same"), with_verdict(record, "differs")
    if not differs and inconclusive(record):
        return Text("inconclusive", "yellow")
    if not differs and not same:
        return Text("not checked")
    if not differs:
        cover = record_cover(record)
        text = f"same for {cover}" if cover else f"same in {plural(len(same), 'check')}"
        partly = _has_caveat(record)
        return Text(printable(text + " *" * partly), "yellow" if partly else "green")
    broken = broken_claims(record)
    word, names = "BROKEN" if broken else "differs", _by_relevance(broken or differs)
    for shown in range(len(names), 0, -1):
        text = f"{word}: {', '.join(names[:shown])}"
        text += f" +{len(names) - shown}" if shown < len(names) else ""
        if len(text) <= _BITS_WIDTH:
            break
    return Text(printable(text), "bold red" if broken else "yellow")


def _by_relevance(checks: list[str]) -> list[str]:
    return sorted(checks, key=lambda check: (*_CHECK_ORDER, check).index(check))


def _verdicts(records: Sequence[Record]) -> Iterator[str]:
    """Yield a conclusion for each kernel. One with an inconclusive case is not called same."""
    varying, steady = [], []
    for cases in grouped(records, lambda record: record.kernel).values():
        if any(with_verdict(record, "differs") for record in cases):
            varying.append(cases)
        elif drift := max((r.max_logit_drift or 0 for r in cases if drift_note(r)), default=0):
            yield f"No check of {cases[0].kernel} differed, yet logits move by {figure(drift)}."
        elif any(with_verdict(r, "same") for r in cases) and not any(map(inconclusive, cases)):
            steady.append(cases)
    for kernels, sentence, together in (
        (varying, _varying, "{} change their bits."),
        (steady, _steady, "{} gave the same bits in all that was tried."),
    ):
        if len(kernels) > _MOST_LISTED:
            yield together.format(_some([cases[0].kernel for cases in kernels], "kernels"))
        else:
            yield from map(sentence, kernels)


def _varying(records: Sequence[Record]) -> str:
    varying = [record for record in records if with_verdict(record, "differs")]
    counts = Counter(check for record in varying for check in with_verdict(record, "differs"))
    worst = max(varying, key=lambda record: record.max_logit_drift or 0)
    text = f"{worst.kernel} changes its bits in {len(varying)} of {plural(len(records), 'case')}, "
    text += f"{'most often ' * (len(counts) > 3)}with {listing(dict(counts.most_common(3)))}."
    if worst.max_logit_drift:
        text += (
            f" Logits move by up to {figure(worst.max_logit_drift)} ({worst.op}, {worst.dtype})."
        )
    witness = worst.checks[_by_relevance(with_verdict(worst, "differs"))[0]].witness
    if witness and len(records) <= _MOST_LISTED and not failed(worst):
        text += f" In {worst.op} ({worst.dtype}), {witness.text}."
    return text


def _steady(records: Sequence[Record]) -> str:
    kernel, speed = records[0].kernel, mean_speed(t for record in records for t in record.timings)
    same = sorted({name for record in records for name in with_verdict(record, "same")})
    checks = listing(_by_relevance(same)) if len(same) <= 3 else plural(len(same), "check")
    text = f"{kernel} gave the same bits in {checks}, over {plural(len(records), 'case')}"
    if lost := gaps(result for record in records for result in record.checks.values()):
        text += f", but with {lost}"
    if speed and kernel != "torch":
        text += f", at {speed:.2f}× torch's speed"
    return f"{text}."


def _omissions(records: Sequence[Record]) -> Iterator[str]:
    """Yield what the table lacks or cannot show."""
    if busy := sum(map(_disturbed, records)):
        yield f"No speed is given for {plural(busy, 'case')}: {BUSY}."
    by_stray_load = grouped(records, lambda record: find_cause(record.causes, Kind.LOAD_OUTSIDE))
    for load, cases in by_stray_load.items():
        if load:  # a flaw of the kernel's, whatever its verdict
            yield f"{_some([record.kernel for record in cases], 'kernels')}: {cause_text(load)}."
    measured = [record for record in records if record.status == "ok" and not inconclusive(record)]
    if idle := [r.case for r in measured if len(with_verdict(r, "skipped")) == len(r.checks)]:
        yield f"No chosen check could run for {_some(idle, 'cases')}."
    skipped = [record for record in records if record.status == "skipped"]
    reasons = grouped(skipped, lambda record: record.reason)
    if len(reasons) > _MOST_LISTED:
        reasons = {f"for {len(reasons)} different reasons": skipped}
    for reason, cases in reasons.items():
        kernels = _some([record.kernel for record in cases], "kernels")
        yield f"Skipped {plural(len(cases), 'case')} of {kernels}: {reason}."


def _some(names: Sequence[str], noun: str) -> str:
    """List the names, or count them if the list would be too long to read."""
    return text if len(text := listing(names)) <= 120 else f"{len(set(names))} {noun}"


def _problem(record: Record) -> str:
    if record.accurate is False:
        return accuracy_problem(record)
    for check in _by_relevance(broken_claims(record)):
        witness = record.checks[check].witness
        return f"it breaks its claim to {check}" + (f": {witness.text}" if witness else "")
    if record.status == "ok" and (checks := unproven(record)):
        return f"too little of {listing(checks)} was tried: {record.checks[checks[0]].reason}"
    return str(record.reason)
