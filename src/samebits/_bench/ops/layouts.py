"""The same values at other strides and addresses."""

import torch
from torch import Tensor

from samebits._core.errors import known

LAYOUTS = {
    "offset": "starts one element past an aligned address",
    "padded": "has rows 8 elements further apart",
    "odd": "has rows 1 element further apart",
    "transposed": "has its last two axes swapped in memory",
    "strided": "is every second element of a wider tensor",
    "interleaved": "has its heads and tokens swapped in memory",
}


def arrange(x: Tensor, operand: str, layout: str | None) -> Tensor:
    """`x` as it is, unless `layout` is `operand:arrangement` for this operand."""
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
