"""Comparing tensors by their bits."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK = 2**22


@dataclass(frozen=True)
class Difference:
    """Distances cover the elements that are finite on both sides."""

    compared: int = 0
    differing: int = 0
    nonfinite: int = 0
    max_abs: float = 0.0
    max_ulp: int = 0

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            self.compared + other.compared,
            self.differing + other.differing,
            self.nonfinite + other.nonfinite,
            max(self.max_abs, other.max_abs),
            max(self.max_ulp, other.max_ulp),
        )


def as_integers(x: Tensor) -> Tensor:
    """`==` calls -0.0 equal to 0.0 and a NaN unequal to itself. On this view it does neither."""
    return x.view(_INTEGERS[x.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = as_integers(a), as_integers(b)
    if a.is_cpu:
        return bool((a.numpy() == b.numpy()).all())  # several times faster than torch.equal
    return torch.equal(a, b)


def count_nonfinite(x: Tensor) -> int:
    low, high = torch.aminmax(x)
    return 0 if low.isfinite() and high.isfinite() else int((~x.isfinite()).sum())


def difference(a: Tensor, b: Tensor) -> Difference:
    if same_bits(a, b):
        return Difference(a.numel(), nonfinite=count_nonfinite(a))
    blocks = zip(a.flatten().split(_BLOCK), b.flatten().split(_BLOCK), strict=True)
    return sum((_block_difference(*pair) for pair in blocks), Difference())


def _block_difference(a: Tensor, b: Tensor) -> Difference:
    differing = int(torch.count_nonzero(as_integers(a) ^ as_integers(b)))
    nonfinite = 0
    if count_nonfinite(a) or count_nonfinite(b):
        broken = ~(a.isfinite() & b.isfinite())
        nonfinite = int(broken.sum())
        a, b = a.masked_fill(broken, 0), b.masked_fill(broken, 0)
    return Difference(
        a.numel(),
        differing,
        nonfinite,
        float((a.double() - b.double()).abs_().max()),
        ulps_apart(a, b),
    )


def ulps_apart(a: Tensor, b: Tensor) -> int:
    return int((_rank(a) - _rank(b)).abs_().max())


def _rank(x: Tensor) -> Tensor:
    """Each float's place among all floats of its dtype, so that neighbours are 1 apart."""
    bits = as_integers(x).long()
    return torch.where(bits < 0, -(2 ** (8 * x.element_size() - 1)) - bits, bits)


def first_difference(a: Tensor, b: Tensor) -> tuple[int, int]:
    """The row and column of the first element in which two matrices differ."""
    unequal = as_integers(a) != as_integers(b)
    row = int(unequal.any(1).byte().argmax())
    return row, int(unequal[row].byte().argmax())


def digest(parts: Iterable[Tensor | str]) -> str:
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            sha.update(part.encode())
        else:
            sha.update(as_integers(part).contiguous().cpu().numpy().data)
    return sha.hexdigest()[:16]
