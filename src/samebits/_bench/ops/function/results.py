"""All that a call returns or writes, as one matrix with a row for each row or token."""

from collections.abc import Iterator, Mapping, Sequence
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


class Results:
    """The form that the call on the example gave, to which every other call is held."""

    def __init__(self, example: Example, out: Any, args: Sequence[Any]) -> None:
        self._example, self._device = example, example.device
        self.state(out, args, "the function")
        outputs = self.returned(out, "the function")
        self._returned = len(outputs)
        # An argument that is written and then returned counts once.
        self._written = [
            (place, number)
            for place in example.mutates
            if place in example.batched and place != example.state
            for number, x in enumerate(tensors_in(args[place]))
            if not any(x.data_ptr() == y.data_ptr() and x.shape == y.shape for y in outputs)
        ]
        names = [f"output {n}" for n in range(len(outputs))] if outputs[1:] else ["the output"]
        names = names[: len(outputs)] + [f"argument {place}" for place, _ in self._written]
        self.parts: list[Part] = []
        start = 0
        for name, x in zip(names, self.tensors(out, args, "the function"), strict=True):
            x = self.by_row(name, x, args)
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

    def _split(self, out: Any) -> tuple[Any, list[Any]]:
        """Return the outputs, and a list that holds the next state if one was returned."""
        results = list(out.values()) if isinstance(out, Mapping) else out
        if self._example.state is None or not isinstance(results, tuple | list) or not results[1:]:
            return out, []
        return results[:-1], [results[-1]]

    def returned(self, out: Any, who: str) -> list[Tensor]:
        if isinstance(out, Tensor):
            return [out]
        leaves = [leaf for leaf in tree_leaves(self._split(out)[0]) if leaf is not None]
        for leaf in leaves:
            if not tensors_in(leaf):
                raise Misfit(f"{who} returned {type(leaf).__name__}, not a tensor")
        return [x for leaf in leaves for x in tensors_in(leaf)]

    def state(self, out: Any, args: Sequence[Any], who: str) -> Any:
        """Return the next state, which is the last result unless it was only written in place."""
        if (place := self._example.state) is None:
            return None
        state, *_ = self._split(out)[1] or [args[place] if place in self._example.mutates else None]
        before, after = self._example.tensors([place]), tensors_in(state)
        if not after or (before and [x.ndim for x in before] != [x.ndim for x in after]):
            raise Misfit(
                f"{who} must return its outputs and then the next state, which is one result in "
                f"the form of argument {place}. If it only writes that in place, add it to mutates"
            )
        if len(after) != sum(len(tensors_in(leaf)) for leaf in tree_leaves(state)):
            raise Misfit("the state cannot be copied: make the objects in it dataclasses")
        for x in after:
            _check_axes("the next state", x, self._axes(args)[:1])
        return state

    def _axes(self, args: Sequence[Any]) -> tuple[int, ...]:
        """Return a call's batch size, and its number of tokens if it has any."""
        sequence = self._example.sequence
        first = tensors_in(args[(sequence or self._example.batched)[0]])[0]
        return tuple(first.shape[: 2 if sequence else 1])

    def by_row(self, name: str, x: Tensor, args: Sequence[Any]) -> Tensor:
        _check_axes(name, x, axes := self._axes(args))
        return x.flatten(0, len(axes) - 1)

    def tensors(self, out: Any, args: Sequence[Any], who: str) -> list[Tensor]:
        """A variant or a reference may return what the function writes in place."""
        outputs = self.returned(out, who)
        written = self._written[max(0, len(outputs) - self._returned) :]
        return outputs + [tensors_in(args[place])[number] for place, number in written]

    def matrix(self, out: Any, args: Sequence[Any], who: str) -> Tensor:
        tensors = self.tensors(out, args, who)
        if len(tensors) != len(self.parts):
            raise Misfit(f"{who} gave {len(tensors)} outputs, not {len(self.parts)}")
        for number, part in enumerate(self.parts):
            name = f"{part.name} of {who}"
            x = tensors[number] = self.by_row(name, tensors[number], args)
            if (x.dtype, x.shape[1:]) != (part.dtype, part.row_shape):
                raise Misfit(
                    f"{name} has rows of shape {tuple(x.shape[1:])} in {x.dtype} for a batch of "
                    f"{self._axes(args)[0]}, but the function's have {part.row_shape} in "
                    f"{part.dtype} on the example. Only the batch and token axes may vary"
                )
        return as_matrix(tensors).to(self._device)

    def difference(self, a: Tensor, b: Tensor) -> Difference:
        """Count ULPs in each part's own dtype."""
        apart = difference(a, b)
        if not apart.differing or a.shape[1] != self.width:  # the second is a state's rows
            return apart
        return replace(apart, max_ulp=max(self._ulps(a, b)))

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


def _check_axes(name: str, x: Tensor, axes: tuple[int, ...]) -> None:
    shape = tuple(x.shape)
    if shape[:1] != axes[:1]:
        raise Misfit(f"{name} is not batch-first: its shape is {shape} for a batch of {axes[0]}")
    if shape[: len(axes)] != axes:
        raise Misfit(f"{name} has the shape {shape}, with no second axis of {axes[1]} tokens")
