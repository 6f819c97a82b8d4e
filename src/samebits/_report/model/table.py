"""Prints what `samebits model` found: the verdict, a table, the evidence and the next step."""

import json
import shlex
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from samebits._core.groups import grouped
from samebits._core.records.model import Decoding
from samebits._core.records.record import CheckResult, Record, with_verdict
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._core.text import figure, listing, plural
from samebits._diagnose.model.measure import Measurement
from samebits._report.diagnose.sentences import words
from samebits._report.model.location import PLAIN_DECODING, versions_line
from samebits._report.record import drafts_sentence, worded
from samebits._report.terminal import say, say_command, say_verbatim, table

_quoted = partial(json.dumps, ensure_ascii=False)

_MARGINS_SHOWN = 8
_TRACEBACK_SHOWN = 8  # lines. The record has the rest
_COLUMNS = {
    "batchings": "how many combinations of batch size and padding were tried",
    "same bits": "steps whose logits have the same bits as in plain decoding",
    "max drift": "the largest change in a logit",
    "mean KL": "the KL divergence from plain decoding, in nats",
    "flips": "steps whose best token changed",
    "ties": "flips between two tokens that had equal logits",
    "same text": "texts with no flip",
    "tokens/s": "the speed, prefill included",
}
_DIAGNOSIS = "rounding if the order of float additions explains the drift, or else fault"
_QUICK = (
    "--quick skipped the re-run in fp32 and the long context, so a small or late fault may hide."
)
_ERROR = (
    "The error is the distance from the same model in a wider dtype. Baseline paths are runs that "
    "are known to be correct, so an error near 1× theirs is what rounding alone causes."
)


def worded_record(record: Record, measurement: Measurement) -> Record:
    """Fill in a model record's sentences from what the measurement found."""
    texts = {name: words(finding) for name, finding in measurement.evidence.items()}
    checks = {
        name: replace(check, evidence=texts.get(name)) for name, check in record.checks.items()
    }
    if record.accuracy and measurement.accuracy:
        accuracy = replace(record.accuracy, worst=words(measurement.accuracy))
        record = replace(record, accuracy=accuracy)
    return worded(replace(record, checks=checks))


def diagnosed(record: Record, diagnosis: str) -> list[str]:
    return [name for name, result in record.checks.items() if result.diagnosis == diagnosis]


def tell_record(record: Record, measurement: Measurement) -> None:
    kernels = "invariant" if record.kernel == "invariant" else "torch's own"
    subject = f"{record.model} in {record.dtype} on {kernels} kernels"
    if not record.timings:
        say(f"{subject} failed: {record.reason}", "bold red")
        say(versions_line(record.env))
        return
    crashed = [name for name in measurement.checks if name not in record.checks]
    say(_finding(record, crashed), "bold")
    plain = record.timings[0]
    speed = f"plain decoding gives {figure(plain.throughput)} tokens/s"
    say(
        f"{subject}. {plural(record.shape['prompts'], 'prompt')} × "
        f"{plural(record.shape['tokens'], 'token')}; "
        f"{'speeds are left out, since the machine was busy' if plain.disturbed else speed}."
    )
    say(versions_line(record.env))
    if measured := _measured(record):
        say()
        rows = (_row(name, record.checks[name], d, plain.disturbed) for name, d in measured.items())
        table(["check", *(f">{name}" for name in _COLUMNS), "diagnosis"], rows)
        ways = listing(f"{MODEL_CHECKS[name].compares} ({name})" for name in measured)
        say(f"{PLAIN_DECODING} The checks feed the same tokens in other ways: {ways}.", "dim")
        for name, meaning in (_COLUMNS | {"diagnosis": _DIAGNOSIS}).items():
            say(f"{name}: {meaning}", "dim", indent=2)
    _section("Crashed", [record.reason] if record.reason else [])
    if record.traceback:
        say_verbatim("\n".join(record.traceback.splitlines()[-_TRACEBACK_SHOWN:]))
    _section("Skipped", _skipped(record))
    _section("Not covered by samebits.invariant", record.uncovered)
    _section("First divergence", [_divergence(*pair) for pair in measured.items() if pair[1].flips])
    _section("Speculation", _speculation(measured))
    _section("Evidence", _evidence(record, measurement))


def tell_next(record: Record, model: str, options: dict[str, object]) -> None:
    """Print the commands to go on with. An option that is True is a bare flag."""

    def tell(purpose: str, name: str, **more: object) -> None:
        command = ["samebits", name, model]
        for option, value in (more | options).items():
            if value is not None and value is not False:
                command += [f"--{option.replace('_', '-')}", *[str(value)] * (value is not True)]
        say(purpose)
        say_command(shlex.join(command))

    faults, stock = diagnosed(record, "fault"), record.kernel != "invariant"
    for check in (faults or with_verdict(record, "differs"))[:1]:
        # `locate` finds a batching that differs by itself, but cannot tell which one is at fault.
        schedules = decoding.schedules if (decoding := record.checks[check].decoding) else ()
        faulty = [s for s in schedules if s.fault and not schedules[0].fault][:1]
        where = {"batch": faulty[0].batch, "padding": faulty[0].padding} if faulty else {}
        tell("To find where it starts:", "locate", check=check, **where)
        if stock and not faults:
            chosen = ",".join(record.checks) if len(record.checks) < len(MODEL_CHECKS) else None
            same_run = {"check": chosen, "quick": record.sweep.get("quick")}
            tell("To see if invariant kernels remove it:", "model", invariant=True, **same_run)


