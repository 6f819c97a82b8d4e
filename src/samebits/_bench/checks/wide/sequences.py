"""The wide sweep of attention.

A flaw in tiling shows only where there are several tiles, so even trials that are about the batch
or the drafts run at a context of hundreds of tokens.
"""

from collections.abc import Iterable
from functools import partial

from samebits._bench.checks import caching, masking
from samebits._bench.checks.series import Round, Series, Trial
from samebits._bench.checks.wide import shared
from samebits._bench.checks.wide.shared import after, bands, crowded, growing, in_round, moved
from samebits._bench.ops.base import DRAFTS
from samebits._bench.ops.sequences import MAX_REQUESTS, WIDE_REQUESTS, SequenceOp, ending_at
from samebits._core.suites.case import Sweep, ladder
from samebits._core.suites.schedule import Schedule

threads, graph = shared.threads, shared.graph

_PAGE_SIZES = (1, 2, 4, 8, 32, 64, 128, 256)  # against the kernel's own, which is 16 by default
_DECODED = 24  # tokens, since only some show a change in the order of the softmax's sum


def listed(check: str, op: SequenceOp, sweep: Sweep) -> list[Series]:
    """Sizes past the basic sweep's limits. A sweep that lists them gets them, wide or not."""
    context = _within(op, 129)
    sizes = sweep.batch if check == "batch" else sweep.sizes
    many = [size for size in sizes if size > MAX_REQUESTS]
    decode, text = partial(op.repeating, context, 1), f"decode at context {context}"
    lengths = op.long_lengths(sweep)
    match check:
        case "batch":
            return [growing(many, decode, "B", text)]
        case "position":
            return [moved(many, decode, f"B = {{}}, {text}")]
        case "neighbours":
            return [crowded(many, decode, f"B = {{}}, {text}"), _beside(op, lengths)]
        case "cache":
            return _cached(lengths)
        case "chunk":
            return _chunked(lengths)
        case "chain":
            at_long = Series(lengths, lambda n: _chain(op, n, DRAFTS, 1), DRAFTS + 1)
            return in_round(
                Round.EDGES, [at_long, Series(many, partial(_chain, op, context, DRAFTS))]
            )
        case "tree":
            return [Series(lengths, lambda n: caching.tree_trial(n - 3, 8), 4, round=Round.EDGES)]
    return []


def _within(op: SequenceOp, context: int) -> int:
    return min(context, op.shape["context"])


