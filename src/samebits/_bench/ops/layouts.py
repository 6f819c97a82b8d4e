"""Storing the same values at other strides and addresses, for the check `layout`."""

import torch
from torch import Tensor

from samebits._core.errors import known

# Each arrangement, with the number of axes that it needs.
LAYOUTS = {"offset": 1, "padded": 2, "odd": 2, "transposed": 2, "strided": 1, "interleaved": 3}


def layouts_of(operand: str, axes: int) -> list[str]:
    return [f"{operand}:{name}" for name, needed in LAYOUTS.items() if needed <= axes]


def arrange(x: Tensor, operand: str, layout: str | None) -> Tensor:
    """Return `x` as it is, unless `layout` is `operand:arrangement` for this operand."""
    target, _, arrangement = (layout or "").partition(":")
    if target != operand:
        return x
    known("layout", arrangement, LAYOUTS)
    *outer, width = x.shape
    if arrangement == "offset":
        moved = x.new_zeros(x.numel() + 1)[1:].view(x.shape)
    elif arrangement in ("padded", "odd"):
        moved = x.new_zeros(*outer, width + (8 if arrangement == "padded" else 1))[..., :width]
    elif arrangement == "strided":
        moved = x.new_zeros(*outer, 2 * width)[..., ::2]
    elif x.ndim < (2 if arrangement == "transposed" else 3):
        return x
    else:
        axes = (-1, -2) if arrangement == "transposed" else (-2, -3)
        swapped = torch.zeros_like(x.transpose(*axes), memory_format=torch.contiguous_format)
        moved = swapped.transpose(*axes)
    return moved.copy_(x)
