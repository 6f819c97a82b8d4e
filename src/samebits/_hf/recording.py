"""Records a hash of each module's input and output for each token, so that runs can be compared.

Two ways of batching run different ops, which cannot be paired. They do run the same modules.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from samebits._hf.session import Places
from samebits._hf.steps import Layouts, Place, Splitter, Step, as_array, is_dense, read_step

_ROUTE_VALUES = 32

# Which modules get hooks. "layers" leaves out what is inside a layer, but for its experts.
Depth = Literal["all", "layers", "root"]


class Boundary(NamedTuple):
    """The input of a module, or one of its outputs."""

    module: str
    entering: bool
    part: int  # among the outputs. Only an outermost call has more than its first recorded
    repeat: int  # how often this token has passed here before


class Finiteness(IntEnum):
    FINITE = 0
    MASKED = 1  # some are -inf
    BROKEN = 2  # there is a NaN or +inf, or all are -inf


class RowSummary(NamedTuple):
    """What is kept of one token's values at one boundary."""

    size: int
    digest: int
    finiteness: Finiteness
    ops: tuple[Any, ...]  # that ran since the boundary before, if they were listened for


class Route(NamedTuple):
    """Where a mixture of experts sent a token."""

    experts: list[int]
    hidden: np.ndarray  # the first few values of the router's input


@dataclass
class Recording:
    model: Module
    layers: dict[str, int]
    steps: list[Step] = field(default_factory=list)
    places: dict[int, Place] | None = None  # by slot, if the run said where its tokens belong
    rows: dict[Boundary, dict[int, RowSummary]] = field(default_factory=dict)
    order: list[Boundary] = field(default_factory=list)  # in which a token passes them
    running: dict[Boundary, str] = field(default_factory=dict)  # the module that led up to each
    ran: dict[str, None] = field(default_factory=dict)  # the modules that gave an output, in order
    outermost: set[str] = field(default_factory=set)  # those that no other module called
    experts: dict[str, dict[int, Route]] = field(default_factory=lambda: defaultdict(dict))
    store: Any = None  # if given, it keeps the output rows of the layers and the model in full

    def layer_of(self, name: str) -> int | None:
        return next((n for layer, n in self.layers.items() if within(name, layer)), None)


