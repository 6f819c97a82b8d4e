"""`samebits locate`: where two paths first part, how the gap grows, and which ops cause it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samebits._base.bits import as_integers
from samebits._base.errors import Unsupported, UsageError
from samebits._hf.paths import Text, decode
from samebits._hf.tracing import Culprit, Trace, first_culprit, trace
from samebits._invariant import FAMILIES
from samebits._invariant.block import covering
from samebits._models.comparison import PathComparison
from samebits._models.library_paths import paths_of
from samebits._models.tally import Tally


@dataclass(frozen=True)
class LayerDrift:
    layer: int
    tokens: int
    differing: int
    max_abs: float
    relative: float  # the median over tokens of the difference's norm over the output's


@dataclass(frozen=True)
class Location:
    texts: Sequence[Text]
    culprit: Culprit | None
    layers: Sequence[LayerDrift]
    stock: Tally
    alone: dict[str, Tally]  # by the one family that is left stock
    invariant: Tally
    remaining: Culprit | None  # with every family invariant
    uncovered: tuple[str, ...]


def locate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    check: str,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Location:
    on_progress("stock kernels")
    run = PathComparison(model, [check], None)
    run.decode(prompts, tokens)
    stock, texts, path = run.tallies[check][-1], run.texts, paths_of(check)[-1]
    if stock.skipped or not stock.rows:
        reason = stock.skipped or "nothing was drafted; give more --tokens"
        raise UsageError(f"the check {check} cannot be made: {reason}")

    on_progress("tracing every module")
    traces = trace(model, decode, texts), trace(model, path, texts)
    culprit, layers = first_culprit(*traces), _drift_by_layer(*traces)
    del traces
    if culprit is None and not stock.difference.differing:
        return Location(texts, None, layers, stock, {}, stock, None, ())

    def with_invariant(families: Collection[str]) -> Tally:
        rerun = PathComparison(model, [check], None, lambda own: covering(own, families))
        rerun.follow(texts, "")
        if reason := rerun.tallies[check][-1].skipped:
            raise Unsupported(reason)
        return rerun.tallies[check][-1]

    alone = {}
    for family in FAMILIES:
        on_progress(f"all invariant but {family}")
        alone[family] = with_invariant([other for other in FAMILIES if other != family])
    on_progress("all invariant")
    invariant, remaining = with_invariant(FAMILIES), None
    with covering(model) as coverage:
        if invariant.difference.differing:
            remaining = first_culprit(trace(model, decode, texts), trace(model, path, texts))
    return Location(texts, culprit, layers, stock, alone, invariant, remaining, coverage.uncovered)


def _drift_by_layer(base: Trace, other: Trace) -> list[LayerDrift]:
    drifts = []
    for layer, theirs in sorted(other.outputs.items()):
        if places := [place for place in theirs if place in base.outputs[layer]]:
            a, b = (
                torch.stack([own[at] for at in places]) for own in (base.outputs[layer], theirs)
            )
            differing = (as_integers(a) != as_integers(b)).any(1)
            gap = (a.double() - b.double()).nan_to_num_()
            relative = (gap.norm(dim=1) / a.double().norm(dim=1)).nan_to_num_()[differing]
            middle = float(relative.median()) if len(relative) else 0.0
            drifts.append(
                LayerDrift(layer, len(places), len(relative), float(gap.abs().max()), middle)
            )
    return drifts
