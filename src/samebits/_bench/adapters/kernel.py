"""Defines `Kernel`: one implementation of an op, with its claims and its requirements."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from samebits._bench.adapters.clone import fresh_copy
from samebits._bench.adapters.example import Example
from samebits._core.gpus import emulated_gpu
from samebits._core.pulse import beat
from samebits._core.records.environment import installed_version
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.kernel_specs import is_builtin

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Kernel:
    op: str
    name: str
    function: Function | None = None
    # In place of `function`: given one call's arguments, returns the function for calls like it.
    # Work that an engine does ahead of time goes here, outside the timed region: reading a mask,
    # quantising a weight.
    plan: Callable[..., Function] | None = None
    parts: Mapping[str, "Kernel"] = field(default_factory=dict)  # for verify: a kernel per op
    devices: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[str, ...] = FLOATS
    claims: tuple[str, ...] = ()
    skips: Mapping[str, str] = field(default_factory=dict)  # checks that do not apply, and why
    precision: str | None = None  # where it is lower than the dtype's
    serving: bool = False
    page_size: int = 16
    slowness: int = 1  # roughly, against a tuned kernel. It divides the wide sweep's budget.
    control: bool = False  # varies on purpose
    emulable: bool = False  # it runs on the CPU while a GPU is emulated
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext
    missing: Callable[[], str | None] = lambda: None  # what this machine lacks for it
    distribution: str | None = None  # the package that it comes from, as pip names it
    spec: str | None = None  # how another process can find it
    # For the op `function`. Until it has one, `function` is the builder that gives it one.
    example: Example | None = None

    def unavailable(self, device: torch.device, dtype: str | None = None) -> str | None:
        """Say why the kernel cannot run on this device or in this dtype."""
        if device.type not in self.devices and not (self.emulable and emulated_gpu()):
            if "cuda" in self.devices:
                return "needs a CUDA GPU"
            return f"runs only on a CPU, not on {device.type}; measure it with --device cpu"
        if dtype is not None and dtype not in self.dtypes:
            return f"takes only {', '.join(self.dtypes)}"
        reasons = (part.unavailable(device, dtype) for part in self.parts.values())
        return self.missing() or next(filter(None, reasons), None)

    def version(self) -> str | None:
        """Return the installed releases that it comes from, as in "vllm 0.36.0"."""
        releases = {part.version() for part in self.parts.values()}
        if self.distribution and (installed := installed_version(self.distribution)):
            releases.add(f"{self.distribution} {installed}")
        return ", ".join(sorted(filter(None, releases))) or None

    def fresh(self) -> "Kernel | None":
        """Copy a user's function with its Python state, such as an autotuner's choices."""
        twin = fresh_copy(self.function) if self.function and not is_builtin(self.name) else None
        return replace(self, function=twin) if twin is not None else None

    @contextmanager
    def configured(self) -> Iterator[None]:
        beat()
        with ExitStack() as stack:
            for kernel in (self, *self.parts.values()):
                stack.enter_context(kernel.settings())
            yield

    def call_site(self) -> Function:
        """Return a function for calls with the same weight or mask. Its first call plans."""
        if self.function is not None:
            return self.function
        planned: list[Function] = []

        def call(*args: Any, **options: Any) -> Any:
            assert self.plan is not None
            if not planned:
                planned.append(self.plan(*args, **options))
            return planned[0](*args, **options)

        return call
