"""Calling a kernel, and holding it to its op's contract."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, describe
from samebits._core.pulse import beat
from samebits._core.suites.ops import OPS
from samebits_kernels import PagedBatch

_Value = TypeVar("_Value")
ALTERED = "altered its inputs"


class Caller:
    """What one case keeps between calls of its kernel. Timing needs one that is not `guarded`."""

    def __init__(self, kernel: Kernel, *, guarded: bool = True) -> None:
        self.kernel, self.guarded = kernel, guarded
        self._remembered: dict[Hashable, Any] = {}
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}

    def remember(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def site(self, part: str | None = None, weight: str | None = None) -> Function:
        """The kernel, or one of its parts, as a function. One for a named weight is kept."""
        if weight is not None:
            return self.remember((part, weight), partial(self.site, part))
        kernel = self.kernel.parts[part] if part else self.kernel
        function = kernel.call_site()
        return partial(self._guard, kernel, function) if self.guarded else function

    def protect(self, *weights: object) -> None:
        """Weights are too large to compare after every call, so `check_weights` does it once."""
        for weight in weights:
            if self.guarded and isinstance(weight, Tensor):
                address = weight.data_ptr()
                if address not in self._weights:
                    self._weights[address] = weight, weight.clone()

    def check_weights(self) -> None:
        if not all(same_bits(*pair) for pair in self._weights.values()):
            raise KernelError(f"the kernel {ALTERED}: a weight changed")

    def _guard(self, kernel: Kernel, function: Function, *args: Any, **options: Any) -> Tensor:
        who = "the kernel" if kernel is self.kernel else f"the {kernel.op} kernel"
        tensors = list(_tensors(args))
        before = [(x.shape, x.stride(), x._version) for x in tensors]
        copies = [(x, x.clone()) for x in tensors if x.data_ptr() not in self._weights]
        try:
            out = function(*args, **options)
        except NotImplementedError:
            raise  # the kernel declines this call, which skips the schedule
        except (Exception, SystemExit) as error:
            raise KernelError(f"{who} raised {describe(error)}") from error
        finally:
            beat()
        # A write through a raw pointer leaves the version as it was, so the bits are compared too.
        if before != [(x.shape, x.stride(), x._version) for x in tensors] or not all(
            same_bits(*pair) for pair in copies
        ):
            raise KernelError(f"{who} {ALTERED}")
        if not isinstance(out, Tensor):
            raise KernelError(f"{who} returned {type(out).__name__}, not a tensor")
        first = args[0]
        shape = OPS[kernel.op].output_shape(*args)
        for what, got, expected in (
            ("shape", tuple(out.shape), shape),
            ("dtype", out.dtype, first.dtype),
            ("device", out.device, first.device),
        ):
            if got != expected:
                raise KernelError(f"{who} returned the wrong {what}: {got}, not {expected}")
        # The decoder feeds one call's output to the next, and a kernel may reuse its buffer.
        return out.detach() if kernel is self.kernel else out.detach().clone()


def _tensors(args: tuple[Any, ...]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, PagedBatch):
            yield from _tensors(tuple(getattr(arg, field.name) for field in fields(arg)))
        elif isinstance(arg, Tensor):
            yield arg
