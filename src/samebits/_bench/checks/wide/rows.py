"""The wide sweep of an op that treats each row by itself."""

from functools import partial

from samebits._bench.checks.parallel import more_ranks
from samebits._bench.checks.series import Round, Series
from samebits._bench.checks.variants import against_each
from samebits._bench.checks.wide import shared
from samebits._bench.checks.wide.shared import after, bands, crowded, growing, moved
from samebits._bench.ops.function import FunctionOp
from samebits._bench.ops.rows import BatchOp
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.suites.case import Sweep, ladder
from samebits._core.suites.schedule import Schedule

threads, graph = shared.threads, shared.graph


def batch(op: BatchOp, sweep: Sweep) -> list[Series]:
    def rotated(shift: int, size: int) -> Schedule:
        return op.repeating(size).but(shift=shift % size)

    # Below the top, calls that fill their last tile and calls that nearly do.
    top = sweep.wide_batch
    edges = [2, 4, 8, 16, *ladder(2, top), *(n for n in (top - 2, top - 1) if n > 1024)]
    between = [n for n in (1536, 3000, 6000) if n < top]
    series = [growing(edges, op.repeating, "M", least=op.smallest)]
    series += [growing([*bands(top), *between], op.repeating, "M", "", Round.BANDS, op.smallest)]
    # A flaw may touch only a call's last row, and a tie shows it in only some rows.
    return series + [
        growing([*bands(top), top], partial(rotated, shift), "M", turn=Round.REPEATS)
        for shift in range(1, op.passes)
    ]


def position(op: BatchOp, sweep: Sweep) -> list[Series]:
    return [moved((sweep.wide_batch // 4 + 1, sweep.wide_batch), op.repeating, "M = {}")]


def neighbours(op: BatchOp, sweep: Sweep) -> list[Series]:
    return [crowded((sweep.wide_batch // 4 + 1, sweep.wide_batch), op.repeating, "M = {}")]


def ranks(op: TPMatmul, sweep: Sweep) -> list[Series]:
    """An all-reduce changes its algorithm with the size of the message."""
    return [
        more_ranks(op, op.repeating(size), rank, Round.EDGES)
        for size in ladder(min(1024, sweep.wide_batch), sweep.wide_batch)
        for rank in (0, 1)
    ]


def variants(op: FunctionOp, sweep: Sweep) -> list[Series]:
    top = sweep.wide_batch
    edges = against_each(op, [*ladder(2, top), top - 1], op.repeating, Round.EDGES)
    return edges + against_each(op, bands(top), op.repeating, Round.BANDS)


def rerun(op: BatchOp, sweep: Sweep) -> list[Series]:
    firsts = {min(size, sweep.wide_batch) for size in (33, 1025, sweep.wide_batch)}
    if isinstance(op, FunctionOp):  # whose first call is its example, which may be large
        firsts.add(op.smallest)
    return shared.rerun(op, sweep) + [_after(op, size, process=False) for size in sorted(firsts)]


def process(op: BatchOp, sweep: Sweep) -> list[Series]:
    return [_after(op, min(1025, sweep.wide_batch), process=True)]


def _after(op: BatchOp, rows: int, *, process: bool) -> Series:
    return after(Schedule(batch=rows), f"{rows} rows", op.repeating(2), process=process)
