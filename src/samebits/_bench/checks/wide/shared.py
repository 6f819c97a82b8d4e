"""What the wide sweeps of rows and of sequences have in common."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from samebits._bench.checks import execution
from samebits._bench.checks.series import Round, Series, Trial
from samebits._bench.ops.base import Op
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

BAND = 7  # a step that lands in any band of 8 sizes, and leaves every tail of a tile in turn
BANDS_UP_TO = 1024


def bands(high: int) -> range:
    return range(2, min(high, BANDS_UP_TO + BAND) + 1, BAND)


def in_round(turn: Round, series: Iterable[Series]) -> list[Series]:
    return [replace(each, round=turn) for each in series]


def rerun(op: Op, sweep: Sweep) -> list[Series]:
    return in_round(Round.EDGES, execution.rerun(op, sweep.but(reruns=16), op.wide_phases(sweep)))


def threads(op: Op, sweep: Sweep) -> list[Series]:
    most = sweep.but(threads=(max(sweep.threads),))
    return in_round(Round.EDGES, execution.threads(op, most, op.wide_phases(sweep)))


def graph(op: Op, sweep: Sweep) -> list[Series]:
    return in_round(Round.EDGES, execution.graph(op, sweep, op.wide_phases(sweep)))


def growing(
    sizes: Iterable[int],
    at: Callable[[int], Schedule],
    letter: str,
    note: str = "",
    turn: Round = Round.EDGES,
    least: int = 1,
) -> Series:
    """Calls of each size against calls of the `least`."""

    def trial(start: int, size: int) -> Trial:
        change = f"when {letter} goes from {start} to {size}"
        return Trial(f"{change} ({note})" if note else change, at(start), at(size))

    return Series(sizes, lambda n: trial(least, n), least + 1, lambda n: trial(n - 1, n), turn)


def moved(sizes: Iterable[int], at: Callable[[int], Schedule], text: str) -> Series:
    def trial(size: int) -> Trial:
        shift = (size + 1) // 2
        change = f"when the call is rotated by {shift} places ({text.format(size)})"
        return Trial(change, at(size), at(size).but(shift=shift))

    return Series(sizes, trial, 3, round=Round.EDGES)


def crowded(sizes: Iterable[int], at: Callable[[int], Schedule], text: str) -> Series:
    def trial(size: int) -> Trial:
        change = f"when its neighbours are 300 times larger ({text.format(size)})"
        return Trial(change, at(size), at(size).but(neighbours="huge"))

    return Series(sizes, trial, 2, round=Round.EDGES)


def after(first: Schedule, words: str, base: Schedule, *, process: bool) -> Series:
    """An autotuner keeps the choice of its first call, which is otherwise always a small one."""
    change = f"when the kernel's first call {'in a process ' * process}has {words}"
    other = base.but(first_batch=first.batch, first_tokens=first.tokens, process=process)
    return Series([base.batch], lambda _: Trial(change, base, other), base.batch, round=Round.EDGES)
