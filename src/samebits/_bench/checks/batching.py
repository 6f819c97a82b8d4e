"""Checks that change the company that a row or request keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from samebits._bench.checks.series import Series, Trial
from samebits._bench.ops.base import DRAFTS, Op
from samebits._bench.ops.sequences import MAX_REQUESTS, SequenceOp, ending_at
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

_NEIGHBOURS = {"other": "hold other values", "huge": "are 300 times larger", "zero": "are zero"}
_PREFILL_REQUESTS = 17


@dataclass(frozen=True)
class _Use:
    """A kind of call whose batch can grow, and the words for it."""

    schedule: Schedule
    sizes: Sequence[int]
    context: str = ""
    letter: str = "M"
    items: str = "rows"

    def at(self, op: Op, size: int) -> Schedule:
        return self.schedule.but(count=op.compared(size), batch=size)

    def note(self, size: int) -> str:
        return f"({self.letter} = {size}{self.context and ', '}{self.context})"


def _requests(schedule: Schedule, sizes: Sequence[int], context: str) -> _Use:
    return _Use(schedule, [min(size, MAX_REQUESTS) for size in sizes], context, "B", "requests")


def _uses(op: Op, sweep: Sweep, sizes: Sequence[int]) -> list[_Use]:
    if not isinstance(op, SequenceOp):
        return [_Use(Schedule(), sizes)]
    short, long = op.short(sweep), op.shape["context"]
    middle = min(op.length_up_to(sweep, 130), long)
    few = [size for size in sweep.sizes if size <= _PREFILL_REQUESTS]
    uses = [
        _requests(ending_at(middle, 1), sizes, f"decode at context {middle}"),
        _requests(ending_at(short, DRAFTS + 1), sizes, f"a chain at context {short}"),
        _requests(ending_at(short, short), few, f"prefill of {short} tokens"),
    ]
    if long > middle:  # where split-KV kernels choose their splits by the batch
        uses.append(_requests(ending_at(long, 1), sweep.sizes, f"decode at context {long}"))
    return [use for use in uses if use.sizes]


def batch(op: Op, sweep: Sweep) -> list[Series]:
    def trial(use: _Use, start: int, size: int) -> Trial:
        most = max(use.sizes) if start == op.smallest else size
        base = use.at(op, start).but(count=op.compared(most))
        change = f"when {use.letter} goes from {start} to {size}"
        return Trial(f"{change} ({use.context})" if use.context else change, base, use.at(op, size))

    def adjacent(use: _Use, size: int) -> Trial:
        step = trial(use, size - 1, size)
        return Trial(step.change, step.base.but(count=step.other.count), step.other)

    return [
        Series(use.sizes, partial(trial, use, op.smallest), op.smallest + 1, partial(adjacent, use))
        for use in _uses(op, sweep, sweep.batch)
    ]


def position(op: Op, sweep: Sweep) -> list[Series]:
    def trial(use: _Use, shift_for: Callable[[int], int], size: int) -> Trial:
        base, shift = use.at(op, size), shift_for(size)
        places = f"{shift} place{'s' * (shift > 1)}"
        change = f"when the {use.items} are rotated by {places} {use.note(size)}"
        return Trial(change, base, base.but(shift=shift))

    return [
        Series(use.sizes, partial(trial, use, shift_for), least)
        for use in _uses(op, sweep, sweep.sizes)
        for shift_for, least in ((lambda size: size - 1, 2), (lambda size: size // 2, 3))
    ]


def neighbours(op: Op, sweep: Sweep) -> list[Series]:
    def trial(use: _Use, kind: str, size: int) -> Trial:
        base = use.at(op, size)
        change = f"when the {use.items} beside it {_NEIGHBOURS[kind]} {use.note(size)}"
        return Trial(change, base, base.but(neighbours=kind))

    values = [
        Series(use.sizes, partial(trial, use, kind), 2)
        for use in _uses(op, sweep, sweep.sizes)[:2]
        for kind in _NEIGHBOURS
    ]
    return values + (_neighbour_lengths(op, sweep) if isinstance(op, SequenceOp) else [])


def _neighbour_lengths(op: SequenceOp, sweep: Sweep) -> list[Series]:
    def context(own: int, tokens: int, length: int) -> Trial:
        base = ending_at(own, tokens, batch=2)
        change = f"when its neighbour's context goes from {own} to {length + tokens - 1}"
        return Trial(change, base, base.but(neighbour_prefix=length - 1))

    def prefill(own: int, before: int, length: int) -> Trial:
        base = ending_at(own, 1, batch=2, neighbour_prefix=0, neighbour_tokens=before)
        change = f"when its neighbour's prefill grows from {before} to {length} tokens"
        return Trial(f"{change} (decode at context {own})", base, base.but(neighbour_tokens=length))

    lengths, short, long = op.lengths(sweep), op.short(sweep), op.shape["context"]
    middle = min(op.length_up_to(sweep, 130), long)
    return [
        Series([n for n in lengths if n != middle], partial(context, middle, 1)),
        Series([long - DRAFTS], partial(context, short, DRAFTS + 1)),
        Series([short], partial(context, long, 1)),
        Series(
            [length for length in lengths if length <= 1025],
            partial(prefill, middle, 1),
            2,
            lambda length: prefill(middle, length - 1, length),
        ),
    ]
