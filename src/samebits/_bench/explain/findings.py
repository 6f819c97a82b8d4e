"""What `explain` finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

# A sum of the terms 0 to K − 1, as additions in place: (i, j, ...) does x[i] += x[j] + ..., and i
# is the least of them. More than two are a fused group.
Tree = tuple[tuple[int, ...], ...]
Cause = Literal["declined", "not finite", "failed"]
OUT_OF_TIME = "the time ran out first; raise --time-limit"


class NoOrder(Exception):
    """Why no order can be given."""


@dataclass(frozen=True)
class Summation:
    """An order that replayed to the kernel's own bits."""

    sentence: str
    tree: Tree


@dataclass(frozen=True)
class Recovered:
    order: str | None = None
    reason: str | None = None  # why there is none
    summations: tuple[Summation, ...] = ()  # several where rows or columns differ
    replayed: tuple[int, ...] = ()  # at these sizes


@dataclass
class Regime:
    """Sizes that share their bits. A row's bits depend on its place in a `positional` one."""

    kind: Literal["fixed", "positional", "random"]
    sizes: list[int]
    prints: dict[str, bytes] = field(default_factory=dict)  # as in a Sighting, for the largest size
    recovered: Recovered = Recovered()
    note: str | None = None


@dataclass(frozen=True)
class Sighting:
    """The outputs at one size: for each kind of call, a checksum of each row in turn."""

    prints: dict[str, bytes] = field(default_factory=dict)
    cause: Cause | None = None  # why there are none
    reason: str = ""


@dataclass(frozen=True)
class LeftOut:
    cause: Cause
    sizes: list[int]
    reason: str  # for the first that was tried


@dataclass(frozen=True)
class Brief:
    """What is known of a case before its kernel is called."""

    case: str
    machine: str
    letter: str  # for the batch size
    claimed: bool  # that no size changes the bits
    passes: list[list[int]]  # of sizes to try, the most telling first
    limit: str | None  # why the largest are not among them


@dataclass(frozen=True)
class Explanation:
    brief: Brief
    regimes: list[Regime]
    left_out: list[LeftOut]
    stopped: str | None  # why some planned sizes were not tried
    caveat: str | None

    @property
    def broken_claim(self) -> bool:
        return self.brief.claimed and len(self.regimes) > 1

    @property
    def failed(self) -> bool:
        return self.broken_claim or any(each.cause != "declined" for each in self.left_out)

    @cached_property
    def tried(self) -> list[int]:
        groups: list[Regime | LeftOut] = [*self.regimes, *self.left_out]
        return sorted(size for group in groups for size in group.sizes)


def subtree_sizes(tree: Tree) -> list[list[int]]:
    """For each addition, how many terms each of its operands holds."""
    held: dict[int, int] = {}
    sizes = []
    for slots in tree:
        sizes.append([held.pop(slot, 1) for slot in slots])
        held[slots[0]] = sum(sizes[-1])
    return sizes


def runs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    found: list[tuple[int, int]] = []
    for number in numbers:
        first = found.pop()[0] if found and found[-1][1] == number - 1 else number
        found.append((first, number))
    return found


def spans_text(spans: Sequence[tuple[int, int]], most: int = 6) -> str:
    """As in "1–4, 9, 17–64". Of many spans, only the first few and the last."""
    words = [str(first) if first == last else f"{first}–{last}" for first, last in spans]
    return ", ".join(words if len(words) <= most else [*words[: most - 2], "…", words[-1]])
