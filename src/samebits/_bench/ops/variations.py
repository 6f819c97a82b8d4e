"""Changes to a call's tensors that must not change a row's bits: layouts and neighbours."""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor

from samebits._core.bits import is_real
from samebits._core.errors import known

# Each arrangement, with the number of axes that it needs.
LAYOUTS = {"offset": 1, "padded": 2, "odd": 2, "transposed": 2, "strided": 1, "interleaved": 3}
# A power of two would scale a neighbour without changing how anything rounds.
_NEIGHBOUR_GAINS = {"other": 1.7, "huge": 300.0, "zero": 0.0, "nan": nan}
_FP16_SAFE = 3e4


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


def as_neighbour(x: Tensor, kind: str | None) -> Tensor:
    """Return the values that take the place of `x` in a neighbour of this kind."""
    if kind == "inf":
        return torch.full_like(x, inf).copysign_(x)
    if kind not in _NEIGHBOUR_GAINS:
        return x
    return (x * _NEIGHBOUR_GAINS[kind]).clamp_(-_FP16_SAFE, _FP16_SAFE)


def _grammar_mask(x: Tensor) -> Tensor:
    """Return a mask that rules out half of one row, all but one entry of the next, then all."""
    entries = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:])
    masks = torch.stack([entries % 6 < 3, entries > 0, entries >= 0])
    return masks[torch.arange(len(x), device=x.device) % 3]


def make_neighbours(x: Tensor, kind: str | None, places: Sequence[int]) -> Tensor:
    """Turn the rows at `places` into neighbours of this kind, in place, if their dtype allows."""
    is_mask = x.dtype == torch.bool
    if not (kind and places and (is_real(x) or (is_mask and kind == "masked"))):
        return x
    places = list(places)
    old = x[places].roll(1, -1) if x.ndim > 1 else x[places]
    if kind != "masked":
        x[places] = as_neighbour(old, kind).where(old.isfinite(), old)  # a mask stays a mask
    elif is_mask:  # True may mean either seen or hidden, so entries change in both directions
        x[places] = old ^ _grammar_mask(old)
    else:
        x[places] = old.masked_fill(_grammar_mask(old), -torch.inf)
    return x
