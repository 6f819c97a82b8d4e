"""Checks of padding, of cache slots that no query sees, and of how pages are stored."""

from collections.abc import Iterator
from functools import partial

from samebits._bench.ops.base import DRAFTS, Op
from samebits._bench.ops.sequences import SequenceOp, ending_at
from samebits._bench.ops.series import Phase, Series, Tier, Trial, changed, listed
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

_PAGE_SIZES = (1, 8, 48, 256, 512)  # each is compared with the kernel's own, 16 by default
_WIDE_PAGE_SIZES = (1, 2, 4, 8, 32, 64, 128, 256)
_GRAPH_BOUNDS = (2048, 8193, 32768)  # a captured call's max_kv_len is the model's longest context


def padding(op: Op, sweep: Sweep) -> Iterator[Series]:
    def trial(phase: Phase, entries: int) -> Trial:
        padded = phase.schedule(entries)
        return Trial(padded.but(pad_before=0, pad_after=0), padded)

    for phase in op.padded_phases(sweep):
        yield Series(phase.sizes, partial(trial, phase), tier=phase.tier)


def _ragged_phases(op: SequenceOp, sweep: Sweep, long: int, tier: Tier) -> list[Phase]:
    short, nodes = op.short(sweep), min(sweep.trees)
    three = {"count": 3, "batch": 3, "ragged": True}
    return [
        Phase((short, long), lambda n: ending_at(n, 1, **three), tier),
        Phase((long,), lambda n: ending_at(n, DRAFTS + 1, **three), tier),
        Phase((long,), lambda n: ending_at(n, nodes, tree=True, **three), tier),
        Phase((short, long), lambda n: ending_at(n, n), tier),
    ]


def _wide_phases(op: SequenceOp, sweep: Sweep) -> list[Phase]:
    return [phase for phase in op.phases(sweep) if phase.tier != Tier.LISTED]


def page(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    wide = _ragged_phases(op, sweep, op.longest(sweep, 300), Tier.EDGES)
    for phase in (
        _ragged_phases(op, sweep, op.context, Tier.LISTED) + wide + _wide_phases(op, sweep)[:2]
    ):
        yield changed(phase, shuffle_pages=True)
        sizes = _PAGE_SIZES if phase.tier == Tier.LISTED else _WIDE_PAGE_SIZES
        yield from (changed(phase, page_size=size) for size in sizes)
    yield from _shared_pages(op, sweep)
    yield from _loose_bounds(op, sweep)


def _shared_pages(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    """Compare requests that hold copies of a prompt with requests that share its pages."""

    def trial(base: Schedule, share: float, batch: int) -> Trial:
        base = base.but(count=batch, batch=batch)
        return Trial(base, base.but(shared=int(base.prefix * share)))

    few = [2, *(min(size, 17) for size in sweep.sizes)]
    contexts = [
        (op.context, few, Tier.LISTED),
        (op.longest(sweep, 600), (8, 33), Tier.ENGINE),  # vLLM cascades from 8 requests on
        (op.longest(sweep), (2, 8), Tier.EDGES),
    ]
    for length, batches, tier in contexts:
        decode = ending_at(length, DRAFTS + 1, step=1, distinct=1)
        chunk = ending_at(length, min(9, length), distinct=1)
        # One prompt is shared whole and in part. With two prompts, no page is common to all.
        for base, share in ((decode, 1), (chunk, 3 / 4), (decode.but(distinct=2), 3 / 4)):
            yield Series(batches, partial(trial, base, share), base.distinct + 1, tier)


def _loose_bounds(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    """Pass a `max_kv_len` above every request's length, with a block table as wide."""

    def trial(length: int, tokens: int, step: int, bound: int) -> Trial:
        base = ending_at(length, tokens, step=step, count=2, batch=2)
        return Trial(base, base.but(max_kv_len=bound))

    for length in {op.short(sweep), op.context}:
        for tokens, step in ((min(length, DRAFTS + 1), 1), (min(length, 9), 0)):
            loosened = partial(trial, length, tokens, step)
            yield Series((length + 7, 2 * length + 3, 1025), loosened, length + 1)
            yield Series(_GRAPH_BOUNDS, loosened, length + 1, Tier.ENGINE)


def _unseen(op: SequenceOp, sweep: Sweep, filling: str) -> Iterator[Series]:
    for phase in _ragged_phases(op, sweep, op.context, Tier.LISTED) + _wide_phases(op, sweep):
        yield changed(phase.but(spare=19), unseen=filling)
    for phase in listed(op.phases(sweep))[:2]:
        yield changed(phase.but(pad_before=5), unseen=filling)


def stale(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    return _unseen(op, sweep, "garbage")


def poison(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    return _unseen(op, sweep, "nan")
