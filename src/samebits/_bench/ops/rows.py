"""The base classes of the ops that compute each row of a matrix by itself."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.ops.base import DRAFTS, Call, Op, Workload, batches
from samebits._bench.ops.outputs import Outputs, rows_of, select
from samebits._bench.ops.reference import ReferencedOp
from samebits._bench.ops.series import Phase, Tier, bands, scanned_sizes, tuned_sizes
from samebits._bench.ops.variations import arrange, make_neighbours
from samebits._core.pulse import beat
from samebits._core.suites.case import Sweep, ladder
from samebits._core.suites.schedule import Inputs, Schedule

_BLOCK = 16  # rows drawn from one seed, so that a row does not depend on how many are drawn
# A QK-norm has a row for each head of each token, and so many more rows than an engine has tokens.
_NARROW_WIDTH = 256
_NARROW_ROWS = (16385, 24576, 32769, 49152, 65535, 65536)
CALL_WORK, ROW_WORK, BYTE_WORK = 2**24, 2**18, 40  # the harness's overhead, in operations


class BatchOp(Op):
    """An op whose only size is M, the rows in a call."""

    # How many times the wide sweep visits each size, with the rows rotated each time.
    passes: ClassVar[int] = 1
    least_distinct: ClassVar[int] = 30  # the fewest distinct rows in a call whose rows repeat

    @property
    def widths(self) -> tuple[int, int]:
        """The elements in an input row and in an output row."""
        return self.shape["width"], self.shape["width"]

    def compared(self, batch: int) -> int:
        """Return how many rows to compare when `batch` share a call."""
        return max(batch, 8)

    @abstractmethod
    def cost(self, rows: int) -> tuple[int, int]:
        """Return a call's FLOPs and bytes."""

    def at(self, rows: int) -> Schedule:
        """Return calls of `rows` distinct rows."""
        return Schedule(count=self.compared(rows), batch=rows)

    def repeating(self, rows: int) -> Schedule:
        """Return calls of `rows` that are all compared, though only a few are distinct."""
        distinct = max(self.compared(1), self.least_distinct) | 1
        return Schedule(count=max(rows, distinct), batch=rows, distinct=distinct)

    def signature(self) -> list[Schedule]:
        return [Schedule(count=2), Schedule(count=16, batch=16)]

    def phases(self, sweep: Sweep) -> list[Phase]:
        top = sweep.largest_call
        wide = Phase((1, 8, top // 4, top), self.repeating, Tier.EDGES)
        return [Phase(sweep.sizes, self.at), wide]

    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        def rotated(shift: int, rows: int) -> Schedule:
            return self.repeating(rows).but(shift=shift % rows)

        top = sweep.largest_call
        narrow = max(self.widths) <= _NARROW_WIDTH
        # Just below the top come a call that fills its last tile and one that nearly does.
        edges = [2, 4, 8, 16, *ladder(2, top), *(n for n in (top - 2, top - 1) if n > 1024)]
        return [
            Phase(sweep.batch, self.at),
            Phase(tuned_sizes(), self.repeating, Tier.ENGINE),
            Phase(_NARROW_ROWS if narrow else (), self.repeating, Tier.NARROW),
            Phase(scanned_sizes(top, 8), self.repeating, Tier.SWITCHES),
            Phase(edges, self.repeating, Tier.EDGES),
            Phase([*bands(top), 1536, 3000, 6000], self.repeating, Tier.BANDS),
            # A flaw may touch only a call's last row, and a tie shows it in only some rows.
            *(
                Phase([*bands(top), top], partial(rotated, shift), Tier.REPEATS)
                for shift in range(1, self.passes)
            ),
        ]

    def neighbour_phases(self, sweep: Sweep) -> list[Phase]:
        top = sweep.largest_call
        return [Phase(sweep.sizes, self.at), Phase((top // 4 + 1, top), self.repeating, Tier.EDGES)]

    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        top = sweep.largest_call
        sizes = dict.fromkeys(min(rows, top) for rows in (1025, 33, top))
        return self.repeating(2), [Schedule(batch=rows) for rows in sizes]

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


class RowOp(BatchOp, ReferencedOp):
    """An op that draws its own rows, and calls its kernel with them and its weights."""

    @abstractmethod
    def draw(self, inputs: Inputs, seed: str, rows: int) -> Tensor: ...

    @abstractmethod
    def plain(self, x: Tensor, precision: str) -> Tensor: ...

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Any, ...]:
        """Return the kernel's arguments after the rows."""
        return ()

    @cached_property
    def _drawn(self) -> dict[Inputs, Tensor]:
        return {}

    def rows(self, inputs: Inputs, count: int) -> Tensor:
        """Return at least `count` input rows."""
        blocks = [self._drawn[inputs]] if inputs in self._drawn else []
        starts = range(sum(map(len, blocks)), count, _BLOCK)
        if starts:
            for start in starts:
                blocks.append(self.place(self.draw(inputs, f"{inputs} {start}", _BLOCK)))
                beat()
            self._drawn[inputs] = torch.cat(blocks)
        return self._drawn[inputs]

    def pool(self, inputs: Inputs, schedule: Schedule) -> Tensor:
        """Return the distinct rows from which the schedule's calls are filled."""
        return self.rows(inputs, schedule.distinct or schedule.filled)

    def can_build(self, schedule: Schedule) -> bool:
        return schedule.neighbours != "masked"

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        distinct = schedule.distinct or schedule.filled
        pool = self.pool(inputs, schedule)
        weights = self.weights(inputs, schedule.layout)
        if schedule.layout is None:
            caller.protect(*weights)
        kernel = caller.site()
        for numbers, replaced, keys in batches(schedule):
            x = rows_of(pool, [number % distinct for number in numbers])
            x, columns = self.prepared(x, replaced, schedule)
            x = arrange(x, self.operands[0], schedule.layout)
            yield Call(partial(kernel, x, *weights), partial(_collect, keys, columns))

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        x = torch.empty(schedule.batch, self.widths[0], dtype=self.dtype, device=self.device)
        caller.site(weight="blank")(x, *self.weights("realistic"))

    def prepared(self, x: Tensor, replaced: list[int], schedule: Schedule) -> tuple[Tensor, Any]:
        """Return a call's rows with their neighbours, and the output's columns to compare."""
        return make_neighbours(x, schedule.neighbours, replaced), slice(None)

    def reference(self, keys: Sequence[int], precision: str) -> Tensor:
        return self.plain(rows_of(self.rows("realistic", max(keys) + 1), keys), precision)

    def sample(self, inputs: Inputs) -> list[Tensor]:
        weights = [weight[:_BLOCK] for weight in self.weights(inputs) if isinstance(weight, Tensor)]
        return [self.rows(inputs, _BLOCK)[:_BLOCK], *weights]

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        flops, moved = self.cost(schedule.batch)
        rows = schedule.batch * (sum(self.widths) + schedule.pad_after) * self.dtype.itemsize
        work = CALL_WORK + flops + 8 * moved + BYTE_WORK * rows + ROW_WORK * schedule.batch
        calls = schedule.filled // schedule.batch
        return calls * work, 3 * calls * rows

    def memory(self, sweep: Sweep) -> int:
        timed = (*sweep.timed_prefill, max(sweep.timed_batch) * (DRAFTS + 1))
        rows = max(*sweep.batch, *sweep.sizes, *timed, self.compared(1))
        # Two kinds of input, a call's copies, and the outputs held for comparison.
        return 5 * rows * sum(self.widths) * self.dtype.itemsize + _BLOCK * 64 * self.widths[0]


def _collect(keys: list[int | None], columns: Any, out: Tensor) -> Outputs:
    return select(keys, out[:, columns])
