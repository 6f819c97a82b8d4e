"""Puts an order of summation into words. A pattern is named only if it gives that very tree."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from samebits._bench.explain.findings import Arithmetic, Tree, subtree_sizes
from samebits._core.text import listing

_LEVELS = 3  # of parts within parts
_SPELT_OUT = 16  # terms in a tree that may be written as a formula
_RUNS = 3  # of like parts, in a cut that is worth telling
_Steps = Iterable[tuple[int, ...]]


class _Account(NamedTuple):
    """A description of a tree."""

    text: str
    has_clauses: bool = False
    nested_parts: int = 0  # how often it describes parts whose insides have clauses

    @property
    def quoted(self) -> str:
        """The text as it stands inside another account."""
        return f"[{self.text}]" if self.has_clauses else self.text


def runs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive numbers."""
    spans: list[tuple[int, int]] = []
    for number in numbers:
        first = spans.pop()[0] if spans and spans[-1][1] == number - 1 else number
        spans.append((first, number))
    return spans


@lru_cache(maxsize=256)
def sentence(arithmetic: Arithmetic) -> str:
    tree = arithmetic.tree
    if not tree:
        return "a single product, with nothing to add"
    account = _describe(tree, _LEVELS)
    shape = account.text if account else f"an irregular tree, {_depth(tree)} additions deep"
    return f"{shape}; {', '.join(_roundings(arithmetic))}"


def _roundings(how: Arithmetic) -> Iterator[str]:
    sizes = subtree_sizes(how.tree)
    counts = Counter(how.formats or ["fp32"]).most_common()
    yield f"in {counts[0][0]}"
    for name, count in counts[1:]:
        least = min(sum(n) for n, kept in zip(sizes, how.formats, strict=False) if kept == name)
        yield f"but in {name} for {count:,} of the partial sums (from {least:,} terms)"
    if how.tf32:
        yield f"operands {how.tf32} to TF32"
    terms = _count(how.tree)
    exact = terms - len(how.rounded)
    if how.alignment:
        yield f"each group aligned to {how.alignment} fraction bits and truncated"
    elif not exact:
        yield f"products rounded to {how.dtype} first"
    elif exact < sum(1 in operands for operands in sizes):  # an addition fuses one product at most
        yield f"by FMA for {exact:,} of the {terms:,} products"
    elif counts[0][0] == how.dtype and not how.tf32:
        yield "by FMA"


@lru_cache(maxsize=256)
def _describe(tree: Tree, levels: int) -> _Account | None:
    """Return the shortest account of `tree`."""
    if names := _patterns(tree):
        return names[0]
    accounts = [_formula(tree)] if _count(tree) <= _SPELT_OUT else []
    if chain := _as_chain(tree):
        accounts.append(chain)
    elif levels:
        cuts = (_as_parts(tree, limit, levels - 1) for limit in _part_limits(tree))
        accounts += filter(None, [*cuts, _with_tail(tree, levels - 1)])
    # Plain parts that are added in some nested way read better than nested parts.
    return min(accounts, key=lambda x: len(x.text) + 20 * x.nested_parts, default=None)


def _patterns(tree: Tree) -> list[_Account]:
    """Return every plain name that fits. Several do for a very small tree."""
    n, widest = _count(tree), max(map(len, tree), default=2)
    built = {
        "left to right": ((0, k) for k in range(1, n)),
        "right to left": ((k - 1, k) for k in range(n - 1, 0, -1)),
        "pairwise": _neighbours(n),
        "pairwise, splitting at the middle": _halves(0, n, 0),
        "pairwise, splitting just past the middle": _halves(0, n, 1),
        "pairwise, folding in half": _folds(n, padded=True),
        "pairwise, folding in half with the odd one kept": _folds(n, padded=False),
    }
    if widest > 2:
        built = {"one fused group": iter([tuple(range(n))])}
    names = [_Account(name) for name, steps in built.items() if _in_order(steps) == tree]
    for size in (widest, 4, 8, 16, 32) if widest > 2 or n <= 2 else ():
        groups = [(0, *range(k or 1, min(k + size, n))) for k in range(0, n, size)]
        if _in_order(groups if n > 1 else ()) == tree:
            names.append(_Account(f"fused groups of {size}, left to right", has_clauses=True))
    return names


