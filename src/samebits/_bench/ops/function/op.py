"""The op whose inputs and outputs are whatever a user's example makes them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from samebits._bench.adapters.caller import Caller, call
from samebits._bench.adapters.example import (
    builder_options,
    built,
)
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import (
    TORCH_DTYPES,
    Call,
    Op,
    Outputs,
    Workload,
    batches,
    select,
)
from samebits._bench.ops.function.base import CALL_BYTES, MOST_WEIGHTS, ExampleOp
from samebits._bench.ops.function.sequence import SequenceFunctionOp
from samebits._bench.ops.rows import BYTE_WORK, CALL_WORK, ROW_WORK, BatchOp
from samebits._core.declare import declaration_of
from samebits._core.errors import Unsupported
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import Inputs, Schedule

# A change of order moves about one 16-bit output in 10,000, and in a norm one in 65,000.
_ELEMENTS, _MOST_ROWS, _MOST_BYTES = 2**18, 1023, 2**24
_FEW_ROWS = 8


class FunctionOp(ExampleOp, BatchOp):
    @classmethod
    def for_case(cls, case: Case, kernel: Kernel, device: torch.device) -> tuple[Op, Kernel]:
        kernel = kernel if kernel.example else _with_example(kernel, case, device)
        assert kernel.function and kernel.example
        kind = SequenceFunctionOp if kernel.example.sequence else cls
        return kind(kernel.function, kernel.example, case, device), kernel

    @classmethod
    def preview(cls, case: Case, kernel: Kernel, device: torch.device) -> None:
        if kernel.function and not kernel.example:
            builder_options(kernel.function, kernel.name, case.shape.sizes)

    @property
    def widths(self) -> tuple[int, int]:
        return self.example.width, self.survey.results.width

    def signature(self) -> list[Schedule]:
        return [Schedule(count=self.example.rows, batch=self.example.rows)]

    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Its usual first call is its example, which may be large."""
        _, firsts = super().histories(sweep)
        return self.repeating(max(2, self.smallest)), [*firsts, Schedule(batch=self.smallest)]

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        example = self.example
        if self.survey.addresses and schedule.batch > example.rows and not self.survey.repeats:
            raise Unsupported(
                f"past the example's {example.rows} rows, two rows would write to one place of a "
                "shared argument; give a larger example"
            )
        shared = self.arguments.shared(schedule.layout)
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
            run, unpack = self._step(caller, schedule, args)
            yield Call(run, partial(_collect, keys, unpack))

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        """Its rows may be indices, so they are real ones: the start of a batch that is kept."""
        rows, arguments = 2 ** schedule.batch.bit_length(), self.arguments
        args = caller.remember(rows, lambda: arguments.for_call(arguments.shared(), range(rows)))
        function, who = self._function(caller, schedule.variant)
        call(who, None, function, *arguments.first_rows(args, schedule.batch))

    @cached_property
    def _row_bytes(self) -> int:
        example, results = self.example, self.survey.results
        taken = sum(x.nbytes for x in example.tensors(example.batched)) // example.rows
        return taken + sum(part.width * part.stored.itemsize for part in results.parts)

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
        most = max(self.example.rows, 4 * CALL_BYTES // self._row_bytes)
        return [workload for workload in super().workloads(sweep, serving) if workload.size <= most]

    def cost(self, rows: int) -> tuple[int, int]:
        return 0, rows * self._row_bytes + self._shared_bytes

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        # Its work is unknown, so it is taken to be a matmul with the arguments that rows share.
        row = ROW_WORK + 4 * BYTE_WORK * self._row_bytes + min(self._shared_bytes, MOST_WEIGHTS)
        calls = schedule.filled // schedule.batch
        return calls * CALL_WORK + schedule.filled * row, 6 * schedule.filled * self._row_bytes

    def memory(self, sweep: Sweep) -> int:
        rows = max(*sweep.batch, *sweep.sizes, self._distinct)
        return 6 * rows * self._row_bytes + 3 * self._shared_bytes


def _collect(keys: list[int | None], unpack: Any, out: Any) -> Outputs:
    return select(keys, unpack(out)[0])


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