def _measured(record: Record) -> dict[str, Decoding]:
    return {name: check.decoding for name, check in record.checks.items() if check.decoding}


def _finding(record: Record, crashed: list[str]) -> str:
    """Give the verdict, and beside it whatever was left out."""
    if crashed:
        faults = diagnosed(record, "fault")
        also = f", and a fault in {listing(faults)}" if faults else ""
        return f"Crash in {listing(crashed)}{also}."
    skipped = with_verdict(record, "skipped")
    partly = [name for name, check in record.checks.items() if check.declined]
    sentences = [
        "Not invariant: samebits.invariant refuses this model." if record.uncovered else "",
        _verdict(record),
        f"Skipped {listing(skipped)}." if skipped else "",
        f"Skipped some batchings of {listing(partly)}." if partly else "",
        _QUICK if record.sweep.get("quick") else "",
    ]
    return " ".join(filter(None, sentences))


def _verdict(record: Record) -> str:
    measured = _measured(record)
    if broken := [name for name, decoding in measured.items() if decoding.nonfinite_rows]:
        others = [name for name in diagnosed(record, "fault") if name not in broken]
        also = f" Fault in {listing(others)} too." if others else ""
        return f"Fault in {listing(broken)}: NaN or infinite logits.{also}"
    differing, same = with_verdict(record, "differs"), with_verdict(record, "same")
    if faults := diagnosed(record, "fault"):
        return f"Fault in {listing(faults)}: rounding does not explain the difference."
    if record.accurate is False:
        return "Fault: plain decoding has more error than rounding explains."
    if doubtful := diagnosed(record, "inconclusive"):
        return f"Inconclusive: rounding cannot be told from a fault in {listing(doubtful)}."
    if not differing:
        if not same:
            return "Inconclusive: no check could be made."
        return f"Same bits as plain decoding in {listing(same)}."
    flipped = [name for name, decoding in measured.items() if decoding.flip_count]
    changed = listing(flipped) if 0 < len(flipped) < 4 else plural(len(flipped), "check")
    return (
        f"{len(differing)} of {plural(len(differing) + len(same), 'check')} "
        f"{'differs' if len(differing) == 1 else 'differ'} from plain decoding, by rounding alone. "
        + (f"That changes the text in {changed}." if flipped else "No token changed.")
    )


def _row(name: str, result: CheckResult, decoding: Decoding, busy: bool) -> list[str]:
    drift = [figure(result.max_abs), figure(decoding.mean_kl)]
    return [
        name,
        str(len(decoding.schedules)),
        f"{decoding.identical_rows:,}/{decoding.rows:,}",
        *(["not finite", "-"] if decoding.nonfinite_rows else drift),
        f"{decoding.flip_count:,}",
        f"{decoding.tied_flips:,}",
        f"{decoding.aligned_sequences:,}/{decoding.sequences:,}",
        figure(None if busy else decoding.tokens_per_second),
        result.diagnosis or "",
    ]


def _skipped(record: Record) -> list[str]:
    lines = []
    for name, check in record.checks.items():
        if check.reason:
            part = f", {check.declined} of {check.trials} batchings" if check.declined else ""
            lines.append(f"{name}{part}: {check.reason}")
        if check.decoding and check.nonfinite and not check.decoding.nonfinite_rows:
            lines.append(f"{name}: {check.nonfinite:,} logits that are -inf in a wider dtype too")
    return lines


def _section(title: str, lines: Sequence[str]) -> None:
    if lines:
        say()
        say(title, "bold")
        for line in lines:
            say(line, indent=2)


def _divergence(name: str, decoding: Decoding) -> str:
    first = decoding.first_divergence
    assert first is not None
    margins = [figure(flip.margin) for flip in decoding.flips[:_MARGINS_SHOWN]]
    margins += ["..."] * (decoding.flip_count > _MARGINS_SHOWN)
    return (
        f"{name}: prompt {first.request + 1}, new token {first.step + 1}, after "
        f"{_quoted(first.context)}: {_quoted(first.plain)} becomes {_quoted(first.other)}. "
        f"The top two logits at each flip were this far apart: {', '.join(margins)}"
    )


def _speculation(measured: dict[str, Decoding]) -> list[str]:
    lines = [f"{name}: {text}" for name, d in measured.items() if (text := drafts_sentence(d))]
    if any(decoding.drafting for decoding in measured.values()):
        lines.append("p/q is a drafted token's probability when verified, over that when drafted.")
    return lines


def _evidence(record: Record, measurement: Measurement) -> list[str]:
    """List every fault and doubt, and one example of the checks that were cleared."""
    doubtful = [*diagnosed(record, "fault"), *diagnosed(record, "inconclusive")]
    alike = grouped(doubtful, lambda name: record.checks[name].evidence)
    lines = [f"{listing(names)}: {evidence}" for evidence, names in alike.items()]
    if cleared := diagnosed(record, "rounding"):
        worst = max(cleared, key=lambda name: record.checks[name].max_abs or 0)
        lines.append(f"{worst}, which drifts most: {record.checks[worst].evidence}")
        if rerouted := [n for n in cleared if measurement.evidence[n].includes("rerouted")]:
            lines.append(f"Rounding rerouted tokens to other experts in {listing(rerouted)}.")
        lines.append("A fault that all paths share, or that needs other prompts, is not seen.")
    shown = list(measurement.evidence.values())
    if record.accuracy and measurement.accuracy and not record.accurate:
        lines.append(record.accuracy.worst)
        shown.append(measurement.accuracy)
    return [_ERROR] * any(finding.includes("ratio", "stretch") for finding in shown) + lines
