"""Copies a user's function with its Python state, so that calling the copy leaves it untouched.

`copy.deepcopy` shares functions, and would duplicate weights. This copies only the containers,
functions and objects of the kernel's own module, which is where an autotuner keeps its choices.
The same walk finds and replaces the tensors in a function's arguments, or in the function.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

_MOST = 10_000  # a larger container is data, not state


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return a copy with its own state, or None if there is nothing that Python can copy."""
    try:
        twin = _Copier(function).copied(function)
    except Exception:  # an object may refuse to be copied, in any way
        return None
    return None if twin is function else twin


def with_tensors(convert: Callable[[Tensor], Tensor], thing: Any) -> Any:
    """Return a copy of an argument or a function, with each tensor that it holds converted."""
    return convert(thing) if isinstance(thing, Tensor) else _Copier(thing, convert).copied(thing)


def tensors_in(thing: Any) -> list[Tensor]:
    """Return the tensors that `with_tensors` reaches."""
    tensors: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        tensors.append(x)
        return x

    try:
        with_tensors(note, thing)
    except Exception:
        return []
    return tensors


class _Copier:
    def __init__(self, root: Any, convert: Callable[[Tensor], Tensor] | None = None) -> None:
        inner = root.func if isinstance(root, partial) else root
        self.module, self.convert = getattr(inner, "__module__", None), convert
        self.twins: dict[int, Any] = {}

    def copied(self, thing: Any) -> Any:
        if self.convert and isinstance(thing, Tensor):
            return self.convert(thing)
        if id(thing) in self.twins:
            return self.twins[id(thing)]
        if type(thing) is FunctionType:
            return self._function(thing) if thing.__module__ == self.module else thing
        if type(thing) is MethodType:
            return MethodType(self.copied(thing.__func__), self.copied(thing.__self__))
        if type(thing) is partial:
            return partial(*self.copied((thing.func, *thing.args)), **self.copied(thing.keywords))
        if type(thing) is tuple:
            return tuple(map(self.copied, thing))
        if isinstance(thing, tuple) and hasattr(thing, "_make"):
            return thing._make(map(self.copied, thing))
        is_state = type(thing) is SimpleNamespace or type(thing).__module__ == self.module
        is_state |= bool(self.convert) and (isinstance(thing, nn.Module) or is_dataclass(thing))
        container = isinstance(thing, dict | list | set) and len(thing) <= _MOST
        # An object that frees something when it dies must not have a twin that frees it again.
        if not (is_state or container) or isinstance(thing, type) or hasattr(thing, "__del__"):
            return thing
        twin = self.twins[id(thing)] = copy.copy(thing)
        if isinstance(thing, list):
            twin[:] = map(self.copied, thing)
        elif isinstance(thing, dict):
            twin.update({key: self.copied(value) for key, value in thing.items()})
        elif twin is not thing and hasattr(thing, "__dict__"):
            vars(twin).update({key: self.copied(value) for key, value in vars(thing).items()})
        elif twin is not thing and is_dataclass(thing):  # with slots, and maybe frozen
            for name in (field.name for field in fields(thing)):
                object.__setattr__(twin, name, self.copied(getattr(thing, name)))
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        names = self.twins.setdefault(id(function.__globals__), dict(function.__globals__))
        cells = function.__closure__ or ()
        fresh = [cell for cell in cells if id(cell) not in self.twins]
        self.twins |= {id(cell): CellType() for cell in fresh}
        closure = tuple(self.twins[id(cell)] for cell in cells)
        twin = self.twins[id(function)] = FunctionType(function.__code__, names, closure=closure)
        for cell in fresh:
            with suppress(ValueError):  # the cell is empty
                self.twins[id(cell)].cell_contents = self.copied(cell.cell_contents)
        for name in function.__globals__.keys() & set(_names(function.__code__)):
            names[name] = self.copied(function.__globals__[name])
        for part in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(twin, part, self.copied(getattr(function, part)))
        return twin


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
