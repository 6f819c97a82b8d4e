"""What every op provides. The checks and the harness know an op only by these methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import inf, nan, prod
from typing import Any, ClassVar, NamedTuple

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

# An fp8 kernel takes and returns bf16, and quantises for itself: how it scales is what varies.
TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.bfloat16,
}
DRAFTS = 4  # the k of a typical verification step
# Not powers of two, which would scale without changing any rounding.
_NEIGHBOUR_GAINS = {"other": 1.7, "huge": 300.0, "zero": 0.0, "nan": nan}
_FP16_SAFE = 3e4


@dataclass(frozen=True)
class Outputs:
    keys: list[Any]  # the row or token that each row of `values` belongs to
    values: Tensor
    distinct: int = 0  # as in the schedule: a key then stands for all that equal it modulo this
    # Under emulation, the Triton kernels that ran, each with a binary in which ptxas may fuse.
    fusable: frozenset[tuple[str, Hashable]] = frozenset()
    state: "Outputs | None" = None  # each request's last, in an op that carries one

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
    """The right values of one output for some rows, and the error that plain torch makes there."""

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
    """What a check runs on: the case's own op, a further shape, or a part of the decoder."""

    op: "Op"
    kernel: Kernel
    sweep: Sweep
    name: str | None = None  # its key in a record, unless it is the case's own op
    tiers: Collection[Tier] = tuple(Tier)
    added: bool = False  # only the wide sweep has it, so a kernel may decline all of it
    skips: Collection[str] = ()  # checks
    # For a check that its op lacks, the batch sizes which that check means for it.
    batches: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exactness: torch.dtype | None = None  # it need be no more exact than this dtype


class Slot(NamedTuple):
    number: int
    replaced: bool
    compared: bool


def batches(schedule: Schedule) -> Iterator[list[Slot]]:
    """Yield, for each call, the row or request that sits in each place."""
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


def as_neighbour(x: Tensor, kind: str | None) -> Tensor:
    """Return the values that take the place of `x` in a neighbour of this kind."""
    if kind == "inf":
        return torch.full_like(x, inf).copysign_(x)
    if kind not in _NEIGHBOUR_GAINS:
        return x
    return (x * _NEIGHBOUR_GAINS[kind]).clamp_(-_FP16_SAFE, _FP16_SAFE)


def grammar_mask(x: Tensor) -> Tensor:
    """Return what a grammar rules out of each row in turn: half, all but one entry, or all."""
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
    """Return the same bits as real numbers."""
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
    rows = [row for row, key in enumerate(keys) if key is not None]
    return Outputs([keys[row] for row in rows], rows_of(values.flatten(1), rows))


def rows_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a contiguous copy of these rows, several times faster than indexing does."""
    return x.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device)).contiguous()


@lru_cache(maxsize=1)
def shared_op(kind: type["Op"], shape: Shape, dtype: str, device: torch.device) -> "Op":
    """Consecutive cases at one shape get the same op, and so draw its inputs once."""
    return kind(shape, dtype, device)


class Op(ABC):
    name: ClassVar[str]
    unit: ClassVar[str]  # of throughput
    operands: ClassVar[tuple[str, ...]] = ()  # the matrices whose layout can vary
    # For a caller who names no shape: further shapes, each with the most tokens to put in a call.
    added_shapes: ClassVar[tuple[tuple[str, int | None], ...]] = ()
    tiers: ClassVar[tuple[Tier, ...]] = tuple(Tier)  # those that it is fast enough for
    unbudgeted: ClassVar[Tier] = Tier.NARROW  # the last tier that no budget of work cuts
    batch_letter: ClassVar[str] = "M"
    most_distinct: ClassVar[int | None] = None  # rows or requests in a call, if it has a limit
    on_ranks: ClassVar[bool] = False  # its calls are made by a team of processes
    # Turns outputs into fp64 logits, in an op whose own drift can be measured.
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
        """Say what this machine lacks for the op."""
        return None

    def fitted(self, sweep: Sweep) -> Sweep:
        return sweep

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        """Yield what the checks run on besides this op."""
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
        """Return a kernel's first calls in every case, which no sweep changes."""

    @abstractmethod
    def phases(self, sweep: Sweep) -> list[Phase]:
        """Return typical calls, for the checks that repeat a call under other conditions."""

    @abstractmethod
    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls whose size is their batch, for the check `batch`."""

    @abstractmethod
    def crowd_phases(self, sweep: Sweep) -> list[Phase]:
        """Return the same at fewer sizes, for `position` and `neighbours`."""

    @abstractmethod
    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Return a schedule, and unusual first calls that ought not to change its bits."""

    def padded_phases(self, sweep: Sweep) -> list[Phase]:
        """Return calls whose size is their number of masked entries."""
        return []

    def other_neighbours(self, sweep: Sweep) -> list[Series]:
        """Return the changes of a neighbour that are not only of its values."""
        return []

    def layouts(self) -> list[str]:
        return [layout for operand in self.operands for layout in layouts_of(operand, 2)]

    def can_build(self, schedule: Schedule) -> bool:
        """Whether the op has inputs for the schedule. Trials without any are not planned."""
        return True

    def explicit(self, schedule: Schedule) -> Schedule:
        """Fill in what the schedule leaves to this machine, so that another can replay it."""
        return schedule

    @property
    def smallest(self) -> int:
        """The batch that larger ones are set against."""
        return 1

    # Inputs, calls and outputs.

    @property
    def sharp(self) -> bool:
        """Whether it has a second kind of order-sensitive input."""
        return False

    def place(self, x: Tensor) -> Tensor:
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
        """Return a fixed part of the inputs, which identifies them all."""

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
        """Return what a check's verdict leaves out, or with None, what every verdict does."""
        return []

    def findings(self, caller: Caller, sweep: Sweep) -> dict[str, Any]:
        """Measure any fields of the record that only this op has."""
        return {}

    # Sizes and costs.

    @abstractmethod
    def extents(self, schedule: Schedule) -> dict[str, int]:
        """Return the schedule's sizes, by what they count."""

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
        """Ranks that are timed together must decide together. This also brings them into step."""
        return flag