def batch(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def of(sizes: Iterable[int], context: int, tokens: int, turn: Round = Round.EDGES) -> Series:
        kind = "decode" if tokens == 1 else f"{tokens} tokens each"
        at = partial(op.repeating, context, tokens)
        return growing(sizes, at, "B", f"{kind} at context {context}", turn)

    long, prompt, most = op.longest(sweep), _within(op, 130), WIDE_REQUESTS + shared.BAND
    return [
        of((65, 129, 256, WIDE_REQUESTS), _within(op, 600), 1),
        of((2, 8, 65), min(long, 2049), 1),
        of((2, 3, 8, 17, 33), long, 1),
        of((2, 8), long, DRAFTS + 1),
        of([-(-tokens // prompt) for tokens in ladder(1024, sweep.wide_batch)], prompt, prompt),
        of(bands(most), _within(op, 300), 1, Round.BANDS),
        of(bands(most), prompt, DRAFTS + 1, Round.BANDS),
        # Every band of tokens in a call, as the batch makes them up.
        of(range(2, 148), _within(op, 80), shared.BAND, Round.REPEATS),
    ]


def _beside(op: SequenceOp, lengths: Iterable[int]) -> Series:
    def trial(length: int) -> Trial:
        base = ending_at(own, DRAFTS + 1, step=1, batch=2)
        change = f"when its neighbour's context goes from {own} to {length}"
        return Trial(change, base, base.but(neighbour_prefix=length - DRAFTS - 1))

    own = _within(op, 600)
    return Series(lengths, trial, own + 1, round=Round.EDGES)


def _cached(lengths: Iterable[int]) -> list[Series]:
    def decoded(length: int) -> Schedule:
        return ending_at(length, min(length, _DECODED), step=1)

    def trial(tokens: int, length: int) -> Trial:
        change = f"when decoded instead of in a chunk of {tokens} (context {length})"
        return Trial(change, ending_at(length, tokens), decoded(length))

    def whole(share: int, length: int) -> Trial:
        change = f"when decoded with a cache instead of in one pass of {length} tokens"
        return Trial(change, ending_at(length, length), decoded(length // share))

    return [
        # Both sides share the prefix, so no kernel has to prefill it.
        Series(lengths, lambda n: trial(min(n, 65), n), 4, round=Round.EDGES),
        # Early tokens too, which are decoded on the near side of a threshold.
        *(Series(lengths, partial(whole, n), 4 * n, round=Round.PREFILLS) for n in (1, 3)),
    ]


def cache(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def trial(length: int) -> Trial:
        change = f"when prefilled in one pass of {length} tokens instead of decoded with a cache"
        return Trial(change, ending_at(sizes[-1], sizes[-1], step=1), ending_at(length, length))

    sizes = bands(op.longest(sweep))
    between = [length for length in (1500, 3000, 6000) if length < op.longest(sweep)]
    return [_cached(between)[0], Series(sizes, trial, 2, round=Round.PREFILLS)]


def _chunked(lengths: Iterable[int]) -> list[Series]:
    def reused(length: int) -> Trial:
        more, fewer = min(length, 200), min(length // 2, 33)
        change = f"when its chunk has {fewer} tokens instead of {more} (context {length})"
        return Trial(change, ending_at(length, more), ending_at(length, fewer))

    def cut(length: int) -> Trial:
        whole, size = ending_at(length, length), length // 3 + 1
        change = f"when a prefill of {length} tokens is cut into chunks of {size}"
        return Trial(change, whole, whole.but(step=size))

    return [
        Series(lengths, reused, 4, round=Round.EDGES),
        Series(lengths, cut, 4, round=Round.PREFILLS),
    ]


def chunk(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def trial(size: int) -> Trial:
        prefix = min(70, length - size)
        change = f"in a chunk of {size} after {prefix} tokens instead of one pass of {length}"
        return Trial(change, ending_at(length, length), Schedule(prefix=prefix, tokens=size))

    length = min(op.longest(sweep), 1101)
    return [Series(bands(length - 1), trial, 2, round=Round.REPEATS)]


def _chain(op: SequenceOp, length: int, drafts: int, batch: int) -> Trial:
    return caching.chain_trial(op.repeating(length, drafts + 1, batch))


def chain(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def at(context: int, batch: int) -> Series:
        drafts = [count for count in sweep.drafts if count < context]
        return Series(drafts, lambda count: _chain(op, context, count, batch), round=Round.EDGES)

    return [at(_within(op, 600), 1), at(_within(op, 300), 8), at(op.longest(sweep), 1)]


def tree(op: SequenceOp, sweep: Sweep) -> list[Series]:
    trial = partial(caching.tree_trial, _within(op, 300))
    return [
        Series(sweep.trees, trial, 2, round=Round.EDGES),
        Series(bands(max(sweep.trees)), trial, 2, round=Round.BANDS),
    ]


def page(op: SequenceOp, sweep: Sweep) -> list[Series]:
    phases = masking.ragged_phases(op, sweep, _within(op, 300))
    long = op.wide_phases(sweep)[:2]
    return in_round(Round.EDGES, masking.page(op, sweep, phases + long, _PAGE_SIZES))


def padding(op: SequenceOp, sweep: Sweep) -> list[Series]:
    """As in a static cache, which is as long as the longest context."""
    own = _within(op, 300)
    amounts = [length - own for length in op.long_lengths(sweep)]
    base, note = ending_at(own, DRAFTS + 1, step=1), f"decode at context {own}"
    return [
        Series(amounts, partial(masking.padding_trial, base, note, side), round=Round.EDGES)
        for side in ("before", "after")
    ]


def stale(op: SequenceOp, sweep: Sweep) -> list[Series]:
    return in_round(Round.EDGES, masking.stale(op, sweep, op.wide_phases(sweep)))


def poison(op: SequenceOp, sweep: Sweep) -> list[Series]:
    return in_round(Round.EDGES, masking.poison(op, sweep, op.wide_phases(sweep)))


def rerun(op: SequenceOp, sweep: Sweep) -> list[Series]:
    return shared.rerun(op, sweep) + _histories(op, sweep, process=False)


def process(op: SequenceOp, sweep: Sweep) -> list[Series]:
    return _histories(op, sweep, process=True)


def _histories(op: SequenceOp, sweep: Sweep, *, process: bool) -> list[Series]:
    context, short, long = _within(op, 600), _within(op, 5), min(op.longest(sweep), 1025)
    # A chunk and then a decode step, since the choice may serve only one of them.
    tokens = min(context, 65)
    base = ending_at(context, tokens, step=tokens - 1, count=3)
    firsts = {
        f"{WIDE_REQUESTS} requests of {short} tokens": Schedule(batch=WIDE_REQUESTS, tokens=short),
        f"a prefill of {long} tokens": Schedule(tokens=long),
    }
    return [after(first, words, base, process=process) for words, first in firsts.items()]
