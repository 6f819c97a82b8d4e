"""Rows whose sum of positive terms puts one output on a rounding tie.

Such a sum cannot cancel, and a change of order moves it by an fp32 ULP or so, which rounding to
bf16 hides in all but one element in 2^15. If an output's exact value lies halfway between two
bf16 numbers, the smallest error decides which way it rounds.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

_DIGITS = 7  # entries spent on each row's tuning


def tune_to_tie(
    x: Tensor, dtype: torch.dtype, term: Map, entry_for: Map, output: Map, sum_for: Map
) -> Tensor:
    """Return x[M, W] in `dtype`, with a few entries reset so that output(Σ term(x)) is a tie.

    `term` must be increasing, and `entry_for` is its inverse. `output` must be positive, and
    `sum_for` is its inverse. Column 0 is left alone.
    """
    x = x.to(dtype)
    if x.shape[1] <= 2 * _DIGITS:
        return x
    columns = [(digit + 1) * (x.shape[1] - 1) // _DIGITS for digit in range(_DIGITS)]
    terms = term(x.double())
    terms[:, columns] = 0
    total = terms.sum(1)
    # Entries can only add, so aim above the sum by more than the distance between two ties.
    gap = sum_for(_tie_near(output(total * (1 + 2**-5)), dtype)) - total
    for column in columns:
        x[:, column] = _round_down(entry_for(gap.clamp_min(1e-30)), dtype)
        gap -= term(x[:, column].double())
    return x


def _tie_near(value: Tensor, dtype: torch.dtype) -> Tensor:
    below = _round_down(value, dtype)
    return (below.double() + below.nextafter(torch.full_like(below, torch.inf)).double()) / 2


def _round_down(value: Tensor, dtype: torch.dtype) -> Tensor:
    near = value.to(dtype)
    return torch.where(near > value, near.nextafter(torch.full_like(near, -torch.inf)), near)


def rows_to_compare(width: int) -> int:
    """Return how many rows to compare, since a tie shows a change of order in only some.

    A wide row needs fewer, because its other outputs may also fall near a tie.
    """
    return max(8, min(96, 2**19 // width))
