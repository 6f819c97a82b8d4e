"""Checks that change what no query may see, and where the rest is stored."""

from collections.abc import Sequence
from functools import partial

from samebits._bench.checks.series import Series, Trial
from samebits._bench.ops.base import DRAFTS, Op, Phase
from samebits._bench.ops.sequences import SequenceOp, ending_at
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule

_PAGE_SIZES = (1, 8, 48, 256, 512)


def padding_trial(base: Schedule, note: str, side: str, entries: int) -> Trial:
    added = "1 masked entry is" if entries == 1 else f"{entries} masked entries are"
    return Trial(f"when {added} added {side} ({note})", base, base.but(**{f"pad_{side}": entries}))


def padding(op: Op, sweep: Sweep) -> list[Series]:
    series = []
    for phase in op.phases(sweep):
        sequence = isinstance(op, SequenceOp)
        for size in phase.sizes if sequence else [min(phase.sizes)]:
            # The last amount crosses a power of two, wherever the length started.
            doubling = (min(size, 1024) if sequence else op.shape["width"]) + 3
            base, note = phase.schedule(size), phase.text.format(size)
            for side in ("before", "after") if sequence else ("after",):
                series.append(
                    Series((1, 7, 64, doubling), partial(padding_trial, base, note, side))
                )
    return series


def ragged_phases(op: SequenceOp, sweep: Sweep, context: int | None = None) -> list[Phase]:
    short, long = op.short(sweep), context or op.shape["context"]
    three = {"count": 3, "batch": 3, "ragged": True}
    nodes = min(sweep.trees)
    return [
        Phase("decode at context {}", (short, long), lambda n: ending_at(n, 1, **three)),
        Phase("a chain at context {}", (long,), lambda n: ending_at(n, DRAFTS + 1, **three)),
        Phase("a tree at context {}", (long,), lambda n: ending_at(n, nodes, tree=True, **three)),
        Phase("prefill of {} tokens", (short, long), lambda n: ending_at(n, n)),
    ]


def page(
    op: SequenceOp, sweep: Sweep, phases: Sequence[Phase] = (), sizes: Sequence[int] = _PAGE_SIZES
) -> list[Series]:
    def trial(phase: Phase, page_size: int | None, size: int) -> Trial:
        base = phase.schedule(size)
        other = base.but(page_size=page_size, shuffle_pages=page_size is None)
        change = f"with pages of {page_size}" if page_size else "when the pages are shuffled"
        return Trial(f"{change} ({phase.text.format(size)})", base, other)

    return [
        Series(phase.sizes, partial(trial, phase, page_size))
        for phase in phases or ragged_phases(op, sweep)
        for page_size in (None, *sizes)
    ]


def _unseen(
    op: SequenceOp, sweep: Sweep, phases: Sequence[Phase], filling: str, words: str
) -> list[Series]:
    def trial(phase: Phase, where: dict[str, int], size: int) -> Trial:
        base = phase.schedule(size).but(**where)
        side = "before" if "pad_before" in where else "after"
        change = f"when unseen slots {side} its keys hold {words} ({phase.text.format(size)})"
        return Trial(change, base, base.but(unseen=filling))

    after, before = phases or ragged_phases(op, sweep), [] if phases else op.phases(sweep)[:2]
    return [
        *(Series(phase.sizes, partial(trial, phase, {"spare": 19})) for phase in after),
        *(Series(phase.sizes, partial(trial, phase, {"pad_before": 5})) for phase in before),
    ]


def stale(op: SequenceOp, sweep: Sweep, phases: Sequence[Phase] = ()) -> list[Series]:
    return _unseen(op, sweep, phases, "garbage", "garbage")


def poison(op: SequenceOp, sweep: Sweep, phases: Sequence[Phase] = ()) -> list[Series]:
    return _unseen(op, sweep, phases, "nan", "NaN")
