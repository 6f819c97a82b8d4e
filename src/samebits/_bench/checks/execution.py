"""Checks that make the same calls under other conditions."""

from functools import partial

from samebits._bench.checks.series import Series, Trial
from samebits._bench.ops.base import Op, Phase
from samebits._bench.ops.layouts import LAYOUTS
from samebits._core.suites.case import Sweep


def _in_each_phase(
    phases: list[Phase], change: str, base_threads: int | None = None, **changes: object
) -> list[Series]:
    def trial(phase: Phase, size: int) -> Trial:
        base = phase.schedule(size).but(threads=base_threads)
        return Trial(f"{change} ({phase.text.format(size)})", base, base.but(**changes))

    return [Series(phase.sizes, partial(trial, phase)) for phase in phases]


def rerun(op: Op, sweep: Sweep, phases: list[Phase] | None = None) -> list[Series]:
    def trial(phase: Phase, size: int) -> Trial:
        schedule = phase.schedule(size)
        calls = -(-schedule.count // schedule.batch)
        # Races need enough work to overlap, but large calls are too slow to repeat as often.
        share = 8 if schedule.batch * schedule.tokens > 64 else min(calls, 4)
        if calls > 1:  # an odd number, so that a kernel that alternates meets each row both ways
            schedule = schedule.but(count=(calls | 1) * schedule.batch)
        change = f"between identical calls ({phase.text.format(size)})"
        return Trial(change, schedule, schedule, -(-sweep.reruns // share))

    return [Series(phase.sizes, partial(trial, phase)) for phase in phases or op.phases(sweep)]


def process(op: Op, sweep: Sweep) -> list[Series]:
    return _in_each_phase(op.phases(sweep), "in a fresh process", process=True)


def threads(op: Op, sweep: Sweep, phases: list[Phase] | None = None) -> list[Series]:
    phases = phases or op.phases(sweep)
    return [
        series
        for count in sweep.threads
        for series in _in_each_phase(phases, f"from 1 thread to {count}", 1, threads=count)
    ]


def graph(op: Op, sweep: Sweep, phases: list[Phase] | None = None) -> list[Series]:
    return _in_each_phase(phases or op.phases(sweep), "when replayed from a CUDA graph", graph=True)


def layout(op: Op, sweep: Sweep) -> list[Series]:
    def applies(axes: int, name: str) -> bool:
        if axes == 1:
            return name in ("offset", "strided")
        return name != "interleaved" or op.name == "attention"

    return [
        series
        for operand, axes in op.layouts().items()
        for name, text in LAYOUTS.items()
        if applies(axes, name)
        for series in _in_each_phase(
            op.phases(sweep), f"when {operand} {text}", layout=f"{operand}:{name}"
        )
    ]
