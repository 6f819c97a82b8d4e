"""Trials, which are pairs of schedules that must agree, and series of them at rising sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from samebits._core.suites.schedule import Schedule

BAND = 7  # a step that lands in any band of 8 sizes, and leaves every tail of a tile in turn
_BANDS_UP_TO = 1024
_TUNED_UP_TO = 512


class Tier(IntEnum):
    """A tier says why a series is tried. Every tier but the first belongs to the wide sweep."""

    # The budget of work never cuts these three.
    LISTED = auto()  # the sweep lists these sizes
    LARGE = auto()  # it lists these too, but they pass the shape's context or 64 requests
    SWITCHES = auto()  # its sizes are scanned, and those where a Triton launcher switches are tried
    # It cuts these two only on an emulated GPU, where the scan stands in for them.
    ENGINE = auto()  # calls that engines make, such as those at the sizes of their CUDA graphs
    NARROW = auto()  # many narrow rows
    # It cuts the rest.
    EDGES = auto()  # a few sizes that lie past every threshold
    BANDS = auto()
    PREFILLS = auto()  # their cost grows with the square of their length
    REPEATS = auto()  # sizes that were already visited in another way


@dataclass(frozen=True)
class Phase:
    """A phase is one way to call an op, such as decoding. It has a schedule for each size."""

    sizes: Iterable[int]
    schedule: Callable[[int], Schedule]
    tier: Tier = Tier.LISTED
    label: str = ""  # names a batch phase in the output of `explain`

    def but(self, **changes: object) -> "Phase":
        """Return the phase with these fields changed in every schedule."""
        return replace(self, schedule=lambda size: self.schedule(size).but(**changes))


@dataclass(frozen=True)
class Trial:
    """A trial's two schedules differ in one respect, which is the cause if their bits differ."""

    base: Schedule
    other: Schedule
    times: int = 1  # how often `other` is run

    def sharpened(self, sharp: bool) -> "Trial":
        return replace(self, base=self.base.but(sharp=sharp), other=self.other.but(sharp=sharp))


@dataclass(frozen=True)
class Series:
    """A series has a trial for each size from `least` up, and the sweep runs those in `swept`.

    The sizes in between serve to narrow down a witness.
    """

    swept: Iterable[int]
    trial: Callable[[int], Trial]
    least: int = 1
    tier: Tier = Tier.LISTED
    # Compares a size with the one just below it, which makes a plainer witness.
    adjacent: Callable[[int], Trial] | None = None

    @property
    def sizes(self) -> list[int]:
        return sorted({size for size in self.swept if size >= self.least})


def changed(phase: Phase, least: int = 1, **changes: object) -> Series:
    """Return a series that compares each of the phase's schedules with a changed copy."""

    def trial(size: int) -> Trial:
        base = phase.schedule(size)
        return Trial(base, base.but(**changes))

    return Series(phase.sizes, trial, least, phase.tier)


def listed(phases: Iterable[Phase]) -> list[Phase]:
    return [phase for phase in phases if phase.tier == Tier.LISTED]


def bands(high: int) -> range:
    return range(2, min(high, _BANDS_UP_TO + BAND) + 1, BAND)


def scanned_sizes(high: int, step: int) -> list[int]:
    """Return the sizes among which to seek switches: all the small ones, and then every `step`."""
    return [*range(1, min(high, _BANDS_UP_TO + 1) + 1), *range(_BANDS_UP_TO, high, step), high]


def tuned_sizes(high: int = _TUNED_UP_TO) -> range:
    """Return the sizes that engines capture graphs for, and so look up in tuning tables."""
    return range(8, min(high, _TUNED_UP_TO) + 1, 8)
