"""Finds the same token in two runs. A token is known by its id and by the ids before it.

A call seldom says for sure which axis is the batch, or whether it continues the call before. So
each run is read in every usual way, and the two ways that pair the most tokens are taken.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from samebits._core.errors import UsageError
from samebits._core.text import plural
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.contrast import first_unequal
from samebits._hf.recording import Recording
from samebits._hf.steps import Step
from samebits._hf.tracing import SlotPair, pairs_by_place

# When a call starts new sequences: as its positions or cache say, if it is longer than the call
# before, never, or always. A tie goes to the first.
_RULES = ("as told", "if longer", "never", "always")
_RUNS = ("run_a", "run_b")


@dataclass(frozen=True)
class Alignment:
    pairs: list[SlotPair]
    complete: bool = True  # some sequence was paired up to its end
    unpaired: tuple[Finding, ...] = ()
    oddity: Finding | None = None  # in how the runs placed their tokens, which may be the cause


class _Chain(NamedTuple):
    """A sequence of tokens, each as one character so that strings do the matching."""

    number: int
    text: str
    slots: tuple[int, ...]


class _Matching:
    """Pairs the chains of two runs: by common start, then by containment, and then in part."""

    def __init__(self, sides: tuple[Sequence[_Chain], Sequence[_Chain]]) -> None:
        self.places: dict[tuple[int, ...], list[tuple[int, int]]] = {}  # by slots, in each run
        self.done: tuple[set[int], set[int]] = set(), set()
        self.linked: set[tuple[int, int]] = set()  # paired along with the token before
        self.complete, self.offset = False, (0, 0)
        for stage, side in product((self._prefix, self._inside, self._in_part), (0, 1)):
            starting = defaultdict(list)
            for chain in sides[1 - side]:
                starting[chain.text[0]].append(chain)
            for ours in sorted(sides[side], key=lambda chain: -len(chain.text)):
                if ours.slots[-1] not in self.done[side]:
                    others = sides[1 - side] if stage == self._inside else starting[ours.text[0]]
                    stage(side, ours, others)

    def _prefix(self, side: int, ours: _Chain, others: Sequence[_Chain]) -> None:
        def fit(other: _Chain) -> tuple[bool, bool]:
            return other.text == ours.text, other.slots[0] not in self.done[1 - side]

        if longer := [other for other in others if other.text.startswith(ours.text)]:
            self.complete = True
            self._pair(side, ours, max(longer, key=fit), range(len(ours.text)))

    def _inside(self, side: int, ours: _Chain, others: Sequence[_Chain]) -> None:
        """Find a chain inside another: after unmasked padding, in a packed row or after a cache."""
        holders = [other for other in others if ours.text in other.text]
        if len(holders) != 1:
            return
        other, at = holders[0], holders[0].text.find(ours.text)
        free = self.done[1 - side].isdisjoint(other.slots[at : at + len(ours.text)])
        if free and at == other.text.rfind(ours.text):
            self.complete, self.offset = True, (1 - side, at)
            self._pair(side, ours, other, range(len(ours.text)), at)

    def _in_part(self, side: int, ours: _Chain, others: Sequence[_Chain]) -> None:
        """Pair chains up to where they part. One token alone is as likely a start-of-text mark."""
        shared = {other: first_unequal(ours.text, other.text) for other in others}
        if shared and shared[best := max(shared, key=shared.__getitem__)] > 1:
            fresh = (n for n in range(shared[best]) if ours.slots[n] not in self.done[side])
            span = [n for n in fresh if best.slots[n] not in self.done[1 - side]]
            self._pair(side, ours, best, span)

    def _pair(
        self, side: int, ours: _Chain, other: _Chain, span: Sequence[int], at: int = 0
    ) -> None:
        turn = 1 - 2 * side
        for n in span:
            slots = (ours.slots[n], other.slots[at + n])[::turn]
            self.places.setdefault(slots, [(ours.number, n), (other.number, at + n)][::turn])
            for run, slot in enumerate(slots):
                self.done[run].add(slot)
                if n:
                    self.linked.add((run, slot))


def align(a: Recording, b: Recording) -> Alignment:
    if a.places is not None:
        return Alignment(pairs_by_place(a, b))
    for name, run in zip(_RUNS, (a, b), strict=True):
        if not run.steps:
            raise UsageError(f"{name} never called the module, or a part of it, on a tensor")
    embedded = a.steps[0].embedded
    if embedded != b.steps[0].embedded:
        raise UsageError("the runs cannot be aligned: one passes token ids, and the other vectors")
    real = [sum(int((~step.padding).sum()) for step in run.steps) for run in (a, b)]
    best = _best_matching(a, b, real, embedded)
    if not best.places:
        raise UsageError(
            "the runs cannot be aligned: no sequence of tokens in one is found in the other. "
            f"run_a began with {_opening(a)}, and run_b with {_opening(b)}"
        )
    # Places are those of the run with fewer sequences: the other may go over each many times.
    side = min((0, 1), key=lambda side: len({places[side][0] for places in best.places.values()}))
    pairs = sorted(SlotPair(places[side], *slots) for slots, places in best.places.items())
    unpaired = tuple(
        Finding("unpaired_tokens", count=count - len(done), total=count, run=name)
        for name, count, done in zip(_RUNS, real, best.done, strict=True)
        if len(done) < count
    )
    return Alignment(pairs, best.complete, unpaired, None if embedded else _oddity(a, b, best))


def _best_matching(a: Recording, b: Recording, real: list[int], embedded: bool) -> _Matching:
    def score(matching: _Matching) -> tuple[int, ...]:
        # Ids repeat, so one matches by chance where two in a row seldom do. Vectors do not repeat.
        return (len(matching.linked), sum(map(len, matching.done)))[:: -1 if embedded else 1]

    letters: defaultdict[Any, str] = defaultdict(lambda: chr(len(letters)))
    best = _Matching(((), ()))
    for sides in product(_interpretations(a.steps, letters), _interpretations(b.steps, letters)):
        singles = any(all(len(chain.text) == 1 for chain in chains) for chains in sides)
        if singles and best.linked and not embedded:
            continue
        matching = _Matching((sides[0], sides[1]))
        paired = [len(done) == count for done, count in zip(matching.done, real, strict=True)]
        if singles and not embedded and not any(paired):
            continue
        if all(paired) and not matching.offset[1]:
            return matching if not singles or score(matching) > score(best) else best
        best = max(best, matching, key=score)
    return best


def _interpretations(steps: Sequence[Step], letters: dict[Any, str]) -> list[tuple[_Chain, ...]]:
    """Return the run's sequences under each distinct way to read its calls."""
    keys = [letters[key] for step in steps for key in step.keys.ravel().tolist()]
    told = any(step.positions is not None or step.start is not None for step in steps)
    ways = product((False, True), _RULES if told else _RULES[1:])
    return [
        tuple(
            _Chain(n, "".join(keys[slot] for slot in path), path) for n, path in enumerate(chains)
        )
        for chains in dict.fromkeys(_chains(_parents(steps, *way)) for way in ways)
    ]


