"""Finds arithmetic that mixes the rows of a batch, which is taken to lie along the first axis.

`reduces_batch` knows the usual reductions by name, wherever they run. `watch` follows one module's
call, and catches the rest, such as `x.flatten().kthvalue(k)`, `(x > 6).any(0)` or `x.roll(1, 0)`.
A transformers model has the self-test instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from samebits._invariant import NotInvariantError, rules
from samebits._invariant.gradients import Func
from samebits._invariant.lineage import PER_ROW, mark_of, spreads, tensors_in
from samebits._invariant.state import gap, report, running, setting

_BROADCASTING = """
    add sub subtract mul multiply div divide truediv true_divide floordiv pow radd rsub rmul rdiv
    rtruediv iadd isub imul idiv itruediv where masked_fill clamp clamp_min clamp_max clip maximum
    minimum max min lerp addcmul addcdiv gt ge lt le and or
""".split()  # noqa: SIM905
_PRODUCTS = ("matmul", "mm")
_MOVES = {"roll": 2, "flip": 1, "cumsum": 1}  # and the place of their axes among the arguments


def reduces_batch(name: str, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether one of `rules.REDUCTIONS` or `rules.ALONG_AN_AXIS` works along the batch."""
    x, place = args[0], rules.REDUCTIONS.get(name) or rules.ALONG_AN_AXIS[name]
    dim = args[place] if len(args) > place else kwargs.get("dim")
    if isinstance(dim, Tensor) or not x.is_floating_point() or not x.ndim:
        return False
    if name in rules.ALONG_AN_AXIS:
        return x.ndim > 1 and len(x) > 1 and dim in (0, -x.ndim)
    named = dim is not None and not isinstance(dim, bool) and dim not in ((), [])
    axes = [dim] if type(dim) is int else dim if named else range(x.ndim)
    if x.ndim == 1:  # outside a module this is one row, and inside it may be a flattened batch
        return running.block is not None and not named
    rows = x.shape[:-1].numel() > 1 if len(axes) == x.ndim else len(x) > 1
    return rows and any(axis % x.ndim == 0 for axis in axes)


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

    def _spreads_a_statistic(self, operands: list[Tensor]) -> bool:
        others = [x for x in operands if not self._has_rows(x)]
        # The mode has reported those that it knows by name.
        statistics = [x for x in others if not isinstance(mark_of(x), NotInvariantError)]
        pairs = product(statistics, filter(self._has_rows, operands))
        return any(x.ndim <= rows.ndim and spreads(x, rows) for x, rows in pairs)

    def _moves_rows(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether the op shifts, counts or sums along the batch, as an expert's capacity does."""
        if name in _PRODUCTS and len(args) == 2:
            return args[1].ndim == 2 and self._is_from_batch(args[1]) and self._has_rows(args[1])
        if name not in _MOVES or not args or not self._is_from_batch(x := args[0]):
            return False
        dims = args[_MOVES[name] :] or [kwargs.get("dims", kwargs.get("dim", 0))]
        return self._has_rows(x) and any(dim in (0, -x.ndim) for dim in tree_leaves(dims))

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        result = func(*args, **kwargs)
        if name in ("bool", "int") and isinstance(mark_of(args[0]), NotInvariantError):
            report(gap("a branch on a statistic across the batch", PER_ROW, hooks=False))
        if name in rules.FREE:
            return result
        operands = args[:1] if name in rules.FIRST_OPERAND_ONLY else (*args, *kwargs.values())
        sources = [*filter(self._is_from_batch, tensors_in(operands))]
        if name in _BROADCASTING and self._spreads_a_statistic(sources):
            report(gap("a statistic across the batch", PER_ROW))
        if self._moves_rows(name, args, kwargs):
            report(gap(f"the op {name} across the batch", PER_ROW, hooks=False))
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
