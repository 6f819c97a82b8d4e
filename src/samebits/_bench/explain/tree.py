"""Recovers the tree of a sum from its results alone.

The method is FPRev's (Xie, Gao, Wang and Xue, USENIX ATC 2025). Put a huge term at i, its negative
at j, and ones elsewhere. Whatever meets either before they meet each other is lost, so the result
counts the terms outside the smallest subtree that holds both. Here the ones fill only the part
that is still in question, so that no count need be larger than 16 bits can hold.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from samebits._bench.explain.findings import NoOrder, Tree, Why

# The terms of one sum: these places get these values, in turn, and all others are zero.
Terms = Sequence[tuple[int | np.ndarray, float]]
Sums = Callable[[list[Terms]], np.ndarray]

_EXACT = 128  # counts below this survive any rounding to bf16


class NothingLost(Exception):
    """The accumulator holds the huge and the small terms side by side."""


@dataclass(frozen=True)
class _Question:
    """Asks in which subtree each of the terms `others` joins the term `pivot`."""

    pivot: int
    others: np.ndarray
    nearer: int = 1  # terms known to join sooner, the pivot among them
    # A term that joins these last, and the size of the subtree there. If it is lost with them,
    # they are not a subtree of their own, but part of a fused group.
    outsider: tuple[int, int] | None = None

    def probes(self, huge: float, small: float) -> list[Terms]:
        filled = np.append(self.others, self.outsider[0]) if self.outsider else self.others
        return [((filled, small), (self.pivot, huge), (other, -huge)) for other in self.others]


def recover_tree(sums: Sums, terms: int, huge: float, small: float) -> Tree:
    """Recover the tree. Each round puts all open questions, as a call computes many sums."""
    # A pivot at random keeps the probes near K log K, where the first would take K² on some trees.
    choose = random.Random(0).randrange
    joins: list[tuple[int, int, int]] = []  # the size of the subtree in which two terms meet

    def about(members: np.ndarray, outsider: tuple[int, int] | None) -> _Question:
        place = choose(len(members))
        return _Question(int(members[place]), np.delete(members, place), outsider=outsider)

    def follow(question: _Question, counts: np.ndarray) -> Iterator[_Question]:
        size, farther = question.nearer, len(question.others) + bool(question.outsider)
        for count in np.unique(counts)[::-1]:
            group = question.others[counts == count]
            nearer, size, farther = size, size + len(group), farther - len(group)
            if question.outsider and farther == 1 and count == 0:
                size = question.outsider[1]
            elif count != farther and min(count, farther) < _EXACT:
                raise NoOrder(Why.CONTRADICTORY)
            if count >= _EXACT and len(group) > 1:  # rounding may have merged several counts
                yield _Question(question.pivot, group, nearer)
                continue
            joins.append((size, question.pivot, int(group[0])))
            if len(group) > 1:
                yield about(group, (question.pivot, size))

    questions = [about(np.arange(terms), None)] if terms > 1 else []
    while questions:
        counts = sums([probe for q in questions for probe in q.probes(huge, small)]) / small
        if not np.isfinite(counts).all():
            raise NoOrder(Why.OVERFLOW)
        if not joins and len(counts) > 1 and counts.min() >= 0.99 * (len(counts) - 1):
            raise NothingLost
        answers = np.split(counts, np.cumsum([len(q.others) for q in questions[:-1]], dtype=int))
        questions = [new for pair in zip(questions, answers, strict=True) for new in follow(*pair)]
    return _assemble(joins, terms)


def _assemble(joins: list[tuple[int, int, int]], terms: int) -> Tree:
    """Build from the smallest subtrees up. Joins of one size that share a term are one group."""
    leader, held = list(range(terms)), [1] * terms

    def slot_of(term: int) -> int:
        while leader[term] != term:
            leader[term] = leader[leader[term]]
            term = leader[term]
        return term

    tree = []
    for size, alike in groupby(sorted(joins), lambda join: join[0]):
        groups: dict[int, list[int]] = {}
        for _, *pair in alike:
            low, high = sorted(map(slot_of, pair))
            groups[low] = groups.get(low, [low]) + groups.pop(high, [high])
            leader[high] = low
        for first, slots in sorted(groups.items()):
            held[first] = sum(held[slot] for slot in slots)
            if held[first] != size:
                raise NoOrder(Why.CONTRADICTORY)
            tree.append(tuple(sorted(slots)))
    return tuple(tree)
