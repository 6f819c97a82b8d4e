"""A location in words. It is plain text, since `samebits.locate` returns it as well."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from samebits._core.text import figure, listing, plural
from samebits._diagnose.model.locate.blame import BlamedOp
from samebits._diagnose.model.versions import versions_line
from samebits._hf.tracing import Culprit

if TYPE_CHECKING:
    from samebits._diagnose.model.locate.location import (
        LayerDrift,
        Location,
        OutputDrift,
        PairedToken,
    )

_WIDTH = 100
_LAYERS_SHOWN = 12


def location_text(found: "Location", runnable: Callable[[str], str] = str) -> str:
    blocks = [
        [_wrapped(line) for line in (finding(found), *found.notes, subject(found))],
        _section("Not compared", found.not_compared),
        _section("Ops that ran there", [line for op in found.ops for line in _op(op, found.runs)]),
    ]
    if found.culprit or found.nonfinite:
        headers = ["after layer", "tokens that differ", "max drift", "relative drift"]
        blocks.append(_table(headers, [_layer_row(own) for own in _some(found.layers)]))
    if "none" in found.families:
        logits = found.families["none"].mean_kl is not None
        headers = ["stock kernels for", "same rows", "max drift", "mean KL"][: 3 + logits]
        blocks += [
            _table(headers, [_family_row(*own)[: 3 + logits] for own in found.families.items()]),
            _section("Not covered by invariant kernels", found.uncovered),
            [_wrapped(line) for line in _conclusion(found, logits)],
        ]
    if found.error:
        blocks.append([_wrapped(f"A further run, made to blame ops, crashed: {found.error}")])
    if found.commands:
        lead = "To measure that op alone, and to see at which sizes its order of adding changes:"
        blocks.append([lead, *(f"    {runnable(command)}" for command in found.commands)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def finding(found: "Location") -> str:
    a, b = found.runs
    tokens = plural(len(found.tokens), "token")
    if broken := found.nonfinite:
        return (
            f"NaN or infinity in {listing(found.nonfinite_runs)}, first {_where(found, broken)}, "
            f"for {broken.differing:,} of {plural(broken.compared, 'token')}."
        )
    if found.culprit:
        return f"{b} first leaves {a} {_blame(found, found.culprit)}"
    if found.verdict == "same":
        return f"Nothing to locate: {b} gives the same bits as {a}, in the {tokens} that both ran."
    return (
        f"Inconclusive: {b} and {a} have the same bits where they could be compared, but they "
        f"share only {tokens} before their texts part, or no output."
    )


def subject(found: "Location") -> str:
    sequences = plural(len({token.place[0] for token in found.tokens}), "sequence")
    size = f"{plural(len(found.tokens), 'token')} of {sequences}"
    return f"{found.model} in {found.dtype}, {size}. {versions_line(found.env)}"


def _blame(found: "Location", culprit: Culprit) -> str:
    return (
        f"{_where(found, culprit)}. All that was compared before it is the same, and there "
        f"{culprit.differing:,} of {plural(culprit.compared, 'token')} "
        f"{'differs' if culprit.differing == 1 else 'differ'}."
    )


def _where(found: "Location", culprit: Culprit) -> str:
    token = next((token for token in found.tokens if token.place == culprit.place), None)
    shown = f" ({token_name(token)})" if token and token.id is not None else ""
    layer = "" if culprit.layer is None else f"in layer {culprit.layer}, "
    bounds = [
        f"{word} {name.removeprefix(f'{culprit.module}.')}"
        for word, name in (("after", culprit.after), ("before", culprit.before))
        if name
    ]
    own_code = f", in its own code {' and '.join(bounds)}" if bounds else ""
    return (
        f"{layer}in {culprit.module or 'the model'} ({culprit.kind}){own_code}, at position "
        f"{culprit.place[1]}{shown} of sequence {culprit.place[0]}"
    )


def token_name(token: "PairedToken") -> str:
    if token.text is not None:
        return json.dumps(token.text, ensure_ascii=False)
    return "" if token.id is None else f"id {token.id}"


def _op(op: BlamedOp, runs: Sequence[str]) -> Iterator[str]:
    for run, shapes, dtype in zip(runs, op.shapes, op.dtypes, strict=True):
        if shapes:
            arguments = ", ".join(str(list(shape)).replace(" ", "") for shape in shapes)
            yield f"{run.partition(' (')[0]}: {op.name}({arguments}) in {dtype}"


def _conclusion(found: "Location", logits: bool) -> Iterator[str]:
    if found.remaining:
        where = _blame(found, found.remaining)
        yield f"With every op family invariant, the runs still part {where}"
        return
    if found.families["none"].nonfinite_rows:
        yield "With every op family invariant, the output is NaN or infinite."
        return
    causes = {
        name: own.max_abs if own.mean_kl is None else own.mean_kl
        for name, own in found.families.items()
        if name not in ("all", "none") and own.identical_rows < own.rows
    }
    if causes:
        largest = max(causes, key=causes.__getitem__)
        others = [name for name in causes if name != largest]
        also = f", but {listing(others)} would still move them" if others else ""
        yield f"Alone, {largest} moves the {'logits' if logits else 'outputs'} most{also}."
    yield "With every family invariant the bits are the same: use samebits.invariant(model)."


def _some(layers: Sequence["LayerDrift"]) -> list["LayerDrift"]:
    """The layers around the first that differs, an even spread of the rest, and the last."""
    first = next((at for at, layer in enumerate(layers) if layer.differing), 0)
    spread = range(0, len(layers), len(layers) // _LAYERS_SHOWN + 1)
    shown = {first - 1, first, first + 1, *spread, len(layers) - 2, len(layers) - 1}
    return [layer for at, layer in enumerate(layers) if at in shown]


def _layer_row(drift: "LayerDrift") -> list[str]:
    figures = figure(drift.max_abs), figure(drift.relative)
    shown = ["not finite"] * 2 if "nonfinite" in drift.by_token else figures
    return [drift.layer, f"{drift.differing:,}/{drift.tokens:,}", *shown]


def _family_row(name: str, drift: "OutputDrift") -> list[str]:
    figures = figure(drift.max_abs), figure(drift.mean_kl)
    return [
        name if name in ("all", "none") else f"{name} alone",
        f"{drift.identical_rows:,}/{drift.rows:,}",
        *(["not finite"] * 2 if drift.nonfinite_rows else figures),
    ]


def _wrapped(text: str, indent: str = "") -> str:
    margins = {"initial_indent": indent, "subsequent_indent": f"{indent}  "}
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *(_wrapped(line, "  ") for line in lines)] if lines else []


def _table(headers: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in ([headers, *rows] if rows else [])
    ]
