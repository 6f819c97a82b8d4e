"""The op whose inputs and outputs are whatever a user's example makes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller, call
from samebits._bench.adapters.example import (
    AnyFunction,
    Example,
    builder_options,
    built,
    is_real,
    tensors_at,
)
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import (
    TORCH_DTYPES,
    Call,
    Expected,
    Op,
    Outputs,
    Target,
    Workload,
    as_numbers,
    batches,
    rows_of,
    select,
)
from samebits._bench.ops.function.arguments import Arguments, has_bits, is_dense, watch
from samebits._bench.ops.function.reference import expected_of
from samebits._bench.ops.function.survey import THE_FUNCTION, Survey, survey, variant_name
from samebits._bench.ops.function.widening import widened
from samebits._bench.ops.layouts import layouts_of
from samebits._bench.ops.rows import BYTE_WORK, CALL_WORK, ROW_WORK, BatchOp
from samebits._core.bits import Difference
from samebits._core.declare import declaration_of
from samebits._core.errors import Unsupported, UsageError
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import WIDENED
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape
from samebits._core.text import listing

# A change of order moves about one 16-bit output in 10,000, and in a norm one in 65,000.
_ELEMENTS, _MOST_ROWS, _MOST_BYTES = 2**18, 1023, 2**24
_FEW_ROWS = 8
_CALL_BYTES = 2**28  # of rows, in a call that nobody asked for by its size
_MOST_WEIGHTS = 2**24  # that a row is taken to be multiplied by; more may be a table or a cache


class FunctionOp(BatchOp):
    name = "function"
    unit = "GB/s"

    def __init__(
        self,
        function: AnyFunction,
        example: Example,
        shape: Shape,
        dtype: str,
        device: torch.device,
    ) -> None:
        super().__init__(shape, "fp32", device)
        self.function, self.example, self.dtype_name = function, example, dtype
        self.dtype = next(iter(example.floats), torch.float32)
        self._not_widened: str | None = None  # why it is tried only in 16 bits
        self._expected: list[Expected] = []

    @classmethod
    def for_case(cls, case: Case, kernel: Kernel, device: torch.device) -> tuple[Op, Kernel]:
        kernel = kernel if kernel.example else _with_example(kernel, case, device)
        assert kernel.function and kernel.example
        return cls(kernel.function, kernel.example, case.shape, case.dtype, device), kernel

    @classmethod
    def preview(cls, case: Case, kernel: Kernel, device: torch.device) -> None:
        if kernel.function and not kernel.example:
            builder_options(kernel.function, kernel.name, case.shape.sizes)

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.example)

    @cached_property
    def survey(self) -> Survey:
        """The function's first calls are made here."""
        return survey(self.function, self.arguments)

    def fitted(self, sweep: Sweep) -> Sweep:
        """A row may cost any amount, so large calls are left to the wide sweep and its budget."""
        if sweep.is_wide and (sweep.batch, sweep.sizes) == (Sweep().batch, Sweep().sizes):
            top = max(2, min(65, _CALL_BYTES // self._row_bytes))
            sizes = tuple(size for size in (1, 2, 3, 8, 17, 64) if size <= top)
            sweep = sweep.but(batch=tuple(range(1, top + 1)), sizes=sizes, wide=True)
        rows = (self.example.rows,)
        batch, sizes = sweep.batch + rows, sweep.sizes + rows
        return sweep.but(batch=batch, sizes=sizes, wide=sweep.is_wide, realistic="fewer")

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        try:
            wide = widened(self.function, self.example, self.survey, sweep.widen_args)
        except Unsupported as refusal:
            self._not_widened = str(refusal)
            return
        if wide:
            function, example = wide
            op = type(self)(function, example, self.shape, self.dtype_name + WIDENED, self.device)
            op.lenient = True
            yield Target(op, replace(kernel, function=function, example=example), sweep, WIDENED)

    @property
    def smallest(self) -> int:
        return self.survey.smallest

    @property
    def widths(self) -> tuple[int, int]:
        return self.example.width, self.survey.results.width

    def signature(self) -> list[Schedule]:
        return [Schedule(count=self.example.rows, batch=self.example.rows)]

    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Its usual first call is its example, which may be large."""
        _, firsts = super().histories(sweep)
        return self.repeating(max(2, self.smallest)), [*firsts, Schedule(batch=self.smallest)]

    def layouts(self) -> list[str]:
        layouts = []
        for place in range(len(self.example.args)):
            axes = [x.ndim for x in self.example.tensors([place]) if is_dense(x)]
            layouts += layouts_of(f"arg{place}", min(max(axes, default=0), 2))
        return layouts

    def can_build(self, schedule: Schedule) -> bool:
        example, batched = self.example, self.example.tensors(self.example.batched)
        if not schedule.neighbours:
            return True
        if self.survey.addresses and schedule.batch > example.rows:
            return False  # two unequal rows would write to one place
        swaps = schedule.neighbours == "other" and self.survey.varies and example.rows > 1
        masks = schedule.neighbours == "masked" and any(x.dtype == torch.bool for x in batched)
        return swaps or masks or any(map(is_real, batched))

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        example = self.example
        if self.survey.addresses and schedule.batch > example.rows and not self.survey.repeats:
            raise Unsupported(
                f"past the example's {example.rows} rows, two rows would write to one place of a "
                "shared argument; give a larger example"
            )
        function, who = self._function(caller, schedule.variant)
        run = partial(call, who, self.device if caller.guarded else None, function)
        shared = self.arguments.shared(schedule.layout)
        read = [place for place in range(len(shared)) if place not in example.mutates]
        if schedule.layout is None:
            weights = [place for place in read if place not in example.batched]
            caller.protect(*filter(is_dense, tensors_at(shared, weights)))
        distinct = schedule.distinct or schedule.filled
        # A neighbour becomes another row altogether, so that its integers change too.
        step = 0 if self.survey.addresses else 1
        for slots in batches(schedule):
            replaced = [place for place, slot in enumerate(slots) if slot.replaced]
            args = self.arguments.for_call(
                shared,
                [slot.number % distinct + step * slot.replaced for slot in slots],
                varied=self.survey.varies and inputs != "realistic",
                neighbours=(schedule.neighbours, replaced),
                layout=schedule.layout,
            )
            keys = [slot.number if slot.compared else None for slot in slots]
            if schedule.graph:
                repeatable = partial(self._repeatable, run, who, args, schedule.batch)
                yield Call(repeatable, partial(select, keys))
            else:
                check = watch(args, read if caller.guarded else (), example.batched, who)
                yield Call(partial(run, *args), partial(self._collect, keys, who, args, check))

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        """Its rows may be indices, so they are real ones: the start of a batch that is kept."""
        rows, arguments = 2 ** schedule.batch.bit_length(), self.arguments
        args = caller.remember(rows, lambda: arguments.for_call(arguments.shared(), range(rows)))
        function, who = self._function(caller, schedule.variant)
        call(who, None, function, *arguments.first_rows(args, schedule.batch))

    def _function(self, caller: Caller, variant: int) -> tuple[Any, str]:
        if not variant:
            return caller.kernel.function, THE_FUNCTION
        if variant > len(self.example.variants):
            raise UsageError(f"the example has no variant {variant}")
        name = list(self.example.variants)[variant - 1]
        return self.example.variants[name], variant_name(name)

    def _repeatable(self, run: AnyFunction, who: str, args: list[Any], rows: int) -> Tensor:
        """A graph runs several times, and each run must begin with the arguments unwritten."""
        args = self.arguments.copy_of(args)
        return self.survey.results.matrix(run(*args), args, rows, who).clone()

    def _collect(
        self, keys: list[int | None], who: str, args: list[Any], check: Any, out: Any
    ) -> Outputs:
        check()
        return select(keys, self.survey.results.matrix(out, args, len(keys), who))

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [as_numbers(x.detach()) for x in self.example.tensors() if has_bits(x)]

    def has_reference(self, schedule: Schedule) -> bool:
        return self.example.reference is not None and not schedule.variant

    def expected(self, keys: Sequence[int], precision: str) -> list[Expected]:
        """Realistic rows repeat the example's, so the reference is only ever given the example."""
        self._expected = self._expected or expected_of(self.example, self.survey.results, precision)
        rows = [key % self.example.rows for key in keys]
        return [replace(output, exact=rows_of(output.exact, rows)) for output in self._expected]

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        return self.survey.results.difference(a, b)

    def describe(self, key: int, column: int, schedule: Schedule) -> dict[str, Any]:
        output, column = self.survey.results.part_at(column)
        variant = [None, *self.example.variants][schedule.variant]
        return {"row": key, "column": column, "output": output, "variant": variant}

    def caveats(self, check: str | None) -> list[Cause]:
        example, survey = self.example, self.survey
        parts = [part for part in survey.results.parts if part.width]
        if check:  # the other outputs must not vouch for one that shows nothing
            broken = [p.name for p in parts if not survey.on_example[:, p.columns].isfinite().any()]
            return [Cause(kind=Kind.OUTPUT_NOT_FINITE, detail=listing(broken))] if broken else []
        pools = [f"argument {place}" for place in example.mutates if place not in example.batched]
        judged = [output.output for output in self._expected]
        unjudged = [part.name for part in parts if judged and part.name not in judged]
        causes = [
            self._not_widened and Cause(kind=Kind.NOT_WIDENED, detail=self._not_widened),
            survey.smallest > 1 and Cause(kind=Kind.SMALLEST_BATCH, amount=survey.smallest),
            not survey.varies and Cause(kind=Kind.OWN_ROWS_ONLY),
            pools and Cause(kind=Kind.NOT_COMPARED, detail=listing(pools)),
            survey.all_zero and Cause(kind=Kind.ALL_ZERO),
            unjudged and Cause(kind=Kind.NOT_JUDGED, detail=listing(unjudged)),
        ]
        return [cause for cause in causes if isinstance(cause, Cause)]

    @cached_property
    def _row_bytes(self) -> int:
        example, results = self.example, self.survey.results
        taken = sum(x.nbytes for x in example.tensors(example.batched)) // example.rows
        return taken + sum(part.width * part.stored.itemsize for part in results.parts)

    @cached_property
    def _shared_bytes(self) -> int:
        shared = [at for at in range(len(self.example.args)) if at not in self.example.batched]
        return sum(x.nbytes for x in self.example.tensors(shared) if has_bits(x))

    @property
    def _rounds(self) -> bool:
        """Whether an output is so coarse that it can hide a change of order."""
        return any(part.stored.itemsize < 4 for part in self.survey.results.parts)

    @cached_property
    def _distinct(self) -> int:
        """How many different rows it takes to show a change of order."""
        if not self.survey.varies:
            return self.example.rows
        wanted = _ELEMENTS // self.survey.results.width if self._rounds else 31
        return max(_FEW_ROWS, min(wanted, _MOST_ROWS, _MOST_BYTES // self._row_bytes)) | 1

    def compared(self, batch: int) -> int:
        wanted = min(self._distinct, _FEW_ROWS * batch) if self._rounds else _FEW_ROWS
        return max(batch, wanted)

    def repeating(self, rows: int) -> Schedule:
        return Schedule(count=max(rows, self._distinct), batch=rows, distinct=self._distinct)

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        most = max(self.example.rows, 4 * _CALL_BYTES // self._row_bytes)
        return [workload for workload in super().workloads(sweep, serving) if workload.size <= most]

    def cost(self, rows: int) -> tuple[int, int]:
        return 0, rows * self._row_bytes + self._shared_bytes

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        # Its work is unknown, so it is taken to be a matmul with the arguments that rows share.
        row = ROW_WORK + 4 * BYTE_WORK * self._row_bytes + min(self._shared_bytes, _MOST_WEIGHTS)
        calls = schedule.filled // schedule.batch
        return calls * CALL_WORK + schedule.filled * row, 6 * schedule.filled * self._row_bytes

    def memory(self, sweep: Sweep) -> int:
        rows = max(*sweep.batch, *sweep.sizes, self._distinct)
        return 6 * rows * self._row_bytes + 3 * self._shared_bytes


def _with_example(builder: Kernel, case: Case, device: torch.device) -> Kernel:
    """Call a suite's builder, and return the function that it gives as the kernel."""
    assert builder.function is not None
    offered = {"dtype": TORCH_DTYPES[case.dtype], "device": device}
    taken = builder_options(builder.function, builder.name, case.shape.sizes)
    options = {name: offered[name] for name in taken} | case.shape.sizes
    function, example = built(builder.function, options, device)
    if "dtype" not in taken and example.dtype in FLOATS and example.dtype != case.dtype:
        raise Unsupported(f"its example is in {example.dtype}, and its builder takes no dtype")
    if example.device.type != device.type:
        raise Unsupported(f"its example is on {example.device.type}, not on {device.type}")
    declared = declaration_of(function)
    claims = [name for name in checks_of(case.op) if name in builder.claims + declared.claims]
    precision = builder.precision or declared.precision
    return replace(
        builder, function=function, example=example, claims=tuple(claims), precision=precision
    )
