"""Calling a user's function, and seeing that it writes only where it said."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from samebits._bench.adapters.caller import ALTERED
from samebits._bench.adapters.clone import tensors_in
from samebits._bench.adapters.example import AnyFunction
from samebits._bench.ops.function.arguments import as_numbers, is_dense
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, describe
from samebits._core.pulse import beat


class Raised(KernelError):
    """The function itself raised."""


def call(function: AnyFunction, args: Sequence[Any], who: str) -> Any:
    try:
        return function(*args)
    except NotImplementedError:
        raise
    except Exception as error:
        raise Raised(f"{who} raised {describe(error)}") from error
    except SystemExit as error:
        raise KernelError(f"{who} raised {describe(error)}") from error
    finally:
        beat()


def watch(
    args: Sequence[Any], places: Sequence[int], by_bits: Sequence[int], who: str
) -> Callable[[], None]:
    """Returns a function that raises if an argument at one of `places` has been written since.

    A write through a raw pointer shows only in the bits, which cost a copy to compare.
    """
    before = [
        (place, x, _marks(x), x.clone() if place in by_bits and has_bits(x) else None)
        for place in places
        for x in tensors_in(args[place])
    ]

    def check() -> None:
        for place, x, marks, copy in before:
            if _marks(x) != marks or not (copy is None or _equal(x, copy)):
                raise KernelError(
                    f"{who} {ALTERED}: it wrote to argument {place}. "
                    f"If it is meant to, add {place} to mutates"
                )

    return check


def has_bits(x: Tensor) -> bool:
    """A sparse tensor's, or a subclass's, cannot be read as one array."""
    return is_dense(x) or x.is_quantized or x.is_complex()


def _equal(a: Tensor, b: Tensor) -> bool:
    return same_bits(as_numbers(a), as_numbers(b))


def _marks(x: Tensor) -> tuple[Any, ...]:
    return x._version, is_dense(x) and (x.shape, x.stride())
