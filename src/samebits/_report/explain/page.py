"""Draws what `explain` found on one page, which needs no script and no network."""

import math
from dataclasses import dataclass
from itertools import cycle

from samebits._bench.explain.findings import Explanation, Tree, subtree_sizes
from samebits._report.explain.explanation import entries, headline, remarks, stretches
from samebits._report.explain.order import runs, sentence
from samebits._report.output import rendered

WIDTH, _TREE_HEIGHT = 1000, 200
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a7f00")
_MOST_TREES = 24
_MOST_LABELS = 32


@dataclass(frozen=True)
class TreeDrawing:
    path: str
    levels: list[tuple[float, int]]  # a height, and the terms in a sum that is drawn there
    shades: list[tuple[float, float, float]]  # under the leaves: left, width, and k / K
    labels: list[tuple[float, int]]


def page(result: Explanation) -> str:
    tried = result.tried

    def x_of(size: float) -> float:
        return round(WIDTH * math.log(size) / math.log(tried[-1] + 1), 2)

    def bars(spans: list[tuple[int, int]]) -> list[tuple[float, float, int, int]]:
        return [(x_of(a), round(x_of(b + 1) - x_of(a), 2), a, b) for a, b in spans]

    drawn: dict[object, int] = {}  # each tree's entry
    rows = []
    for number, (entry, colour) in enumerate(zip(entries(result), cycle(_COLOURS)), 1):
        sizes = [size for regime in entry.regimes for size in regime.sizes]
        sums = dict.fromkeys(order.arithmetic for order in entry.regimes[0].recovered.orders)
        new = [how for how in sums if how not in drawn and how.tree]
        new = new[: max(0, _MOST_TREES - len(drawn))]
        above = sorted({drawn[how] for how in sums if how in drawn})
        drawn |= dict.fromkeys(new, number)
        trees = [(sentence(how) if len(sums) > 1 else "", draw(how.tree)) for how in new]
        rows.append((entry, colour, bars(stretches(sizes, tried)), trees, above))
    left_out = [size for lost in result.left_out for size in lost.sizes]
    return rendered(
        "explanation.html",
        info=result.info,
        headline=headline(result),
        remarks=remarks(result),
        rows=rows,
        left_out=bars(stretches(left_out, tried)),
        tried=bars(runs(tried)),
        ticks=[(x_of(2**bit), 2**bit) for bit in range(tried[-1].bit_length())],
    )


def draw(tree: Tree) -> TreeDrawing:
    """Draw the tree with no lines crossing, and each sum at a height that gives its size."""
    leaves: dict[int, list[int]] = {}
    for slots in tree:
        first = leaves.setdefault(slots[0], [slots[0]])
        for slot in slots[1:]:
            first += leaves.pop(slot, [slot])
    order, step = leaves[0], WIDTH / len(leaves[0])

    def y_of(terms: int) -> float:
        return round(_TREE_HEIGHT * (1 - math.log(terms) / math.log(len(order))), 1)

    tips = {k: ((place + 0.5) * step, y_of(1)) for place, k in enumerate(order)}
    strokes = []
    for slots, sizes in zip(tree, subtree_sizes(tree), strict=True):
        below, y = [tips.pop(slot) for slot in slots], y_of(sum(sizes))
        strokes += [f"M{x:.1f} {start}V{y}" for x, start in below]
        strokes.append(f"H{below[0][0]:.1f}")
        # A running sum stays over the operand that joined it last, which draws a chain as a stair.
        tips[slots[0]] = (below[-1][0] if sizes[-1] < sizes[0] else below[0][0], y)
        if len(set(sizes)) == 1:
            tips[slots[0]] = ((below[0][0] + below[-1][0]) / 2, y)
    every = -(-len(order) // WIDTH)
    shades = [(i * step, every * step, order[i] / len(order)) for i in range(0, len(order), every)]
    spacing = -(-len(order) // (_MOST_LABELS if len(order) <= _MOST_LABELS else 16))
    labels = [((i + 0.5) * step, order[i]) for i in range(0, len(order), spacing)]
    powers = [4**n for n in range(len(order).bit_length()) if 4**n * 1.6 < len(order)]
    levels = [(y_of(terms), terms) for terms in (*powers, len(order))]
    return TreeDrawing("".join(strokes), levels, shades, labels)
