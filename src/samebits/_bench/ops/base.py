"""The interface of an op, through which the checks and the harness use it, and its helpers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import inf, nan, prod
from typing import Any, ClassVar

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.example import is_real
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.layouts import layouts_of
from samebits._bench.ops.series import Phase, Series, Tier
from samebits._core.bits import Difference, difference, digest
from samebits._core.records.cause import Cause
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape, resolve_shape, shape_text

# An fp8 kernel takes and returns bf16 and quantises for itself, since its scales are under test.
TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.bfloat16,
}
DRAFTS = 4  # draft tokens in a typical verification step
# A power of two would scale a neighbour without changing how anything rounds.
_NEIGHBOUR_GAINS = {"other": 1.7, "huge": 300.0, "zero": 0.0, "nan": nan}
_FP16_SAFE = 3e4


@dataclass(frozen=True)
class Outputs:
    """The rows that a schedule computed, each with the row number or token that it belongs to."""

    keys: list[Any]  # one for each row of `values`
    values: Tensor
    distinct: int = 0  # if not 0, keys that are equal modulo this had the same inputs
    # Under emulation: the name and binary of each launch in which ptxas may fuse a mul and an add.
    fusable: frozenset[tuple[str, Hashable]] = frozenset()
    state: "Outputs | None" = None  # each request's last state, if the op carries one

    @property
    def parts(self) -> list["Outputs"]:
        return [self, self.state] if self.state else [self]

    @cached_property
    def digest(self) -> str:
        return digest([part.values for part in self.parts])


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


def as_neighbour(x: Tensor, kind: str | None) -> Tensor:
    """Return the values that take the place of `x` in a neighbour of this kind."""
    if kind == "inf":
        return torch.full_like(x, inf).copysign_(x)
    if kind not in _NEIGHBOUR_GAINS:
        return x
    return (x * _NEIGHBOUR_GAINS[kind]).clamp_(-_FP16_SAFE, _FP16_SAFE)


def grammar_mask(x: Tensor) -> Tensor:
    """Return a mask that rules out half of one row, all but one entry of the next, then all."""
    entries = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:])
    masks = torch.stack([entries % 6 < 3, entries > 0, entries >= 0])
    return masks[torch.arange(len(x), device=x.device) % 3]


def make_neighbours(x: Tensor, kind: str | None, places: Sequence[int]) -> Tensor:
    """Turn the rows at `places` into neighbours of this kind, in place, if their dtype allows."""
    is_mask = x.dtype == torch.bool
    if not (kind and places and (is_real(x) or (is_mask and kind == "masked"))):
        return x
    places = list(places)
    old = x[places].roll(1, -1) if x.ndim > 1 else x[places]
    if kind != "masked":
        x[places] = as_neighbour(old, kind).where(old.isfinite(), old)  # a mask stays a mask
    elif is_mask:  # True may mean either seen or hidden, so entries change in both directions
        x[places] = old ^ grammar_mask(old)
    else:
        x[places] = old.masked_fill(grammar_mask(old), -torch.inf)
    return x


def as_numbers(x: Tensor) -> Tensor:
    """View a quantised or complex tensor as plain integers or floats."""
    if x.is_quantized:
        return x.int_repr()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def as_columns(x: Tensor) -> Tensor:
    """Flatten each row. A 64-bit integer takes two columns, since no float holds all of it."""
    x = as_numbers(x.detach())
    x = x.reshape(len(x), prod(x.shape[1:]))
    if x.element_size() == 8 and not x.is_floating_point():
        return x.contiguous().view(-1).view(torch.int32).view(len(x), 2 * x.shape[1])
    return x


def as_matrix(tensors: Sequence[Tensor]) -> Tensor:
    """Put the tensors' rows side by side, in a floating-point dtype that holds every value."""
    columns = [as_columns(x) for x in tensors]
    dtype, *others = dtypes = {x.dtype for x in columns}
    if others or not is_real(columns[0]):
        narrow = all(dtype.itemsize < 4 or dtype == torch.float32 for dtype in dtypes)
        dtype = torch.float32 if narrow else torch.float64
    columns = [x.to(tensors[0].device, dtype) for x in columns]
    return torch.cat(columns, 1) if columns[1:] else columns[0]


def select(keys: Sequence[Any | None], values: Tensor) -> Outputs:
    """Copy the rows whose key is not None, since a kernel may reuse its output buffer."""
    if None not in keys:
        return Outputs(list(keys), values.flatten(1).clone(memory_format=torch.contiguous_format))
    rows = [row for row, key in enumerate(keys) if key is not None]
    return Outputs([keys[row] for row in rows], rows_of(values.flatten(1), rows))


def rows_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a contiguous copy of these rows, several times faster than indexing does."""
    return x.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device)).contiguous()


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
    on_ranks: ClassVar[bool] = False  # whether a team of processes makes its calls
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
            op = type(self)(resolve_shape(self.name, spec), self.dtype_name, self.device)
            tokens = min(filter(None, (most, sweep.wide_batch)), default=None)
            context = min(filter(None, (most, sweep.wide_context)), default=None)
            limits = sweep.but(wide=True, wide_batch=tokens, wide_context=context)
            yield Target(op, kernel, limits, op.id, tiers, added=True, skips=("process",))

    @property
    def id(self) -> str:
        return f"{self.name}/{shape_text(self.name, self.shape)}"

    # The schedules from which checks make their trials.

    @abstractmethod
    def signature(self) -> list[Schedule]:
        """Return the kernel's first calls. No sweep changes them, so their digest is comparable."""

    @abstractmethod
    def phases(self, sweep: Sweep) -> list[Phase]:
        """Return typical calls, for the checks that repeat a call under other conditions."""

    @abstractmethod
    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls whose size is their batch, for the check `batch`."""

    @abstractmethod
    def crowd_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls like `batch_phases` at fewer sizes, for `position` and `neighbours`."""

    @abstractmethod
    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Return a schedule, and unusual first calls that must not change its bits."""

    def padded_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls whose size is their number of masked entries."""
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
