"""Whether a kernel slowed beyond the noise. docs/reference/gate.md explains the rule.

A shared machine changes speed from one second to the next, by far more than the spread of any one
timing shows. So two figures are judged. One is the ratio to a kernel that was timed in alternation
and met the same noise. The other is the time itself, which must move much further to count.
Every change here is a logarithm, and positive means slower.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from samebits._core.records.record import Record, Timing, shape_of
from samebits._core.text import duration, plural
from samebits._gate.rules import Change

Pairs = Sequence[tuple[Record, Record]]

# The least slow-down that counts on a perfectly quiet machine: in the ratio, and in the time.
_CPU_FLOORS = (1.25, 1.5)
_GPU_FLOORS = (1.1, 1.2)
_ALONE = 6  # one timing's noise has a long tail: page faults alone can triple it in one process
_MIN_SAMPLES = 5  # fewer have no spread to speak of
_MODEL_ERROR = 0.05  # a model's few samples are different prompts, so their spread is not noise
_SLICE = 1e-3  # seconds: a call that lost its CPU to other work takes longer than this
_BUSY = 0.2  # a timing that waiting can have moved further than this was disturbed


class Shift(NamedTuple):
    """How one timing moved, and how much of that could be chance."""

    label: str
    seconds: tuple[float, float]
    time: float
    ratio: float | None  # against the kernel that it alternated with
    error: float  # the standard error of either
    waits: tuple[float, float]  # how much slower waiting for a CPU can have made each side

    @property
    def busy(self) -> bool:
        return max(self.waits) > _BUSY

    def reversed(self) -> "Shift":
        ratio = None if self.ratio is None else -self.ratio
        return Shift(
            self.label, self.seconds[::-1], -self.time, ratio, self.error, self.waits[::-1]
        )


@dataclass(frozen=True)
class Noise:
    """How far a whole case may move by chance."""

    ratio: float
    time: float


def speed_changes(pairs: Pairs) -> tuple[list[Change], list[str]]:
    """The cases that slowed or sped up, and a remark on how small a change could be seen."""
    records, cases = [new for _, new in pairs], [list(_shifts(*pair)) for pair in pairs]
    forward = _with_torch(records, cases)
    backward = _with_torch(records, [[shift.reversed() for shift in own] for own in cases])
    if not any(forward):
        return [], []
    noise = _noise(forward)
    changes = []
    for new, onward, back in zip(records, forward, backward, strict=True):
        if slower := _slowed(new, onward, noise):
            changes.append(Change("regression", "got slower", new, _describe(slower, "slower")))
        elif faster := {shift.label for shift in _slowed(new, back, noise)}:
            moved = [shift for shift in onward if shift.label in faster]
            changes.append(Change("improvement", "got faster", new, _describe(moved, "faster")))
    return changes, [_sensitivity(records, forward, noise)]


def _sensitivity(records: Sequence[Record], cases: Sequence[Sequence[Shift]], noise: Noise) -> str:
    """How much a pass says."""
    limits, busy = [], 0
    for record, shifts in zip(records, cases, strict=True):
        ratio_limit, time_limit = _limits(record, noise, 1)
        for shift in shifts:
            by_ratio = math.inf if shift.ratio is None else ratio_limit + shift.waits[0]
            limits.append(min(by_ratio, time_limit) + shift.waits[1] + shift.error)
            busy += shift.busy
    typical = statistics.median(limits)
    text = "These runs are too noisy to judge most cases' speed."
    if typical < math.log(100):
        text = f"At these runs' noise, a typical case fails once {math.exp(typical):.2f}× slower."
    if busy:
        text += f" Other work disturbed {busy:,} of {plural(len(limits), 'timing')}."
    return text


def _limits(record: Record, noise: Noise, multiple: int) -> tuple[float, float]:
    ratio, time = _CPU_FLOORS if record.env.device_type == "cpu" else _GPU_FLOORS
    return math.log(ratio) + multiple * noise.ratio, math.log(time) + multiple * noise.time


def _slowed(record: Record, shifts: Sequence[Shift], noise: Noise) -> list[Shift]:
    """The timings past their limit: most of the case's, or any one that went far enough."""
    # A ratio also moves when the other kernel gets faster, so the time has to bear it out. torch's
    # ratio is only inferred from the others', and needs all of that support.
    support = 1.0 if record.kernel == "torch" else 1.5

    def past(multiple: int) -> Iterator[Shift]:
        ratio_limit, time_limit = _limits(record, noise, multiple)
        for shift in shifts:
            chance = multiple * shift.error
            time = shift.time - shift.waits[1] - chance
            ratio = -math.inf if shift.ratio is None else shift.ratio - sum(shift.waits) - chance
            if time > time_limit or min(ratio, support * time) > ratio_limit:
                yield shift

    together = list(past(1))
    voters = sum(shift in together or not shift.busy for shift in shifts)
    return together if len(together) > max(1, voters / 2) else list(past(_ALONE))