def _neighbours(n: int) -> _Steps:
    for step in (2**bit for bit in range(n.bit_length())):
        yield from ((k, k + step) for k in range(0, n - step, 2 * step))


def _halves(start: int, stop: int, up: int) -> _Steps:
    if stop - start > 1:
        middle = (start + stop + up) // 2
        yield from (*_halves(start, middle, up), *_halves(middle, stop, up), (start, middle))


def _folds(n: int, padded: bool) -> _Steps:
    """Yield the additions in which term i meets term i + n/2, as in a warp's shuffles."""
    slots = list(range(n))
    while len(slots) > 1:
        half = 2 ** (len(slots) - 1).bit_length() // 2 if padded else len(slots) // 2
        yield from zip(slots[:half], slots[half:], strict=False)
        slots = slots[:half] + slots[2 * half :]


def _part_limits(tree: Tree) -> list[int]:
    """Return the sizes that a largest part may have: where like sums meet, and at the top."""
    largest = [sorted(sizes)[-2:] for sizes in subtree_sizes(tree)]
    limits = {size for low, high in largest for size in (low, high if high < 2 * low else low)}
    return sorted({*limits, largest[-1][1]} - {1})


def _as_parts(tree: Tree, limit: int, levels: int) -> _Account | None:
    """Describe the largest subtrees of at most `limit` terms, and the tree that adds those."""
    members = {k: [k] for k in range(_count(tree))}
    inner: dict[int, list[tuple[int, ...]]] = {k: [] for k in members}
    top = []
    for slots, sizes in zip(tree, subtree_sizes(tree), strict=True):
        if sum(sizes) > limit:
            top.append(slots)
            continue
        for slot in slots[1:]:
            members[slots[0]] += members.pop(slot)
            inner[slots[0]] += inner.pop(slot)
        inner[slots[0]].append(slots)
    parts = [sorted(part) for part in members.values()]
    layout = _as_blocks(parts) or _as_lanes(parts)
    if not (
        layout
        and (inside := _each([_renumbered(inner[part[0]], part) for part in parts], levels))
        and (added := _describe(_renumbered(top, list(members)), levels))
    ):
        return None
    text = f"{layout}, {inside.text}, added {'together' if len(parts) == 2 else added.quoted}"
    return _Account(text, True, inside.nested_parts + added.nested_parts)


def _as_blocks(parts: list[list[int]]) -> str | None:
    if any(part[-1] - part[0] >= len(part) for part in parts):
        return None
    lengths = [len(part) for part in parts]
    alike = [(length, len(list(run))) for length, run in groupby(lengths)]
    if lengths.count(1) > 1:
        return None
    if len(alike) > _RUNS:  # as when edges fall at multiples of K / parts
        low, high = min(lengths), max(lengths)
        return f"{len(parts)} parts of {low} or {high}" if high == low + 1 else None
    if len(alike) == 1:
        return f"{len(parts)} parts of {lengths[0]}"
    if len(parts) == 2:
        return f"2 parts of {lengths[0]} and {lengths[1]}"
    if alike[0][1] == len(parts) - 1:
        return f"{len(parts)} parts of {lengths[0]} (the last has {lengths[-1]})"
    return f"{len(parts)} parts ({', then '.join(f'{n} of {length}' for length, n in alike)})"


