"""Other functions that ought to give the same bits, such as one for each parallel size."""

from collections.abc import Callable, Iterable
from functools import partial

from samebits._bench.checks.series import Round, Series, Trial
from samebits._bench.ops.function import FunctionOp
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule


def variants(op: FunctionOp, sweep: Sweep) -> list[Series]:
    sizes = {*sweep.batch, *sweep.sizes}
    return against_each(op, sizes, lambda m: Schedule(count=op.compared(m), batch=m))


def against_each(
    op: FunctionOp, sizes: Iterable[int], at: Callable[[int], Schedule], turn: Round = Round.BASIC
) -> list[Series]:
    def trial(number: int, name: str, size: int) -> Trial:
        base = at(size)
        return Trial(f"in the variant {name!r} (M = {size})", base, base.but(variant=number))

    numbered = enumerate(op.variants, start=1)
    return [Series(sizes, partial(trial, *variant), round=turn) for variant in numbered]
