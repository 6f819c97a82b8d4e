"""The rows that a schedule computed, and how two schedules' rows are paired for comparison."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits._core.bits import as_numbers, digest, is_real, same_bits


@dataclass(frozen=True)
class Outputs:
    """The rows that a schedule computed, each with the row number or token that it belongs to."""

    keys: list[Any]  # one for each row of `values`
    values: Tensor
    distinct: int = 0  # if not 0, keys that are equal modulo this had the same inputs
    # Under emulation: the name and binary of each launch in which ptxas may fuse a mul and an add.
    fusable: frozenset[tuple[str, Hashable]] = frozenset()
    state: "Outputs | None" = None  # each request's last state, if the op carries one

    @property
    def parts(self) -> list["Outputs"]:
        return [self, self.state] if self.state else [self]

    @cached_property
    def digest(self) -> str:
        return digest([part.values for part in self.parts])

    def to(self, device: torch.device) -> "Outputs":
        """Return the rows on `device`, for another process. `fusable` holds only in this one."""
        state = self.state and self.state.to(device)
        return Outputs(self.keys, self.values.to(device), self.distinct, state=state)


def as_columns(x: Tensor) -> Tensor:
    """Flatten each row. A 64-bit integer takes two columns, since no float holds all of it."""
    x = as_numbers(x.detach())
    x = x.reshape(len(x), prod(x.shape[1:]))
    if x.element_size() == 8 and not x.is_floating_point():
        return x.contiguous().view(-1).view(torch.int32).view(len(x), 2 * x.shape[1])
    return x


def as_matrix(tensors: Sequence[Tensor]) -> Tensor:
    """Put the tensors' rows side by side, in a floating-point dtype that holds every value."""
    columns = [as_columns(x) for x in tensors]
    dtype, *others = dtypes = {x.dtype for x in columns}
    if others or not is_real(columns[0]):
        narrow = all(dtype.itemsize < 4 or dtype == torch.float32 for dtype in dtypes)
        dtype = torch.float32 if narrow else torch.float64
    columns = [x.to(tensors[0].device, dtype) for x in columns]
    return torch.cat(columns, 1) if columns[1:] else columns[0]


def select(keys: Sequence[Any | None], values: Tensor) -> Outputs:
    """Copy the rows whose key is not None, since a kernel may reuse its output buffer."""
    if None not in keys:
        return Outputs(list(keys), values.flatten(1).clone(memory_format=torch.contiguous_format))
    rows = [row for row, key in enumerate(keys) if key is not None]
    return Outputs([keys[row] for row in rows], rows_of(values.flatten(1), rows))


def rows_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a contiguous copy of these rows, several times faster than indexing does."""
    return x.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device)).contiguous()


def joined(parts: list[Outputs], distinct: int) -> Outputs:
    """Return the outputs of several calls as one."""
    keys = [key for part in parts for key in part.keys]
    values = parts[0].values if len(parts) == 1 else torch.cat([part.values for part in parts])
    states = [part.state for part in parts if part.state]
    return Outputs(keys, values, distinct, state=joined(states, distinct) if states else None)


def shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    """Return the keys that both sides computed, and each side's rows for them.

    Where the outputs agree and the last states do not, it returns those of the states.
    """
    keys, a, b = _shared_rows(base, other)
    if base.state and other.state and same_bits(a, b):
        lasts, left, right = _shared_rows(base.state, other.state)
        # A cache whose size depends on its calls is compared only through later outputs.
        if (left.shape, left.dtype) == (right.shape, right.dtype) and not same_bits(left, right):
            return lasts, left, right
    return keys, a, b


def _shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    if base.keys[: len(other.keys)] == other.keys:
        return other.keys, base.values[: len(other.keys)], other.values
    in_base = {key: row for row, key in enumerate(base.keys)}
    if base.distinct:
        rows = [in_base.get(key if key in in_base else key % base.distinct) for key in other.keys]
        pairs = [(left, right) for right, left in enumerate(rows) if left is not None]
    else:
        pairs = sorted((in_base[key], row) for row, key in enumerate(other.keys) if key in in_base)
    lefts, rights = [left for left, _ in pairs], [right for _, right in pairs]
    whole = rights == list(range(len(other.keys)))
    theirs = other.values if whole else rows_of(other.values, rights)
    return [other.keys[row] for row in rights], rows_of(base.values, lefts), theirs
