"""What a transformers model needs beyond its torch calls. Only a covered model's calls change."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from samebits._hf.loading import refuse_old_transformers
from samebits._invariant.attention import fits_interface, interface
from samebits._invariant.gradients import with_gradient
from samebits._invariant.mode import unwatched, watching
from samebits._invariant.shared import shared
from samebits_kernels import _dispatch
from samebits_kernels._validate import FLOAT_DTYPES

_BACKENDS = ("eager", "sdpa")
_ROTARY = ("apply_rotary_pos_emb", "rotate_half")


def instances(modules: Iterable[Module], source: str, name: str) -> list[Any]:
    """Those of one of transformers' classes. There are none if it was never imported."""
    kind = getattr(sys.modules.get(f"transformers.{source}"), name, ())
    return [module for module in modules if isinstance(module, kind)]


def patch(modules: Collection[Module], attention: bool, undo: ExitStack) -> None:
    models = instances(modules, "modeling_utils", "PreTrainedModel")
    if not models:
        return
    refuse_old_transformers()
    undo.enter_context(shared("registries", _patch_registries))
    for model in models if attention else ():
        undo.enter_context(shared(("backend", model), partial(_plain_backend, model)))
    kinds = {type(module) for module in modules}
    llama = import_module("transformers.models.llama.modeling_llama")
    for kind in kinds:
        if _is_llamas(vars(kind).get("forward"), llama.LlamaRMSNorm.forward):
            undo.enter_context(
                shared(kind, partial(_replace, kind, "forward", "norm", _fused_norm))
            )
    for file in {sys.modules.get(kind.__module__) for kind in kinds}:
        if all(_is_llamas(getattr(file, name, None), getattr(llama, name)) for name in _ROTARY):
            # Its 20 ops are all exact, and are over half of those in a layer.
            replace = partial(_replace, file, _ROTARY[0], "activation", unwatched)
            undo.enter_context(shared(file, replace))


def _is_llamas(*functions: Any) -> bool:
    """Whether the first is, instruction for instruction, the second. Most models copy Llama."""
    own, llama = (getattr(_plain(function), "__code__", None) for function in functions)
    if own is None or llama is None or not llama.co_filename.endswith("modeling_llama.py"):
        return False  # someone has patched Llama's
    same_constants = own.co_consts[1:] == llama.co_consts[1:]  # the first is the docstring
    return same_constants and (own.co_code, own.co_names) == (llama.co_code, llama.co_names)


def _plain(function: Any) -> Any:
    """Without our wrapper, or the module that the package `kernels` wraps a function in."""
    function = getattr(function, "_stock", function)
    if isinstance(function, Module) and inspect.ismethod(function.forward):
        return inspect.getclosurevars(function.forward).nonlocals.get("func")
    return function


def _replace(owner: Any, name: str, family: str, replacement: Any, undo: ExitStack) -> None:
    """Where `family` is covered, `replacement` is called with the plain function."""
    stock = getattr(owner, name)
    plain = _plain(stock)

    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(plain, *args, **kwargs) if watching(family) else stock(*args, **kwargs)

    function._stock = stock  # type: ignore[attr-defined]
    undo.callback(setattr, owner, name, stock)
    setattr(owner, name, function)


def _fused_norm(stock: Callable[..., Tensor], module: Any, hidden_states: Tensor) -> Tensor:
    """One kernel is much faster than the 8 ops of Llama's RMSNorm."""
    out = unwatched(_one_kernel, hidden_states, module.weight, module.variance_epsilon)
    return stock(module, hidden_states) if out is None else out


def _one_kernel(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if type(weight) is torch.nn.Parameter and weight.dtype == x.dtype in FLOAT_DTYPES:
        return with_gradient(_dispatch.rmsnorm, _rmsnorm, x, weight, eps)
    return None


def _rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _plain_backend(model: Any, undo: ExitStack) -> None:
    """Flash and flex attention take masks of their own kind, so the model is set to SDPA's."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    for module in model.modules():
        config, slot = getattr(module, "config", None), "_attn_implementation_internal"
        if (backend := getattr(config, slot, None)) not in (None, *_BACKENDS):
            undo.callback(setattr, config, slot, backend)
            setattr(config, slot, "sdpa" if model._supports_sdpa and not capped else "eager")


def _patch_registries(undo: ExitStack) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for registry, choose in (
        (ALL_ATTENTION_FUNCTIONS, _choose_attention),
        (ALL_EXPERTS_FUNCTIONS, _choose_experts),
    ):
        if hasattr(registry, "get_interface"):
            vars(registry)["get_interface"] = partial(choose, registry.get_interface)
            undo.callback(vars(registry).pop, "get_interface")


def _choose_attention(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    stock = choose(backend, default)
    if (mode := watching("attention")) is None or not mode.plain_attention:
        return stock

    def attention(*args: Any, **kwargs: Any) -> Any:
        if not fits_interface(args, kwargs):
            return stock(*args, **kwargs)
        try:
            return unwatched(interface, backend, *args, **kwargs)
        except ValueError as error:
            mode.report(f"attention ({error})")
            return unwatched(stock, *args, **kwargs)

    return attention


def _choose_experts(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    """The default runs one expert at a time, as plain products, and adds them in a fixed order."""
    return default if watching("matmul") else choose(backend, default)
