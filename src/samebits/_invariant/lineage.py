"""Tracks which tensors were computed from the covered modules, and how.

A mark belongs to a storage, so views and writes in place need no tracking of their own.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module, Parameter

from samebits._invariant import NotInvariantError
from samebits._invariant.state import gap, report, running, shared


class Kind(Enum):
    PARAMETER = auto()  # stays so, whatever is written to it
    WEIGHT = auto()  # a buffer, or computed from parameters and buffers alone
    ACTIVATION = auto()


PARAMETER, WEIGHT, ACTIVATION = Kind
# A statistic of the batch, such as a loss, is harmless until it is spread back over the rows.
# Its mark is the error to report then.
Mark = Kind | NotInvariantError | None
PER_ROW = "Reduce over each row's own axes instead, or use a constant."

marks: WeakKeyDictionary[Any, Mark] = WeakKeyDictionary()


def mark_of(x: Any) -> Mark:
    try:
        return marks.get(x.untyped_storage()) or (WEIGHT if _is_new_parameter(x) else None)
    except (AttributeError, RuntimeError):  # not a tensor, or one without a storage
        return None


def _is_new_parameter(x: Tensor) -> bool:
    """An adapter may be added to a module after the block has begun."""
    return running.block is not None and isinstance(x if x._base is None else x._base, Parameter)


def is_weight(mark: Mark) -> bool:
    return mark is PARAMETER or mark is WEIGHT


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def mark_result(result: Any, mark: Mark) -> None:
    """Integers are left unmarked, since token ids and masks are exact wherever they go."""
    for x in (result,) if type(result) is Tensor else tensors_in([result]):
        if mark is not ACTIVATION or x.is_floating_point() or x.is_complex():
            try:
                storage = x.untyped_storage()
            except RuntimeError:
                continue
            old = marks.setdefault(storage, mark)
            if old is not mark and mark is not WEIGHT and old not in (PARAMETER, ACTIVATION):
                marks[storage] = mark


def derived(operands: Sequence[Tensor]) -> Mark:
    """Return the mark of an op's result, and report a statistic that the op spreads over rows."""
    unmarked = None if running.block is None else ACTIVATION
    marked = [(x, mark_of(x) or (unmarked if x.ndim else None)) for x in operands]
    others = [(x, mark) for x, mark in marked if not is_weight(mark) and (mark or x.ndim)]
    if not others:
        return WEIGHT if any(mark for _, mark in marked) else unmarked
    for x, mark in others:
        if isinstance(mark, NotInvariantError):
            rows = [y for y, kind in others if kind and y.ndim > 1 and y.is_floating_point()]
            if any(spreads(x, y) for y in rows) and gap(mark.op):
                report(mark)
            elif not any(kind is ACTIVATION and y.ndim > 1 for y, kind in others):
                return mark
    return ACTIVATION if any(mark for _, mark in marked) else None


def spreads(statistic: Tensor, rows: Tensor) -> bool:
    """Whether `statistic` is broadcast along the first axis of `rows` that has several entries."""
    axis = next((axis - rows.ndim for axis, size in enumerate(rows.shape) if size > 1), -1)
    if axis == -1 or statistic is rows:
        return False
    return statistic.ndim < -axis or statistic.shape[axis] == 1 or not statistic.stride(axis)


def mark_weights(modules: Iterable[Module], undo: ExitStack) -> None:
    def mark_one(x: Any, kind: Kind, undo: ExitStack) -> None:
        with suppress(RuntimeError, ValueError):  # sparse, or not yet initialised
            marks[x.untyped_storage()] = kind
            undo.callback(lambda: marks.pop(x.untyped_storage(), None))
        for name in x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ():
            if isinstance(part := getattr(x, name), Tensor):  # of a quantised weight
                mark_one(part, kind, undo)

    for module in modules:
        for table, kind in ((module._parameters, PARAMETER), (module._buffers, WEIGHT)):
            for x in tensors_in(table.values()):
                undo.enter_context(shared(id(x), lambda undo: mark_one(x, kind, undo)))  # noqa: B023
