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
    """How two tensors differ. Distances cover only the elements that are finite in both."""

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


def is_real(x: Tensor) -> bool:
    """Return whether the tensor holds floats that are not quantised."""
    return x.is_floating_point() and x.element_size() > 1


def is_dense(x: Tensor) -> bool:
    """Return whether the tensor's memory is a plain array of its elements."""
    # Engines subclass Parameter freely. Only one made of other tensors, as torchao's are, is not.
    ordinary = not hasattr(x, "__tensor_flatten__") and x.layout == torch.strided
    return ordinary and not (x.is_quantized or x.is_nested or x.is_complex())


def has_bits(x: Tensor) -> bool:
    """Return whether the tensor can be read as one array, unlike a sparse one or a subclass."""
    return is_dense(x) or x.is_quantized or x.is_complex()


def as_numbers(x: Tensor) -> Tensor:
    """View a quantised or complex tensor as plain integers or floats."""
    if x.is_quantized:
        return x.int_repr()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def as_integers(x: Tensor) -> Tensor:
    """View the bits as integers, on which -0.0 differs from 0.0 and a NaN equals itself."""
    return x.view(_INTEGERS[x.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.shape == b.shape and a.dtype == b.dtype and _is_words(a) and _is_words(b):
        # On a CPU, torch.equal takes as long for a narrow element as for a wide one.
        return torch.equal(a.view(-1).view(torch.int64), b.view(-1).view(torch.int64))
    return torch.equal(as_integers(a), as_integers(b))


def _is_words(x: Tensor) -> bool:
    """Return whether the tensor can be viewed as 64-bit words."""
    aligned = x.nbytes % 8 == 0 and x.storage_offset() * x.element_size() % 8 == 0
    return aligned and x.is_contiguous() and x.numel() > 1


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
    """Return each float's place among all floats of its dtype, so that neighbours are 1 apart."""
    bits = as_integers(x).long()
    return torch.where(bits < 0, -(2 ** (8 * x.element_size() - 1)) - bits, bits)


def first_difference(a: Tensor, b: Tensor) -> tuple[int, int]:
    """Return the row and column of the first element in which two matrices differ."""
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