def _as_lanes(parts: list[list[int]]) -> str | None:
    """Describe the parts as a vector's lanes. A peeled loop gives its odd terms to one lane."""
    lanes, terms = len(parts), sum(map(len, parts))
    start, end = runs(parts[1])[0]
    width, stop = end + 1 - start, max(part[-1] for part in parts[1:]) + 1
    lane_of = {k: lane for lane, part in enumerate(parts) for k in part}
    if min(len(parts[1]) - 2 * width, 2 * (stop - start + width) - terms) < 0 or any(
        lane_of[k] != ((k - start) // width + 1) % lanes for k in range(start, stop)
    ):
        return None
    rule = f"k mod {lanes}" if width == 1 else f"taking {width} terms in turn"
    ends = [f"the first {start} terms"] * (start != width)
    ends += [f"the last {terms - stop} terms"] * (
        terms - stop > width * (lane_of[stop - 1] == lanes - 1)
    )
    return f"{lanes} lanes ({rule}{f'; one takes {listing(ends)}' if ends else ''})"


def _each(trees: list[Tree], levels: int) -> _Account | None:
    """Describe how each of several parts is summed."""
    names = [_patterns(tree) for tree in dict.fromkeys(trees)]
    shared = [name for name in names[0] if all(name in fitting for fitting in names)]
    described = (_describe(tree, levels) if tree else _Account("alone") for tree in trees)
    accounts = list(shared[:1] or described)
    alike = [(account, len(list(run))) for account, run in groupby(accounts) if account]
    if len(alike) > _RUNS or None in accounts:
        return None
    first, nested_parts = alike[0][0], sum(account.nested_parts for account, _ in alike)
    if len(alike) == 1:
        return _Account(f"each {first.quoted}", nested_parts=nested_parts + first.has_clauses)
    places = ["first", *["next"] * (len(alike) - 2), "last"]
    phrases = (
        f"the {place}{f' {count}' * (count > 1)} {account.quoted}"
        for place, (account, count) in zip(places, alike, strict=True)
    )
    return _Account(listing(phrases), nested_parts=nested_parts)


def _with_tail(tree: Tree, levels: int) -> _Account | None:
    """Describe a tree whose last terms are added one at a time, as after a vectorised loop."""
    body = len(tree)  # additions, and so one less than the terms that they hold
    while tree[body - 1] == (0, body) and body > 1:
        body -= 1
    tail = len(tree) - body
    if tail and (account := _describe(tree[:body], levels)):
        rest = "the last one" if tail == 1 else f"the last {tail} one at a time"
        text = f"the first {body + 1} terms {account.quoted}, then {rest}"
        return _Account(text, True, account.nested_parts)
    return None


def _as_chain(tree: Tree) -> _Account | None:
    if any(sorted(sizes) != [1, step] for step, sizes in enumerate(subtree_sizes(tree), 1)):
        return None
    order = dict.fromkeys(slot for slots in tree[:7] for slot in slots)
    return _Account(f"one at a time, in the order {', '.join(map(str, order))}, …", True)


def _formula(tree: Tree) -> _Account:
    sums: dict[int, str] = {}
    for slots in tree:
        sums[slots[0]] = f"({'+'.join(sums.get(slot, str(slot)) for slot in slots)})"
    return _Account(f"as {sums[0][1:-1]}")


def _count(tree: Tree) -> int:
    return 1 + sum(len(slots) - 1 for slots in tree)


def _depth(tree: Tree) -> int:
    depths: dict[int, int] = {}
    for slots in tree:
        depths[slots[0]] = 1 + max(depths.get(slot, 0) for slot in slots)
    return depths[0]


def _renumbered(steps: _Steps, names: Sequence[int]) -> Tree:
    number = {name: place for place, name in enumerate(names)}
    return _in_order(tuple(number[slot] for slot in slots) for slots in steps)


def _in_order(steps: _Steps) -> Tree:
    """Put smaller sums first, as `recover_tree` gives them, so that equal trees compare equal."""
    tree = tuple(steps)
    return tuple(
        slots for _, slots in sorted(zip(map(sum, subtree_sizes(tree)), tree, strict=True))
    )
