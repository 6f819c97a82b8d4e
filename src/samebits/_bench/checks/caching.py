"""Checks that cut the same tokens into other calls: decode steps, chunks or drafts."""

from collections.abc import Iterator
from functools import partial

from samebits._bench.ops.base import DRAFTS
from samebits._bench.ops.sequences import MAX_REQUESTS, SequenceOp, ending_at, repeating
from samebits._bench.ops.series import Series, Tier, Trial, bands, scanned_sizes, tuned_sizes
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

_DECODED = 24  # only some tokens show a change in the order of the softmax's sum


def _whole(length: int) -> Schedule:
    return ending_at(length, length)


def _decoded(length: int, tokens: int = _DECODED) -> Schedule:
    return ending_at(length, min(length, tokens), step=1)


def cache(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    def against_pass(length: int) -> Trial:
        # Decoding every token of every length would cost the cube of the context.
        return Trial(_whole(length), _decoded(length, length if length == short else 4))

    def against_chunk(length: int) -> Trial:
        """Give both sides the same prefix, so that no kernel has to prefill it."""
        return Trial(ending_at(length, min(length, 65)), _decoded(length))

    def against_long_pass(share: int, length: int) -> Trial:
        return Trial(_whole(length), _decoded(length // share))

    def prompts(sizes: range, tier: Tier) -> Series:
        every_token = _decoded(max(sizes, default=1), longest)
        return Series(sizes, lambda length: Trial(every_token, _whole(length)), 2, tier)

    short, longest = op.short(sweep), op.longest(sweep)
    yield Series(op.lengths(sweep), against_pass, 2)
    for lengths, tier in op.long_lengths(sweep):
        yield Series(lengths, against_chunk, 4, tier)
        # With a share of 3, early tokens are decoded on the near side of a threshold.
        for share in (1, 3):
            prefills = Tier.PREFILLS if tier == Tier.EDGES else tier
            yield Series(lengths, partial(against_long_pass, share), 4 * share, prefills)
    yield Series([n for n in (1500, 3000, 6000) if n < longest], against_chunk, 4, Tier.EDGES)
    scanned = scanned_sizes(longest, 64)
    yield Series(scanned, against_chunk, 4, Tier.SWITCHES)
    yield Series(scanned, lambda n: Trial(_decoded(n), _whole(n)), 2, Tier.SWITCHES)
    yield prompts(tuned_sizes(longest), Tier.ENGINE)
    yield prompts(bands(longest), Tier.PREFILLS)


def chunk(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    def chunked(size: int) -> Trial:
        whole = _whole(min(2 * size + 1, op.context))
        return Trial(whole, whole.but(step=size))

    def reused(length: int) -> Trial:
        return Trial(_whole(length), ending_at(length, length // 3 + 1))

    def last_chunk(length: int) -> Trial:
        return Trial(ending_at(length, min(length, 200)), ending_at(length, min(length // 2, 33)))

    def in_three(length: int) -> Trial:
        return Trial(_whole(length), _whole(length).but(step=length // 3 + 1))

    def within(length: int, size: int) -> Trial:
        return Trial(_whole(length), Schedule(prefix=min(70, length - size), tokens=size))

    lengths = op.lengths(sweep)
    yield Series(lengths[:-1], chunked, 2)
    yield Series(lengths, reused, 3)
    for lengths, tier in op.long_lengths(sweep):
        yield Series(lengths, last_chunk, 4, tier)
        yield Series(lengths, in_three, 4, Tier.PREFILLS if tier == Tier.EDGES else tier)
    length = op.longest(sweep, 600)
    yield Series(tuned_sizes(length - 1), partial(within, length), 2, Tier.ENGINE)
    yield Series(range(length), partial(within, length), 2, Tier.SWITCHES)
    length = op.longest(sweep, 1101)
    yield Series(bands(length - 1), partial(within, length), 2, Tier.REPEATS)


def _verified(at_once: Schedule) -> Trial:
    return Trial(at_once.but(step=1), at_once)


def chain(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    def trial(length: int, drafts: int, batch: int) -> Trial:
        count = min(batch, op.compared(batch))
        return _verified(ending_at(length, drafts + 1, count=count, batch=batch))

    def wide(length: int, batch: int, drafts: int) -> Trial:
        return _verified(repeating(length, drafts + 1, batch))

    short, batches = op.short(sweep), [min(size, MAX_REQUESTS) for size in sweep.sizes]
    yield Series(op.lengths(sweep), lambda length: trial(length, min(DRAFTS, length - 1), 1), 2)
    yield Series(sweep.drafts, lambda drafts: trial(short + drafts + 1, drafts, 1))
    yield Series(batches, partial(trial, short, DRAFTS), 2)
    many = [size for size in sweep.sizes if size > MAX_REQUESTS]
    yield Series(many, lambda batch: wide(min(op.context, 129), batch, DRAFTS), tier=Tier.LARGE)
    for lengths, tier in op.long_lengths(sweep):
        yield Series(lengths, lambda length: wide(length, 1, DRAFTS), DRAFTS + 1, tier)
    scanned = scanned_sizes(op.longest(sweep), 64)
    yield Series(scanned, lambda length: trial(length, DRAFTS, 1), DRAFTS + 1, Tier.SWITCHES)
    for limit, batch in ((600, 1), (300, 8), (op.longest(sweep), 1)):
        length = op.longest(sweep, limit)
        drafts = [count for count in sweep.drafts if count < length]
        yield Series(drafts, partial(wide, length, batch), tier=Tier.EDGES)


def tree(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    def trial(prefix: int, batch: int, nodes: int) -> Trial:
        return _verified(Schedule(prefix=prefix, tokens=nodes, tree=True, count=batch, batch=batch))

    def across(length: int) -> Trial:
        """Start the tree three tokens short of `length`, so that its paths cross a block edge."""
        return trial(max(0, length - 3), 1, min(max(sweep.trees), 8))

    yield Series(op.lengths(sweep), across)
    yield Series(sweep.trees, partial(trial, op.short(sweep), 2), 2)
    yield from (Series(lengths, across, 4, tier) for lengths, tier in op.long_lengths(sweep))
    past_tiles = partial(trial, op.longest(sweep, 300), 1)
    yield Series(sweep.trees, past_tiles, 2, Tier.EDGES)
    yield Series(bands(max(sweep.trees)), past_tiles, 2, Tier.BANDS)


def rollback(op: SequenceOp, sweep: Sweep) -> Iterator[Series]:
    def trial(prefix: int, accepted: int, rejected: int) -> Trial:
        tokens = accepted + 2
        base = ending_at(prefix + tokens, tokens, step=1, count=2, batch=2, spare=rejected)
        return Trial(base, base.but(accepted=accepted, rejected=rejected))

    yield Series(sweep.drafts, partial(trial, op.short(sweep), 1))
    yield Series([DRAFTS], partial(trial, op.context - DRAFTS - 1, 3))
