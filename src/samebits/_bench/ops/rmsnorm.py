"""rmsnorm: x / sqrt(mean(x²) + eps) * weight over the last axis of x[M, W]."""

from functools import cached_property

import torch
from torch import Tensor

from samebits._bench.adapters.stock import rmsnorm
from samebits._bench.ops.rows import RowOp
from samebits._bench.ops.ties import rows_to_compare, tune_to_tie
from samebits._bench.ops.variations import arrange, layouts_of
from samebits._core import draws
from samebits._core.suites.schedule import Inputs

EPS = 1e-5


def draw_gain(seed: str, width: int) -> Tensor:
    gain = 1 + draws.normal(seed, width) / 8
    gain[0] = 1  # so that the tie holds whether a kernel rounds before the weight or only after
    return gain


def draw_tied_rows(seed: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Draw rows whose first normalised entry is a rounding tie."""
    x = draws.spread(seed, 4, rows, width) / 4
    x[:, 0] = 4 + x[:, 0].abs()  # large, so that a flip shows in whatever reads the row next
    first = x[:, 0].to(dtype).double()
    return tune_to_tie(
        x,
        dtype,
        torch.square,
        torch.sqrt,
        lambda total: first / (total / width + EPS).sqrt(),
        lambda output: ((first / output).square() - EPS) * width,
    )


def plain_rmsnorm(x: Tensor, weight: Tensor, precision: str) -> Tensor:
    if precision != "fp64":
        return rmsnorm(x, weight, EPS)
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double()


class RMSNorm(RowOp):
    name = "rmsnorm"
    unit = "GB/s"
    operands = ("x",)
    passes = 8
    added_shapes = (("width=4096", 1025), ("width=16384", 257), ("width=128", None))

    @cached_property
    def _weight(self) -> Tensor:
        return self.place(draw_gain("gain", self.shape["width"]))

    def draw(self, inputs: Inputs, seed: str, rows: int) -> Tensor:
        width = self.shape["width"]
        if inputs == "sensitive":
            return draw_tied_rows(seed, rows, width, self.dtype)
        # From an embedding's size, where eps matters, to that of a late layer's residual.
        scales = draws.spread(f"{seed} scales", 5, rows, 1) / 8
        return draws.normal(seed, rows, width) * scales

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Tensor, float]:
        return arrange(self._weight, "weight", layout), EPS

    def layouts(self) -> list[str]:
        return super().layouts() + layouts_of("weight", 1)

    def plain(self, x: Tensor, precision: str) -> Tensor:
        return plain_rmsnorm(x, self._weight, precision)

    def compared(self, batch: int) -> int:
        return max(batch, rows_to_compare(self.shape["width"]))

    def cost(self, rows: int) -> tuple[int, int]:
        width = self.shape["width"]
        return 4 * rows * width, (2 * rows + 1) * width * self.dtype.itemsize
