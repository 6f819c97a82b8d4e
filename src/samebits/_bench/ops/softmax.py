"""softmax and log_softmax over the last axis of x[M, W]."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits._bench.ops.rows import RowOp
from samebits._bench.ops.series import Phase, Series, changed
from samebits._bench.ops.ties import rows_to_compare, tune_to_tie
from samebits._core import draws
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule


class Softmax(RowOp):
    name = "softmax"
    unit = "GB/s"
    operands = ("x",)
    passes = 2
    added_shapes = (("width=50257", 129), ("width=262144", 33), ("width=128", None))
    # The size of the largest entry's output given the sum of exponentials, and its inverse.
    top_output = sum_for = staticmethod(torch.reciprocal)

    def draw(self, inputs: Inputs, seed: str, rows: int) -> Tensor:
        width = self.shape["width"]
        x = draws.normal(seed, rows, width)
        if inputs == "realistic":
            return 3 * x
        # One entry of 0 is the maximum, and the others' exponentials sum to about 1.
        x = (1.5 * x - round(math.log(width) + 1.1)).clamp_max_(-0.5)
        x[:, 0] = 0
        x = tune_to_tie(x, self.dtype, torch.exp, torch.log, self.top_output, self.sum_for)
        shifts = draws.integers(f"{seed} shifts", width, rows).tolist()
        return torch.stack([row.roll(shift) for row, shift in zip(x, shifts, strict=True)])

    def can_build(self, schedule: Schedule) -> bool:
        return True

    @cached_property
    def _allowed(self) -> tuple[Tensor, "Softmax"]:
        """The columns that a masked row allows, and an op that draws rows with ties for them."""
        width = self.shape["width"]
        columns = draws.permutation("allowed", width - width // 8)[: -(-width // 2)]
        return columns.to(self.device), self.at_shape({"width": len(columns)})

    def pool(self, inputs: Inputs, schedule: Schedule) -> Tensor:
        if not schedule.masked:
            return super().pool(inputs, schedule)
        columns, narrower = self._allowed
        rows = narrower.pool(inputs, schedule.but(masked=False))
        masked = rows.new_full((len(rows), self.shape["width"]), -torch.inf)
        return masked.index_copy_(1, columns, rows)

    def prepared(self, x: Tensor, replaced: list[int], schedule: Schedule) -> tuple[Tensor, Any]:
        x, _ = super().prepared(x, replaced, schedule)
        if schedule.pad_after:
            return pad(x, (0, schedule.pad_after), value=-torch.inf), slice(x.shape[1])
        return x, self._allowed[0] if schedule.masked else slice(None)

    def padded_phases(self, sweep: Sweep) -> list[Phase]:
        base = self.at(min(sweep.sizes))
        # The last amount crosses a power of two, wherever the width started.
        return [Phase((1, 7, 64, self.shape["width"] + 3), lambda n: base.but(pad_after=n))]

    def other_neighbours(self, sweep: Sweep) -> list[Series]:
        """Compare rows that all share a grammar's mask with rows beside another mask, or none."""
        masked = Phase(sweep.sizes, lambda rows: self.at(rows).but(masked=True))
        return [changed(masked, 2, neighbours=kind) for kind in ("masked", "other")]

    def plain(self, x: Tensor, precision: str) -> Tensor:
        return getattr(torch, self.name)(x.double() if precision == "fp64" else x, -1)

    def as_logits(self, out: Tensor) -> Tensor:
        # A probability that underflows to zero counts as the smallest that the dtype can hold.
        info = torch.finfo(self.dtype)
        return out.double().clamp_min_(info.tiny * info.eps).log_()

    def compared(self, batch: int) -> int:
        return max(batch, rows_to_compare(self.shape["width"]))

    def cost(self, rows: int) -> tuple[int, int]:
        elements = rows * self.shape["width"]
        return 5 * elements, 2 * elements * self.dtype.itemsize


class LogSoftmax(Softmax):
    name = "log_softmax"
    top_output, sum_for = staticmethod(torch.log), staticmethod(torch.exp)

    def as_logits(self, out: Tensor) -> Tensor:
        return out.double()
