"""The op whose inputs and outputs are whatever a user's example makes them."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.example import AnyFunction, Example, is_real, tensors_at
from samebits._bench.ops.base import Call, Outputs, Workload, batches, select
from samebits._bench.ops.function.arguments import Arguments, as_numbers, is_dense
from samebits._bench.ops.function.calling import Raised, call, has_bits, watch
from samebits._bench.ops.function.survey import THE_FUNCTION, Survey, survey, variant_name
from samebits._bench.ops.rows import BatchOp
from samebits._core import cuda
from samebits._core.bits import Difference
from samebits._core.errors import Unsupported, UsageError, describe
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape

# A change of order moves about one 16-bit output in 10,000, and in a norm one in 65,000.
_ELEMENTS, _MOST_ROWS, _MOST_BYTES = 2**18, 1023, 2**24
_FEW_ROWS = 8
_CALL_BYTES = 2**28  # of rows, in a call that nobody asked for by its size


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
        self.not_widened: str | None = None  # why it is tried only in 16 bits, once that is known

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.example)

    @cached_property
    def found(self) -> Survey:
        """The function's first calls are made here."""
        return survey(self.function, self.arguments)

    @property
    def smallest(self) -> int:
        return self.found.smallest

    @property
    def variants(self) -> list[str]:
        return list(self.example.variants)

    @property
    def rounds(self) -> bool:
        """Whether an output is so coarse that it can hide a change of order."""
        return any(part.stored.itemsize < 4 for part in self.found.results.parts)

    def fitted(self, sweep: Sweep) -> Sweep:
        """A row may cost any amount, so large calls are left to the wide sweep, which is timed."""
        if sweep.is_wide and (sweep.batch, sweep.sizes) == (Sweep().batch, Sweep().sizes):
            top = max(2, min(65, _CALL_BYTES // self._row_bytes))
            sizes = tuple(size for size in (1, 2, 3, 8, 17, 64) if size <= top)
            sweep = sweep.but(batch=tuple(range(1, top + 1)), sizes=sizes, wide=True)
        own = (self.example.rows,)
        return sweep.but(
            batch=sweep.batch + own, sizes=sweep.sizes + own, wide=sweep.is_wide, realistic="fewer"
        )

    def layouts(self) -> dict[str, int]:
        places = range(len(self.example.args))
        axes = {n: [x.ndim for x in self.example.tensors([n]) if is_dense(x)] for n in places}
        return {f"arg{place}": min(max(own), 2) for place, own in axes.items() if any(own)}

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        self._refuse_unsound(schedule)
        function, who = self._function(caller, schedule.variant)
        example, found = self.example, self.found
        shared = self.arguments.shared(schedule.layout)
        read = [place for place in range(len(shared)) if place not in example.mutates]
        if schedule.layout is None:
            weights = [place for place in read if place not in example.batched]
            caller.protect(*filter(is_dense, tensors_at(shared, weights)))
        distinct = schedule.distinct or schedule.filled
        for slots in batches(schedule):
            replaced = [place for place, slot in enumerate(slots) if slot.replaced]
            # A neighbour becomes another row altogether, so that its integers change too.
            step = 0 if found.addresses else 1
            args = self.arguments.for_call(
                shared,
                [slot.number % distinct + step * slot.replaced for slot in slots],
                varied=found.varies and inputs != "realistic",
                neighbours=(schedule.neighbours, replaced) if schedule.neighbours else None,
                layout=schedule.layout,
            )
            keys = [slot.number if slot.compared else None for slot in slots]
            if schedule.graph:
                run = partial(self._repeatable, function, who, args, schedule)
                yield Call(run, partial(select, keys))
            else:
                check = watch(args, read if caller.guarded else (), example.batched, who)
                run = partial(self._run, function, who, args, caller.guarded)
                yield Call(run, partial(self._collect, keys, who, args, check))

    def _function(self, caller: Caller, variant: int) -> tuple[Any, str]:
        if not variant:
            return caller.kernel.function, THE_FUNCTION
        if variant > len(self.variants):
            raise UsageError(f"the example has no variant {variant}")
        name = self.variants[variant - 1]
        return self.example.variants[name], variant_name(name)

    def _refuse_unsound(self, schedule: Schedule) -> None:
        example, found = self.example, self.found
        equal = found.repeats and not schedule.neighbours
        if found.addresses and schedule.batch > example.rows and not equal:
            raise Unsupported(
                f"past the example's {example.rows} rows, two rows would write to one place of a "
                "shared argument; give a larger example"
            )
        if schedule.neighbours and not any(map(is_real, example.tensors(example.batched))):
            swaps = found.varies and example.rows > 1 and schedule.neighbours == "other"
            if not swaps:
                raise Unsupported("no batched argument has floating-point values to scale")

    def _run(self, function: AnyFunction, who: str, args: list[Any], guarded: bool) -> Any:
        """It took the example, so whatever it raises at another size or layout, it declines."""
        try:
            return call(function, args, who)
        except Raised as error:
            if guarded and self.device.type == "cuda" and cuda.is_broken():
                raise
            raise Unsupported(describe(error)) from error

    def _repeatable(
        self, function: AnyFunction, who: str, args: list[Any], schedule: Schedule
    ) -> Tensor:
        """A graph runs several times, and each run must begin with the arguments unwritten."""
        args = self.arguments.copy_of(args)
        out = self._run(function, who, args, False)
        return self.found.results.matrix(out, args, schedule.batch, who).clone()

    def _collect(
        self, keys: list[int | None], who: str, args: list[Any], check: Any, out: Any
    ) -> Outputs:
        check()
        return select(keys, self.found.results.matrix(out, args, len(keys), who))

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        return self.found.results.difference(a, b)

    def part_at(self, column: int) -> tuple[str | None, int]:
        return self.found.results.part_at(column)

    def reference(self, keys: Sequence[Any], precision: str) -> Tensor:
        raise TypeError("a function is judged against the user's reference, output by output")

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [as_numbers(x.detach()) for x in self.example.tensors() if has_bits(x)]

    @cached_property
    def _row_bytes(self) -> int:
        example, results = self.example, self.found.results
        taken = sum(x.nbytes for x in example.tensors(example.batched)) // example.rows
        return taken + sum(part.width * part.stored.itemsize for part in results.parts)

    @cached_property
    def _shared_bytes(self) -> int:
        shared = [at for at in range(len(self.example.args)) if at not in self.example.batched]
        return sum(x.nbytes for x in self.example.tensors(shared) if has_bits(x))

    @cached_property
    def _distinct(self) -> int:
        """How many different rows it takes to show a change of order."""
        if not self.found.varies:
            return self.example.rows
        wanted = _ELEMENTS // self.found.results.width if self.rounds else 31
        return max(_FEW_ROWS, min(wanted, _MOST_ROWS, _MOST_BYTES // self._row_bytes)) | 1

    def compared(self, batch: int) -> int:
        wanted = min(self._distinct, _FEW_ROWS * batch) if self.rounds else _FEW_ROWS
        return max(batch, wanted)

    def repeating(self, rows: int) -> Schedule:
        return Schedule(count=max(rows, self._distinct), batch=rows, distinct=self._distinct)

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        most = max(self.example.rows, 4 * _CALL_BYTES // self._row_bytes)
        return [each for each in super().workloads(sweep, serving) if each.size <= most]

    def cost(self, rows: int) -> tuple[int, int]:
        return 0, rows * self._row_bytes + self._shared_bytes

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        # Its work is unknown. Taking it to grow with the rows alone overrates larger calls.
        calls = schedule.filled // schedule.batch
        return calls * (schedule.batch + 4), 6 * schedule.filled * self._row_bytes

    def memory(self, sweep: Sweep) -> int:
        rows = max(*sweep.batch, *sweep.sizes, self._distinct)
        return 6 * rows * self._row_bytes + 3 * self._shared_bytes
