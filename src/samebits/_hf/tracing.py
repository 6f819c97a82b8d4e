"""What each module took and gave at each token, so that two paths can be laid side by side.

The ops of two schedules cannot be paired. Module boundaries can, by token position.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from samebits._base.bits import as_integers
from samebits._hf.paths import Path, Text
from samebits._hf.session import Places

Place = tuple[int, int]  # a text and a position in it


class Boundary(NamedTuple):
    module: str
    entering: bool
    repeat: int  # for a module that one call of the model runs more than once


@dataclass(frozen=True)
class Culprit:
    """The module that was running when values first differed, all before having been the same."""

    module: str
    kind: str
    layer: int | None
    after: str | None  # the submodules between which its own code ran, if it has any
    before: str | None
    place: Place
    differing: int  # of the tokens compared there
    compared: int


@dataclass
class Trace:
    model: Any
    layers: dict[str, int]
    # Each token's size and hash. Only the layers' outputs are kept whole.
    hashes: dict[Boundary, dict[Place, tuple[int, int]]] = field(default_factory=dict)
    outputs: dict[int, dict[Place, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    # A boundary's turn within a call, the module running up to it, and the boundary before it.
    context: dict[Boundary, tuple[int, str, Boundary | None]] = field(default_factory=dict)


def trace(model: Any, path: Path, texts: Sequence[Text]) -> Trace:
    result = Trace(model, _layers(model))
    places: Places = []
    running: list[str] = []
    passed: list[Boundary] = []
    repeats: Counter[tuple[str, bool]] = Counter()

    def watch(call: Places) -> None:
        nonlocal places
        places = call
        for state in (running, passed, repeats):
            state.clear()

    def cross(name: str, entering: bool, value: Any, is_head: bool) -> None:
        if not places:
            return
        boundary = Boundary(name, entering, repeats[name, entering])
        repeats[name, entering] += 1
        context = len(passed), running[-1] if running else "", passed[-1] if passed else None
        result.context.setdefault(boundary, context)
        passed.append(boundary)
        running.append(name) if entering else running.pop()
        for place, row in _by_token(_first_floats(value), places, is_head):
            digest = hash(as_integers(row).numpy().tobytes())
            result.hashes.setdefault(boundary, {})[place] = row.numel(), digest
            if not entering and name in result.layers:
                result.outputs[result.layers[name]][place] = row.clone()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if "experts." in name:  # an expert sees only some tokens, in an order of its own
                continue
            is_head = module is model or module is model.get_output_embeddings()

            def before(_: Module, *inputs: Any, name: str = name, head: bool = is_head) -> None:
                cross(name, True, (*inputs[0][:1], inputs[1].get("hidden_states")), head)

            def after(_: Module, __: Any, out: Any, name: str = name, head: bool = is_head) -> None:
                cross(name, False, out, head)

            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        for _ in path(model, texts, watch):
            pass
    return result


def first_culprit(base: Trace, other: Trace) -> Culprit | None:
    for boundary in sorted(other.hashes, key=lambda boundary: other.context[boundary][0]):
        ours, theirs = base.hashes.get(boundary, {}), other.hashes[boundary]
        shared = [place for place in theirs if place in ours and ours[place][0] == theirs[place][0]]
        if differing := [place for place in shared if ours[place] != theirs[place]]:
            _, name, previous = other.context[boundary]
            layer = next((n for own, n in base.layers.items() if _within(name, own)), None)
            return Culprit(
                module=name,
                kind=type(base.model.get_submodule(name)).__name__,
                layer=layer,
                after=previous.module if previous and not previous.entering else None,
                before=boundary.module if boundary.entering else None,
                place=min(differing),
                differing=len(differing),
                compared=len(shared),
            )
    return None


def _within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _layers(model: Any) -> dict[str, int]:
    """The layers' numbers by their names: the members of the list that holds the most weights."""
    lists = [(name, own) for name, own in model.named_modules() if isinstance(own, ModuleList)]
    name, layers = max(
        lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=("", ())
    )
    return {f"{name}.{number}": number for number in range(len(layers))}


def _first_floats(value: Any) -> Tensor | None:
    if isinstance(value, Mapping):
        value = list(value.values())
    candidates = value if isinstance(value, tuple | list) else [value]
    return next((x for x in candidates if torch.is_tensor(x) and x.is_floating_point()), None)


def _by_token(x: Tensor | None, places: Places, is_head: bool) -> Iterator[tuple[Place, Tensor]]:
    """Each token's share of x. Nothing, if x has no axis that runs over the tokens."""
    size, length = len(places), len(places[0])
    if x is None or x.ndim < 2:
        return
    if x.ndim == 2 and len(x) == size * length:
        x = x.reshape(size, length, -1)
    if is_head and x.ndim == 3:  # it may be given only the last tokens
        length = min(length, x.shape[1])
    axes = [axis for axis in range(1, x.ndim - 1) if x.shape[axis] == length]
    if not axes or len(x) not in (1, size):
        return
    # With as many heads as tokens, the tokens are the axis that is outermost in memory.
    rows = x.detach().movedim(max(axes, key=x.stride), 1).flatten(2).cpu().expand(size, -1, -1)
    for own, wanted in zip(rows, places, strict=True):
        for row, place in zip(own, wanted[-length:], strict=True):
            if place is not None:
                yield place, row