def _parents(steps: Sequence[Step], batch_last: bool, rule: str) -> dict[int, int | None]:
    """Find the slot of the token before each. A row of the batch is taken to keep its own cache."""
    parents: dict[int, int | None] = {}
    caches: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)  # slots by position
    before = 0
    for step in steps:
        told = step.slots * 0 - 1 if step.positions is None else step.positions
        grids = [(x.T if batch_last else x).tolist() for x in (step.slots, step.padding, told)]
        length = len(grids[0][0])
        for row, (slots, padding, positions) in enumerate(zip(*grids, strict=True)):
            cache = caches[len(grids[0]), row]
            if rule != "as told":
                anew = rule == "always" or (rule == "if longer" and length > before)
                start = 0 if anew else len(cache)
                positions = [start + padding[:n].count(False) for n in range(length)]
            elif step.positions is None or len(set(positions)) == 1 < length:
                start = step.start or max(positions[0], 0)
                positions = range(start, start + length)
            for slot, padded, position in zip(slots, padding, positions, strict=True):
                if position == 0 and (slot == slots[0] or not padded):
                    cache.clear()
                if not padded:
                    parents[slot], cache[position] = cache.get(position - 1), slot
        before = length
    return parents


def _chains(parents: dict[int, int | None]) -> tuple[tuple[int, ...], ...]:
    """Follow each first token to each last. A rejected draft is a last token too."""
    chains = []
    for last in parents.keys() - parents.values():
        chain = [last]
        while (parent := parents[chain[-1]]) is not None:
            chain.append(parent)
        chains.append(tuple(chain[::-1]))
    return tuple(sorted(chains))


def _oddity(a: Recording, b: Recording, matching: _Matching) -> Finding | None:
    """Find a token that has other tokens before it, or another position, in one of the runs."""
    if matching.offset[1]:
        return Finding("offset", run=_RUNS[matching.offset[0]], count=matching.offset[1])
    given = [
        {
            slot: position
            for step in run.steps
            if step.positions is not None
            for slot, position in enumerate(step.positions.ravel().tolist(), step.first)
        }
        for run in (a, b)
    ]
    for slots, places in matching.places.items():
        ours, theirs = (given[n].get(slots[n], places[n][1]) for n in (0, 1))
        if ours != theirs:
            return Finding("positions_differ", ours=ours, theirs=theirs)
    return None


def _opening(run: Recording) -> str:
    step = run.steps[0]
    if step.embedded:
        return plural(step.keys.size, "vector")
    return f"the ids {step.keys[0, :6].tolist()} of {list(step.keys.shape)}"
