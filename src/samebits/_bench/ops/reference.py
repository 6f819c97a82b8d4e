"""Plain torch as a reference: in fp64 for the right answer, and narrower for an error bound."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samebits._bench.ops.base import Expected, Op
from samebits._core.flags import FULL_PRECISION, with_flags
from samebits._core.recent import Recent
from samebits_kernels.portable import quantize_fp8


class ReferencedOp(Op):
    """An op whose right answers come from plain torch."""

    @abstractmethod
    def reference(self, keys: Sequence[Any], precision: str) -> Tensor:
        """Return the realistic inputs' outputs, in fp64 or at a kernel's precision."""

    @cached_property
    def _references(self) -> Recent[tuple[Tensor, float]]:
        """Exact rows and plain torch's error in each, kept for the next kernel at this shape."""
        return Recent(2**27)

    def expected(self, keys: Sequence[Any], precision: str) -> list[Expected]:
        by_key = {key: self._references.get((key, precision)) for key in keys}
        if missing := [key for key, known in by_key.items() if known is None]:
            with with_flags(**FULL_PRECISION):
                exact = self.reference(missing, "fp64")
                errors = row_errors(self.reference(missing, precision), exact).tolist()
            for key, row, error in zip(missing, exact, errors, strict=True):
                by_key[key] = row, error
                self._references.put((key, precision), (row, error), row.nbytes)
        rows = [known for key in keys if (known := by_key[key])]
        return [Expected(torch.stack([row for row, _ in rows]), max(error for _, error in rows))]


def row_errors(values: Tensor, exact: Tensor) -> Tensor:
    """Return ‖values − exact‖ / ‖exact‖ for each row, or 0 where that is not finite."""
    size = exact.norm(dim=1)
    # A narrow row can come out near zero by chance, which says nothing of the kernel.
    size = size.clamp_min(size.mean() / 4).clamp_min(torch.finfo(torch.float32).tiny)
    return ((values - exact).norm(dim=1) / size).nan_to_num_(0.0, 0.0)


def as_operand(x: Tensor, precision: str) -> Tensor:
    """Return `x` in fp32, rounded to tf32, or to fp8 with a scale for each row."""
    if precision == "tf32":
        return (x.float().view(torch.int32) & -(2**13)).view(torch.float32)  # 10 fraction bits
    values, scale = quantize_fp8(x.flatten(0, -2))
    return (values.float() * scale[:, None]).view(x.shape)
