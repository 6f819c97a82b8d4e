"""The interface of an op, through which the checks and the harness use it, and its helpers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.outputs import Outputs
from samebits._bench.ops.series import Phase, Series, Tier
from samebits._bench.ops.variations import layouts_of
from samebits._core.bits import Difference, difference
from samebits._core.records.cause import Cause
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape, ShapeSpec, resolve_shape, shape_text

# An fp8 kernel takes and returns bf16 and quantises for itself, since its scales are under test.
TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.bfloat16,
}
DRAFTS = 4  # draft tokens in a typical verification step


@dataclass(frozen=True)
class Call:
    run: Callable[[], Any]  # the kernel's work and nothing else: this is what is timed
    collect: Callable[[Any], Outputs]


@dataclass(frozen=True)
class Expected:
    """One output's right values for some rows, and the error that plain torch makes in them."""

    exact: Tensor  # in fp64
    plain_error: float
    columns: slice = field(default_factory=lambda: slice(None))
    output: str | None = None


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


@dataclass(frozen=True, eq=False)
class Target:
    """A target is what a check runs on: the case's own op, an added shape, or a decoder's part."""

    op: "Op"
    kernel: Kernel
    sweep: Sweep
    name: str | None = None  # its key in a record, unless it is the case's own op
    tiers: Collection[Tier] = tuple(Tier)
    added: bool = False  # only the wide sweep has it, so a kernel may decline all of it
    skips: Collection[str] = ()  # the checks that leave it out
    # A check that its op lacks runs as `batch`, at these sizes.
    batches: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exactness: torch.dtype | None = None  # its answers need be no more exact than this dtype


def batches(schedule: Schedule) -> Iterator[tuple[list[int], list[int], list[int | None]]]:
    """Yield each call's row or request numbers, the places of its neighbours, and its keys.

    A key is the number in that place, or None if its output is not compared.
    """
    size, count = schedule.batch, schedule.count
    changes = schedule.neighbours, schedule.neighbour_prefix, schedule.neighbour_tokens
    odd = range(1, size, 2) if changes != (None, None, None) else ()
    replaced = sorted((home + schedule.shift) % size for home in odd)
    for first in range(0, count, size):
        start = first + -schedule.shift % size
        numbers = [*range(start, first + size), *range(first, start)]
        keys = [number if number < count else None for number in numbers]
        for place in replaced:
            keys[place] = None
        yield numbers, replaced, keys


@lru_cache(maxsize=1)
def shared_op(kind: type["Op"], shape: Shape, dtype: str, device: torch.device) -> "Op":
    """Return the op. Consecutive cases at one shape share it, and so draw its inputs once."""
    return kind(shape, dtype, device)


