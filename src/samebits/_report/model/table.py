"""What `samebits model` prints."""

import json
from collections import defaultdict
from collections.abc import Sequence

from samebits._core.records.model import Decoding
from samebits._core.records.record import CheckResult, Record, with_verdict
from samebits._core.text import figure, listing, plural
from samebits._diagnose.model.versions import versions_line
from samebits._report.terminal import say, say_verbatim, table

_MARGINS_SHOWN = 8
_TRACEBACK_SHOWN = 8  # lines. The record has the rest


def diagnosed(record: Record, diagnosis: str) -> list[str]:
    return [name for name, result in record.checks.items() if result.diagnosis == diagnosis]


def schedule_to_locate(result: CheckResult) -> dict[str, int | None]:
    """The options of `locate` for the first schedule that is at fault, or else that differs."""
    schedules = result.decoding.schedules if result.decoding else ()
    worst = max(schedules, key=lambda own: (own.fault, own.identical_rows < own.rows))
    return {} if worst is schedules[0] else {"batch": worst.batch, "padding": worst.padding}


def tell_record(record: Record) -> None:
    kernels = "invariant" if record.kernel == "invariant" else "stock"
    subject = f"{record.model} in {record.dtype} on {kernels} kernels"
    if not record.timings:
        say(f"{subject} failed: {record.reason}", "bold red")
        say(versions_line(record.env))
        return
    say(_finding(record), "bold")
    speed = next(timing.throughput for timing in record.timings if timing.label == "decode")
    say(
        f"{subject}. {plural(record.shape['prompts'], 'prompt')} × "
        f"{plural(record.shape['tokens'], 'token')}; plain decoding gives {figure(speed)} tokens/s."
    )
    say(versions_line(record.env))
    measured = {name: own.decoding for name, own in record.checks.items() if own.decoding}
    if measured:
        say()
        headers = [
            ">schedules",
            ">same rows",
            ">max drift",
            ">mean KL",
            ">flips",
            ">ties",
            ">aligned",
        ]
        rows = (_row(name, record.checks[name], own) for name, own in measured.items())
        table(["check", *headers, ">tokens/s", "diagnosis"], rows)
    _section("Crashed", (record.reason or "").splitlines())
    if record.traceback:
        say_verbatim("\n".join(record.traceback.splitlines()[-_TRACEBACK_SHOWN:]))
    _section("Skipped", _skipped(record))
    _section("Not covered, so the same bits are not promised", record.uncovered)
    _section("First divergence", [_divergence(*pair) for pair in measured.items() if pair[1].flips])
    _section("Speculation", [line for own in measured.values() for line in _speculation(own)])
    _section("Evidence", _evidence(record))


def _finding(record: Record) -> str:
    """The verdict, and beside it whatever was left out."""
    if record.status == "error":
        crashed = listing(line.split()[0] for line in (record.reason or "").splitlines())
        faults = diagnosed(record, "fault")
        return f"Crash in {crashed}" + (f", and a fault in {listing(faults)}." if faults else ".")
    skipped = with_verdict(record, "skipped")
    partly = [name for name, own in record.checks.items() if own.declined]
    caveats = [
        f"Skipped {listing(skipped)}." if skipped else "",
        f"Skipped some schedules of {listing(partly)}." if partly else "",
        "--quick left out faint faults and long contexts." if record.sweep.get("quick") else "",
    ]
    return " ".join(filter(None, [_verdict(record), *caveats]))


def _verdict(record: Record) -> str:
    checks = record.checks.items()
    if broken := [name for name, own in checks if own.decoding and own.decoding.nonfinite_rows]:
        others = [name for name in diagnosed(record, "fault") if name not in broken]
        also = f" Fault in {listing(others)} too." if others else ""
        return f"Fault in {listing(broken)}: NaN or infinite logits.{also}"
    differing, same = with_verdict(record, "differs"), with_verdict(record, "same")
    if faults := diagnosed(record, "fault"):
        return f"Fault in {listing(faults)}: more error than rounding explains."
    if record.accurate is False:
        return "Fault: plain decoding has more error than rounding explains."
    if doubtful := diagnosed(record, "inconclusive"):
        return (
            f"Inconclusive: the evidence cannot tell rounding from a fault in {listing(doubtful)}."
        )
    if not differing:
        if not same:
            return "Inconclusive: no check could be made."
        return f"Same bits as plain decoding in {listing(same)}."
    flipped = [n for n in differing if (own := record.checks[n].decoding) and own.flip_count]
    changed = listing(flipped) if 0 < len(flipped) < 4 else plural(len(flipped), "check")
    return (
        f"{len(differing)} of {plural(len(differing) + len(same), 'check')} "
        f"{'differs' if len(differing) == 1 else 'differ'} from plain decoding, by rounding alone. "
        + (f"That changes the text in {changed}." if flipped else "No token changed.")
    )


