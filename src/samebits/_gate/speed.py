"""Decides whether a kernel slowed beyond the noise. docs/reference/gate.md explains the rule.

A shared machine changes speed from one second to the next, by far more than the spread of any one
timing shows. So two figures are judged. One is the ratio to a kernel that was timed in alternation
and met the same noise. The other is the time itself, which must move much further to count.
Every change here is a logarithm, and positive means slower.
"""

import math
import random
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
_SUPPORT = 1.5  # a ratio counts only if the time itself moved by the ratio's limit over this
_ALONE = 6  # multiplies the noise when only one timing moved, since page faults can triple one
_KINDS: dict[int, Kind] = {1: "regression", -1: "improvement"}  # by the sign of a change
_SAMPLED = 48  # cases, from which the noise is estimated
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
    """Return one machine's changes of speed, and the slow-down at which some timings would fail."""
    sample = pairs if len(pairs) <= _SAMPLED else random.Random(0).sample(pairs, _SAMPLED)
    cases = [list(_shifts(*pair)) for pair in sample]
    noise, limits = _noise(cases), []
    for (_, new), shifts in zip(sample, cases, strict=True):
        by_ratio, by_time = _limits(new, noise, 1)
        either = min(by_ratio, by_time)
        limits += [(by_time if s.ratio is None else either) + s.waits + s.error for s in shifts]
    changes = []
    for old, new in pairs:
        if not _may_have_moved(old, new, math.exp(min(*_limits(new, noise, 1), 9) / _SUPPORT)):
            continue
        for sign, kind in _KINDS.items():
            shifts = list(_shifts(old, new))
            if new.kernel == "torch":
                beside = (pair for pair in pairs if _workload(pair[1]) == _workload(new))
                rivals = [shift for pair in beside for shift in _shifts(*pair)]
                shifts = [_inferred(shift, rivals, sign) for shift in shifts]
            if moved := _moved(new, shifts, noise, sign):
                times = [(shift.label, *shift.seconds) for shift in moved]
                changes.append(Change(kind, Topic.SPEED, old, new, times=times))
    return changes, limits


def _may_have_moved(old: Record, new: Record, factor: float) -> bool:
    """Whether any time changed by `factor`. This quickly clears most cases."""
    earlier = {timing.label: timing for timing in old.timings}
    for after in new.timings:
        if before := earlier.get(after.label):
            was, now = before.seconds, after.seconds
            if _have_graphs(before, after):
                was, now = before.graph_seconds or 0, after.graph_seconds or 0
            if not was / factor < now < was * factor:
                return True
    return False


def _have_graphs(old: Timing, new: Timing) -> bool:
    """Whether both have a graph's replay, which is judged instead, as it has no host noise."""
    return (old.graph_seconds or 0) > 0 and (new.graph_seconds or 0) > 0


def _limits(record: Record, noise: Noise, multiple: int) -> tuple[float, float]:
    """Return the slow-downs that fail, in the ratio and in the time."""
    ratio, time = _CPU_FLOORS if record.env.device_type == "cpu" else _GPU_FLOORS
    return ratio + multiple * noise.ratio, time + multiple * noise.time


def _moved(record: Record, shifts: Sequence[Shift], noise: Noise, sign: int) -> list[Shift]:
    """Return the timings past their limit: most of the case's, or any one that went far enough."""
    # A ratio also moves when the other kernel gets faster, so the time has to bear it out. torch's
    # ratio is only inferred from the others', and needs all of that support.
    support = 1.0 if record.kernel == "torch" else _SUPPORT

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
    """Estimate noise from how unevenly the timings moved, which a real slow-down barely affects."""

    def deviation(groups: Iterable[Sequence[float]]) -> float:
        # Two draws of a unit normal lie within 0.45 of each other a quarter of the time.
        gaps = sorted([abs(a - b) for group in groups for a, b in combinations(group, 2)])
        return gaps[len(gaps) // 4] / 0.45 if len(gaps) >= 3 else 0.0

    ratios = [[shift.ratio for shift in shifts if shift.ratio is not None] for shifts in cases]
    times = [[shift.time for shift in shifts] for shifts in cases if shifts]
    between_cases = deviation([[statistics.median(case) for case in times]])
    return Noise(2 * deviation(ratios), max(5 * deviation(times), 4 * between_cases))


def _workload(record: Record) -> tuple[str, str, str]:
    return record.op, record.dtype, shape_of(record)


def _inferred(shift: Shift, rivals: Sequence[Shift], sign: int) -> Shift:
    """Infer a ratio for torch itself: if it slowed, the kernels timed beside it gained on it."""
    gains = [
        -sign * rival.ratio - rival.waits
        for rival in rivals
        if rival.label == shift.label and rival.ratio is not None
    ]
    return replace(shift, ratio=sign * statistics.median_low(gains)) if gains else shift


def _shifts(old: Record, new: Record) -> Iterator[Shift]:
    is_model = new.op == "model"
    if is_model and old.input_digest != new.input_digest:  # other prompts take another time
        return
    earlier = {timing.label: timing for timing in old.timings}
    for after in new.timings:
        before = earlier.get(after.label)
        if not before or after.disturbed or before.seconds <= 0 or after.seconds <= 0:
            continue
        if is_model:
            error = _MODEL_ERROR
        elif before.samples >= _MIN_SAMPLES and after.samples >= _MIN_SAMPLES:
            # A median's standard error is about its interquartile range over √n.
            error = math.hypot(
                before.spread / before.samples**0.5, after.spread / after.samples**0.5
            )
        else:
            continue
        times, ratios = (before.seconds, after.seconds), (before.vs_torch or 0, after.vs_torch or 0)
        if _have_graphs(before, after):
            times = before.graph_seconds or 0, after.graph_seconds or 0
            ratios = before.graph_vs_torch or 0, after.graph_vs_torch or 0
        has_ratio = ratios[0] > 0 and ratios[1] > 0 and new.kernel != "torch"
        ratio = math.log(ratios[0]) - math.log(ratios[1]) if has_ratio else None
        waits = _cost_of_waiting(before) + _cost_of_waiting(after)
        yield Shift(
            after.label, times, math.log(times[1]) - math.log(times[0]), ratio, error, waits
        )


def _cost_of_waiting(timing: Timing) -> float:
    """Return how far waiting for a CPU may have moved a median: twice the share that was lost."""
    if not timing.waited or timing.seconds * max(timing.vs_torch or 1, 1) < _SLICE:
        return 0.0  # the waits fell on a few samples, and neither median was among them
    return 2 * max(timing.waited, 0)
