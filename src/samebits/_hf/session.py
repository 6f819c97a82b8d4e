"""Calling a transformers model step by step, whatever it names its arguments."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._core.errors import Unsupported

# The text and position of each input [B][L], or None for padding and for drafts that are wrong.
Places = Sequence[Sequence[tuple[int, int] | None]]
Watch = Callable[[Places], None]

_STATE_NAMES = ("cache_params", "state")
_CACHE_NAMES = ("cache", "past_key_values", *_STATE_NAMES)
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def arguments_of(model: Any) -> set[str]:
    return set(inspect.signature(type(model).forward).parameters)


def cache_argument(model: Any) -> str | None:
    accepted = arguments_of(model)
    return next((name for name in _CACHE_NAMES if name in accepted), None)


def is_recurrent(model: Any) -> bool:
    """Whether any layer carries a state from token to token, as in Mamba or linear attention."""
    if getattr(model, "_is_stateful", False) or cache_argument(model) in _STATE_NAMES:
        return True
    return any("LinearAttention" in type(layer).__name__ for layer in _cache_layers(model))


def has_attention(model: Any) -> bool:
    kinds = {type(layer).__name__ for layer in _cache_layers(model)}
    return kinds != {"LinearAttentionLayer"} and cache_argument(model) not in _STATE_NAMES


def attention_windows(model: Any) -> set[int | None]:
    """The layers' sliding windows, None being full attention. Refuses any other kind of state."""
    if is_recurrent(model):
        raise Unsupported("recurrent state cannot be rolled back after a rejected draft")
    layers = _cache_layers(model)
    plain = all(type(layer).__name__ in _PLAIN_LAYERS for layer in layers)
    if cache_argument(model) is None or not plain:
        raise Unsupported("the model does not keep a plain cache of keys and values")
    return {getattr(layer, "sliding_window", None) for layer in layers} or {None}


def _cache_layers(model: Any) -> list[Any]:
    from transformers import DynamicCache

    try:
        return list(DynamicCache(config=model.config).layers)
    except (AttributeError, KeyError):  # a configuration from before caches were described in it
        return []


class Session:
    """One cache, and the calls that fill it. `watch` hears of each call before it is made."""

    def __init__(self, model: Any, watch: Watch | None = None, editable: bool = False) -> None:
        self.model, self.watch = model, watch
        self.accepted, self.cache_name = arguments_of(model), cache_argument(model)
        self.cache: Any = None
        self.length = 0
        if editable:
            from transformers import DynamicCache

            attention_windows(model)
            self.cache = DynamicCache()  # keeps every key; the masks still apply the windows

    @torch.no_grad()
    def feed(
        self,
        ids: Sequence[Sequence[int]],
        places: Places,
        keep: int,
        *,
        positions: Sequence[Sequence[int]] | None = None,
        mask: Tensor | dict[str, Tensor] | None = None,
        cached: bool = True,
    ) -> Tensor:
        """The logits [B, keep, V] that follow the last `keep` of ids[B][L]."""
        device = self.model.device
        inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, device=device)}
        if cached and self.cache_name is None:
            raise Unsupported("the model keeps no cache")
        if self.cache_name is not None:
            inputs |= {"use_cache": cached, self.cache_name: self.cache}
        if mask is not None:
            inputs["attention_mask"] = mask
        if positions is None:  # generate passes them too, and a few models count otherwise without
            positions = [range(self.length, self.length + len(ids[0]))] * len(ids)
        if "position_ids" in self.accepted:
            inputs["position_ids"] = torch.tensor(positions, device=device)
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = keep
        if self.watch is not None:
            self.watch(places)
        output = self.model(**inputs, return_dict=True)
        if cached:
            self.length += len(ids[0])
            self.cache = next((output[name] for name in output if name in _CACHE_NAMES), None)
            if self.cache is None:
                raise Unsupported("the model returns no cache")
        return output.logits[:, -keep:]

    def retain(self, slots: Sequence[int]) -> None:
        """Keep only these entries of an editable cache."""
        self.length = len(slots)
        index = torch.tensor(slots, device=self.model.device)
        for layer in self.cache.layers:
            if layer.get_seq_length():
                layer.keys, layer.values = layer.keys[:, :, index], layer.values[:, :, index]