def _row(name: str, result: CheckResult, found: Decoding) -> list[str]:
    drift = [figure(result.max_abs), figure(found.mean_kl)]
    return [
        name,
        str(len(found.schedules)),
        f"{found.identical_rows:,}/{found.rows:,}",
        *(["not finite", "-"] if found.nonfinite_rows else drift),
        f"{found.flip_count:,}",
        f"{found.tied_flips:,}",
        f"{found.aligned_sequences:,}/{found.sequences:,}",
        figure(found.tokens_per_second),
        result.diagnosis or "",
    ]


def _skipped(record: Record) -> list[str]:
    lines = []
    for name, own in record.checks.items():
        if own.reason:
            part = f", {own.declined} of {own.trials} schedules" if own.declined else ""
            lines.append(f"{name}{part}: {own.reason}")
        if own.decoding and own.nonfinite and not own.decoding.nonfinite_rows:
            lines.append(f"{name}: {own.nonfinite:,} logits that are -inf in the oracle too")
    return lines


def _section(title: str, lines: Sequence[str]) -> None:
    if lines:
        say()
        say(title, "bold")
        for line in lines:
            say(line, indent=2)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _divergence(name: str, found: Decoding) -> str:
    first = found.first_divergence
    assert first is not None
    margins = [figure(flip.margin) for flip in found.flips[:_MARGINS_SHOWN]]
    margins += ["..."] * (found.flip_count > _MARGINS_SHOWN)
    return (
        f"{name}: prompt {first.request + 1}, new token {first.step + 1}, after "
        f"{_quoted(first.context)}: {_quoted(first.plain)} becomes {_quoted(first.other)}. "
        f"Top-2 margins of the flips: {', '.join(margins)}"
    )


def _speculation(found: Decoding) -> list[str]:
    if lookup := found.lookup:
        count, changed = found.sequences // len(lookup.lengths), lookup.disagreeing_sequences
        (short, long), (a, b) = lookup.lengths, lookup.aligned_sequences
        return [
            f"ngram: {a} of {count} texts match plain decoding at n={short}, and {b} at n={long}"
            + (f"; the length changes the text of at least {changed}" if changed else "")
        ]
    if not (drafting := found.drafting):
        return []
    ratio = (
        f"p/q strays from 1 by up to {figure(drafting.max_ratio_error)}, and sampling would reject "
        f"{figure(100 * drafting.acceptance_lost)}%"
        if drafting.max_ratio_error or drafting.acceptance_lost
        else "p/q is exactly 1"
    )
    return [f"draft: {drafting.accepted:,} of {drafting.drafted:,} drafts accepted; {ratio}"]


def _evidence(record: Record) -> list[str]:
    """Every fault and doubt, and one example of the checks that were cleared."""
    lines = []
    for diagnosis in ("fault", "inconclusive"):
        alike = defaultdict(list)
        for name in diagnosed(record, diagnosis):
            alike[record.checks[name].evidence].append(name)
        lines += [f"{listing(names)}: {evidence}" for evidence, names in alike.items()]
    if cleared := diagnosed(record, "rounding"):
        worst = max(cleared, key=lambda name: record.checks[name].max_abs or 0)
        lines.append(f"{worst}, of the largest drift: {record.checks[worst].evidence}")
        if rerouted := [n for n in cleared if "rerouted" in (record.checks[n].evidence or "")]:
            lines.append(f"Rounding rerouted tokens to other experts in {listing(rerouted)}.")
        lines.append(
            "A fault that every path shares, or that only other inputs reach, is not seen."
        )
    if record.accuracy and (record.kernel == "invariant" or not record.accurate):
        lines.append(record.accuracy.worst)
    return lines
