"""What a transformers model needs beyond its torch calls. Only a covered model's calls change."""

import sys
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from samebits._hf.loading import refuse_old_transformers
from samebits._invariant import experts, hybrids, layouts, shortcuts
from samebits._invariant.attention import LazyMask, fits_interface, interface
from samebits._invariant.gradients import Func
from samebits._invariant.mode import cast
from samebits._invariant.originals import is_copy, undecorated
from samebits._invariant.state import assign, running, shared, watching
from samebits_kernels import _dense

_BACKENDS = ("eager", "sdpa")
_nonstandard: set[Module] = set()  # whose eager attention may compute more than SDPA does


def patch(modules: Collection[Module], attention: bool, undo: ExitStack) -> None:
    if not (models := [module for module in modules if layouts.is_model(module)]):
        return
    refuse_old_transformers()
    undo.enter_context(shared("registries", _patch_registries))
    for model in models if attention else ():
        undo.enter_context(shared(("backend", model), partial(_choose_backend, model)))
    kinds = {type(module) for module in modules}
    for kind in kinds:
        for name, family, replacement, source, original in _METHODS:
            if is_copy(vars(kind).get(name), source, f"{original}.{name}"):
                change = partial(_replace, kind, name, family, replacement)
                undo.enter_context(shared((kind, name), change))
    for file in {sys.modules.get(kind.__module__) for kind in kinds}:
        for name, (family, replacement, source, *helpers) in _FUNCTIONS.items():
            if all(is_copy(getattr(file, n, None), source, n) for n in (name, *helpers)):
                change = partial(_replace, file, name, family, replacement)
                undo.enter_context(shared((file, name), change))


def _replace(owner: Any, name: str, family: str, replacement: Func, undo: ExitStack) -> None:
    """Where `family` is covered, call `replacement` with the plain torch function instead."""
    stock = getattr(owner, name)
    plain = undecorated(stock)

    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(plain, *args, **kwargs) if watching(family) else stock(*args, **kwargs)

    if isinstance(stock, Module):  # from the package `kernels`. A pickled model names its class.
        owner, name, stock = stock, "_compiled_call_impl", stock._call_impl
    function._stock = stock  # type: ignore[attr-defined]
    assign(owner, name, function, undo)


def _op_by_op(stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


# (method, its family, its replacement, the model and the class that have the original)
_METHODS = (
    ("forward", "norm", shortcuts.norm, "llama", "LlamaRMSNorm"),
    ("_norm", "norm", shortcuts.unweighted_norm, "gemma", "GemmaRMSNorm"),
    ("forward", "matmul", shortcuts.gated_mlp, "llama", "LlamaMLP"),
)
# name: (its family, its replacement, the model that has the original, helpers that must match too)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "apply_rotary_pos_emb": ("activation", shortcuts.rotary, "llama", "rotate_half"),
    "torch_chunk_gated_delta_rule": ("attention", hybrids.delta_rule, "qwen3_next", "l2norm"),
    "torch_recurrent_gated_delta_rule": ("attention", hybrids.delta_rule, "qwen3_next", "l2norm"),
    "mamba2_scan_forward": ("attention", hybrids.mamba2_layer, "mamba2"),
    "mamba2_chunk_scan": ("attention", hybrids.mamba2_scan, "mamba2"),
    "mamba2_selective_state_update": ("attention", hybrids.mamba2_step, "mamba2"),
    "causal_conv1d_fn": ("attention", hybrids.short_convolution, "mamba2"),
    # These would call a GPU package, if it were installed.
    "causal_conv1d_update": ("attention", _op_by_op, "mamba2"),
    "mamba2_split_conv1d_scan_combined": ("attention", _op_by_op, "mamba2"),
}


def _choose_backend(model: Any, undo: ExitStack) -> None:
    """Flash and flex attention hide what they compute, so the model is set to SDPA or eager."""
    if not (model._supports_sdpa or model._supports_flex_attn):
        _nonstandard.update(model.modules())
        undo.callback(_nonstandard.difference_update, list(model.modules()))
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    slot = "_attn_implementation_internal"
    for config in (getattr(module, "config", None) for module in model.modules()):
        if any(name in (getattr(config, slot, None) or "") for name in ("flash", "flex_attention")):
            assign(config, slot, "sdpa" if model._supports_sdpa and not capped else "eager", undo)


def _patch_registries(undo: ExitStack) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as mixtures
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    for registry, choose in ((attentions, _choose_attention), (mixtures, _choose_experts)):
        assign(registry, "get_interface", partial(choose, registry.get_interface), undo)
    ours = {name: partial(_make_mask, masks[name]) for name in _BACKENDS}
    assign(masks, "_local_mapping", masks._local_mapping | ours, undo)


def _make_mask(stock: Func, /, **options: Any) -> Any:
    """Keep packed documents apart, and never build a long mask whole."""
    from transformers.masking_utils import causal_mask_function

    if not watching("attention"):
        layouts.check_unprepared(options.get("attention_mask"))
        return stock(**options)
    length, keys = options["q_length"], options["kv_length"]
    sees = options.get("mask_function", causal_mask_function)
    no_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if (documents := running.documents) is not None:
        owners = torch.nn.functional.pad(documents, (0, keys - length), value=-1)
        options |= no_skip | {
            "mask_function": lambda b, h, q, k: sees(b, h, q, k) & (owners[b, q] == owners[b, k])
        }
    if length == 1 or options["batch_size"] * length * keys <= _dense.MASK_BLOCK:
        return stock(**options)
    padding, offset = options.get("attention_mask"), options.get("q_offset", 0)
    offset = offset.clone() if isinstance(offset, Tensor) else offset  # a static cache advances it
    plain = sees is causal_mask_function and length == keys and stock.__name__ == "sdpa_mask"
    if plain and options.get("allow_is_causal_skip") and (padding is None or padding.all()):
        return stock(**options)  # which is None

    def rows(start: int, stop: int) -> Tensor:
        return stock(**options | no_skip | {"q_length": stop - start, "q_offset": offset + start})

    return LazyMask(rows, length)


def _choose_attention(choose: Func, backend: str, default: Any) -> Any:
    """A back end that someone else has registered keeps its own code, which runs op by op."""
    stock = choose(backend, default)
    if backend in _BACKENDS and watching("attention") and _is_original(backend, stock, default):
        return partial(_attend, backend, stock)
    return stock


def _is_original(backend: str, function: Func, default: Func) -> bool:
    source = getattr(function, "__module__", None) or ""
    return source.startswith("transformers.") or (backend == "eager" and function is default)


def _attend(backend: str, stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    if not fits_interface(args, kwargs) or (backend == "eager" and args[0] in _nonstandard):
        return stock(*args, **kwargs)
    operands = args
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(args[1].device.type):
        dtype = torch.get_autocast_dtype(args[1].device.type)
        operands = args[0], *cast(args[1:4], dtype), *args[4:]
    with torch._C._DisableAutocast():
        out = shortcuts.shortcut(interface, backend, *operands, **kwargs)
    if out is None:
        return stock(*args, **kwargs)
    # The maps come from the model's own code, and the output keeps the bits that it has without.
    return out, stock(*args, **kwargs)[1] if backend == "eager" and _wants_maps(kwargs) else None


def _wants_maps(kwargs: dict[str, Any]) -> bool:
    collected = sys.modules["transformers.utils.output_capturing"]._active_collector.get() or ()
    return bool(kwargs.get("output_attentions")) or any("attentions" in name for name in collected)


def _choose_experts(choose: Func, backend: str, default: Any) -> Any:
    return partial(experts.forward, default) if watching("matmul") else choose(backend, default)