def _describe(shifts: Sequence[Shift], direction: str) -> str:
    most = max(shifts, key=lambda shift: abs(shift.time))
    before, after = most.seconds
    text = f"{most.label} is {max(before, after) / min(before, after):.2f}× {direction}"
    text += f" ({duration(before)} → {duration(after)})"
    return text + (f", with {plural(len(shifts) - 1, 'other timing')}" if shifts[1:] else "")


def _noise(cases: Sequence[Sequence[Shift]]) -> Noise:
    """Measured from disagreement, which a real slow-down hardly adds to, however many it hits."""

    def deviation(groups: Iterable[Sequence[float]]) -> float:
        # Two draws of a unit normal lie within 0.45 of each other a quarter of the time.
        gaps = sorted(abs(a - b) for group in groups for a, b in combinations(group, 2))
        return gaps[len(gaps) // 4] / 0.45 if len(gaps) >= 3 else 0.0

    calm = [own for shifts in cases if (own := [shift for shift in shifts if not shift.busy])]
    ratios = [[shift.ratio for shift in own if shift.ratio is not None] for own in calm]
    times = [[shift.time for shift in own] for own in calm]
    sampled = times[:: 1 + len(times) // 500]  # the gaps grow with the square of their number
    between_cases = deviation([[statistics.median(own) for own in sampled]])
    return Noise(2 * deviation(ratios), max(5 * deviation(times), 4 * between_cases))


def _with_torch(records: Sequence[Record], cases: Sequence[Sequence[Shift]]) -> list[list[Shift]]:
    """torch has no ratio, so it is given one: if it slowed, the kernels beside it gained on it."""

    def workload(record: Record, shift: Shift) -> tuple[str, ...]:
        return record.machine, record.op, record.dtype, shape_of(record), shift.label

    gains: dict[tuple[str, ...], list[float]] = {}
    for record, shifts in zip(records, cases, strict=True):
        for shift in shifts if record.kernel != "torch" else ():
            if shift.ratio is not None and math.isfinite(gain := -shift.ratio - sum(shift.waits)):
                gains.setdefault(workload(record, shift), []).append(gain)

    def inferred(record: Record, shift: Shift) -> Shift:
        beside = gains.get(workload(record, shift))
        return shift._replace(ratio=statistics.median_low(beside) if beside else None)

    return [
        [inferred(record, shift) if record.kernel == "torch" else shift for shift in shifts]
        for record, shifts in zip(records, cases, strict=True)
    ]


def _shifts(old: Record, new: Record) -> Iterator[Shift]:
    earlier = {timing.label: timing for timing in old.timings}
    for after in new.timings:
        before = earlier.get(after.label)
        if not before or min(before.seconds, after.seconds) <= 0:
            continue
        if new.op == "model":
            if old.input_digest == new.input_digest:  # other prompts take another time
                yield _shift(before, after)._replace(error=_MODEL_ERROR)
        elif min(before.samples, after.samples) >= _MIN_SAMPLES:
            yield _shift(before, after)


def _shift(old: Timing, new: Timing) -> Shift:
    seconds, ratios = (old.seconds, new.seconds), (old.vs_torch, new.vs_torch)
    graphs = old.graph_seconds or 0, new.graph_seconds or 0
    if min(graphs) > 0:  # a graph's replay leaves out the host, and its noise
        seconds, ratios = graphs, (old.graph_vs_torch, new.graph_vs_torch)
    before, after = (ratio or 0 for ratio in ratios)
    return Shift(
        new.label,
        seconds,
        math.log(seconds[1]) - math.log(seconds[0]),
        math.log(before) - math.log(after) if min(before, after) > 0 else None,
        # A median's standard error is about its interquartile range over √n.
        math.hypot(*(timing.spread / math.sqrt(timing.samples) for timing in (old, new))),
        (_cost_of_waiting(old), _cost_of_waiting(new)),
    )


def _cost_of_waiting(timing: Timing) -> float:
    """Twice the time lost, since it falls unevenly. Threads that spin can lose any amount."""
    share = max(timing.waited or 0, 0)
    if timing.seconds * max(timing.vs_torch or 1, 1) < _SLICE:
        return 0.0  # the waits fell on a few samples, and neither median was among them
    return -2 * math.log1p(-share) if share < 0.75 else math.inf
