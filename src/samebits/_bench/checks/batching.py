"""Checks of batch size, batch position and neighbours."""

from collections.abc import Callable, Iterator
from typing import get_args

from samebits._bench.ops.base import Op
from samebits._bench.ops.series import Phase, Series, Tier, Trial, changed
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Neighbours


def batch(op: Op, sweep: Sweep) -> Iterator[Series]:
    return (_growing(phase, op.smallest) for phase in op.batch_phases(sweep))


def _growing(phase: Phase, smallest: int) -> Series:
    def trial(start: int, size: int, most: int) -> Trial:
        base = phase.schedule(start)
        if not base.distinct:  # it must hold every row that the larger calls do
            base = base.but(count=phase.schedule(most).count)
        return Trial(base, phase.schedule(size))

    largest = max(phase.sizes, default=smallest)
    return Series(
        phase.sizes,
        lambda size: trial(smallest, size, max(size, largest)),
        smallest + 1,
        phase.tier,
        adjacent=lambda size: trial(size - 1, size, size),
    )


def position(op: Op, sweep: Sweep) -> Iterator[Series]:
    def rotated(phase: Phase, shift: Callable[[int], int], least: int) -> Series:
        def trial(size: int) -> Trial:
            base = phase.schedule(size)
            return Trial(base, base.but(shift=shift(size)))

        return Series(phase.sizes, trial, least, phase.tier)

    for phase in op.neighbour_phases(sweep):
        if phase.tier == Tier.LISTED:
            yield rotated(phase, lambda size: size - 1, 2)
        yield rotated(phase, lambda size: size // 2, 3)


def neighbours(op: Op, sweep: Sweep) -> Iterator[Series]:
    for phase in op.neighbour_phases(sweep):
        for kind in get_args(Neighbours) if phase.tier == Tier.LISTED else ("huge", "nan"):
            yield changed(phase, 2, neighbours=kind)
    yield from op.other_neighbours(sweep)
