"""Refuses a module's call in which a value from the batch is broadcast back over its rows.

The mode knows the usual reductions by name. This catches the result of any other, such as
`x.flatten().kthvalue(k)` or `(x > 6).any(0)`. A transformers model has the self-test instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits._invariant import NotInvariantError, rules
from samebits._invariant.gradients import Func
from samebits._invariant.lineage import PER_ROW, mark_of, spreads, tensors_in
from samebits._invariant.state import gap, report, setting

_BROADCASTING = """
    add sub subtract mul multiply div divide truediv true_divide floordiv pow radd rsub rmul rdiv
    rtruediv iadd isub imul idiv itruediv where masked_fill clamp clamp_min clamp_max clip maximum
    minimum max min lerp addcmul addcdiv gt ge lt le and or
""".split()  # noqa: SIM905


class _Watcher(TorchFunctionMode):
    """Follows what is computed from `batch`, by storage, so that views need no following."""

    def __init__(self, batch: Tensor) -> None:
        self.size, self.storages = len(batch), WeakSet([batch.untyped_storage()])

    def _is_from_batch(self, x: Tensor) -> bool:
        with suppress(RuntimeError):  # it has no storage
            return x.untyped_storage() in self.storages
        return False

    def _has_rows(self, x: Tensor) -> bool:
        """Whether the first axis of `x` counts the batch's rows, or their flattened tokens."""
        if x.ndim < 2 or not x.stride(0):
            return False
        return len(x) % self.size == 0 if x.ndim == 2 else len(x) == self.size

    def _mixes_rows(self, operands: list[Tensor]) -> bool:
        others = [x for x in operands if not self._has_rows(x)]
        # The mode has reported those that it knows by name.
        statistics = [x for x in others if not isinstance(mark_of(x), NotInvariantError)]
        pairs = product(statistics, filter(self._has_rows, operands))
        return any(x.ndim <= rows.ndim and spreads(x, rows) for x, rows in pairs)

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        result = func(*args, **kwargs)
        if name in rules.FREE:
            return result
        operands = args[:1] if name in rules.FIRST_OPERAND_ONLY else (*args, *kwargs.values())
        sources = [*filter(self._is_from_batch, tensors_in(operands))]
        if name in _BROADCASTING and self._mixes_rows(sources):
            report(gap("a statistic across the batch", PER_ROW))
        for x in tensors_in(args[:1] if result is None else [result]) if sources else ():
            with suppress(RuntimeError):
                self.storages.add(x.untyped_storage())
        return result


@contextmanager
def watch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Take the first axis of a call's first argument to be the batch's."""
    x = next(iter((*args, *kwargs.values())), None)
    if type(x) is not Tensor or x.is_sparse or x.is_nested or x.ndim < 2 or len(x) < 2:
        yield
        return
    with setting(watches_batch=True), _Watcher(x):
        yield
