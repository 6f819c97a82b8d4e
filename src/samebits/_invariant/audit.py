"""Finding what no op gives away: code that is scheduled differently, or that runs out of sight."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from samebits._core.bits import same_bits
from samebits._core.errors import describe
from samebits._hf import paths
from samebits._hf.session import is_recurrent
from samebits._hf.tracing import first_culprit, trace

_TEXTS = (paths.Text(range(3, 14), (7, 8, 5)), paths.Text(range(16, 2, -1), (5, 6, 9)))

_tested: WeakKeyDictionary[Module, tuple[Any, tuple[str, ...]]] = WeakKeyDictionary()


def address(names: Mapping[Module, str], module: Any) -> str:
    kind = type(module).__name__
    return f"{names[module]} ({kind})" if names[module] else kind


def known_gaps(language_models: list[Any], names: Mapping[Module, str]) -> Iterator[str]:
    for model in filter(is_recurrent, language_models):
        yield f"the recurrent state of {type(model).__name__}"
    for module in names:
        kinds = getattr(module, "rope_type", None)
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind in ("dynamic", "longrope"):
                yield (
                    f"{kind} rotary scaling in {address(names, module)}, whose frequencies change "
                    "once any sequence in the call passes the original length"
                )
        if isinstance(module, torch.jit.ScriptModule):
            yield f"the TorchScript module {address(names, module)}"


def self_test(model: Any, reported: Callable[[], tuple[str, ...]]) -> tuple[str, ...]:
    """Compare one pass with left-padded decoding on a few tokens, once for each state of a model.

    This meets the model's ops before the caller does. It also catches arithmetic that itself
    depends on the schedule, such as a position bias counted from the last cache slot.
    """
    parts = [
        (id(module), module.training, id(vars(module).get("forward")), len(module._forward_hooks))
        for module in model.modules()
    ]
    state = model.dtype, model.device, model.config._attn_implementation, parts
    if model not in _tested or _tested[model][0] != state:
        try:
            with torch.no_grad(), _without_checkpointing(model):
                differs = not _agrees(model)
                found = [_culprit(model)] if differs and not reported() else []
        except Warning:  # the caller has turned our warnings into errors
            raise
        except Exception as error:
            found = [f"{type(model).__name__}, whose self-test did not run ({describe(error)})"]
        _tested[model] = state, (*reported(), *found)
    return _tested[model][1]


@contextmanager
def _without_checkpointing(model: Any) -> Iterator[None]:
    """With it, a model in training mode keeps no cache."""
    with ExitStack() as undo:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing") is True:
                module.gradient_checkpointing = False
                undo.callback(setattr, module, "gradient_checkpointing", True)
        yield


def _agrees(model: Any) -> bool:
    decoded = [row.logits for row in paths.batch(model, _TEXTS) if row.text == 0]
    at_once = [row.logits for row in paths.no_cache(model, _TEXTS[:1])]
    return same_bits(torch.stack(decoded), torch.stack(at_once))


def _culprit(model: Any) -> str:
    found = first_culprit(trace(model, paths.no_cache, _TEXTS), trace(model, paths.batch, _TEXTS))
    where = f"{found.module or 'the model'} ({found.kind})" if found else type(model).__name__
    return f"{where}, which computes other values in a left-padded, cached call than in one pass"
