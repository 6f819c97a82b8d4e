"""What a transformers model needs beyond its torch calls. Only a covered model's calls change."""

import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from samebits._hf.loading import refuse_old_transformers
from samebits._invariant.attention import fits_interface, interface
from samebits._invariant.gradients import with_gradient
from samebits._invariant.mode import unwatched, watching
from samebits._invariant.shared import shared
from samebits_kernels import _routed
from samebits_kernels._validate import FLOAT_DTYPES

_BACKENDS = ("eager", "sdpa")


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
    for kind in {type(module) for module in modules}:
        if _is_llama_norm(kind):
            undo.enter_context(shared(kind, partial(_fuse_norm, kind)))


def _is_llama_norm(kind: type) -> bool:
    """Whether its forward is, instruction for instruction, that of Llama's RMSNorm."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    forwards = (vars(each).get("forward") for each in (kind, LlamaRMSNorm))
    own, llama = (getattr(getattr(f, "_stock", f), "__code__", None) for f in forwards)
    if own is None or llama is None or not llama.co_filename.endswith("modeling_llama.py"):
        return False  # someone has patched Llama's
    return all(getattr(own, x) == getattr(llama, x) for x in ("co_code", "co_names", "co_consts"))


def _fuse_norm(kind: Any, undo: ExitStack) -> None:
    """Most models copy Llama's RMSNorm word for word. One kernel is much faster than its 8 ops."""
    stock = kind.forward

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if watching("norm"):
            out = unwatched(_one_kernel, hidden_states, self.weight, self.variance_epsilon)
            if out is not None:
                return out
        return stock(self, hidden_states)

    forward._stock = stock  # type: ignore[attr-defined]
    undo.callback(setattr, kind, "forward", stock)
    kind.forward = forward


def _one_kernel(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if type(weight) is torch.nn.Parameter and weight.dtype == x.dtype in FLOAT_DTYPES:
        return with_gradient(_routed.rmsnorm, _rmsnorm, x, weight, eps)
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
