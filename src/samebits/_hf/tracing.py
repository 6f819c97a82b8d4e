"""Compares two recordings, to find the first module boundary at which a token's bits differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.linalg import norm

from samebits._hf.paths import Path, Text
from samebits._hf.recording import Boundary, Depth, Recorder, Recording, RowSummary, within
from samebits._hf.steps import Place


class SlotPair(NamedTuple):
    """One token, and its slot in each of two runs."""

    place: Place
    a: int
    b: int


Compared = list[tuple[SlotPair, RowSummary, RowSummary]]


@dataclass(frozen=True)
class Culprit:
    """The module that was running when values first differed."""

    module: str
    kind: str
    layer: int | None
    after: str | None  # the submodules between which its own code ran, if it has any
    before: str | None
    place: Place
    differing: int  # of the tokens compared there
    compared: int


class Rerouting(NamedTuple):
    tokens: int
    total: int
    module: str  # the first in which it happened
    drift: float  # relative, of that router's input for those tokens


def trace(model: Any, path: Path, texts: Sequence[Text], depth: Depth = "all") -> Recording:
    recorder = Recorder(model)
    with recorder.listening(depth) as recording:
        for _ in path(model, texts, recorder.watch):
            pass
    return recording


def pairs_by_place(a: Recording, b: Recording) -> list[SlotPair]:
    """Pair the tokens of runs that said where each belongs."""
    ours = {place: slot for slot, place in (a.places or {}).items()}
    theirs = (b.places or {}).items()
    return sorted(SlotPair(place, ours[place], slot) for slot, place in theirs if place in ours)


def side_by_side(
    a: Recording, b: Recording, pairs: Sequence[SlotPair]
) -> Iterator[tuple[Boundary, Compared]]:
    """Yield each boundary in the order of running, with the tokens that both runs have there."""
    # A token that passes a module more often in one run has passes that cannot be paired.
    uneven: defaultdict[tuple[Any, ...], set[SlotPair]] = defaultdict(set)
    for boundary in {*a.order, *b.order}:
        if boundary.repeat:
            ours, theirs = a.rows.get(boundary, {}), b.rows.get(boundary, {})
            uneven[boundary[:3]] |= {p for p in pairs if (p.a in ours) != (p.b in theirs)}
    for boundary in b.order:
        ours, theirs, skipped = a.rows.get(boundary, {}), b.rows[boundary], uneven[boundary[:3]]
        shared = [p for p in pairs if p.a in ours and p.b in theirs and p not in skipped]
        rows = [(pair, ours[pair.a], theirs[pair.b]) for pair in shared]
        if compared := [row for row in rows if row[1].size == row[2].size]:
            yield boundary, compared


def differing(compared: Compared) -> Compared:
    return [row for row in compared if row[1].digest != row[2].digest]


def culprit_at(b: Recording, boundary: Boundary, guilty: Compared, compared: Compared) -> Culprit:
    """Describe the code that ran last before a boundary at which the `guilty` rows differ."""
    name = b.running[boundary]
    after = None
    for earlier in reversed(b.order[: b.order.index(boundary)]):
        if earlier.module == name or not within(earlier.module, name):
            break
        if not earlier.entering and guilty[0][0].b in b.rows[earlier]:
            after = earlier.module
            break
    return Culprit(
        module=name,
        kind=type(b.model.get_submodule(name)).__name__,
        layer=b.layer_of(name),
        after=after,
        before=boundary.module if boundary.entering else None,
        place=guilty[0][0].place,
        differing=len({pair.place for pair, _, _ in guilty}),
        compared=len({pair.place for pair, _, _ in compared}),
    )


def first_culprit(a: Recording, b: Recording) -> Culprit | None:
    for boundary, compared in side_by_side(a, b, pairs_by_place(a, b)):
        if guilty := differing(compared):
            return culprit_at(b, boundary, guilty, compared)
    return None


def rerouting(a: Recording, b: Recording, pairs: Sequence[SlotPair]) -> Rerouting | None:
    """Count the tokens that a mixture of experts was seen to route differently, if any."""
    changed = [
        (name, pair.place, ours[pair.a].hidden, theirs[pair.b].hidden)
        for name, theirs in b.experts.items()
        for pair in pairs
        if pair.a in (ours := a.experts[name]) and pair.b in theirs
        if ours[pair.a].experts != theirs[pair.b].experts
    ]
    if not changed:
        return None
    first = changed[0][0]
    drift = max(norm(x - y) / (norm(x) or 1) for name, _, x, y in changed if name == first)
    tokens, total = len({place for _, place, _, _ in changed}), len({pair.place for pair in pairs})
    return Rerouting(tokens, total, first, float(drift))
