"""All that a call returns or writes, as one matrix with a row for each row of the batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits._bench.adapters.clone import tensors_in
from samebits._bench.adapters.example import Example
from samebits._bench.ops.base import as_columns, as_matrix
from samebits._core.bits import Difference, difference, ulps_apart
from samebits._core.errors import KernelError


class Misfit(KernelError):
    """An output is not of the kind that can be compared row by row."""


@dataclass(frozen=True)
class Part:
    """One output, or one argument that is written in place."""

    name: str
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    stored: torch.dtype  # of its columns, before they are widened to fit the other parts
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


def returned(out: Any, who: str) -> list[Tensor]:
    if isinstance(out, Tensor):
        return [out]
    leaves = [(leaf, tensors_in(leaf)) for leaf in tree_leaves(out) if leaf is not None]
    for leaf, tensors in leaves:
        if not tensors:
            raise Misfit(f"{who} returned {type(leaf).__name__}, not a tensor")
    return [x for _, tensors in leaves for x in tensors]


class Results:
    """The form that the call on the example gave, to which every other call is held."""

    def __init__(self, example: Example, out: Any, args: Sequence[Any]) -> None:
        outputs = returned(out, "the function")
        self._returned, self._device = len(outputs), example.device
        # An argument that is written and then returned counts once.
        self._written = [
            (place, number)
            for place in example.mutates
            for number, x in enumerate(tensors_in(args[place]) if place in example.batched else ())
            if not any(x.data_ptr() == y.data_ptr() and x.shape == y.shape for y in outputs)
        ]
        names = [f"output {n}" for n in range(len(outputs))] if outputs[1:] else ["the output"]
        names = names[: len(outputs)] + [f"argument {place}" for place, _ in self._written]
        self.parts: list[Part] = []
        start = 0
        for name, x in zip(names, self.tensors(out, args, "the function"), strict=True):
            _check_batch_first(name, x, example.rows)
            columns = as_columns(x)
            span = slice(start, start := start + columns.shape[1])
            self.parts.append(Part(name, x.dtype, tuple(x.shape[1:]), columns.dtype, span))
        if not start:
            raise Misfit(
                "the function returns no values and writes to no argument that is in both batched "
                "and mutates, so it has no rows to compare. If it writes to a shared cache, return "
                "what it wrote, such as cache[slots]"
            )
        self.width = start

    def tensors(self, out: Any, args: Sequence[Any], who: str) -> list[Tensor]:
        """A variant or a reference may return what the function writes in place."""
        outputs = returned(out, who)
        written = self._written[max(0, len(outputs) - self._returned) :]
        return outputs + [tensors_in(args[place])[number] for place, number in written]

    def matrix(self, out: Any, args: Sequence[Any], rows: int, who: str) -> Tensor:
        tensors = self.tensors(out, args, who)
        if len(tensors) != len(self.parts):
            raise Misfit(f"{who} gave {len(tensors)} outputs, not {len(self.parts)}")
        for part, x in zip(self.parts, tensors, strict=True):
            name = f"{part.name} of {who}"
            _check_batch_first(name, x, rows)
            if (x.dtype, x.shape[1:]) != (part.dtype, part.row_shape):
                raise Misfit(
                    f"{name} has rows of shape {tuple(x.shape[1:])} in {x.dtype} for a batch of "
                    f"{rows}, but the function's have {part.row_shape} in {part.dtype} on the "
                    "example. Only the first axis may vary"
                )
        return as_matrix(tensors).to(self._device)

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        """Count ULPs in each part's own dtype."""
        apart = difference(a, b)
        return replace(apart, max_ulp=max(self._ulps(a, b))) if apart.differing else apart

    def _ulps(self, a: Tensor, b: Tensor) -> Iterator[int]:
        finite = a.isfinite() & b.isfinite()
        a, b = a.where(finite, 0), b.where(finite, 0)
        for part in filter(lambda part: part.width, self.parts):
            left, right = a[:, part.columns], b[:, part.columns]
            if part.stored.is_floating_point:
                yield ulps_apart(left.to(part.stored), right.to(part.stored))
            else:
                yield int((left - right).abs().max())

    def part_at(self, column: int) -> tuple[str | None, int]:
        """Return the part's name, if there are several, and the element within its row."""
        part = next(part for part in self.parts if column < part.columns.stop)
        element = (column - part.columns.start) * prod(part.row_shape) // part.width
        return part.name if self.parts[1:] else None, element


def _check_batch_first(name: str, x: Tensor, rows: int) -> None:
    if not x.ndim or len(x) != rows:
        raise Misfit(
            f"{name} is not batch-first: its shape is {tuple(x.shape)} for a batch of {rows}"
        )
