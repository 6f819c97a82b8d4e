"""What a check is made of: pairs of schedules that ought to agree, at rising sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from samebits._core.suites.schedule import Schedule

BAND = 7  # a step that lands in any band of 8 sizes, and leaves every tail of a tile in turn
_BANDS_UP_TO = 1024
_TUNED_UP_TO = 512


class Tier(IntEnum):
    """Why a series is tried. Every tier but the first is part of the wide sweep."""

    LISTED = auto()  # the sweep lists these sizes
    LARGE = auto()  # it lists these too, but they pass the shape's context or 64 requests
    # The budget of work never cuts these two, unless a GPU is emulated or the op says so.
    ENGINE = auto()  # calls that engines make, such as those at the sizes of their CUDA graphs
    NARROW = auto()  # many narrow rows
    # The budget cuts the rest.
    SWITCHES = auto()  # its sizes are scanned, and those where Triton launches switch are tried
    EDGES = auto()  # a few sizes that lie past every threshold
    BANDS = auto()
    PREFILLS = auto()  # their cost grows with the square of their length
    REPEATS = auto()  # sizes that were already visited in another way


@dataclass(frozen=True)
class Phase:
    """One way to call an op, such as decoding, as a schedule for each size."""

    sizes: Iterable[int]
    schedule: Callable[[int], Schedule]
    tier: Tier = Tier.LISTED
    label: str = ""  # by which `explain` tells an op's batch phases apart


@dataclass(frozen=True)
class Trial:
    """Two schedules that differ in one respect, which is therefore the cause of any difference."""

    base: Schedule
    other: Schedule
    times: int = 1  # that `other` is run

    def sharpened(self, sharp: bool) -> "Trial":
        return replace(self, base=self.base.but(sharp=sharp), other=self.other.but(sharp=sharp))


@dataclass(frozen=True)
class Series:
    """`trial` takes any size from `least` up, so that a witness can be sought between `swept`."""

    swept: Iterable[int]
    trial: Callable[[int], Trial]
    least: int = 1
    tier: Tier = Tier.LISTED
    # The same size set against the one below it, which makes a plainer witness.
    adjacent: Callable[[int], Trial] | None = None

    @property
    def sizes(self) -> list[int]:
        return sorted({size for size in self.swept if size >= self.least})


def changed(phase: Phase, least: int = 1, **changes: object) -> Series:
    """Set each of a phase's schedules against itself with these fields changed."""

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
