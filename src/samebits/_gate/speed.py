"""Whether a kernel slowed beyond the noise. docs/reference/gate.md explains the rule.

A shared machine changes speed from one second to the next, by far more than the spread of any one
timing shows. So two figures are judged. One is the ratio to a kernel that was timed in alternation
and met the same noise. The other is the time itself, which must move much further to count.
Every change here is a logarithm, and positive means slower.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from samebits._core.records.record import Record, Timing, shape_of
from samebits._gate.rules import Change, Kind, Topic

# The least slow-down that counts on a perfectly quiet machine: in the ratio, and in the time.
_CPU_FLOORS = (math.log(1.25), math.log(1.5))
_GPU_FLOORS = (math.log(1.1), math.log(1.2))
_ALONE = 6  # one timing's noise has a long tail: page faults alone can triple it in one process
_MIN_SAMPLES = 5  # fewer have no spread to speak of
_MODEL_ERROR = 0.05  # a model's few samples are different prompts, so their spread is not noise
_SLICE = 1e-3  # seconds: a call that lost its CPU to other work takes longer than this


class Shift(Struct, frozen=True, gc=False):
    """How one timing moved, and how much of that could be chance."""

    label: str
    seconds: tuple[float, float]
    time: float
    ratio: float | None  # against the kernel that it alternated with
    error: float  # the standard error of either
    waits: float  # how far short waits for a CPU can have moved either


class Noise(NamedTuple):
    """How far a whole case may move by chance."""

    ratio: float
    time: float


def speed_changes(pairs: Sequence[tuple[Record, Record]]) -> tuple[list[Change], list[float]]:
    """Return one machine's changes of speed, and the slow-down at which each timing would fail."""
    records, cases = [new for _, new in pairs], [list(_shifts(*pair)) for pair in pairs]
    seen_as = {sign: _with_torch(records, cases, sign) for sign in (1, -1)}
    noise = _noise(seen_as[1])
    changes: list[Change] = []
    limits: list[float] = []
    kinds: dict[int, Kind] = {1: "regression", -1: "improvement"}
    for sign, kind in kinds.items():
        for (old, new), shifts in zip(pairs, seen_as[sign], strict=True):
            if moved := _moved(new, shifts, noise, sign):
                times = [(shift.label, *shift.seconds) for shift in moved]
                changes.append(Change(kind, Topic.SPEED, old, new, times=times))
    for new, shifts in zip(records, seen_as[1], strict=True):
        by_ratio, by_time = _limits(new, noise, 1)
        either = min(by_ratio, by_time)
        limits += [(by_time if s.ratio is None else either) + s.waits + s.error for s in shifts]
    return changes, limits


def _limits(record: Record, noise: Noise, multiple: int) -> tuple[float, float]:
    ratio, time = _CPU_FLOORS if record.env.device_type == "cpu" else _GPU_FLOORS
    return ratio + multiple * noise.ratio, time + multiple * noise.time


def _moved(record: Record, shifts: Sequence[Shift], noise: Noise, sign: int) -> list[Shift]:
    """Return the timings past their limit: most of the case's, or any one that went far enough."""
    # A ratio also moves when the other kernel gets faster, so the time has to bear it out. torch's
    # ratio is only inferred from the others', and needs all of that support.
    support = 1.0 if record.kernel == "torch" else 1.5

    def past(multiple: int) -> Iterator[Shift]:
        ratio_limit, time_limit = _limits(record, noise, multiple)
        for shift in shifts:
            chance = shift.waits + multiple * shift.error
            time = sign * shift.time - chance
            if time > time_limit or (
                support * time > ratio_limit
                and shift.ratio is not None
                and sign * shift.ratio - chance > ratio_limit
            ):
                yield shift

    together = list(past(1))
    return together if len(together) > max(1, len(shifts) / 2) else together and list(past(_ALONE))


def _noise(cases: Sequence[Sequence[Shift]]) -> Noise:
    """Estimate noise from disagreement, to which a real slow-down adds little, however wide."""

    def deviation(groups: Iterable[Sequence[float]]) -> float:
        # Two draws of a unit normal lie within 0.45 of each other a quarter of the time.
        gaps = sorted([abs(a - b) for group in groups for a, b in combinations(group, 2)])
        return gaps[len(gaps) // 4] / 0.45 if len(gaps) >= 3 else 0.0

    ratios = [[shift.ratio for shift in shifts if shift.ratio is not None] for shifts in cases]
    times = [[shift.time for shift in shifts] for shifts in cases if shifts]
    sampled = times[:: 1 + len(times) // 64]  # the gaps grow with the square of their number
    between_cases = deviation([[statistics.median(case) for case in sampled]])
    return Noise(2 * deviation(ratios), max(5 * deviation(times), 4 * between_cases))


def _with_torch(
    records: Sequence[Record], cases: list[list[Shift]], sign: int
) -> list[list[Shift]]:
    """Give torch the ratio that it lacks: if it slowed, the kernels beside it gained on it."""
    workloads = [(record.op, record.dtype, shape_of(record)) for record in records]
    gains: dict[tuple[object, str], list[float]] = {}
    for record, workload, shifts in zip(records, workloads, cases, strict=True):
        for shift in shifts if record.kernel != "torch" else ():
            if shift.ratio is not None:
                gain = -sign * shift.ratio - shift.waits
                gains.setdefault((workload, shift.label), []).append(gain)

    def inferred(workload: object, shift: Shift) -> Shift:
        beside = gains.get((workload, shift.label))
        return replace(shift, ratio=sign * statistics.median_low(beside) if beside else None)

    return [
        [inferred(workload, shift) for shift in shifts] if record.kernel == "torch" else shifts
        for record, workload, shifts in zip(records, workloads, cases, strict=True)
    ]


def _shifts(old: Record, new: Record) -> Iterator[Shift]:
    earlier = {timing.label: timing for timing in old.timings}
    for after in new.timings:
        before = earlier.get(after.label)
        if not before or after.disturbed or before.seconds <= 0 or after.seconds <= 0:
            continue
        if new.op == "model":
            if old.input_digest == new.input_digest:  # other prompts take another time
                yield replace(_shift(before, after), error=_MODEL_ERROR)
        elif before.samples >= _MIN_SAMPLES and after.samples >= _MIN_SAMPLES:
            yield _shift(before, after)


def _shift(old: Timing, new: Timing) -> Shift:
    seconds = old.seconds, new.seconds
    before, after = old.vs_torch or 0, new.vs_torch or 0
    graphs = old.graph_seconds or 0, new.graph_seconds or 0
    if graphs[0] > 0 and graphs[1] > 0:  # a graph's replay leaves out the host, and its noise
        seconds = graphs
        before, after = old.graph_vs_torch or 0, new.graph_vs_torch or 0
    return Shift(
        new.label,
        seconds,
        math.log(seconds[1]) - math.log(seconds[0]),
        math.log(before) - math.log(after) if before > 0 and after > 0 else None,
        # A median's standard error is about its interquartile range over √n.
        math.hypot(old.spread / math.sqrt(old.samples), new.spread / math.sqrt(new.samples)),
        _cost_of_waiting(old) + _cost_of_waiting(new),
    )


def _cost_of_waiting(timing: Timing) -> float:
    """Return twice the time that was lost, since it falls unevenly."""
    if not timing.waited or timing.seconds * max(timing.vs_torch or 1, 1) < _SLICE:
        return 0.0  # the waits fell on a few samples, and neither median was among them
    return 2 * max(timing.waited, 0)
