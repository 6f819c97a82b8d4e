"""Infers from a trace's values the dtype, or the number of digits, in which they were saved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.trace import Floats, Trace

MANTISSA_BITS = {"bf16": 7, "fp16": 10, "fp32": 23}

_SAMPLE, _SAMPLE_STEPS = 4096, 256  # bounds on time
# How far off its grid a value may lie, in units of that grid: at least what
# parsing in fp64 explains, and at most what few values meet by chance.
_ON_GRID, _ON_GRID_AT_MOST = 1e-6, 0.01
_SAME_GAP = 1e-5  # a few fp32 ULPs of a logprob near -16
_REAL_GAP = 10 * _SAME_GAP
_NEARLY_ALL = 0.8  # of steps


def ulp(values: Floats | float, dtype: str) -> Floats:
    smallest = 2.0**-14 if dtype == "fp16" else 2.0**-126
    exponent = np.frexp(np.maximum(np.abs(values), smallest))[1] - 1
    return np.ldexp(1.0, exponent - MANTISSA_BITS[dtype])


@dataclass(frozen=True)
class Storage:
    """Describes a format in which values were saved or printed."""

    spacing: Callable[[Floats], Floats]  # between neighbouring numbers, at each of these values
    dtype: str = ""
    digits: Finding | None = None  # how many were printed, if there is no dtype


BF16, FP16, FP32 = (Storage(partial(ulp, dtype=dtype), dtype) for dtype in MANTISSA_BITS)


def storage_of(trace: Trace) -> Storage:
    """Find the coarsest format that holds every sampled value."""
    if not len(values := _sample(trace)):
        return FP32

    def fits(storage: Storage) -> bool:
        unit = storage.spacing(values)
        most = _ON_GRID if storage.dtype else _ON_GRID_AT_MOST
        play = np.clip(ulp(values, "fp32") / unit / 2, _ON_GRID, most)
        return bool((np.abs(values / unit - (values / unit).round()) <= play).all())

    printed = [*map(_decimals, range(8)), *map(_digits, range(2, 8))]
    printed.sort(key=lambda storage: -storage.spacing(values).sum())
    return next(filter(fits, (BF16, FP16, *printed)), None) or _as_probabilities(values) or FP32


def _decimals(count: int) -> Storage:
    return Storage(lambda x: np.full_like(x, 10.0**-count), digits=Finding("decimals", count=count))


def _digits(count: int) -> Storage:
    def spacing(x: Floats) -> Floats:
        return 10 ** (np.floor(np.log10(np.maximum(np.abs(x), 1e-30))) + 1 - count)

    return Storage(spacing, digits=Finding("digits", count=count))


def _as_probabilities(values: Floats) -> Storage | None:
    """Recognise logarithms of probabilities that were printed to a few decimals."""
    for count in range(1, 7) if values.max() <= 0 else ():
        units = np.exp(values) * 10**count
        if (np.abs(units - np.maximum(units.round(), 1)) <= _ON_GRID).all():
            spacing = partial(lambda unit, x: unit / np.exp(-np.abs(x)).clip(unit), 10.0**-count)
            return Storage(spacing, digits=Finding("probability_decimals", count=count))
    return None


def grid_of(values: Floats) -> float | None:
    """Return the spacing of the 16-bit logits behind one step's values, if they show one.

    Subtracting the normaliser hides the logits' size, but their differences stay multiples of it.
    """
    gaps = np.unique(values.max() - values)[1:] if len(values) else values
    for power in range(1, -10, -1):
        if len(gaps) and np.abs(gaps - np.round(gaps / 2.0**power) * 2.0**power).max() < _SAME_GAP:
            return 2.0**power if gaps.max() > _REAL_GAP else None
    return None


def usual_grid(trace: Trace) -> float | None:
    """Return the median of `grid_of`, if nearly every step has one."""
    steps = [step for step in trace.steps() if len(step) > 1][:_SAMPLE_STEPS]
    grids = [grid_of(np.array(list(step.values()))) for step in steps]
    known = sorted(grid for grid in grids if grid)
    return known[len(known) // 2] if known and len(known) >= _NEARLY_ALL * len(grids) else None


def _sample(trace: Trace) -> Floats:
    values: list[float] = []
    for part in trace.parts():
        if part.logits and part.tokens:
            values += part.logits.read(0, 1)[0, :_SAMPLE].tolist()
        values += [value for step in part.top or () for value in step.values()]
        if len(values) >= _SAMPLE:
            break
    sample = np.array(values)
    return sample[np.isfinite(sample)]