class Recorder:
    """Hooks a model's modules, and records what passes their boundaries in each step.

    A step starts at each outermost call of the model, or of the module that the run began with.
    Other outermost calls, such as of a head apart from its trunk, belong to the step before.
    """

    def __init__(self, model: Module, store: Any = None) -> None:
        self.recording = Recording(model, _layers(model), store=store)
        self.ops: list[Any] = []
        self._next_places: Places | None = None
        self._entry_module: str | None = None
        self._splitter: Splitter | None = None
        self._stack: list[tuple[str, Layouts]] = []
        self._passes: Counter[tuple[str, bool, int, int]] = Counter()
        self._last: Boundary | None = None

    def watch(self, places: Places) -> None:
        """Take the places of the next step's tokens. If they are empty, it is not recorded."""
        self._next_places = places

    @contextmanager
    def listening(self, depth: Depth = "all") -> Iterator[Recording]:
        recording = self.recording
        with ExitStack() as hooks:
            for name, module in recording.model.named_modules():
                inner = recording.layer_of(name) is not None and not name.endswith("experts")
                if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    recording.ran[name] = None
                elif depth == "all" or not (name if depth == "root" else inner):
                    before, after = (_hook(method, name) for method in (self._enter, self._leave))
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(
                        module.register_forward_hook(after, with_kwargs=True, always_call=True)
                    )
            yield recording

    def _enter(self, name: str, module: Module, args: Any, kwargs: Any) -> None:
        if not self._stack and (self._entry_module is None or name in ("", self._entry_module)):
            self._entry_module = name
            self._begin(module, args, kwargs)
        outer, known = self._stack[-1] if self._stack else ("", {})
        self._stack.append((name, known := dict(known)))
        inputs = _floats([*args, kwargs.get("hidden_states"), *kwargs.values()])
        self._cross(name, True, dict(enumerate(inputs[:1])), outer, known)
        if name.endswith("experts") and self._splitter:
            self._route(name, [*args, *kwargs.values()], self._splitter.slots.ravel().tolist())

    def _leave(self, name: str, module: Module, args: Any, kwargs: Any, output: Any = None) -> None:
        _, known = self._stack.pop()
        if not self._stack:
            self.recording.outermost.add(name)
        outputs = _floats(output)[: 1 if self._stack else None]
        # A static cache, returned whole, holds other tokens and whatever was left in it.
        held = _floats([*module._buffers.values(), *vars(module).values()])
        held += _floats([*args, *kwargs.values()])[1:]
        storages = {x.untyped_storage().data_ptr() for x in held}
        parts = {
            n: x for n, x in enumerate(outputs) if x.untyped_storage().data_ptr() not in storages
        }
        if outputs and self._splitter:
            self.recording.ran[name] = None
        self._cross(name, False, parts, name, known)

    def _begin(self, module: Module, args: Any, kwargs: Any) -> None:
        recording, told = self.recording, self._next_places
        first = recording.steps[-1].first + recording.steps[-1].keys.size if recording.steps else 0
        step = None if told is not None and not told else read_step(module, args, kwargs, first)
        self._splitter, self._last = Splitter(step) if step else None, None
        self._passes.clear()
        if step is not None:
            recording.steps.append(step)
        if step is not None and told:
            places = enumerate((place for row in told for place in row), first)
            recording.places = recording.places or {}
            recording.places |= {slot: place for slot, place in places if place is not None}

    def _cross(
        self, name: str, entering: bool, parts: dict[int, Tensor], running: str, known: Layouts
    ) -> None:
        """Record the tensors that cross a boundary, token by token."""
        if self._splitter is None:
            return
        recording, ops = self.recording, tuple(self.ops)
        keep = not entering and (name in recording.layers or len(self._stack) < 2)
        for part, x in parts.items():
            # An expert sees some tokens, in an order of its own, whatever its shape suggests.
            rows = self._splitter.split(as_array(x), known, by_shape="experts." not in name)
            for slot, row in rows.items():
                boundary = Boundary(name, entering, part, self._passes[name, entering, part, slot])
                self._passes[name, entering, part, slot] += 1
                if boundary not in recording.rows:
                    after = recording.order.index(self._last) if self._last else -1
                    recording.order.insert(after + 1, boundary)
                    recording.rows[boundary], recording.running[boundary] = {}, running
                self._last = boundary
                seen = RowSummary(row.size, hash(row.tobytes()), _finiteness(row), ops)
                recording.rows[boundary][slot] = seen
                if keep and recording.store is not None:
                    recording.store[boundary, slot] = torch.from_numpy(row)
                self.ops.clear()

    def _route(self, name: str, inputs: list[Any], slots: list[int]) -> None:
        """Record the router's choice [tokens, k], which transformers gives to its experts."""
        for x in inputs:
            if is_dense(x) and x.dtype == torch.long and x.ndim == 2 and len(x) == len(slots):
                for hidden in _floats(inputs)[:1]:
                    heads = as_array(hidden.reshape(len(x), -1)[:, :_ROUTE_VALUES]).copy()
                    routes = map(Route, map(sorted, x.tolist()), heads)
                    self.recording.experts[name] |= zip(slots, routes, strict=True)


def within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _hook(method: Callable[..., None], name: str) -> Callable[..., None]:
    def hook(*call: Any) -> None:
        with torch._C.DisableTorchFunction():  # our ops are not the model's
            method(name, *call)

    return torch.compiler.disable(hook) if "torch._dynamo" in sys.modules else hook


def _finiteness(row: np.ndarray) -> Finiteness:
    if np.isfinite(row).all():
        return Finiteness.FINITE
    return Finiteness.MASKED if np.isfinite(row.max()) else Finiteness.BROKEN


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, Tensor | tuple | list):
        value = list(getattr(value, "__dict__", {}).values())  # such as a dataclass
    items = [value] if isinstance(value, Tensor) else value
    return [x for x in items if is_dense(x) and x.is_floating_point() and x.ndim and x.numel()]


def _layers(model: Module) -> dict[str, int]:
    """Number the layers, which are the members of the list that holds the most weights."""
    lists = [
        (sum(p.numel() for p in module.parameters()), name, module)
        for name, module in model.named_modules()
        if isinstance(module, ModuleList | Sequential)
        or (isinstance(module, ModuleDict) and all(key.isdigit() for key in module))
    ]
    if not lists:
        return {}
    _, name, layers = max(lists, key=lambda entry: entry[0])
    return {f"{name}.{key}".lstrip("."): n for n, key in enumerate(layers._modules)}
