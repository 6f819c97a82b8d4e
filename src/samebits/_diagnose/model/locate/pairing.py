"""One pair of recorded runs, and the figures that come of comparing them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median_low
from typing import Any

import torch

from samebits._core.text import listing
from samebits._diagnose.model.locate.alignment import align
from samebits._diagnose.model.locate.location import LayerDrift, OutputDrift, PairedToken
from samebits._diagnose.model.tally import Tally
from samebits._hf.recording import Boundary, Recording, Values
from samebits._hf.tracing import Compared, Culprit, culprit_at, side_by_side


class RunPair:
    def __init__(self, a: Recording, b: Recording) -> None:
        self.a, self.b, self.alignment = a, b, align(a, b)
        self.compared = dict(side_by_side(a, b, self.alignment.pairs))
        # The first output of the last outermost call.
        outermost = a.outermost | b.outermost
        ends = [own for own in self.compared if not own.entering and own.module in outermost]
        self.output = next((own for own in ends if own.module == ends[-1].module), None)

    def first(self, guilty: Callable[[Compared], Compared]) -> tuple[Culprit | None, Compared]:
        for boundary, compared in self.compared.items():
            if found := guilty(compared):
                return culprit_at(self.b, boundary, found, compared), found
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
        for own in self.compared:
            if not own.entering and not own.part and own.module in self.b.layers:
                again = f" (pass {own.repeat + 1})" if own.repeat else ""
                yield self._drift(f"{self.b.layers[own.module]}{again}", own)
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
            if _is_broken(ours.values, theirs.values):
                relative = math.inf
            worst[pair.place] = max(relative, worst.get(pair.place, 0.0))
        places = dict.fromkeys(pair.place for pair in self.alignment.pairs)
        cells = tuple("nonfinite" if worst.get(at) == math.inf else worst.get(at) for at in places)
        middle = median_low([own for own in worst.values() if 0 < own < math.inf] or [0.0])
        count = sum(own > 0 for own in worst.values())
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
        return self.a.whole[boundary, pair.a], self.b.whole[boundary, pair.b]

    def not_compared(self, runs: tuple[str, str]) -> Iterator[str]:
        yield from self.alignment.unpaired
        compared = {own.module for own in self.compared if not own.entering}
        missed: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.a.ran | self.b.ran:
            if name not in compared:
                why = "no rows of it could be paired by token"
                if (name in self.a.ran) != (name in self.b.ran):
                    why = f"it was seen only in {runs[name in self.b.ran]}"
                missed[why].append(name)
        for why, names in missed.items():
            kinds = listing(type(self.b.model.get_submodule(name)).__name__ for name in names)
            more = f" and {len(names) - 1:,} more" if names[1:] else ""
            yield f"the output of {names[0] or 'the model'}{more} ({kinds}): {why}"
        if self.output is None:
            yield "the model's output, which has no floats that both runs give for one token"
        elif any(ours.values is Values.MASKED for _, ours, _ in self.compared[self.output]):
            yield "outputs that are -inf in both runs, as for masked tokens"


def _is_broken(ours: Values, theirs: Values) -> bool:
    return ours is not theirs or ours is Values.BROKEN


def nonfinite(compared: Compared) -> Compared:
    return [row for row in compared if _is_broken(row[1].values, row[2].values)]
