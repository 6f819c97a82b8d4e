"""Checks that feed the same tokens in other steps: cached, chunked, or as drafts."""

from functools import partial

from samebits._bench.checks.series import Series, Trial
from samebits._bench.ops.base import DRAFTS
from samebits._bench.ops.sequences import MAX_REQUESTS, SequenceOp, ending_at
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule


def cache(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def trial(length: int) -> Trial:
        # Decoding every token of every length would cost the cube of the context.
        decoded = length if length == op.short(sweep) else min(length, 4)
        change = f"when decoded with a cache instead of in one pass of {length} tokens"
        return Trial(change, ending_at(length, length), ending_at(length, decoded, step=1))

    return [Series(op.lengths(sweep), trial, 2)]


def chunk(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def chunked(size: int) -> Trial:
        length = min(2 * size + 1, op.shape["context"])
        whole = ending_at(length, length)
        change = f"when a prefill of {length} tokens is cut into chunks of {size}"
        return Trial(change, whole, whole.but(step=size))

    def reused(length: int) -> Trial:
        rest = length // 3 + 1
        change = f"when a prefill of {length} tokens reuses a prefix of {length - rest}"
        return Trial(change, ending_at(length, length), ending_at(length, rest))

    lengths = op.lengths(sweep)
    return [Series(lengths[:-1], chunked, 2), Series(lengths, reused, 3)]


def chain_trial(at_once: Schedule) -> Trial:
    drafts = at_once.tokens - 1
    change = (
        f"when {drafts} draft{'s are' if drafts > 1 else ' is'} verified at once instead of "
        f"decoded (prefix {at_once.prefix}, B = {at_once.batch})"
    )
    return Trial(change, at_once.but(step=1), at_once)


def chain(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def trial(length: int, drafts: int, batch: int) -> Trial:
        count = min(batch, op.compared(batch))
        return chain_trial(ending_at(length, drafts + 1, count=count, batch=batch))

    short = op.short(sweep)
    return [
        Series(op.lengths(sweep), lambda n: trial(n, min(DRAFTS, n - 1), 1), 2),
        Series(sweep.drafts, lambda drafts: trial(short + drafts + 1, drafts, 1)),
        Series([min(size, MAX_REQUESTS) for size in sweep.sizes], partial(trial, short, DRAFTS), 2),
    ]


def tree_trial(prefix: int, nodes: int, batch: int = 1) -> Trial:
    at_once = ending_at(prefix + nodes, nodes, tree=True, count=batch, batch=batch)
    change = (
        f"when a tree of {nodes} nodes is verified at once instead of path by path "
        f"(prefix {prefix}, B = {batch})"
    )
    return Trial(change, at_once.but(step=1), at_once)


def tree(op: SequenceOp, sweep: Sweep) -> list[Series]:
    # Three short of each length, so that the paths cross every block edge that the lengths mark.
    nodes = min(max(sweep.trees), 8)
    return [
        Series(op.lengths(sweep), lambda n: tree_trial(max(0, n - 3), nodes)),
        Series(sweep.trees, partial(tree_trial, op.short(sweep), batch=2), 2),
    ]


def rollback(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def trial(prefix: int, accepted: int, rejected: int) -> Trial:
        tokens = accepted + 2
        base = ending_at(prefix + tokens, tokens, step=1, count=2, batch=2, spare=rejected)
        change = (
            f"after {rejected} draft{'s were' if rejected > 1 else ' was'} rejected and "
            f"{accepted - 1} accepted (prefix {prefix})"
        )
        return Trial(change, base, base.but(accepted=accepted, rejected=rejected))

    short = op.short(sweep)
    return [
        Series(sweep.drafts, partial(trial, short, 1)),
        Series([DRAFTS], partial(trial, op.shape["context"] - DRAFTS - 1, 3)),
    ]
