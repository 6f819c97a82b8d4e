"""Draws what `locate` found as a layer × token heatmap, on a page that needs no network."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from samebits._core.text import figure
from samebits._report.model.location import Location, finding, location_text, subject, token_name
from samebits._report.output import rendered
from samebits._report.terminal import printable

_MOST_COLUMNS = 400
_LABEL = 14  # characters


class Column(NamedTuple):
    """Neighbouring tokens of one sequence: just one, unless there are very many."""

    tokens: list[int]  # indices into Location.tokens
    label: str
    title: str
    opens: bool  # its sequence


def page(location: Location) -> str:
    columns = list(_columns(location))
    drifts = [
        d for layer in location.layers for d in layer.by_token if isinstance(d, float) and d > 0
    ]
    # Whole decades, and no more than fp64 has: zeros that differ in sign count as a tiny drift.
    high = math.ceil(math.log10(max(drifts, default=1)))
    low = max(min(math.floor(math.log10(min(drifts, default=1))), high - 1), high - 16)

    def colour(drift: float) -> str:
        share = max(0, (math.log10(drift) - low) / (high - low))
        chroma = 0.1 + 0.36 * share * (1 - share)
        return f"oklch({0.93 - 0.6 * share:.2f} {chroma:.2f} {95 - 95 * share:.0f})"

    def cell(drifts: Sequence[Any]) -> tuple[str, str, str]:
        """Return a cell's class, colour and words."""
        if "nonfinite" in drifts:
            return "nonfinite", "", "NaN or infinite"
        if (worst := max((drift for drift in drifts if drift is not None), default=None)) is None:
            return "missing", "", "not compared"
        return ("differs", colour(worst), figure(worst)) if worst else ("same", "", "same bits")

    first = location.nonfinite or location.culprit
    marked = first and (
        "output" if first.layer is None else str(first.layer),
        next(c for c in columns if any(location.tokens[n].place == first.place for n in c.tokens)),
    )
    sequences = groupby(columns, lambda column: location.tokens[column.tokens[0]].place[0])
    return rendered(
        "heatmap.html",
        model=location.model,
        finding=finding(location),
        subject=subject(location),
        text=printable(location_text(location)),
        sequences=[(number, len(list(group))) for number, group in sequences],
        columns=columns,
        rows=[
            (layer.layer, [(c, *cell([layer.by_token[n] for n in c.tokens])) for c in columns])
            for layer in location.layers
        ],
        marked=marked if first and (first.layer is not None or not first.module) else None,
        scale=[(f"1e{power}", colour(10.0**power)) for power in range(low, high + 1) if drifts],
        merged=max(len(column.tokens) for column in columns),
    )


def _columns(location: Location) -> Iterator[Column]:
    width = -(-len(location.tokens) // _MOST_COLUMNS)
    for _, group in groupby(range(len(location.tokens)), lambda n: location.tokens[n].place[0]):
        members = list(group)
        for start in range(0, len(members), width):
            tokens = members[start : start + width]
            first, last = location.tokens[tokens[0]], location.tokens[tokens[-1]]
            if width == 1:
                name = token_name(first)
                label, title = f"{first.place[1]} {name}", f"position {first.place[1]} {name}"
            else:
                label, title = f"{first.place[1]}", f"positions {first.place[1]}-{last.place[1]}"
            yield Column(tokens, printable(label)[:_LABEL], printable(title), start == 0)
