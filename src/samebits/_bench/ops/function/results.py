"""Learning the shapes and limits of a user's function from its first calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits._bench.adapters.caller import call
from samebits._bench.adapters.clone import tensors_in
from samebits._bench.adapters.example import AnyFunction, Example
from samebits._bench.ops.function.arguments import Arguments, watch_arguments
from samebits._bench.ops.outputs import as_columns, as_matrix
from samebits._core.bits import Difference, difference, same_bits, ulps_apart
from samebits._core.errors import KernelError, Raised, UsageError

THE_FUNCTION = "the function"


class Misfit(KernelError):
    """An output cannot be compared row by row."""


@dataclass(frozen=True)
class Part:
    """A part is one output, or one argument that is written in place."""

    name: str
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    stored: torch.dtype  # its columns' dtype, before they are widened to match the other parts
    columns: slice

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


class Results:
    """Reads all that a call returns or writes into one matrix, with a row for each row or token.

    Every call must give the same parts, dtypes and row shapes as the call on the example.
    """

    def __init__(self, example: Example, out: Any, args: Sequence[Any]) -> None:
        self._example, self._device = example, example.device
        self.state(out, args, THE_FUNCTION)
        outputs = self.returned(out, THE_FUNCTION)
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
        for name, x in zip(names, self.tensors(out, args, THE_FUNCTION), strict=True):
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
        """Return a tensor for each part. A variant may return what the function writes in place."""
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
        """Compare two matrices, counting ULPs in each part's own dtype."""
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


@dataclass(frozen=True)
class Survey:
    results: Results
    on_example: Tensor  # as `results.matrix` gives it
    all_zero: bool  # whether its outputs are all zero, on the example and on other rows
    smallest: int  # the smallest batch size that it takes
    varies: bool  # whether it can be given rows that are not the example's
    addresses: bool  # whether rows hold the slots of a shared argument to which they are written
    repeats: bool  # whether two equal rows may write to the same slot


def variant_name(name: str) -> str:
    return f"the variant {name!r}"


def survey(function: AnyFunction, arguments: Arguments) -> Survey:
    """Make the function's first calls. Raise UsageError if it does not fit its description."""
    example = arguments.example
    try:
        args = arguments.as_given()
        out = _watched(function, example, args, THE_FUNCTION)
        results = Results(example, out, args)
        first = results.matrix(out, args, THE_FUNCTION).clone()
        smallest = _smallest(function, arguments, results)
    except Misfit as misfit:
        raise UsageError(f"{misfit}{_remedy(function, example)}") from None
    for name, variant in example.variants.items():
        try:
            _matrix(variant, arguments, results, arguments.as_given(), variant_name(name))
        except Misfit as misfit:
            raise UsageError(str(misfit)) from None
        except NotImplementedError:
            pass

    pools = example.pools
    indices = any(not x.is_floating_point() for x in example.tensors(example.batched))
    if pools and indices:
        again = [args[at] if at in pools else new for at, new in enumerate(arguments.as_given())]
        repeats = False
        with suppress(NotImplementedError):
            repeats = same_bits(first, _matrix(function, arguments, results, again))
        return Survey(results, first, not first.any(), smallest, False, True, repeats)
    rows = range(example.rows, example.rows + smallest)
    other, varies = first, False
    with suppress(NotImplementedError):
        args = arguments.for_call(arguments.shared(), rows, varied=True)
        other, varies = _matrix(function, arguments, results, args), True
    return Survey(results, first, not (first.any() or other.any()), smallest, varies, False, True)


def _watched(function: AnyFunction, example: Example, args: Sequence[Any], who: str) -> Any:
    read = [place for place in range(len(args)) if place not in example.written]
    check = watch_arguments(args, read, read, who)
    out = call(who, example.device, function, *args)
    check()
    return out


def _matrix(
    function: AnyFunction,
    arguments: Arguments,
    results: Results,
    args: Sequence[Any],
    who: str = THE_FUNCTION,
) -> Tensor:
    return results.matrix(_watched(function, arguments.example, args, who), args, who)


def _smallest(function: AnyFunction, arguments: Arguments, results: Results) -> int:
    """Return the smallest batch size that the function takes.

    A size other than the example's is always tried, since that shows which axis is the batch.
    """
    rows = arguments.example.rows
    factors = (n for n in range(1, rows) if rows % n == 0)
    for size in sorted({*range(1, 9), 16, 32, 64, 128, *factors, 2 * rows} - {rows}):
        try:
            args = arguments.for_call(arguments.shared(), range(size))
            _matrix(function, arguments, results, args)
            return min(size, rows)
        except Raised as error:
            if remedy := _remedy(function, arguments.example):
                raise UsageError(f"for a batch of {size}, {error}{remedy}") from None
            raise Raised(f"for a batch of {size}, {error}") from error
        except NotImplementedError:
            pass
    return rows


def _remedy(function: AnyFunction, example: Example) -> str:
    """Return a hint that names another `batched` with which other batch sizes work, if any."""
    axes = {at: axis for at in range(len(example.args)) if (axis := _first_axis(example, at))}
    guesses = [{*example.batched} ^ {at} for at in axes if axes[at] == example.rows]
    for place, axis in axes.items():
        guesses += [{at for at in axes if axes[at] == axis}, {place}]
    for guess in dict.fromkeys(tuple(sorted(places)) for places in guesses):
        if guess and guess != example.batched and _fits(function, replace(example, batched=guess)):
            return f" (It works with batched={guess}.)"
    return ""


def _first_axis(example: Example, place: int) -> int | None:
    lengths = {x.shape[0] if x.ndim else None for x in example.tensors([place])}
    return lengths.pop() if len(lengths) == 1 else None


def _fits(function: AnyFunction, example: Example) -> bool:
    try:
        arguments = Arguments(example)
        args = arguments.as_given()
        results = Results(example, call(THE_FUNCTION, example.device, function, *args), args)
        doubled = arguments.for_call(arguments.shared(), range(2 * example.rows))
        _matrix(function, arguments, results, doubled)
    except (KernelError, RuntimeError):  # the second, from an argument that has no rows to take
        return False
    return True
