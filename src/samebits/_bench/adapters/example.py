"""Describes the function given to `check_function`: its example arguments, and their roles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from reprlib import repr as short
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.clone import tensors_in
from samebits._core.bits import is_real
from samebits._core.errors import UsageError

AnyFunction = Callable[..., Any]
Places = int | Iterable[int]


@dataclass(frozen=True, eq=False)
class Example:
    """The arguments of `check_function`. A place is an index into `args`."""

    args: tuple[Any, ...]
    batched: tuple[int, ...]
    mutates: tuple[int, ...] = ()
    reference: AnyFunction | None = None
    variants: Mapping[str, AnyFunction] = field(default_factory=dict)
    sequence: tuple[int, ...] = ()
    state: int | None = None

    @property
    def written(self) -> tuple[int, ...]:
        """The places that the function may write to. Each call has its own copy of the state."""
        return self.mutates if self.state is None else (*self.mutates, self.state)

    @property
    def pools(self) -> list[int]:
        """The places that all rows share and write to, such as a paged cache."""
        return [place for place in self.mutates if place not in (*self.batched, self.state)]

    @property
    def tokens(self) -> int:
        return self.tensors(self.sequence)[0].shape[1] if self.sequence else 1

    def tensors(self, places: Iterable[int] | None = None) -> list[Tensor]:
        """Return the tensors at `places`, or else all, with the batched ones first."""
        if places is None:
            places = dict.fromkeys([*self.batched, *range(len(self.args))])
        return tensors_at(self.args, places)

    @property
    def rows(self) -> int:
        return len(self.tensors(self.batched[:1])[0])

    @property
    def width(self) -> int:
        """The elements in a row of the first batched argument."""
        return self.tensors(self.batched[:1])[0].numel() // self.rows

    @property
    def dtype(self) -> str:
        """The name of the first floating-point argument's dtype, or else the first argument's."""
        name = str([*self.floats, self.tensors()[0].dtype][0]).removeprefix("torch.")
        return name.replace("bfloat", "bf").replace("float", "fp")

    @property
    def device(self) -> torch.device:
        """A function on a GPU may take some of its arguments on the CPU."""
        devices = [x.device for x in self.tensors()]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    @property
    def floats(self) -> list[torch.dtype]:
        """Its floating-point dtypes, leaving out quantised ones."""
        return list(dict.fromkeys(x.dtype for x in self.tensors() if is_real(x)))


def tensors_at(args: Sequence[Any], places: Iterable[int]) -> list[Tensor]:
    return [x for place in places for x in tensors_in(args[place])]


def example_of(
    fn: object,
    args: object,
    batched: Places = (0,),
    mutates: Places = (),
    reference: AnyFunction | None = None,
    variants: Mapping[str, AnyFunction] | None = None,
    sequence: Places = (),
    state: int | None = None,
) -> Example:
    """Check the arguments of `check_function`, and gather them. This calls nothing."""
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"args is a tuple of positional arguments, not {type(args).__name__}; "
            "bind keywords with functools.partial"
        )
    if not isinstance(variants, Mapping | None):
        raise UsageError(f"variants is a dict of functions by name, not {type(variants).__name__}")
    named = {str(name): variant for name, variant in (variants or {}).items()}
    functions = {"fn": fn} | {f"the variant {name!r}": variant for name, variant in named.items()}
    functions |= {} if reference is None else {"reference": reference}
    for name, function in functions.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, not {short(function)}")
    if state is not None and (type(state) is not int or not 0 <= state < len(args)):
        raise UsageError(f"state is the place of one of the {len(args)} args, not {short(state)}")
    # A state may start out as None or as an empty cache.
    empty = state if state is not None and not tensors_in(args[state]) else None
    batched, mutates, sequence = (
        _places(kind, given, args, empty)
        for kind, given in (("batched", batched), ("mutates", mutates), ("sequence", sequence))
    )
    rows = sorted(place for place in {*batched, *sequence, state} if place not in (None, empty))
    example = Example(tuple(args), tuple(rows), mutates, reference, named, sequence, state)
    _check_batch_axes(example)
    _check_token_axes(example)
    return example


def _places(kind: str, given: Places, args: Sequence[Any], empty: int | None) -> tuple[int, ...]:
    places = list(given) if isinstance(given, Iterable) else [given]
    for place in places:
        if type(place) is not int or not 0 <= place < len(args):
            raise UsageError(
                f"{kind} holds {short(place)}, which is not the place of an argument: "
                f"args has {len(args)}, counted from 0"
            )
        if not tensors_in(args[place]) and place != empty:
            what = type(args[place]).__name__
            hint = "; pass a tensor, and call tolist() in the function" * (what == "list")
            raise UsageError(
                f"{kind} holds {place}, but argument {place} is {what}, not a tensor{hint}"
            )
    return tuple(sorted(set(places)))


def _check_batch_axes(example: Example) -> None:
    if not example.batched:
        raise UsageError("batched is empty; give the place of each argument that has a batch axis")
    for place in example.batched:
        for x in example.tensors([place]):
            if x.layout != torch.strided or x.is_nested:
                raise UsageError(f"batched holds {place}, but argument {place} is sparse or nested")
            if not x.ndim or not len(x):
                raise UsageError(
                    f"batched holds {place}, but argument {place} has the shape {tuple(x.shape)}, "
                    "with no rows along a first axis"
                )
            if len(x) != example.rows:
                raise UsageError(
                    f"the batch axes are unequal: argument {example.batched[0]} has a first axis "
                    f"of {example.rows}, and argument {place} of {len(x)}. "
                    "Leave out of batched whatever all rows share"
                )


def _check_token_axes(example: Example) -> None:
    if example.state is not None and (not example.sequence or example.state in example.sequence):
        raise UsageError("state needs sequence: the places of the other arguments that hold tokens")
    if not example.sequence:
        return
    tensors = example.tensors(example.sequence)
    if {x.shape[1:2] for x in tensors} != {tensors[0].shape[1:2]} - {(), (0,)}:
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise UsageError(f"sequence needs a second axis of one length, but its shapes are {shapes}")
    if example.tokens == 1 and any(x.dtype in (torch.int32, torch.int64) for x in tensors):
        raise UsageError("give the example two tokens or more, to show if an integer is a position")
    if others := {*example.mutates} - {*example.sequence, example.state}:
        raise UsageError(
            f"mutates holds {min(others)}, but only the state is carried from call to call; "
            "make it part of the state, with a row for each request"
        )
