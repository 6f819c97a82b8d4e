"""Making a function's arguments at any batch size, as copies of its example."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import watch
from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.example import Example
from samebits._bench.ops.outputs import rows_of
from samebits._bench.ops.variations import arrange, make_neighbours
from samebits._core import draws
from samebits._core.bits import as_integers, is_dense, is_real
from samebits._core.errors import KernelError
from samebits._core.pulse import beat


class Arguments:
    def __init__(self, example: Example) -> None:
        self.example = example
        self._private = tuple(sorted({*example.batched, *example.written}))  # copied for each call
        others = (place for place in range(len(example.args)) if place not in self._private)
        self._shared = [place for place in others if example.tensors([place])]
        self._copies = _converted(_copy, example.args, self._shared)
        self._varied: dict[int, Tensor] = {}

    def shared(self, layout: str | None = None) -> list[Any]:
        """Return the arguments that every call starts from. Read-only ones are copied once."""
        return _arranged(self._copies, self._shared, layout)

    def for_call(
        self,
        shared: Sequence[Any],
        rows: Sequence[int],
        *,
        varied: bool = False,
        neighbours: tuple[str | None, Sequence[int]] = (None, ()),
        layout: str | None = None,
        given: Mapping[int, Any] | None = None,
    ) -> list[Any]:
        """Return the arguments of a call on these rows, which repeat past the example's.

        With `varied`, the repeats are altered. `neighbours` gives a kind of change and the places
        in the call that get it. `given` holds arguments that are already made, by place.
        """

        def take(x: Tensor) -> Tensor:
            return in_order_of(x, make_neighbours(self.rows(x, rows, varied), *neighbours))

        args = list(shared)
        for place in self._private:
            if given and place in given:
                args[place] = given[place]
            else:
                convert = take if place in self.example.batched else _copy
                args[place] = with_tensors(convert, args[place])
        return _arranged(args, self._private, layout)

    def rows(self, x: Tensor, rows: Sequence[int], varied: bool = False) -> Tensor:
        pool = (self._pool(x, max(rows) + 1) if varied else x).detach()
        rows = [row % len(pool) for row in rows]
        if is_dense(x):  # torch cannot select from every dtype, such as fp8 and uint32
            return rows_of(as_integers(pool), rows).view(x.dtype)
        return rows_of(pool, rows)

    def as_given(self) -> list[Any]:
        return self.for_call(self.shared(), range(self.example.rows))

    def first_rows(self, args: Sequence[Any], rows: int) -> list[Any]:
        return _converted(lambda x: x[:rows], args, self.example.batched)

    def copy_of(self, args: Sequence[Any]) -> list[Any]:
        """Return copies of these arguments, for another call."""
        return _converted(_copy, args, self._private)

    def _pool(self, x: Tensor, count: int) -> Tensor:
        """Return at least `count` rows. Integers wider than a byte may be indices, and repeat."""
        if not is_dense(x) or x.dtype == torch.bool or not (is_real(x) or x.element_size() == 1):
            return x
        pool = self._varied.get(id(x), x.detach())
        if turns := range(len(pool) // len(x), -(-count // len(x))):
            blocks = [pool, *(_altered(x.detach(), turn) for turn in turns)]
            pool = self._varied[id(x)] = torch.cat([*map(as_integers, blocks)]).view(x.dtype)
        return pool


def _converted(
    convert: Callable[[Tensor], Tensor], args: Sequence[Any], places: Sequence[int]
) -> list[Any]:
    return [with_tensors(convert, arg) if at in places else arg for at, arg in enumerate(args)]


def _arranged(args: Sequence[Any], places: Sequence[int], layout: str | None) -> list[Any]:
    """Give the argument that `layout` names its strides, if it is at one of `places`."""
    operand, _, arrangement = (layout or "").partition(":")
    named = [place for place in places if operand == f"arg{place}"]
    return _converted(partial(_moved, arrangement), args, named)


def _altered(x: Tensor, turn: int) -> Tensor:
    """Return other rows like these: rotated, and shrunk by up to an eighth to stay in range."""
    beat()
    if x.ndim > 1:
        x = as_integers(x).roll(turn, -1).view(x.dtype)
    if not is_real(x):
        return x
    uniform = (draws.integers(f"turn {turn} {x.shape[1:]}", 2**24, *x.shape) / 2**24).to(x.device)
    # A tensor of zeros is a placeholder, and no order shows in it.
    return (x * (1 - uniform / 8) if x.any() else 1 - uniform).to(x.dtype)


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone()


def in_order_of(x: Tensor, rows: Tensor) -> Tensor:
    """Return `rows` with their axes in the same memory order as `x`, as a kernel may insist."""
    if x.is_contiguous() or not is_dense(x) or 0 in x.stride():
        return rows
    ordered = torch.empty_permuted(rows.shape, x.dim_order(), dtype=x.dtype, device=x.device)
    return ordered.copy_(rows)


def _moved(arrangement: str, x: Tensor) -> Tensor:
    if not is_dense(x) or not x.ndim:
        return x
    moved = arrange(x, "", f":{arrangement}")
    already = arrangement == "transposed" and moved.stride() == x.stride()
    return x.contiguous() if already else moved


def watch_arguments(
    args: Sequence[Any], places: Sequence[int], by_bits: Sequence[int], who: str
) -> Callable[[], None]:
    """Return a function that raises if an argument at one of `places` has been written since."""
    watched = [(at, watch(x, by_bits=at in by_bits)) for at in places for x in tensors_in(args[at])]

    def check() -> None:
        for place, was_written in watched:
            if was_written():
                raise KernelError(
                    f"{who} altered its inputs: it wrote to argument {place}. "
                    f"If it is meant to, add {place} to mutates"
                )

    return check
