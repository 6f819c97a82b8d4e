"""What a check is made of: pairs of schedules that ought to agree, at rising sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

from samebits._core.suites.schedule import Schedule


class Round(IntEnum):
    """The kinds of series. All but the first are the wide sweep, which may run out of time."""

    BASIC = 0
    EDGES = 1  # a few sizes that lie past every threshold
    BANDS = 2
    PREFILLS = 3  # whose cost grows with the square of their length
    REPEATS = 4  # sizes that were already visited in another way


@dataclass(frozen=True)
class Trial:
    change: str  # completes "row 0 changes ..."
    base: Schedule
    other: Schedule
    times: int = 1

    def sharpened(self, sharp: bool) -> "Trial":
        return replace(self, base=self.base.but(sharp=sharp), other=self.other.but(sharp=sharp))


@dataclass(frozen=True)
class Series:
    """`trial` takes any size from `least` up, so that a witness can be sought between `swept`."""

    swept: Iterable[int]
    trial: Callable[[int], Trial]
    least: int = 1
    # The same size set against the one below it, which makes a plainer witness.
    adjacent: Callable[[int], Trial] | None = None
    round: Round = Round.BASIC

    @property
    def sizes(self) -> list[int]:
        return sorted({size for size in self.swept if size >= self.least})
