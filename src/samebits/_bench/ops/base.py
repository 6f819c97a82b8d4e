"""What every op provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._core.bits import Difference, difference, digest
from samebits._core.recent import Recent
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape

# An fp8 kernel takes and returns bf16, and quantises for itself: how it scales is what varies.
TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.bfloat16,
}
DRAFTS = 4  # the k of a typical verification step
# Not powers of two, which would scale without changing any rounding.
NEIGHBOUR_GAINS = {None: 1.0, "other": 1.7, "huge": 300.0, "zero": 0.0}
FP16_SAFE = 3e4  # where scaled neighbours are clamped


@dataclass(frozen=True)
class Outputs:
    keys: list[Any]  # the row or token that each row of `values` belongs to
    values: Tensor
    distinct: int = 0  # as in the schedule: a key then stands for all that equal it modulo this

    @cached_property
    def digest(self) -> str:
        return digest([self.values])


@dataclass(frozen=True)
class Call:
    run: Callable[[], Tensor]  # the kernel's work and nothing else: this is what is timed
    collect: Callable[[Tensor], Outputs]


@dataclass(frozen=True)
class Phase:
    """A typical way to use the op, at several sizes. `text` has a {} for the size."""

    text: str
    sizes: Sequence[int]
    schedule: Callable[[int], Schedule]


@dataclass(frozen=True)
class Workload:
    phase: str
    size: int
    label: str
    schedule: Schedule
    flops: int
    bytes: int  # each input read once and each output written once
    tokens: int = 0
    comparable: bool = True  # false where torch's form would have to do extra work


class Slot(NamedTuple):
    number: int
    replaced: bool
    compared: bool


def batches(schedule: Schedule) -> Iterator[list[Slot]]:
    """Which row or request sits in each place of each call."""
    replacing = (
        schedule.neighbours is not None
        or schedule.neighbour_prefix is not None
        or schedule.neighbour_tokens is not None
    )
    for first in range(0, schedule.count, schedule.batch):
        slots = []
        for place in range(schedule.batch):
            home = (place - schedule.shift) % schedule.batch
            replaced = replacing and home % 2 == 1
            slots.append(
                Slot(first + home, replaced, first + home < schedule.count and not replaced)
            )
        yield slots


def select(keys: Sequence[Any | None], values: Tensor) -> Outputs:
    """A copy of the rows whose key is not None. A kernel may reuse its output buffer."""
    rows = [row for row, key in enumerate(keys) if key is not None]
    return Outputs([keys[row] for row in rows], rows_of(values.flatten(1), rows))


def rows_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    """A contiguous copy, several times faster than by indexing."""
    return x.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device)).contiguous()


class Op(ABC):
    name: ClassVar[str]
    unit: ClassVar[str]  # of throughput
    operands: ClassVar[tuple[str, ...]] = ()  # those whose layout can vary
    # For a caller who names no shape: further shapes, each with the most tokens to put in a call.
    added_shapes: ClassVar[tuple[tuple[str, int], ...]] = ()

    def __init__(self, shape: Shape, dtype: str, device: torch.device) -> None:
        self.shape, self.dtype_name, self.device = shape, dtype, device
        self.dtype = TORCH_DTYPES[dtype]

    @property
    def sharp(self) -> bool:
        """Whether it has a second kind of order-sensitive input."""
        return False

    @property
    def smallest(self) -> int:
        """The batch that larger ones are set against."""
        return 1

    def fitted(self, sweep: Sweep) -> Sweep:
        return sweep

    def layouts(self) -> dict[str, int]:
        """The operands whose layout can vary, each with the number of its axes that can move."""
        return {operand: 1 if operand == "weight" else 2 for operand in self.operands}

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        return difference(a, b)

    def part_at(self, column: int) -> tuple[str | None, int]:
        """Which of several outputs a column of `Outputs` is in, and its place there."""
        return None, column

    @cached_property
    def references(self) -> Recent[tuple[Tensor, float]]:
        """What the judges of accuracy have worked out, for the next kernel at this shape."""
        return Recent(2**28)

    def place(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).to(self.device)

    def explicit(self, schedule: Schedule) -> Schedule:
        """With what it leaves to this machine filled in, so that it means the same on another."""
        return schedule

    def untried(self, check: str) -> str | None:
        """What the check has to leave out here, and why."""
        return None

    def on_any_rank(self, flag: bool) -> bool:
        """Ranks that are timed together must decide together. This also brings them into step."""
        return flag

    @abstractmethod
    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        """The schedule's kernel calls. Each must be run before the next is asked for."""

    @abstractmethod
    def reference(self, keys: Sequence[Any], precision: str) -> Tensor:
        """The realistic inputs' outputs by plain torch, in fp64 or at a kernel's precision."""

    @abstractmethod
    def sample(self, inputs: Inputs) -> list[Tensor]:
        """A fixed part of the inputs, which identifies them all."""

    @abstractmethod
    def compared(self, batch: int) -> int:
        """How many rows or requests to compare when `batch` share a call."""

    @abstractmethod
    def phases(self, sweep: Sweep) -> list[Phase]: ...

    @abstractmethod
    def wide_phases(self, sweep: Sweep) -> list[Phase]:
        """Those that the wide sweep adds."""

    @abstractmethod
    def extents(self, schedule: Schedule) -> dict[str, int]:
        """The schedule's sizes, by what they count."""

    @abstractmethod
    def demands(self, schedule: Schedule) -> tuple[int, int]:
        """Roughly: the schedule's work in operations, and the bytes that it takes to run."""

    @abstractmethod
    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]: ...

    @abstractmethod
    def memory(self, sweep: Sweep) -> int:
        """An estimate of the most bytes that measuring takes, leaving out the kernel's own."""
