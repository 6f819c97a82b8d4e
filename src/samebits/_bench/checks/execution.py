"""Checks that make the same calls under other conditions."""

from collections.abc import Iterator
from functools import partial

from samebits._bench.ops.base import Op
from samebits._bench.ops.function.op import FunctionOp
from samebits._bench.ops.series import Phase, Series, Tier, Trial, changed, listed
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.suites.case import Sweep, ladder
from samebits._core.suites.schedule import Schedule

_WIDE_RERUNS = 16


def rerun(op: Op, sweep: Sweep) -> Iterator[Series]:
    def trial(phase: Phase, size: int) -> Trial:
        schedule = phase.schedule(size)
        reruns = sweep.reruns if phase.tier == Tier.LISTED else _WIDE_RERUNS
        calls = -(-schedule.count // schedule.batch)
        # Races need enough work to overlap, but large calls are too slow to repeat as often.
        share = 8 if schedule.batch * schedule.tokens > 64 else min(calls, 4)
        if calls > 1:  # an odd number, so that a kernel that alternates meets each row both ways
            schedule = schedule.but(count=(calls | 1) * schedule.batch)
        return Trial(schedule, schedule, -(-reruns // share))

    for phase in op.phases(sweep):
        yield Series(phase.sizes, partial(trial, phase), tier=phase.tier)
    base, firsts = op.histories(sweep)
    yield from (_after(first, base) for first in firsts)


def process(op: Op, sweep: Sweep) -> Iterator[Series]:
    yield from (changed(phase, process=True) for phase in listed(op.phases(sweep)))
    base, firsts = op.histories(sweep)
    # Each of these starts a process of its own.
    yield from (_after(first, base, process=True) for first in firsts[: 1 + (base.tokens > 1)])


def _after(first: Schedule, base: Schedule, *, process: bool = False) -> Series:
    """Compare `base` with itself after another first call, whose choice an autotuner would keep."""
    phase = Phase([base.batch], lambda _: base, Tier.EDGES)
    history = {"first_batch": first.batch, "first_tokens": first.tokens}
    return changed(phase, base.batch, process=process, **history)


def threads(op: Op, sweep: Sweep) -> Iterator[Series]:
    for phase in op.phases(sweep):
        for count in sweep.threads if phase.tier == Tier.LISTED else [max(sweep.threads)]:
            yield changed(phase.but(threads=1), threads=count)


def graph(op: Op, sweep: Sweep) -> Iterator[Series]:
    return (changed(phase, graph=True) for phase in op.phases(sweep))


def layout(op: Op, sweep: Sweep) -> Iterator[Series]:
    for phase in listed(op.phases(sweep)):
        yield from (changed(phase, layout=arrangement) for arrangement in op.layouts())


def variants(op: FunctionOp, sweep: Sweep) -> Iterator[Series]:
    for phase in op.batch_phases(sweep.but(batch=sweep.batch + sweep.sizes)):
        yield from (changed(phase, variant=n + 1) for n in range(len(op.example.variants)))


def ranks(op: TPMatmul, sweep: Sweep) -> Iterator[Series]:
    """Compare every rank's result with one rank's, since each may add its own share first."""

    def shared(schedule: Schedule, rank: int, tier: Tier) -> Series:
        def trial(count: int) -> Trial:
            return Trial(schedule.but(ranks=1), schedule.but(ranks=count, rank=rank))

        return Series(op.rank_counts, trial, max(2, rank + 1), tier)

    # Only rank 0 is in the basic sweep, so that declining 8 ranks loses no more than declining 2.
    for rows in sorted(sweep.sizes):
        for rank in range(op.rank_counts[-1]):
            yield shared(op.at(rows), rank, Tier.LARGE if rank else Tier.LISTED)
    # An all-reduce changes its algorithm with the size of the message.
    for rows in ladder(1024, sweep.largest_call):
        yield from (shared(op.repeating(rows), rank, Tier.EDGES) for rank in (0, 1))
