"""Writes what `explain` found in words, and as JSON."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from samebits._bench.explain.findings import REFUSALS, Explanation, Order, Recovered, Regime, Why
from samebits._bench.explain.ranges import differing_calls
from samebits._core.groups import grouped
from samebits._core.records.cause import Cause, Kind
from samebits._core.text import listing, plural
from samebits._report.causes import cause_text
from samebits._report.explain.order import runs, sentence
from samebits._report.terminal import say

_LISTED = 6  # regimes of which the same is said; any more are told together
_UNSEEN = "no term is lost beside one 2^{} times larger, so probes see no order"
_WHY = {
    Why.OUT_OF_TIME: "the time ran out first; raise --time-limit",
    Why.OUT_OF_MEMORY: "larger ones take too much memory at this shape",
    Why.KEEPS_DYING: "the kernel kept ending its process",
    Why.PROBES_FAILED: "on the probes, {}",
    Why.FP8: "quantising to fp8 erases the small terms that reveal an order",
    Why.RANDOM: "the bits change between identical calls",
    Why.FOLLOWS_VALUES: "the order follows the rows' values, not their places",
    Why.TOO_MANY_ORDERS: "one call has too many orders: {} among its rows and {} among its columns",
    Why.HIDDEN_FROM_PROBES: "the rows or columns of one call differ, in a way that no probe shows",
    Why.OVERFLOW: "the kernel overflows on the probes' huge terms",
    Why.NOTHING_LOST: _UNSEEN,
    Why.EXACT_SUM: f"{_UNSEEN}. The results are those of an exact sum, rounded once",
    Why.CONTRADICTORY: "no fixed tree fits: the probes contradict one another",
    Why.NO_REPLAY: "no fixed tree fits: the one that the probes give does not replay",
    Why.NO_REPLAY_ELSEWHERE: "the order found at M = {} does not replay at M = {}, though the two "
    "share their bits on the usual inputs",
}


@dataclass(frozen=True)
class Entry:
    """One regime, or many of which the same is said."""

    regimes: list[Regime]
    sizes: str
    text: str


def stretches(sizes: list[int], tried: list[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of `sizes` that no other size tried interrupts."""
    place = {size: number for number, size in enumerate(tried)}
    return [(tried[a], tried[b]) for a, b in runs(sorted(place[size] for size in sizes))]


def _spans(spans: Sequence[tuple[int, int]], most: int = 12) -> str:
    """Write spans as in "1–4, 9, 17–64". Of many, give only the first few and the last."""
    words = [str(first) if first == last else f"{first}–{last}" for first, last in spans]
    return ", ".join(words if len(words) <= most else [*words[: most - 2], "…", words[-1]])


def entries(result: Explanation) -> list[Entry]:
    def alike(regime: Regime) -> Hashable:
        sums = frozenset(order.arithmetic for order in regime.recovered.orders)
        return regime.kind, _note(regime, result), regime.recovered.obstacle, sums

    listed = []
    for group in grouped(result.regimes, alike).values():
        together = len(group) > _LISTED or group[0].kind == "random"
        listed += [_entry(result, group)] if together else [_entry(result, [x]) for x in group]
    return sorted(listed, key=lambda entry: entry.regimes[0].sizes[0])


def _entry(result: Explanation, regimes: list[Regime]) -> Entry:
    first, letter = regimes[0], result.info.letter
    parts = [_note(first, result)]
    if len(regimes) > 1 and first.kind != "random":
        parts.insert(0, f"{plural(len(regimes), 'set')} of sizes, each with bits of its own")
    # Rows that are added as another range's are need not have it spelt out again.
    named: dict[object, str] = {
        regime.recovered.orders[0].arithmetic: f"{letter} = {regime.sizes[0]}"
        for regime in reversed(result.regimes)
        if first.kind == "positional"
        and regime.kind == "fixed"
        and len(regime.recovered.orders) == 1
    }
    order, reason = order_text(first.recovered, named), obstacle_text(first.recovered)
    if order and (first.kind == "positional" or len(regimes) > 1):
        order = f"at {letter} = {first.sizes[-1]}, {order}"
    parts.append(order or (reason and f"order unknown: {reason}"))
    lone = "the same bits" if len(result.regimes) == 1 else "bits of its own"
    sizes = stretches([size for regime in regimes for size in regime.sizes], result.tried)
    return Entry(regimes, f"{letter} {_spans(sizes)}", "; ".join(filter(None, parts)) or lone)


def order_text(recovered: Recovered, named: Mapping[object, str] = {}) -> str | None:
    def text(order: Order) -> str:
        axes = {"row": order.rows, "column": order.columns}
        where = ", ".join(
            f"{name}{'s' * (len(places) > 1)} {_spans(runs(places), 5)}"
            for name, places in axes.items()
            if places
        )
        if order.arithmetic in named:
            return f"{where} as at {named[order.arithmetic]}"
        return f"{where}{': ' * bool(where)}{sentence(order.arithmetic)}"

    return ("; " if named else ". ").join(map(text, recovered.orders)) or None


