"""Recognises transformers' own code, which many of its models repeat word for word."""

import inspect
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import CodeType
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook

_HUGGING_FACE = {"transformers", "kernels", "huggingface_hub"}
_LIBRARIES = {*_HUGGING_FACE, "torch", *sys.stdlib_module_names}


def is_copy(function: Any, model: str, name: str) -> bool:
    """Whether `function` is, instruction for instruction, the one that `model` has as `name`."""
    if (code := getattr(undecorated(function), "__code__", None)) is None:
        return False
    original: Any = _modeling_file(model)
    for part in name.split("."):
        original = getattr(original, part, None)
    expected = getattr(undecorated(original), "__code__", None)
    if expected is None or not expected.co_filename.endswith(f"modeling_{model}.py"):
        return False  # someone has patched the original
    return _instructions(code) == _instructions(expected)


def undecorated(function: Any) -> Any:
    """Remove our wrapper and transformers' own. Anyone else's stays, since it must still run."""
    function = getattr(function, "_stock", function)
    if isinstance(function, Module) and inspect.ismethod(function.forward):  # from `kernels`
        function = inspect.getclosurevars(function.forward).nonlocals.get("func")
    return inspect.unwrap(function, stop=lambda wrapper: _package(wrapper) not in _HUGGING_FACE)


def _package(function: Any) -> str:
    """Name the package that defines `function`. `wraps` copies its module, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def is_stock(module: Module, *kinds: type) -> bool:
    """Whether `module` is of one of these classes, with no hook and no patched `forward`."""
    if (kind := type(module)) not in kinds or hasattr(kind.forward, "__wrapped__"):
        return False
    return _package(kind.forward) in _LIBRARIES and is_untouched(module)


def is_unpatched(namespace: Mapping[str, Any]) -> bool:
    """Whether no one else has put a function of theirs into this file, class or module."""
    functions = filter(inspect.isfunction, map(undecorated, namespace.values()))
    return all(_package(function) in _LIBRARIES for function in functions)


def is_untouched(module: Module) -> bool:
    """Whether a call of `module` would run its class's `forward`, and no hook."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    backward = module._backward_hooks or module._backward_pre_hooks
    return not (forward or backward or _has_any_global_hook())


def _instructions(code: CodeType) -> tuple[Any, ...]:
    constants = code.co_consts[1:]  # the first is the docstring
    nested = [_instructions(x) if isinstance(x, CodeType) else x for x in constants]
    return code.co_code, code.co_names, nested


@cache
def _modeling_file(model: str) -> Any:
    return import_module(f"transformers.models.{model}.modeling_{model}")
