"""A run's records as a compact table and a few sentences."""

import shlex
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from samebits._core.groups import grouped
from samebits._core.records.record import (
    Record,
    barely_tried,
    broken_claims,
    failed,
    mean_speed,
    shape_of,
    with_verdict,
)
from samebits._core.suites.case import split_case
from samebits._core.suites.ops import DECODER_OPS
from samebits._core.text import figure, listing, plural
from samebits._report.cover import drift_note, not_finite, record_cover
from samebits._report.terminal import Cell, printable, say, say_command, table
from samebits._report.wording import accuracy_problem, heading, left_out, speculation_sentence

_BITS_WIDTH = 38
_FULL_DETAIL = 3  # up to this many cases, every witness is shown
# The checks whose witness says most about an inference engine come first.
_TELLING = ("rerun", "batch", "cache", "chain", "tree")


def summarise(records: Sequence[Record]) -> None:
    say(heading(records[0]), "bold")
    say()
    _table([record for record in records if record.status != "skipped"])
    for kernel, own in grouped(records, lambda record: record.kernel).items():
        measured = [record for record in own if record.status == "ok"]
        if measured:
            say(_verdict(kernel, measured))
    _notes([record for record in records if record.status == "ok"])
    for record in records:
        if record.speculation and with_verdict(record, "differs"):
            found = speculation_sentence(record.speculation)
            say(f"Speculation with {record.kernel} in {record.dtype}: {found}.")
    skipped = [record for record in records if record.status == "skipped"]
    for reason, own in grouped(skipped, lambda record: record.reason).items():
        say(f"Skipped {plural(len(own), 'case')} of {listing(r.kernel for r in own)}: {reason}.")
    _witnesses([record for record in records if not failed(record)], len(records) <= _FULL_DETAIL)
    _failures([record for record in records if failed(record)])


def glance(full_sweep: Sequence[str]) -> None:
    say()
    say("quick is a glance at a few sizes. Before you rely on a same, run the full sweep:")
    say_command(shlex.join(full_sweep))


def _notes(records: Sequence[Record]) -> None:
    for record in records:
        for name in barely_tried(record):
            result = record.checks[name]
            say(f"{record.case}: {name} was barely tried: {result.reason}", "yellow")
    for reason, own in grouped(records, lambda record: record.reason).items():
        if reason:
            say(f"{plural(len(own), 'case')} of {listing(r.kernel for r in own)}: {reason}.")
    noted = [record for record in records if drift_note(record)]
    for own in grouped(noted, lambda record: bool(record.max_logit_drift)).values():
        first = max(own, key=lambda record: record.max_logit_drift or 0)
        say(f"{listing(f'{r.kernel} {r.op} in {r.dtype}' for r in own)}: {drift_note(first)}")


def _table(records: Sequence[Record]) -> None:
    rows: list[list[Cell]] = []
    for (op, shape), own in grouped(records, lambda record: (record.op, shape_of(record))).items():
        rows.append([Text(printable(op), "bold"), "", Text(printable(shape), "dim"), *[""] * 4])
        for record in own:
            peak = max(record.timings, key=lambda timing: timing.throughput, default=None)
            speed = mean_speed(record.timings)
            rows.append(
                [
                    f"  {record.kernel}" + " (emulated)" * bool(record.emulated),
                    record.dtype,
                    _bits(record),
                    Text("WRONG", "bold red") if record.accurate is False else figure(record.error),
                    figure(record.max_logit_drift),
                    f"{figure(peak.throughput)} {peak.unit}" if peak else "-",
                    f"{speed:.2f}×" if speed else "-",
                ]
            )
            # Where `poison` differs, its NaNs are the finding and not a gap.
            agreed = (result for result in record.checks.values() if result.verdict != "differs")
            for lost in filter(None, (left_out(record.checks.values()), not_finite(agreed))):
                rows.append(["", "", Text(lost, "yellow"), *[""] * 4])
    if rows:
        table(["kernel", "dtype", "bits", ">error", ">drift", ">peak", ">speed"], rows)
        say(
            "error: relative, against fp64. drift: of logits. speed: times torch's, on average.",
            "dim",
        )
        say()


