"""Holds what `explain` finds, as data. `_report.explain` puts it into words."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from samebits._core.records.cause import Cause, Kind

# A sum of the terms 0 to K − 1, as additions in place: (i, j, ...) does x[i] += x[j] + ..., and i
# is the least of them. More than two are a fused group.
Tree = tuple[tuple[int, ...], ...]
RowHashes = dict[str, bytes]  # for each kind of call, a checksum of each row in turn
REFUSALS = (Kind.DECLINED, Kind.UNAVAILABLE, Kind.NOT_EMULATED)


class Why(Enum):
    """Why sizes were left untried, or why no order can be given."""

    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()
    KEEPS_DYING = auto()
    PROBES_FAILED = auto()  # with the Cause
    FP8 = auto()
    RANDOM = auto()
    FOLLOWS_VALUES = auto()
    TOO_MANY_ORDERS = auto()  # with their number among the rows, and among the columns
    HIDDEN_FROM_PROBES = auto()
    OVERFLOW = auto()
    NOTHING_LOST = auto()  # with the octaves between the probes' terms
    EXACT_SUM = auto()  # likewise
    CONTRADICTORY = auto()
    NO_REPLAY = auto()
    NO_REPLAY_ELSEWHERE = auto()  # with the size that was probed, and the other


class NoOrder(Exception):
    """No order can be given. The arguments are a `Why` and its details."""


@dataclass(frozen=True)
class Arithmetic:
    """A sum's tree, and where it rounds."""

    dtype: str  # of the operands and the result
    tree: Tree
    formats: tuple[str, ...]  # in which each addition but the last hands on its sum
    rounded: frozenset[int]  # products that are rounded to `dtype` before they are added
    alignment: int | None = None  # if it runs on a tensor core
    tf32: Literal["cut", "rounded"] | None = None  # how fp32 operands are narrowed


@dataclass(frozen=True)
class Order:
    """How some outputs of a call are added. It has replayed to the kernel's own bits."""

    arithmetic: Arithmetic
    rows: list[int] | None  # None stands for all
    columns: list[int] | None


@dataclass(frozen=True)
class Recovered:
    """A regime's orders of summation, or the obstacle to finding them."""

    orders: tuple[Order, ...] = ()  # several where rows or columns differ
    replayed: tuple[int, ...] = ()  # at these sizes
    obstacle: tuple[object, ...] = ()  # the arguments of a NoOrder


@dataclass
class Regime:
    """Sizes that share their bits. A row's bits depend on its place in a `positional` one."""

    kind: Literal["fixed", "positional", "random"]
    sizes: list[int]
    row_hashes: RowHashes = field(default_factory=dict)  # at the largest size
    recovered: Recovered = Recovered()


@dataclass(frozen=True)
class LeftOut:
    """Sizes at which the kernel gave nothing to compare."""

    cause: Cause  # for the first of these sizes that was tried
    sizes: list[int]


@dataclass(frozen=True)
class CaseInfo:
    """What is known of a case before its kernel is called."""

    case: str
    machine: str
    letter: str  # for the batch size
    claimed: bool  # that no size changes the bits
    has_order: bool  # its order of summation can be probed
    passes: list[list[int]]  # of sizes to try, the most telling first
    shortened: Why | None  # why the largest are not among them


@dataclass(frozen=True)
class Explanation:
    info: CaseInfo
    regimes: list[Regime]
    left_out: list[LeftOut]
    stopped: Why | None  # why some of the usual sizes were not tried
    caveats: tuple[Cause, ...]

    @property
    def broken_claim(self) -> bool:
        return self.info.claimed and len(self.regimes) > 1

    @property
    def failed(self) -> bool:
        return self.broken_claim or any(lost.cause.kind not in REFUSALS for lost in self.left_out)

    @property
    def beyond_emulation(self) -> bool:
        """Whether some sizes could not be emulated, or the bits are not a Triton kernel's."""
        causes = [*self.caveats, *(lost.cause for lost in self.left_out)]
        return any(cause.kind in (Kind.NOT_EMULATED, Kind.NO_LAUNCH) for cause in causes)

    @cached_property
    def tried(self) -> list[int]:
        groups: list[Regime | LeftOut] = [*self.regimes, *self.left_out]
        return sorted(size for group in groups for size in group.sizes)


def subtree_sizes(tree: Tree) -> list[list[int]]:
    """Return, for each addition, how many terms each of its operands holds."""
    held: dict[int, int] = {}
    sizes = []
    for slots in tree:
        sizes.append([held.pop(slot, 1) for slot in slots])
        held[slots[0]] = sum(sizes[-1])
    return sizes
