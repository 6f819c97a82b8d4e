"""Imports an engine's kernels without starting the engine.

A plain import loads CUDA extensions and plugins, sets environment variables and patches torch. So
each mode gets a private copy of the package, in which empty modules replace all that.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass
from functools import cache, partial
from importlib import util
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core import cuda
from samebits._core.errors import Unsupported, describe
from samebits._core.gpus import emulated_gpu
from samebits._core.records.environment import installed_version
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.ops import OPS

DRAFTS_UNKNOWN = "the engine has a path for drafts, and a call does not say that it holds drafts"
_DTYPES = dict.fromkeys(("softmax", "log_softmax", "rmsnorm"), FLOATS)
_BATCH_INVARIANCE = ("rerun", "batch", "position", "neighbours")
_Modules = dict[str, ModuleType]
_installed: dict[str, _Modules] = {}
_context = Context()  # keeps an engine's `triton.set_allocator` from other kernels


@dataclass(frozen=True)
class Engine:
    """One package in one mode, default or invariant."""

    package: str
    distribution: str
    prepare: Callable[[bool], None]  # sets up a new copy, given whether the mode is invariant
    invariant: bool = False

    def kernel(self, op: str, function: Function | str, **skips: str) -> Kernel:
        """Make a kernel from glue that takes the engine and the op's arguments.

        A string names a function of the engine that needs no glue. Attention's glue is a plan: it
        returns the function to call. `skips` gives the checks that do not apply, and why.
        """
        glue = (lambda _, *x: self.get(function)(*x)) if isinstance(function, str) else function
        call, paged = partial(self._drive, glue, self), OPS[op].paged
        return Kernel(
            op,
            self.package.partition("_")[0] + "-invariant" * self.invariant,
            plan=lambda *args, **how: partial(self._drive, call(*args, **how)) if paged else call,
            devices=("cuda",),
            dtypes=_DTYPES.get(op, ("fp16", "bf16")),
            claims=_BATCH_INVARIANCE if self.invariant else (),
            skips=skips,
            serving=paged,
            emulable=True,
            settings=self._active,
            missing=self._missing,
            distribution=self.distribution,
        )

    def get(self, name: str) -> Any:
        """Return `module:attribute` from this mode's copy, with `module` inside the package."""
        return _resolve(self, emulated_gpu(), name)

    def _missing(self) -> str | None:
        if not installed_version(self.distribution):
            install = f"pip install --no-deps {self.distribution} einops packaging regex"
            return f"{self.distribution} is not installed: {install}"
        return cuda.needs_triton()

    def _drive(self, function: Function, *args: Any, **options: Any) -> Any:
        try:
            return _context.run(function, *args, **options)
        except (NotImplementedError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # these are private interfaces, so the fault may well be ours
            release = f"{self.distribution} {installed_version(self.distribution)}"
            raise Unsupported(f"samebits cannot drive {release}: {describe(error)}") from error

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Put this mode's copy in `sys.modules`, since engines import inside functions too."""
        count = (lambda: 1) if emulated_gpu() else torch.cuda.device_count
        outer = _install(self.package, _modules(self, emulated_gpu()))
        try:
            with patch.object(torch.cuda, "device_count", count):
                yield
        finally:
            _install(self.package, outer)


def _install(package: str, modules: _Modules) -> _Modules:
    """Swap the package's modules in `sys.modules` for these, and return those that were there."""
    outer = _installed.get(package, {})
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    outer.clear()
    outer.update({name: sys.modules.pop(name) for name in names})
    sys.modules.update(modules)
    _installed[package] = modules
    return outer


@cache
def _modules(engine: Engine, gpu: str | None) -> _Modules:
    return {}


@cache
def _prepare(engine: Engine, gpu: str | None) -> None:
    engine.prepare(engine.invariant)


@cache
def _resolve(engine: Engine, gpu: str | None, name: str) -> Any:
    with engine._active(), patch.dict(os.environ):
        _prepare(engine, gpu)
        return resolve_name(f"{engine.package}.{name}")


def stand_in(*names: str, **attributes: Any) -> None:
    """Replace modules without running them. A package's own modules can still be imported.

    Any other name can be imported from a stand-in too, but raises if it is called.
    """
    for name in names:
        package, *inner = name.split(".")
        spec = util.find_spec(package)
        assert spec and spec.submodule_search_locations, f"{package} cannot be imported"
        folder = Path(spec.submodule_search_locations[0], *inner)
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(attributes, __path__=[str(folder)], __spec__=spec)
        vars(module)["__getattr__"] = partial(_absent, folder)


def _absent(folder: Path, name: str) -> type:
    if name.startswith("__") or (folder / name).exists() or (folder / f"{name}.py").exists():
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"it calls {folder.name}.{name}, which is not loaded")

    return type(name, (), {"__new__": refuse})


def gpu() -> Any:
    return torch.cuda.get_device_properties(torch.cuda.current_device())


def require_dense(*tensors: Tensor) -> None:
    if any(x.stride(-1) != 1 for x in tensors):
        raise Unsupported("the engine needs each head's channels side by side")


def packed(*args: Any) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return linear_attention's inputs as [1, B * L, ...], a [B, H, Dv, Dk] state, and starts."""
    *inputs, beta, state = args
    if beta is None:
        raise Unsupported("the engine's Mamba-2 kernels scale each input by its own decay rate")
    starts = torch.arange(len(state) + 1, dtype=torch.int32, device=state.device) * beta.shape[1]
    state = state.mT.clone(memory_format=torch.contiguous_format)
    return [x.flatten(0, 1)[None] for x in (*inputs, beta)], state, starts
