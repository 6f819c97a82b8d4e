"""Puts a location into words. They are plain text, since `samebits.locate` returns it as well."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits._core.records.record import Env
from samebits._core.text import figure, listing, plural
from samebits._diagnose.model.locate.blame import BlamedOp
from samebits._diagnose.model.locate.pairing import LayerDrift, OutputDrift, PairedToken
from samebits._diagnose.model.locate.search import Located, locate_runs
from samebits._hf.tracing import Culprit
from samebits._report.diagnose.sentences import sentence, words
from samebits._report.terminal import printable, runnable

_WIDTH = 100
_LAYERS_SHOWN = 12
PLAIN_DECODING = "Plain decoding is greedy, with a KV cache and one prompt at a time."
_DRIFT = (
    "Max drift is the largest change in any value of the layer's output. Relative drift is the "
    "size of a typical token's change, as a share of the size of its output."
)
_FAMILIES = (
    "Each row repeats both runs with the ops that it names on torch's kernels, and all others on "
    "samebits' invariant kernels, whose bits do not depend on how tokens are batched. Same bits "
    "counts the tokens whose outputs agree exactly."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Location(Located):
    """Where two runs of the same tokens first differ. `str()` gives the command's text."""

    commands: tuple[str, ...] = ()

    def __str__(self) -> str:
        return location_text(self)

    __repr__ = __str__  # so that a notebook, or a failed assert, shows the finding


def locate(
    module: torch.nn.Module, run_a: Callable[..., Any], run_b: Callable[..., Any]
) -> Location:
    """Find the first submodule whose output differs between two ways of running the same tokens.

    `run_a` and `run_b` call the module in any way: at once, in chunks, through a cache or in a
    batch. Each takes the module or no argument, and what it returns is ignored. Each is called
    several times, so it must start from an empty cache.

        print(samebits.locate(model, lambda: model(ids), lambda: decode(model, ids)))

    Raises ValueError if no token of one run can be found in the other.
    """
    return worded_location(locate_runs(module, run_a, run_b))


def worded_location(located: Located) -> Location:
    texts: dict[str, Any] = {"notes": tuple(map(sentence, located.notes))}
    texts["not_compared"] = tuple(map(words, located.not_compared))
    if case := located.case:
        shape = ",".join(f"{key}={size}" for key, size in case.shape.items())
        device = f" --device {located.env.device_type}" if torch.cuda.is_available() else ""
        options = f"--op {case.op} --kernel torch --dtype {case.dtype} --shape {shape}{device}"
        texts["commands"] = f"samebits run {options}", f"samebits explain {options}"
    return Location(**vars(located) | texts)


def versions_line(env: Env) -> str:
    versions = {"samebits": env.samebits, "torch": env.torch}
    versions |= {"transformers": env.flags.get("transformers"), "Python": env.python}
    if env.device_type == "cuda":
        versions |= {"Triton": env.triton, "CUDA": env.cuda, "driver": env.driver}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    machine = f"{env.device_type} ({env.device_name}), {plural(env.threads, 'thread')}"
    return f"{machine}, {env.cpu_capability}; {libraries}."


def tell_location(location: Location) -> None:
    """Print the text of `samebits locate`, whose first run is plain decoding."""
    notes, commands = (*location.notes, PLAIN_DECODING), tuple(map(runnable, location.commands))
    print(printable(location_text(replace(location, notes=notes, commands=commands))))


