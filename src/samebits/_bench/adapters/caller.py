"""Calls a kernel, and checks that it leaves its inputs alone and returns what its op should."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from samebits._bench.adapters.clone import tensors_in
from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core.bits import as_numbers, has_bits, is_dense, same_bits
from samebits._core.errors import KernelError, Raised, describe
from samebits._core.pulse import beat
from samebits._core.suites.ops import OPS

_Value = TypeVar("_Value")


def call(
    who: str,
    device: torch.device | None,
    function: Callable[..., Any],
    /,
    *args: Any,
    **options: Any,
) -> Any:
    """Call a user's code, and blame it for any exception but NotImplementedError.

    A GPU reports an illegal access only at the next wait, so this waits for `device`. Pass None
    where that must not happen: while a call is timed, or captured in a graph.
    """
    try:
        out = function(*args, **options)
        if device is not None and device.type == "cuda":
            torch.cuda.synchronize(device)
        return out
    except NotImplementedError:
        raise
    except (Exception, SystemExit) as error:
        raise Raised(f"{who} raised {describe(error)}") from error
    finally:
        if device is not None:
            beat()


def watch(x: Tensor, *, by_bits: bool) -> Callable[[], bool]:
    """Return a function that says whether `x` has been written since.

    A write through a raw pointer shows only in the bits, which cost a copy to compare.
    """

    def marks() -> tuple[Any, ...]:
        return x._version, is_dense(x) and (x.shape, x.stride())

    before, copy = marks(), as_numbers(x.clone()) if by_bits and has_bits(x) else None
    return lambda: marks() != before or not (copy is None or same_bits(as_numbers(x), copy))


class Caller:
    """A caller keeps one case's plans and weights. Unless `guarded`, it checks nothing."""

    def __init__(self, kernel: Kernel, *, guarded: bool = True) -> None:
        self.kernel, self.guarded = kernel, guarded
        self._remembered: dict[Hashable, Any] = {}
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}

    def remember(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def site(self, part: str | None = None, weight: str | None = None) -> Function:
        """Return the kernel or one of its parts as a function, planned once for a named weight."""
        if weight is not None:
            return self.remember((part, weight), partial(self.site, part))
        kernel = self.kernel.parts[part] if part else self.kernel
        who = f"the {part} kernel" if part else "the kernel"
        if not self.guarded:
            return partial(call, who, None, kernel.call_site())
        return partial(self._guard, who, kernel, kernel.call_site())

    def protect(self, *weights: object) -> None:
        """Copy weights for `check_weights`, since they are too large to compare at each call."""
        for weight in weights:
            if self.guarded and isinstance(weight, Tensor):
                address = weight.data_ptr()
                if address not in self._weights:
                    self._weights[address] = weight, weight.clone()

    def check_weights(self) -> None:
        if not all(same_bits(*pair) for pair in self._weights.values()):
            raise KernelError("the kernel altered its inputs: a weight changed")

    def _guard(
        self, who: str, kernel: Kernel, function: Function, *args: Any, **options: Any
    ) -> Any:
        device = args[0].device
        watched = [watch(x, by_bits=x.data_ptr() not in self._weights) for x in tensors_in(args)]
        out = call(who, device, function, *args, **options)
        if any(was_written() for was_written in watched):
            raise KernelError(f"{who} altered its inputs")
        forms = OPS[kernel.op].returns(*args)
        results = out if forms[1:] else (out,)
        if not isinstance(results, tuple | list) or len(results) != len(forms):
            raise KernelError(f"{who} returned {type(out).__name__}, not {len(forms)} tensors")
        for result, (shape, dtype) in zip(results, forms, strict=True):
            _check_form(who, result, tuple(shape), dtype, device)
        # The decoder feeds one call's output to the next, and a kernel may reuse its buffer.
        results = [x.detach() if kernel is self.kernel else x.detach().clone() for x in results]
        return results if forms[1:] else results[0]


def _check_form(
    who: str, out: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(out, Tensor):
        raise KernelError(f"{who} returned {type(out).__name__}, not a tensor")
    for what, got, expected in (
        ("shape", tuple(out.shape), shape),
        ("dtype", out.dtype, dtype),
        ("device", out.device, device),
    ):
        if got != expected:
            raise KernelError(f"{who} returned the wrong {what}: {got}, not {expected}")
