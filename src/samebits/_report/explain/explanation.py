"""What `explain` found, in words and as JSON."""

import json
from collections.abc import Hashable
from dataclasses import asdict, dataclass

from samebits._bench.explain.findings import Explanation, Regime, runs, spans_text
from samebits._core.text import plural
from samebits._report.terminal import say

_LISTED = 6  # regimes of which the same is said; any more are told together


@dataclass(frozen=True)
class Entry:
    """One regime, or many of which the same is said."""

    regimes: list[Regime]
    sizes: str
    text: str


def stretches(sizes: list[int], tried: list[int]) -> list[tuple[int, int]]:
    """The first and last of each run of `sizes` that no other size tried interrupts."""
    place = {size: number for number, size in enumerate(tried)}
    return [(tried[a], tried[b]) for a, b in runs(sorted(place[size] for size in sizes))]


def entries(found: Explanation) -> list[Entry]:
    def alike(regime: Regime) -> Hashable:
        recovered = regime.recovered
        return regime.kind, regime.note, recovered.reason, frozenset(recovered.summations)

    groups: dict[Hashable, list[Regime]] = {}
    for regime in found.regimes:
        groups.setdefault(alike(regime), []).append(regime)
    told = []
    for group in groups.values():
        together = len(group) > _LISTED or group[0].kind == "random"
        told += [_entry(found, some) for some in ([group] if together else [[x] for x in group])]
    return sorted(told, key=lambda entry: entry.regimes[0].sizes[0])


def _entry(found: Explanation, regimes: list[Regime]) -> Entry:
    first, letter = regimes[0], found.brief.letter
    order, reason = first.recovered.order, first.recovered.reason
    parts = [first.note]
    if len(regimes) > 1 and first.kind != "random":
        parts.insert(0, f"{plural(len(regimes), 'set')} of sizes, each with bits of its own")
    if order and first.kind == "positional":
        order = _by_reference(order, found)
    if order and (first.kind == "positional" or len(regimes) > 1):
        order = f"at {letter} = {first.sizes[-1]}, {order}"
    parts.append(order or (reason and f"order unknown: {reason}"))
    lone = "the same bits" if len(found.regimes) == 1 else "bits of its own"
    sizes = stretches([size for regime in regimes for size in regime.sizes], found.tried)
    text = "; ".join(filter(None, parts)) or lone
    return Entry(regimes, f"{letter} {spans_text(sizes, 12)}", text)


def _by_reference(order: str, found: Explanation) -> str:
    """Rows that are added as another range's are need not have it spelt out again."""
    named = {
        regime.recovered.order: f"{found.brief.letter} = {regime.sizes[0]}"
        for regime in reversed(found.regimes)
        if regime.kind == "fixed"
    }
    cells = (cell.partition(": ") for cell in order.split(". "))
    return ". ".join(
        f"{where} as at {named[how]}" if how in named else f"{where}{colon}{how}"
        for where, colon, how in cells
    ).replace(". row", "; row")


def headline(found: Explanation) -> str:
    count, tried = len(found.regimes), plural(len(found.tried), "batch size")
    left_out = sum(len(each.sizes) for each in found.left_out)
    if not count:
        return f"Nothing could be compared: none of the {tried} tried gave finite outputs."
    if any(regime.kind == "random" for regime in found.regimes):
        finding = "The bits change from call to call"
    elif count > 1:
        finding = f"{count:,} different sets of bits"
    else:
        finding = "One set of bits"
    return f"{finding} in {tried} tried{f', of which {left_out:,} are left out' * bool(left_out)}."


def remarks(found: Explanation) -> list[str]:
    """All that the findings do not cover."""
    letter, tried = found.brief.letter, found.tried
    lines = [
        f"{letter} {spans_text(stretches(each.sizes, tried), 12)}: {each.cause}: {each.reason}"
        for each in found.left_out
    ]
    dense = runs(tried)[0][1]
    cover = f"Every size up to {dense} was tried"
    if dense < tried[-1]:
        cover += (
            f", and {len(tried) - dense:,} more up to {tried[-1]}. Past {dense}, a range means "
            "the sizes tried in it, and a narrower one may lie between them"
        )
    lines.append(f"{cover}. Nothing is known past {tried[-1]}.")
    if loose := _loose_edges(found):
        lines.append(f"These edges are not exact: {spans_text(loose)}.")
    if found.stopped:
        lines.append(f"Not all the usual sizes were tried: {found.stopped}.")
    if any(" in fp64" in (regime.recovered.order or "") for regime in found.regimes):
        lines.append("fp64 hides its order on the usual inputs, so a range may hold other orders.")
    lines += [f"Note: {found.caveat}."] if found.caveat else []
    if found.broken_claim:
        lines.append("The kernel claims batch, so this is a broken claim.")
    return lines


def _loose_edges(found: Explanation) -> list[tuple[int, int]]:
    """Gaps between sizes tried, in which a range of fixed bits begins or ends."""
    owner = {size: id(r) for r in found.regimes if r.kind == "fixed" for size in r.sizes}
    gaps = zip(found.tried, found.tried[1:], strict=False)
    return [(a, b) for a, b in gaps if b > a + 1 and owner.get(a) != owner.get(b)]


def tell(found: Explanation) -> None:
    say(f"{found.brief.case} on {found.brief.machine}", "bold")
    say(headline(found))
    for entry in entries(found):
        say(f"{entry.sizes}: {entry.text}", indent=2)
    for line in remarks(found):
        say(line)


def as_json(found: Explanation) -> str:
    regimes = [
        {
            "sizes": regime.sizes,
            "order": regime.recovered.order,
            "reason": regime.recovered.reason,
            "replayed": regime.recovered.replayed,
            "note": regime.note,
        }
        for regime in found.regimes
    ]
    whole = {
        "case": found.brief.case,
        "machine": found.brief.machine,
        "regimes": regimes,
        "left_out": [asdict(each) for each in found.left_out],
        "remarks": remarks(found),
    }
    return json.dumps(whole)