def obstacle_text(recovered: Recovered) -> str | None:
    why, *details = recovered.obstacle or [None]
    words = (_cause(detail) if isinstance(detail, Cause) else detail for detail in details)
    return _WHY[why].format(*words) if isinstance(why, Why) else None


def _cause(cause: Cause) -> str:
    special = {
        Kind.DECLINED: str(cause.detail),
        Kind.NOT_FINITE: "the outputs hold NaN or infinity",
        Kind.HUNG: "the worker hung: no progress within --time-limit",
    }
    return special.get(cause.kind) or cause_text(cause)


def _outcome(cause: Cause) -> str:
    failure = "not finite" if cause.kind == Kind.NOT_FINITE else "failed"
    return "declined" if cause.kind in REFUSALS else failure


def _note(regime: Regime, result: Explanation) -> str | None:
    if regime.kind == "random":
        return _WHY[Why.RANDOM]
    notes = ["a row's bits also depend on its place in the call"] * (regime.kind == "positional")
    if declined := [call for call, hashes in regime.row_hashes.items() if not hashes]:
        notes.append(f"the kernel declined {listing(declined)}")
    first = result.regimes[0]
    changed = differing_calls(first.row_hashes, regime.row_hashes)
    if changed := [c for c in changed if c and first.row_hashes[c] and c not in declined]:
        notes.append(f"differs from {result.info.letter} = {first.sizes[0]} in {listing(changed)}")
    return "; ".join(notes) or None


def headline(result: Explanation) -> str:
    count, tried = len(result.regimes), plural(len(result.tried), "batch size")
    left_out = sum(len(lost.sizes) for lost in result.left_out)
    if not count:
        return f"Nothing could be compared: none of the {tried} tried gave finite outputs."
    if any(regime.kind == "random" for regime in result.regimes):
        finding = "The bits change from call to call"
    elif count > 1:
        finding = f"{count:,} different sets of bits"
    else:
        finding = "One set of bits"
    return f"{finding} in {tried} tried{f', of which {left_out:,} are left out' * bool(left_out)}."


def remarks(result: Explanation) -> list[str]:
    """Return the sentences that say what the findings do not cover."""
    letter, tried = result.info.letter, result.tried
    lines = [
        f"{letter} {_spans(stretches(lost.sizes, tried))}: "
        f"{_outcome(lost.cause)}: {_cause(lost.cause)}"
        for lost in result.left_out
    ]
    dense = runs(tried)[0][1]
    cover = f"Every size up to {dense} was tried"
    if dense < tried[-1]:
        cover += (
            f", and {len(tried) - dense:,} more up to {tried[-1]}. Past {dense}, a range means "
            "the sizes tried in it, and a narrower one may lie between them"
        )
    lines.append(f"{cover}. Nothing is known past {tried[-1]}.")
    if loose := _loose_edges(result):
        lines.append(f"These edges are not exact: {_spans(loose, 6)}.")
    if result.stopped:
        lines.append(f"Not all the usual sizes were tried: {_WHY[result.stopped]}.")
    if any("fp64" in o.arithmetic.formats for r in result.regimes for o in r.recovered.orders):
        lines.append("fp64 hides its order on the usual inputs, so a range may hold other orders.")
    lines += [f"Note: {cause_text(caveat)}." for caveat in result.caveats]
    if result.broken_claim:
        lines.append("The kernel claims batch, so this is a broken claim.")
    return lines


def _loose_edges(result: Explanation) -> list[tuple[int, int]]:
    """Return the gaps between sizes tried, in which a range of fixed bits begins or ends."""
    owner = {size: id(r) for r in result.regimes if r.kind == "fixed" for size in r.sizes}
    gaps = zip(result.tried, result.tried[1:], strict=False)
    return [(a, b) for a, b in gaps if b > a + 1 and owner.get(a) != owner.get(b)]


def tell(result: Explanation) -> None:
    say(f"{result.info.case} on {result.info.machine}", "bold")
    say(headline(result))
    for entry in entries(result):
        say(f"{entry.sizes}: {entry.text}", indent=2)
    for line in remarks(result):
        say(line)


def as_json(result: Explanation) -> str:
    regimes = [
        {
            "sizes": regime.sizes,
            "order": order_text(regime.recovered),
            "reason": obstacle_text(regime.recovered),
            "replayed": regime.recovered.replayed,
            "note": _note(regime, result),
        }
        for regime in result.regimes
    ]
    whole = {
        "case": result.info.case,
        "machine": result.info.machine,
        "regimes": regimes,
        "left_out": [
            {"cause": _outcome(lost.cause), "sizes": lost.sizes, "reason": _cause(lost.cause)}
            for lost in result.left_out
        ],
        "remarks": remarks(result),
    }
    return json.dumps(whole)
