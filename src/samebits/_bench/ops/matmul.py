"""matmul: a[M, K] @ b[K, N], where b is a transposed weight."""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from samebits._bench.ops.reference import as_operand
from samebits._bench.ops.rows import RowOp
from samebits._bench.ops.variations import arrange
from samebits._core import draws
from samebits._core.pulse import beat
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs

_BLOCK = 2**22  # weights handled at a time
_REDUCED_SPLITS = 8


def draw_weight(
    draw: Callable[[str, int], Tensor], seed: str, n: int, k: int, like: Tensor
) -> Tensor:
    """Draw weight[n, k] in the dtype and on the device of `like`, a block of rows at a time."""
    weight = like.new_empty(n, k)
    for index, block in enumerate(weight.split(max(1, _BLOCK // k))):
        block.copy_(draw(f"{seed} {index}", len(block)).to(like.dtype))
        beat()
    return weight


def plain_matmul(a: Tensor, weight: Tensor, precision: str) -> Tensor:
    """Return a @ weight.T by plain torch at `precision`. The lower precisions are emulated."""
    blocks = weight.split(max(1, _BLOCK // weight.shape[1]))
    return torch.cat([_plain_block(a, block, precision) for block in blocks], 1)


def _plain_block(a: Tensor, weight: Tensor, precision: str) -> Tensor:
    beat()
    if precision == "fp64":
        return a.double() @ weight.double().T
    if precision in ("tf32", "fp8"):
        return (as_operand(a, precision) @ as_operand(weight, precision).T).to(a.dtype)
    if precision == "reduced":
        splits = zip(a.chunk(_REDUCED_SPLITS, 1), weight.chunk(_REDUCED_SPLITS, 1), strict=True)
        first, *rest = (left @ right.T for left, right in splits)
        return sum(rest, first)
    return a @ weight.T


class Matmul(RowOp):
    """In order-sensitive inputs, each product has its negative at a shuffled place along K.

    The exact result is then zero, and a kernel returns its rounding errors alone, which no final
    rounding to 16 bits can hide. Sharp inputs leave every third run of 128 small and unpaired,
    because a tensor core adds up fp8 runs of one size exactly.
    """

    name = "matmul"
    unit = "TFLOP/s"
    operands = ("a", "b")
    least_distinct = 1  # nearly every output shows a change of order
    added_shapes: ClassVar[tuple[tuple[str, int | None], ...]] = (
        ("k=4096,n=1024", 1025),
        ("k=14336,n=128", 513),
        ("k=53248,n=128", 65),
        ("k=256,n=151936", 65),
        ("k=128,n=64", None),
    )

    @property
    def sharp(self) -> bool:
        return self.dtype_name == "fp8"

    @property
    def widths(self) -> tuple[int, int]:
        return self.shape["k"], self.shape["n"]

    @cached_property
    def _weights(self) -> dict[Inputs, Tensor]:
        return {}

    def _weight(self, inputs: Inputs) -> Tensor:
        k, n = self.widths

        def draw(seed: str, rows: int) -> Tensor:
            if inputs == "realistic":
                return draws.normal(seed, rows, k) * k**-0.5
            return self._paired(inputs, seed, rows, 1.0)

        if inputs not in self._weights:
            seed = "weight" if inputs == "realistic" else "paired weight"
            self._weights[inputs] = draw_weight(draw, seed, n, k, self.place(torch.empty(0)))
        return self._weights[inputs]

    def _paired(self, inputs: Inputs, seed: str, rows: int, sign: float) -> Tensor:
        def pairs(k: int) -> Tensor:
            half = draws.spread(seed, 4, rows, k // 2)
            columns = torch.cat([half, sign * half, torch.zeros(rows, k % 2)], 1)
            return columns.gather(1, draws.permutation("pairs", k).expand(rows, k))

        k = self.shape["k"]
        if inputs == "sensitive":
            return pairs(k)
        large = torch.arange(k) // 128 % 3 != 1
        columns = draws.normal(f"small {seed}", rows, k) / 16
        columns[:, large] = pairs(int(large.sum()))
        return columns

    def draw(self, inputs: Inputs, seed: str, rows: int) -> Tensor:
        if inputs != "realistic":
            return self._paired(inputs, seed, rows, -1.0)
        k = self.shape["k"]
        # Real activations have a few channels that are far larger than the rest.
        outliers = 1 + 7 * (draws.integers("outliers", 128, k) == 0)
        return draws.normal(seed, rows, k) * outliers

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Tensor]:
        return (arrange(self._weight(inputs), "b", layout).T,)

    def plain(self, x: Tensor, precision: str) -> Tensor:
        return plain_matmul(x, self._weight("realistic"), precision)

    def cost(self, rows: int) -> tuple[int, int]:
        k, n = self.widths
        weight_size = 1 if self.dtype_name == "fp8" else self.dtype.itemsize
        return 2 * rows * k * n, rows * (k + n) * self.dtype.itemsize + k * n * weight_size

    def memory(self, sweep: Sweep) -> int:
        k, n = self.widths
        return super().memory(sweep) + 7 * k * n * self.dtype.itemsize
