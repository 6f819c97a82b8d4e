"""The base class of a user's function, whether its arguments hold rows or tokens."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller, call
from samebits._bench.adapters.example import AnyFunction, Example, tensors_at
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import Expected, Op, Target
from samebits._bench.ops.function.arguments import Arguments, watch_arguments
from samebits._bench.ops.function.precision import expected_of, widened
from samebits._bench.ops.function.results import THE_FUNCTION, Survey, survey, variant_name
from samebits._bench.ops.outputs import rows_of
from samebits._bench.ops.stateful import Step
from samebits._bench.ops.variations import layouts_of
from samebits._core.bits import Difference, as_numbers, has_bits, is_dense, is_real
from samebits._core.errors import Unsupported, UsageError
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import WIDENED
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.text import listing

CALL_BYTES = 2**28  # the most that a call's rows take, unless the caller lists its size
MOST_WEIGHTS = 2**24  # shared bytes past this are assumed to be a table or a cache, and no work


class ExampleOp(Op):
    name = "function"
    unit = "GB/s"

    def __init__(
        self, function: AnyFunction, example: Example, case: Case, device: torch.device
    ) -> None:
        super().__init__(case.shape, "fp32", device)
        self.function, self.example, self.case = function, example, case
        self.dtype_name = case.dtype
        self.dtype = next(iter(example.floats), torch.float32)
        self._not_widened: str | None = None  # why it is tried only in 16 bits
        self._expected: list[Expected] = []

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.example)

    @cached_property
    def survey(self) -> Survey:
        """The function's first calls are made when this is first read."""
        return survey(self.function, self.arguments)

    def fitted(self, sweep: Sweep) -> Sweep:
        """Add the example's batch size, and leave large calls to the wide sweep.

        A row of a user's function may cost any amount, and only the wide sweep has a budget.
        """
        if sweep.is_wide and (sweep.batch, sweep.sizes) == (Sweep().batch, Sweep().sizes):
            top = max(2, min(65, CALL_BYTES // self._row_bytes))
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
            case = replace(self.case, dtype=self.dtype_name + WIDENED)
            op = type(self)(function, example, case, self.device)
            op.lenient = True
            yield Target(op, replace(kernel, function=function, example=example), sweep, WIDENED)

    @property
    def smallest(self) -> int:
        return self.survey.smallest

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

    def _step(self, caller: Caller, schedule: Schedule, args: list[Any]) -> Step:
        """Return a call of the function on `args`, and how to read its rows and next state."""
        example, (function, who) = self.example, self._function(caller, schedule.variant)
        run = partial(call, who, self.device if caller.guarded else None, function)
        read = [place for place in range(len(args)) if place not in example.written]
        if schedule.layout is None:
            weights = [place for place in read if place not in example.batched]
            caller.protect(*filter(is_dense, tensors_at(args, weights)))
        check = watch_arguments(args, read if caller.guarded else (), example.batched, who)

        def unpack(out: Any, args: list[Any] = args) -> tuple[Tensor, Any]:
            check()
            results = self.survey.results
            return results.matrix(out, args, who), results.state(out, args, who)

        def from_copies() -> tuple[Tensor, Any]:
            copies = self.arguments.copy_of(args)
            matrix, state = unpack(run(*copies), copies)
            return matrix.clone(), state

        # A call that is captured or timed runs many times, and a cache must not fill up meanwhile.
        is_cache = example.state is not None and not isinstance(args[example.state], Tensor | None)
        if schedule.graph or (is_cache and not caller.guarded):
            return from_copies, lambda unpacked: unpacked
        return partial(run, *args), unpack

    def _function(self, caller: Caller, variant: int) -> tuple[Any, str]:
        if not variant:
            return caller.kernel.function, THE_FUNCTION
        if variant > len(self.example.variants):
            raise UsageError(f"the example has no variant {variant}")
        name = list(self.example.variants)[variant - 1]
        return self.example.variants[name], variant_name(name)

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [as_numbers(x.detach()) for x in self.example.tensors() if has_bits(x)]

    def has_reference(self, schedule: Schedule) -> bool:
        return self.example.reference is not None and not schedule.variant

    def expected(self, keys: Sequence[Any], precision: str) -> list[Expected]:
        """Run the reference on the example alone, since realistic rows only repeat its rows."""
        self._expected = self._expected or expected_of(self.example, self.survey.results, precision)
        rows = [key % (self.example.rows * self.example.tokens) for key in keys]
        return [replace(output, exact=rows_of(output.exact, rows)) for output in self._expected]

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        return self.survey.results.difference(a, b)

    def describe(self, key: Any, column: int, schedule: Schedule) -> dict[str, Any]:
        output, column = self.survey.results.part_at(column)
        variant = [None, *self.example.variants][schedule.variant]
        return {"row": key, "column": column, "output": output, "variant": variant}

    def caveats(self, check: str | None) -> list[Cause]:
        example, survey = self.example, self.survey
        parts = [part for part in survey.results.parts if part.width]
        if check and survey.all_zero:
            return [Cause(kind=Kind.ALL_ZERO)]
        if check:  # the other outputs must not vouch for one that shows nothing
            broken = [p.name for p in parts if not survey.on_example[:, p.columns].isfinite().any()]
            return [Cause(kind=Kind.OUTPUT_NOT_FINITE, detail=listing(broken))] if broken else []
        pools = [f"argument {place}" for place in example.pools]
        judged = [output.output for output in self._expected]
        unjudged = [part.name for part in parts if judged and part.name not in judged]
        causes = [
            self._not_widened and Cause(kind=Kind.NOT_WIDENED, detail=self._not_widened),
            survey.smallest > 1 and Cause(kind=Kind.SMALLEST_BATCH, amount=survey.smallest),
            not survey.varies and Cause(kind=Kind.OWN_ROWS_ONLY),
            pools and Cause(kind=Kind.NOT_COMPARED, detail=listing(pools)),
            unjudged and Cause(kind=Kind.NOT_JUDGED, detail=listing(unjudged)),
        ]
        return [cause for cause in causes if isinstance(cause, Cause)]

    @cached_property
    def _shared_bytes(self) -> int:
        shared = [at for at in range(len(self.example.args)) if at not in self.example.batched]
        return sum(x.nbytes for x in self.example.tensors(shared) if has_bits(x))

    @property
    @abstractmethod
    def _row_bytes(self) -> int:
        """The bytes that a row or a request takes in a call."""