def _bits(record: Record) -> Text:
    if record.status == "error":
        return Text("ERROR", "bold red")
    same, differs = with_verdict(record, "same"), _by_interest(with_verdict(record, "differs"))
    if not differs and not same:
        return Text("not checked")
    if not differs:
        cover = record_cover(record)
        text = f"same for {cover}" if cover else f"same in {plural(len(same), 'check')}"
        return Text(printable(text), "yellow" if barely_tried(record) else "green")
    broken = _by_interest(broken_claims(record))
    word, names = ("BROKEN", broken) if broken else ("differs", differs)
    for shown in range(len(names), 0, -1):
        text = f"{word}: {', '.join(names[:shown])}"
        text += f" +{len(names) - shown}" if shown < len(names) else ""
        if len(text) <= _BITS_WIDTH:
            break
    return Text(printable(text), "bold red" if broken else "yellow")


def _by_interest(checks: list[str]) -> list[str]:
    return sorted(checks, key=lambda check: (*_TELLING, check).index(check))


def _verdict(kernel: str, records: Sequence[Record]) -> str:
    varying = [record for record in records if with_verdict(record, "differs")]
    wrong = sum(record.accurate is False for record in records)
    if varying:
        counts = Counter(check for r in varying for check in with_verdict(r, "differs"))
        causes = listing(check for check, _ in counts.most_common(3))
        text = f"{kernel} changes its bits in {len(varying)} of {plural(len(records), 'case')}, "
        text += f"{'most often ' * (len(counts) > 3)}with {causes}."
        worst = max(varying, key=lambda record: record.max_logit_drift or 0)
        if worst.max_logit_drift:
            text += f" Logits move by up to {figure(worst.max_logit_drift)}"
            text += f" ({worst.op}, {worst.dtype})."
    elif any(with_verdict(record, "same") for record in records):
        speed = mean_speed(timing for record in records for timing in record.timings)
        results = [result for record in records for result in record.checks.values()]
        same = {name for record in records for name in with_verdict(record, "same")}
        named = (
            listing(_by_interest(sorted(same))) if len(same) <= 3 else plural(len(same), "check")
        )
        text = f"{kernel} gave the same bits in {named}, over {plural(len(records), 'case')}"
        text += f", but with {lost}" if (lost := left_out(results)) else ""
        text += f", at {speed:.2f}× torch's speed." if speed and kernel != "torch" else "."
    else:
        results = [result for record in records for result in record.checks.values()]
        tried = [result for result in results if result.trials]
        why = tried[0].reason if tried else "no chosen check applies here"
        text = f"The bits of {kernel} are unchecked: {why}."
    return text + (f" Its answer is wrong in {plural(wrong, 'case')}." if wrong else "")


def show_witness(record: Record, check: str, label: str) -> None:
    if witness := record.checks[check].witness:
        say(f"{label}: {witness.text}", indent=2)
        if witness.command:
            say_command(witness.command)
            if check == "batch" and (command := _explain_command(witness.command)):
                say_command(command)


def _explain_command(replay: str) -> str | None:
    """For the case that the witness is in, which may be an added shape or a part of a set."""
    words = shlex.split(replay)
    parts = split_case(words[2]) if words[1:2] == ["replay"] and len(words) > 2 else None
    if not parts or parts["op"] not in DECODER_OPS:
        return None
    options = [word for key, value in parts.items() for word in (f"--{key}", value)]
    place = [word for word in words[6:] if word != "--realistic"]
    return shlex.join(["samebits", "explain", *options, *place])


def _witnesses(records: Sequence[Record], every: bool) -> None:
    varying = [record for record in records if with_verdict(record, "differs")]
    if not varying:
        return
    say()
    say("Smallest witnesses, each with the command that replays it:", "bold")
    if not every:
        groups = grouped(varying, lambda record: (record.op, record.kernel)).values()
        varying = [max(own, key=lambda record: record.max_logit_drift or 0) for own in groups]
    for record in varying:
        for check in _by_interest(with_verdict(record, "differs"))[: None if every else 1]:
            show_witness(record, check, f"{record.op}, {record.kernel}, {record.dtype}, {check}")


def _failures(records: Sequence[Record]) -> None:
    if records:
        say()
        say(f"{plural(len(records), 'case')} failed:", "bold red")
    for record in records:
        if record.status == "error":
            say(f"{record.case}: {record.reason}", indent=2)
            frames = [line for line in (record.traceback or "").splitlines() if 'File "' in line]
            if frames:
                say(frames[-1].strip(), "dim", indent=4)
        if record.accurate is False and record.accuracy:
            say(f"{record.case}: {accuracy_problem(record)}", indent=2)
        for check in broken_claims(record):
            show_witness(record, check, f"{record.case} breaks its claim to {check}")
