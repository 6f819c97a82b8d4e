"""What the ops that treat each row of a matrix by itself have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits._bench.adapters.caller import Caller
from samebits._bench.ops.base import (
    DRAFTS,
    FP16_SAFE,
    NEIGHBOUR_GAINS,
    Call,
    Op,
    Outputs,
    Phase,
    Workload,
    batches,
    rows_of,
    select,
)
from samebits._bench.ops.layouts import arrange
from samebits._core.pulse import beat
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule

_BLOCK = 16  # rows drawn from one seed, so that a row does not depend on how many are drawn


class BatchOp(Op):
    """Its only size is M, the rows in a call."""

    # How often the wide sweep fills each size with other rows, where one row may not show a flaw.
    passes: ClassVar[int] = 1
    least_distinct: ClassVar[int] = 30  # rows in a call whose rows repeat

    @abstractmethod
    def cost(self, rows: int) -> tuple[int, int]:
        """FLOPs and bytes."""

    def phases(self, sweep: Sweep) -> list[Phase]:
        return [Phase("M = {}", sweep.sizes, lambda m: Schedule(count=self.compared(m), batch=m))]

    def repeating(self, rows: int) -> Schedule:
        """Calls of `rows`, all compared, though only a few need be drawn and computed alone."""
        distinct = max(self.compared(1), self.least_distinct) | 1
        return Schedule(count=max(rows, distinct), batch=rows, distinct=distinct)

    def wide_phases(self, sweep: Sweep) -> list[Phase]:
        return [Phase("M = {}", (1, 8, sweep.wide_batch // 4, sweep.wide_batch), self.repeating)]

    def extents(self, schedule: Schedule) -> dict[str, int]:
        return {"M": schedule.batch}

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        sizes = [
            *(("decode", batch) for batch in sweep.timed_batch),
            *(("verify", batch * (DRAFTS + 1)) for batch in sweep.timed_batch),
            *(("prefill", tokens) for tokens in sweep.timed_prefill),
        ]
        return [
            Workload(phase, m, f"{phase} M={m}", Schedule(count=m, batch=m), *self.cost(m))
            for phase, m in sizes
        ]


class RowOp(BatchOp):
    """It draws its own rows."""

    @abstractmethod
    def draw(self, inputs: Inputs, seed: str, rows: int) -> Tensor: ...

    @abstractmethod
    def plain(self, x: Tensor, precision: str) -> Tensor: ...

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Any, ...]:
        """The kernel's arguments after the rows."""
        return ()

    @property
    def widths(self) -> tuple[int, int]:
        """Of an input row and of an output row."""
        return self.shape["width"], self.shape["width"]

    @cached_property
    def _drawn(self) -> dict[Inputs, Tensor]:
        return {}

    def rows(self, inputs: Inputs, count: int) -> Tensor:
        """At least `count` input rows."""
        blocks = [self._drawn[inputs]] if inputs in self._drawn else []
        starts = range(sum(map(len, blocks)), count, _BLOCK)
        if starts:
            for start in starts:
                blocks.append(self.place(self.draw(inputs, f"{inputs} {start}", _BLOCK)))
                beat()
            self._drawn[inputs] = torch.cat(blocks)
        return self._drawn[inputs]

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        distinct = schedule.distinct or schedule.filled
        pool = self.rows(inputs, distinct)
        weights = self.weights(inputs, schedule.layout)
        if schedule.layout is None:
            caller.protect(*weights)
        kernel = caller.site()
        for slots in batches(schedule):
            x = rows_of(pool, [slot.number % distinct for slot in slots])
            if replaced := [place for place, slot in enumerate(slots) if slot.replaced]:
                others = x[replaced].roll(1, 1) * NEIGHBOUR_GAINS[schedule.neighbours]
                x[replaced] = others.clamp_(-FP16_SAFE, FP16_SAFE)
            if schedule.pad_after:
                x = pad(x, (0, schedule.pad_after), value=-torch.inf)
            keys = [slot.number if slot.compared else None for slot in slots]
            x = arrange(x, self.operands[0], schedule.layout)
            yield Call(partial(kernel, x, *weights), partial(self._collect, keys))

    def _collect(self, keys: list[int | None], out: Tensor) -> Outputs:
        return select(keys, out[:, : self.widths[1]])

    def reference(self, keys: Sequence[int], precision: str) -> Tensor:
        return self.plain(rows_of(self.rows("realistic", max(keys) + 1), keys), precision)

    def sample(self, inputs: Inputs) -> list[Tensor]:
        weights = [weight[:_BLOCK] for weight in self.weights(inputs) if isinstance(weight, Tensor)]
        return [self.rows(inputs, _BLOCK)[:_BLOCK], *weights]

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        flops, moved = self.cost(schedule.batch)
        held = 4 * schedule.filled * (sum(self.widths) + schedule.pad_after) * self.dtype.itemsize
        return schedule.filled // schedule.batch * (flops + 10 * moved), held

    def memory(self, sweep: Sweep) -> int:
        timed = (*sweep.timed_prefill, max(sweep.timed_batch) * (DRAFTS + 1))
        rows = max(*sweep.batch, *sweep.sizes, *timed, self.compared(1))
        # Two kinds of input, a call's copies, and the outputs held for comparison.
        return 5 * rows * sum(self.widths) * self.dtype.itemsize + _BLOCK * 64 * self.widths[0]
