"""softmax and log_softmax over the last axis of x[M, W]."""

import math

import torch
from torch import Tensor

from samebits._bench.ops.inputs.ties import rows_to_compare, tune_to_tie
from samebits._bench.ops.rows import RowOp
from samebits._core import draws
from samebits._core.suites.schedule import Inputs


class Softmax(RowOp):
    name = "softmax"
    unit = "GB/s"
    operands = ("x",)
    passes = 3
    added_shapes = (("width=50257", 257), ("width=262144", 65))

    @staticmethod
    def top_output(total: Tensor) -> Tensor:
        """The magnitude of the largest entry's output, given the row's sum of exponentials."""
        return 1 / total

    @staticmethod
    def sum_for(output: Tensor) -> Tensor:
        return 1 / output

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

    def plain(self, x: Tensor, precision: str) -> Tensor:
        return getattr(torch, self.name)(x.double() if precision == "fp64" else x, -1)

    def log_probabilities(self, out: Tensor) -> Tensor:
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

    @staticmethod
    def top_output(total: Tensor) -> Tensor:
        return total.log()

    @staticmethod
    def sum_for(output: Tensor) -> Tensor:
        return output.exp()

    def log_probabilities(self, out: Tensor) -> Tensor:
        return out.double()
