"""What `samebits model` and `samebits locate` print."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from samebits._cli.render.terminal import say, table
from samebits._models.checks import CHECKS
from samebits._records.record import CheckResult, Decoding, Record, with_verdict
from samebits._records.wording import figure, listing, plural

if TYPE_CHECKING:
    from samebits._hf.loading import Source
    from samebits._hf.tracing import Culprit
    from samebits._models.attribution import LayerDrift, Location
    from samebits._models.tally import Tally

_MARGINS_SHOWN = 8
_LAYERS_SHOWN = 12


def diagnosed(record: Record, diagnosis: str) -> list[str]:
    return [name for name, result in record.checks.items() if result.diagnosis == diagnosis]


def tell_record(record: Record) -> None:
    kernels = "invariant" if record.kernel == "invariant" else "stock"
    subject = f"{record.model} in {record.dtype} on {kernels} kernels"
    if record.status != "ok":
        say(f"{subject} failed: {record.reason}", "bold red")
        return
    say(_finding(record), "bold")
    speed = next(timing.throughput for timing in record.timings if timing.label == "decode")
    say(
        f"{subject}, {record.env.device_name}. {plural(record.shape['prompts'], 'prompt')} × "
        f"{plural(record.shape['tokens'], 'token')}; plain decoding gives {figure(speed)} tokens/s."
    )
    measured = {name: own.decoding for name, own in record.checks.items() if own.decoding}
    if measured:
        say()
        headers = [">same rows", ">max drift", ">mean KL", ">flips", ">ties", ">aligned"]
        rows = (_row(name, record.checks[name], own) for name, own in measured.items())
        table(["check", *headers, ">tokens/s", "diagnosis"], rows)
    _section(
        "Skipped", [f"{n}: {record.checks[n].reason}" for n in with_verdict(record, "skipped")]
    )
    _section("Not covered, so the same bits are not promised", record.uncovered)
    _section("First divergence", [_divergence(*pair) for pair in measured.items() if pair[1].flips])
    _section("Speculation", [line for own in measured.values() for line in _speculation(own)])
    _section("Evidence", _evidence(record))


def _finding(record: Record) -> str:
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
    return [
        name,
        f"{found.identical_rows:,}/{found.rows:,}",
        figure(result.max_abs),
        figure(found.mean_kl),
        f"{found.flip_count:,}",
        f"{found.tied_flips:,}",
        f"{found.aligned_sequences:,}/{found.sequences:,}",
        figure(found.tokens_per_second),
        result.diagnosis or "",
    ]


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
        lines.append(
            "A fault that every path shares, or that only other inputs reach, is not seen."
        )
    if record.accuracy and (record.kernel == "invariant" or not record.accurate):
        lines.append(record.accuracy.worst)
    return lines


def tell_location(source: "Source", dtype: str, check: str, found: "Location") -> None:
    subject = f"{check} ({CHECKS[check]})"
    if not found.alone:
        say(f"Nothing to locate: {subject} gives the same bits as plain decoding.", "bold")
        say(f"{source.name} in {dtype}, {plural(found.stock.rows, 'row')} of logits. More --tokens "
            "or other --prompts may show a difference.")  # fmt: skip
        return
    where = _culprit(source, found, found.culprit)
    say(f"{subject} first leaves plain decoding {where}", "bold")
    say(f"{source.name} in {dtype}, {plural(len(found.texts), 'prompt')}.")
    if found.layers:
        say()
        headers = ["after layer", ">tokens that differ", ">max drift", ">relative drift"]
        table(headers, map(_layer_row, _some(found.layers)))
    say()
    tallies = {"all": found.stock, **found.alone, "none": found.invariant}
    headers = ["stock kernels for", ">same rows", ">max logit drift", ">mean KL"]
    table(headers, (_family_row(name, own, name in found.alone) for name, own in tallies.items()))
    _section("Not covered by invariant kernels", found.uncovered)
    say()
    if found.invariant.difference.differing:
        where = _culprit(source, found, found.remaining)
        say(f"With every op family invariant, the paths still part {where}")
        return
    causes = {name: own.total_kl for name, own in found.alone.items() if own.difference.differing}
    if causes:
        largest = max(causes, key=lambda name: causes[name])
        others = [name for name in causes if name != largest]
        also = f", but {listing(others)} would still move them" if others else ""
        say(f"Alone, {largest} moves the logits most{also}.")
    say("With every family invariant the bits are the same: use samebits.invariant(model).")


def _culprit(source: "Source", found: "Location", culprit: "Culprit | None") -> str:
    if culprit is None:
        return "somewhere that has no module boundary of its own."
    number, position = culprit.place
    token = _quoted(source.spell([found.texts[number].fed[position]]))
    layer = "outside the layers" if culprit.layer is None else f"in layer {culprit.layer}"
    bounds = [
        f"{word} {name.removeprefix(f'{culprit.module}.')}"
        for word, name in (("after", culprit.after), ("before", culprit.before))
        if name
    ]
    own_code = f", in its own code {' and '.join(bounds)}" if bounds else ""
    return (
        f"{layer}, in {culprit.module or 'the model'} ({culprit.kind}){own_code}, at position "
        f"{position} ({token}) of prompt {number + 1}. Its inputs were the same, and its output "
        f"differs for {culprit.differing:,} of {plural(culprit.compared, 'token')}."
    )


def _some(layers: Sequence["LayerDrift"]) -> list["LayerDrift"]:
    """The layers around the first that differs, an even spread of the rest, and the last."""
    first = next((at for at, layer in enumerate(layers) if layer.differing), 0)
    spread = range(0, len(layers), -(-len(layers) // _LAYERS_SHOWN))
    shown = {first - 1, first, first + 1, *spread, len(layers) - 1}
    return [layer for at, layer in enumerate(layers) if at in shown]


def _layer_row(drift: "LayerDrift") -> list[str]:
    count = f"{drift.differing:,}/{drift.tokens:,}"
    return [str(drift.layer), count, figure(drift.max_abs), figure(drift.relative)]


def _family_row(name: str, tally: "Tally", alone: bool) -> list[str]:
    return [
        f"{name} alone" if alone else name,
        f"{tally.identical_rows:,}/{tally.rows:,}",
        figure(tally.difference.max_abs),
        figure(tally.total_kl / max(1, tally.rows)),
    ]