class Op(ABC):
    name: ClassVar[str]
    unit: ClassVar[str]  # of throughput
    operands: ClassVar[tuple[str, ...]] = ()  # the matrices whose layout can vary
    # Shapes to add when the caller names none, each with the most tokens to put in a call.
    added_shapes: ClassVar[tuple[tuple[str, int | None], ...]] = ()
    tiers: ClassVar[tuple[Tier, ...]] = tuple(Tier)  # the tiers that run on the op itself
    batch_letter: ClassVar[str] = "M"
    most_distinct: ClassVar[int | None] = None  # the most distinct rows or requests in a call
    # Turns outputs into fp64 logits. Only an op that has this gets a drift of its own.
    as_logits: Callable[[Tensor], Tensor] | None = None

    def __init__(self, shape: Shape, dtype: str, device: torch.device) -> None:
        self.shape, self.dtype_name, self.device = shape, dtype, device
        self.dtype = TORCH_DTYPES[dtype]
        self.lenient = False  # whether any exception declines a call

    # Setting up a case.

    @classmethod
    def for_case(cls, case: Case, kernel: Kernel, device: torch.device) -> tuple["Op", Kernel]:
        """Return the op, whose inputs are drawn on first use, and the kernel that it will call."""
        return shared_op(cls, case.shape, case.dtype, device), kernel

    @classmethod
    def preview(cls, case: Case, kernel: Kernel, device: torch.device) -> "Op | None":
        """Return the op, if its size can be known without running any of the user's code."""
        return shared_op(cls, case.shape, case.dtype, device)

    def unavailable(self) -> str | None:
        """Say what this machine lacks for the op, if anything."""
        return None

    def fitted(self, sweep: Sweep) -> Sweep:
        """Return the sweep that this op runs when it is asked for `sweep`."""
        return sweep

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        """Yield the targets that the checks run on besides this op."""
        tiers = Tier.NARROW, Tier.EDGES, Tier.PREFILLS
        for spec, most in self.added_shapes if sweep.is_wide and sweep.wide_shapes else ():
            op = self.at_shape(spec)
            tokens = min(filter(None, (most, sweep.wide_batch)), default=None)
            context = min(filter(None, (most, sweep.wide_context)), default=None)
            limits = sweep.but(wide=True, wide_batch=tokens, wide_context=context)
            yield Target(op, kernel, limits, op.id, tiers, added=True, skips=("process",))

    def at_shape(self, spec: ShapeSpec) -> Self:
        return type(self)(resolve_shape(self.name, spec), self.dtype_name, self.device)

    @property
    def id(self) -> str:
        return f"{self.name}/{shape_text(self.name, self.shape)}"

    # The schedules from which checks make their trials.

    @abstractmethod
    def signature(self) -> list[Schedule]:
        """Return the kernel's first calls. They are fixed, so `output_digest` is comparable."""

    @abstractmethod
    def phases(self, sweep: Sweep) -> list[Phase]:
        """Return typical calls, for checks such as `rerun`, `threads` and `layout`."""

    @abstractmethod
    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls at growing batch sizes, for the check `batch`."""

    @abstractmethod
    def neighbour_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls like `batch_phases` at fewer sizes, for `position` and `neighbours`."""

    @abstractmethod
    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Return a schedule, and first calls that could make an autotuner change its bits."""

    def padded_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls with growing amounts of padding, for the check `padding`."""
        return []

    def other_neighbours(self, sweep: Sweep) -> list[Series]:
        """Return the series that change a neighbour's length or mask instead of its values."""
        return []

    def layouts(self) -> list[str]:
        return [layout for operand in self.operands for layout in layouts_of(operand, 2)]

    def can_build(self, schedule: Schedule) -> bool:
        """Return whether the op has inputs for the schedule. Other trials are not planned."""
        return True

    def explicit(self, schedule: Schedule) -> Schedule:
        """Fill in the schedule's fields that depend on this machine, so that any can replay it."""
        return schedule

    @property
    def smallest(self) -> int:
        """The smallest batch size, with which larger ones are compared."""
        return 1

    # Inputs, calls and outputs.

    @property
    def sharp(self) -> bool:
        """Whether the op has a second set of order-sensitive inputs."""
        return False

    def place(self, x: Tensor) -> Tensor:
        """Return `x` in the op's dtype and on its device."""
        return x.to(self.dtype).to(self.device)

    @abstractmethod
    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        """Yield the schedule's kernel calls. Each must be run before the next is asked for."""

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        """Make the schedule's first call on any values, to see how a Triton kernel is launched.

        This is done at thousands of sizes, so an op should save itself the cost of real inputs.
        """
        next(self.calls(caller, "realistic", schedule)).run()

    @abstractmethod
    def sample(self, inputs: Inputs) -> list[Tensor]:
        """Return a fixed part of the inputs, whose digest identifies them."""

    @abstractmethod
    def expected(self, keys: Sequence[Any], precision: str) -> list[Expected]:
        """Return each output's right values on the realistic inputs."""

    def has_reference(self, schedule: Schedule) -> bool:
        return True

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        return difference(a, b)

    def describe(self, key: Any, column: int, schedule: Schedule) -> dict[str, Any]:
        """Return the fields of a witness that say which element of `Outputs` this is."""
        return {"row": key, "column": column}

    # What else goes into the record.

    def caveats(self, check: str | None) -> list[Cause]:
        """Return the causes that limit one check's verdict, or with None, the whole record."""
        return []

    def findings(self, caller: Caller, sweep: Sweep) -> dict[str, Any]:
        """Measure any fields of the record that only this op has."""
        return {}

    # Sizes and costs.

    @abstractmethod
    def extents(self, schedule: Schedule) -> dict[str, int]:
        """Return the schedule's sizes by name, such as M, or B and context."""

    @abstractmethod
    def demands(self, schedule: Schedule) -> tuple[int, int]:
        """Estimate the schedule's work in operations, and the bytes that it takes to run."""

    @abstractmethod
    def memory(self, sweep: Sweep) -> int:
        """Estimate the most bytes that the basic sweep takes, leaving out the kernel's own."""

    @abstractmethod
    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        """Return the calls to time."""

    def on_any_rank(self, flag: bool) -> bool:
        """Return whether `flag` is set on any rank. It is also a barrier for timed ranks."""
        return flag
