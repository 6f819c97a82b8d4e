"""Compares two recorded runs: where they first differ, and how far each layer drifts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median_low
from typing import Any, Literal

import torch

from samebits._diagnose.findings import Finding
from samebits._diagnose.model.locate.alignment import align
from samebits._diagnose.model.tally import Tally
from samebits._hf.recording import Boundary, Finiteness, Recording
from samebits._hf.tracing import Compared, Culprit, culprit_at, side_by_side


@dataclass(frozen=True)
class PairedToken:
    place: tuple[int, int]  # a sequence and a position in it
    id: int | None  # None if it came as a vector
    text: str | None


@dataclass(frozen=True)
class LayerDrift:
    layer: str  # its number, or "output"
    tokens: int
    differing: int
    max_abs: float  # over the values that are finite in both runs
    relative: float  # the median of `by_token`, over the tokens that differ
    # The norm of the difference over that of the first run's row, for each of Location.tokens.
    by_token: tuple[float | Literal["nonfinite"] | None, ...]


@dataclass(frozen=True)
class OutputDrift:
    rows: int
    identical_rows: int
    nonfinite_rows: int
    max_abs: float
    mean_kl: float | None  # None unless the model reads token ids


class RunPair:
    """Two recordings whose tokens have been paired."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self.a, self.b, self.alignment = a, b, align(a, b)
        self.compared = dict(side_by_side(a, b, self.alignment.pairs))
        # The first output of the last outermost call.
        outermost = a.outermost | b.outermost
        ends = [edge for edge in self.compared if not edge.entering and edge.module in outermost]
        self.output = next((edge for edge in ends if edge.module == ends[-1].module), None)

    def first(self, guilty: Callable[[Compared], Compared]) -> tuple[Culprit | None, Compared]:
        """Return the first place at which `guilty` picks some rows, with those rows."""
        for boundary, compared in self.compared.items():
            if rows := guilty(compared):
                return culprit_at(self.b, boundary, rows, compared), rows
        return None, []

    def tokens(self, spell: Callable[[list[int]], str] | None) -> tuple[PairedToken, ...]:
        keys = [key for step in self.a.steps for key in step.keys.ravel().tolist()]
        embedded = self.a.steps[0].embedded
        ids = {pair.place: None if embedded else keys[pair.a] for pair in self.alignment.pairs}
        return tuple(
            PairedToken(place, id, spell([id]) if spell and id is not None else None)
            for place, id in ids.items()
        )

    def layers(self) -> Iterator[LayerDrift]:
        for edge in self.compared:
            if not edge.entering and not edge.part and edge.module in self.b.layers:
                again = f" (pass {edge.repeat + 1})" if edge.repeat else ""
                yield self._drift(f"{self.b.layers[edge.module]}{again}", edge)
        if self.output:
            yield self._drift("output", self.output)

    def _drift(self, label: str, boundary: Boundary) -> LayerDrift:
        worst: dict[Any, float] = {}
        max_abs = 0.0
        for pair, ours, theirs in self.compared[boundary]:
            relative = 0.0
            if ours.digest != theirs.digest:
                a, b = (row.double() for row in self._rows(boundary, pair))
                finite = a.isfinite() & b.isfinite()
                a, gap = a.where(finite, 0), (a - b).where(finite, 0)
                max_abs = max(max_abs, float(gap.abs().max()))
                # Never 0, which would mean the same bits: zeros may differ in sign alone.
                relative = max(float(gap.norm() / (a.norm() or gap.norm() or 1)), 1e-300)
            if _is_broken(ours.finiteness, theirs.finiteness):
                relative = math.inf
            worst[pair.place] = max(relative, worst.get(pair.place, 0.0))
        places = dict.fromkeys(pair.place for pair in self.alignment.pairs)
        cells = tuple("nonfinite" if worst.get(at) == math.inf else worst.get(at) for at in places)
        middle = median_low([drift for drift in worst.values() if 0 < drift < math.inf] or [0.0])
        count = sum(drift > 0 for drift in worst.values())
        return LayerDrift(label, len(worst), count, max_abs, middle, cells)  # type: ignore[arg-type]

    def output_drift(self) -> OutputDrift:
        tally = Tally()
        for pair, _, _ in self.compared[self.output] if self.output else ():
            ours, theirs = self._rows(self.output, pair)
            dtype = torch.promote_types(ours.dtype, theirs.dtype)
            tally.compare(ours.to(dtype), theirs.to(dtype), 0, 0, 0)
        kl = None if self.a.steps[0].embedded else tally.total_kl / max(1, tally.rows)
        return OutputDrift(
            tally.rows, tally.identical_rows, tally.nonfinite_rows, tally.difference.max_abs, kl
        )

    def _rows(self, boundary: Any, pair: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.a.store[boundary, pair.a], self.b.store[boundary, pair.b]

    def not_compared(self, runs: tuple[str, str]) -> Iterator[Finding]:
        yield from self.alignment.unpaired
        compared = {edge.module for edge in self.compared if not edge.entering}
        missed = defaultdict(list)  # by the one run that had them, or None
        for name in (name for name in self.a.ran | self.b.ran if name not in compared):
            alike = (name in self.a.ran) == (name in self.b.ran)
            missed[None if alike else runs[name in self.b.ran]].append(name)
        for run, names in missed.items():
            kinds = [type(self.b.model.get_submodule(name)).__name__ for name in names]
            yield Finding("unpaired_modules", modules=names, kinds=kinds, run=run)
        if self.output is None:
            yield Finding("no_output")
        elif any(ours.finiteness is Finiteness.MASKED for _, ours, _ in self.compared[self.output]):
            yield Finding("masked_outputs")


def _is_broken(ours: Finiteness, theirs: Finiteness) -> bool:
    return ours is not theirs or ours is Finiteness.BROKEN


def nonfinite(compared: Compared) -> Compared:
    return [row for row in compared if _is_broken(row[1].finiteness, row[2].finiteness)]