def location_text(location: Location) -> str:
    ops = [line for op in location.ops for line in _op(op, location.runs)]
    blocks = [
        [_wrapped(line) for line in (finding(location), *location.notes, subject(location))],
        _section("Not compared", location.not_compared),
        _section("Ops that ran there, with the shapes of their arguments", ops),
    ]
    if location.culprit or location.nonfinite:
        headers = ["after layer", "tokens that differ", "max drift", "relative drift"]
        rows = [_layer_row(layer) for layer in _some(location.layers)]
        blocks.append([*_table(headers, rows), _wrapped(_DRIFT)])
    if "none" in location.families:
        logits = location.families["none"].mean_kl is not None
        headers = ["on torch's kernels", "same bits", "max drift", "mean KL"][: 3 + logits]
        rows = [_family_row(*row)[: len(headers)] for row in location.families.items()]
        blocks += [
            [*_table(headers, rows), _wrapped(_FAMILIES)],
            _section("Not covered by samebits.invariant", location.uncovered),
            [_wrapped(line) for line in _conclusion(location, logits)],
        ]
    if location.error:
        blocks.append([_wrapped(f"A further run, made to blame ops, crashed: {location.error}")])
    if location.commands:
        lead = "To measure that op alone, and to see at which sizes its order of adding changes:"
        blocks.append([lead, *(f"    {command}" for command in location.commands)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def finding(location: Location) -> str:
    a, b = location.runs
    tokens = plural(len(location.tokens), "token")
    if broken := location.nonfinite:
        tokens = plural(broken.compared, "token")
        return (
            f"NaN or infinity in {listing(location.nonfinite_runs)}, "
            f"first {_where(location, broken)}, for {broken.differing:,} of {tokens}."
        )
    if location.culprit:
        return f"{b} first differs from {a} {_blame(location, location.culprit)}"
    if location.verdict == "same":
        return f"Nothing to locate: {b} gives the same bits as {a}, in the {tokens} that both ran."
    return (
        f"Inconclusive: {b} and {a} have the same bits where they could be compared, but they "
        f"share only {tokens} before their texts part, or no output."
    )


def subject(location: Location) -> str:
    sequences = plural(len({token.place[0] for token in location.tokens}), "sequence")
    size = f"{plural(len(location.tokens), 'token')} of {sequences}"
    return (
        f"{location.model} in {location.dtype}, {size}. Layers, positions and sequences count "
        f"from 0. {versions_line(location.env)}"
    )


def _blame(location: Location, culprit: Culprit) -> str:
    return (
        f"{_where(location, culprit)}. The bits differ there for {culprit.differing:,} of "
        f"{plural(culprit.compared, 'token')}, and in no earlier module."
    )


def _where(location: Location, culprit: Culprit) -> str:
    token = next((token for token in location.tokens if token.place == culprit.place), None)
    shown = f" ({token_name(token)})" if token and token.id is not None else ""
    layer = "" if culprit.layer is None else f"in layer {culprit.layer}, "
    bounds = [
        f"{word} {name.removeprefix(f'{culprit.module}.')}"
        for word, name in (("after", culprit.after), ("before", culprit.before))
        if name
    ]
    own_code = f", in the code that runs {' and '.join(bounds)}" if bounds else ""
    return (
        f"{layer}in {culprit.module or 'the model'} ({culprit.kind}){own_code}, at position "
        f"{culprit.place[1]}{shown} of sequence {culprit.place[0]}"
    )


def token_name(token: PairedToken) -> str:
    if token.text is not None:
        return json.dumps(token.text, ensure_ascii=False)
    return "" if token.id is None else f"id {token.id}"


def _op(op: BlamedOp, runs: Sequence[str]) -> Iterator[str]:
    for run, shapes, dtype in zip(runs, op.shapes, op.dtypes, strict=True):
        if shapes:
            arguments = ", ".join(str(list(shape)).replace(" ", "") for shape in shapes)
            yield f"{run}: {op.name}({arguments}) in {dtype}"


def _conclusion(location: Location, logits: bool) -> Iterator[str]:
    if location.remaining:
        where = _blame(location, location.remaining)
        yield f"samebits.invariant is no cure: under it, the runs still differ {where}"
        return
    if location.families["none"].nonfinite_rows:
        yield "With all ops on invariant kernels, the output is NaN or infinite."
        return
    if location.uncovered:
        yield "samebits.invariant is no cure: it refuses this model, for what is not covered above."
        return
    causes = {
        name: drift.max_abs if drift.mean_kl is None else drift.mean_kl
        for name, drift in location.families.items()
        if name not in ("all", "none") and drift.identical_rows < drift.rows
    }
    if causes:
        largest = max(causes, key=causes.__getitem__)
        others = [name for name in causes if name != largest]
        also = f", but {listing(others)} would still move them" if others else ""
        yield f"Alone, {largest} moves the {'logits' if logits else 'outputs'} most{also}."
    yield "With all ops on invariant kernels the bits are the same: use samebits.invariant(model)."


def _some(layers: Sequence[LayerDrift]) -> list[LayerDrift]:
    """Pick the layers around the first that differs, an even spread of the rest, and the last."""
    first = next((at for at, layer in enumerate(layers) if layer.differing), 0)
    spread = range(0, len(layers), len(layers) // _LAYERS_SHOWN + 1)
    shown = {first - 1, first, first + 1, *spread, len(layers) - 2, len(layers) - 1}
    return [layer for at, layer in enumerate(layers) if at in shown]


def _layer_row(drift: LayerDrift) -> list[str]:
    figures = figure(drift.max_abs), figure(drift.relative)
    shown = ["not finite"] * 2 if "nonfinite" in drift.by_token else figures
    return [drift.layer, f"{drift.differing:,}/{drift.tokens:,}", *shown]


def _family_row(name: str, drift: OutputDrift) -> list[str]:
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
