"""The first few calls of a function, which find out what it gives and what it takes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from samebits._bench.adapters.caller import call
from samebits._bench.adapters.example import AnyFunction, Example
from samebits._bench.ops.function.arguments import Arguments, watch
from samebits._bench.ops.function.results import Misfit, Results
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, Raised, UsageError

THE_FUNCTION = "the function"


@dataclass(frozen=True)
class Survey:
    results: Results
    on_example: Tensor  # as `results.matrix` gives it
    all_zero: bool  # there, and on other rows
    smallest: int  # batch that the function takes
    varies: bool  # whether it can be given rows that are not the example's
    # Where rows say at which places of a shared argument to write, two that repeat will collide:
    addresses: bool
    repeats: bool  # whether that is harmless, provided that the two are equal


def variant_name(name: str) -> str:
    return f"the variant {name!r}"


def survey(function: AnyFunction, arguments: Arguments) -> Survey:
    """A mistake in how the function was described is a UsageError."""
    example = arguments.example
    try:
        args = arguments.as_given()
        out = _watched(function, example, args, THE_FUNCTION)
        results = Results(example, out, args)
        first = results.matrix(out, args, THE_FUNCTION).clone()
        smallest = _smallest(function, arguments, results)
    except Misfit as misfit:
        raise UsageError(f"{misfit}{_remedy(function, example) or ''}") from None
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
    check = watch(args, read, read, who)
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
    """One size besides the example's is always tried, since that shows which axis is the batch."""
    rows = arguments.example.rows
    factors = (n for n in range(1, rows) if rows % n == 0)
    for size in sorted({*range(1, 9), 16, 32, 64, 128, *factors, 2 * rows} - {rows}):
        try:
            args = arguments.for_call(arguments.shared(), range(size))
            _matrix(function, arguments, results, args)
            return min(size, rows)
        except Raised as error:
            if remedy := _remedy(function, arguments.example):
                raise UsageError(
                    f"for a batch of {size}, {str(error).rstrip('.')}{remedy}"
                ) from None
            raise Raised(f"for a batch of {size}, {error}") from error
        except NotImplementedError:
            pass
    return rows


def _remedy(function: AnyFunction, example: Example) -> str | None:
    """Return a sentence that names another `batched`, with which other batch sizes work."""
    axes = {at: axis for at in range(len(example.args)) if (axis := _first_axis(example, at))}
    guesses = [{*example.batched} ^ {at} for at in axes if axes[at] == example.rows]
    for place, axis in axes.items():
        guesses += [{at for at in axes if axes[at] == axis}, {place}]
    for guess in dict.fromkeys(tuple(sorted(places)) for places in guesses):
        if guess and guess != example.batched and _fits(function, replace(example, batched=guess)):
            return f". It works with batched={guess}"
    return None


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
