"""What a check is made of: pairs of schedules that ought to agree, at rising sizes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from samebits._suites.schedule import Schedule


@dataclass(frozen=True)
class Trial:
    change: str  # completes "row 0 changes ..."
    base: Schedule
    other: Schedule
    times: int = 1


@dataclass(frozen=True)
class Series:
    """`trial` takes any size from `least` up, so that a witness can be sought between `swept`."""

    swept: Iterable[int]
    trial: Callable[[int], Trial]
    least: int = 1
    # The same size set against the one below it, which makes a plainer witness.
    adjacent: Callable[[int], Trial] | None = None

    @property
    def sizes(self) -> list[int]:
        return sorted({size for size in self.swept if size >= self.least})
