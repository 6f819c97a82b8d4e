"""Calling a transformers model step by step, alone or as the last row of a padded batch."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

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
    """Tell whether any layer carries a state from token to token, as in Mamba."""
    if getattr(model, "_is_stateful", False) or cache_argument(model) in _STATE_NAMES:
        return True
    return any("LinearAttention" in type(layer).__name__ for layer in _cache_layers(model))


def has_attention(model: Any) -> bool:
    kinds = {type(layer).__name__ for layer in _cache_layers(model)}
    return kinds != {"LinearAttentionLayer"} and cache_argument(model) not in _STATE_NAMES


def attention_windows(model: Any) -> set[int | None]:
    """Return the layers' windows, with None for full attention. Refuse any other state."""
    if is_recurrent(model):
        raise Unsupported("recurrent state cannot be rolled back after a rejected draft")
    layers = _cache_layers(model)
    plain = all(type(layer).__name__ in _PLAIN_LAYERS for layer in layers)
    if cache_argument(model) is None or not plain:
        raise Unsupported("the model does not keep a plain cache of keys and values")
    return {getattr(layer, "sliding_window", None) for layer in layers} or {None}


def has_plain_cache(model: Any) -> bool:
    try:
        return bool(attention_windows(model))
    except Unsupported:
        return False


@contextmanager
def attention(model: Any, backend: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(backend)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def additive_masks(model: Any, visible: Mapping[int | None, Tensor]) -> Tensor | dict[str, Tensor]:
    """Turn a boolean mask [queries, keys] for each window into what the model takes as it is."""
    masks = {}
    for window, seen in visible.items():
        mask = torch.zeros(1, 1, *seen.shape, dtype=model.dtype, device=model.device)
        mask.masked_fill_(~seen.to(model.device), torch.finfo(model.dtype).min)
        masks["sliding_attention" if window else "full_attention"] = mask
    return masks if len(masks) > 1 else next(iter(masks.values()))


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
        """Return the logits [B, keep, V] that follow the last `keep` of ids[B][L]."""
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


class Batching(NamedTuple):
    """A batch size, and the left padding of the text under test."""

    size: int = 1
    padding: int = 0

    def __str__(self) -> str:
        return f"batch size {self.size} with {self.padding or 'no'} padding"


ALONE = Batching()


def session_for(
    model: Any, watch: Watch | None, batching: Batching, editable: bool = False
) -> Session:
    if batching == ALONE:
        return Session(model, watch, editable)
    return _BatchedSession(model, watch, batching, editable)


def padding_mask(model: Any, padding: Sequence[int], slots: range) -> Tensor:
    """Return the 2D mask of a call that fills `slots`, for rows with this much left padding."""
    if any(padding) and "attention_mask" not in arguments_of(model):
        raise Unsupported("the model takes no attention mask, so it cannot be padded")
    # A purely recurrent model has no earlier slots to hide.
    covered = torch.arange(0 if has_attention(model) else slots.start, slots.stop)
    return (covered >= torch.tensor(padding)[:, None]).long().to(model.device)


class _BatchedSession(Session):
    """Feeds a text as the last row of a batch. The other rows are made up, and have no padding."""

    def __init__(self, model: Any, watch: Watch | None, batching: Batching, editable: bool) -> None:
        super().__init__(model, watch, editable)
        self.size, self.padding = batching
        self.filler: list[int] = []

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
        (text,), others = ids, self.size - 1
        self.filler += text[::-1]
        pad = 0 if self.length else self.padding
        slots = range(self.length, self.length + pad + len(text))
        at = positions[0] if positions else [slot - self.padding for slot in slots[pad:]]
        neighbours = [
            [self.filler[(slot // 2 + row) % len(self.filler)] for slot in slots]
            for row in range(others)
        ]
        ahead = [*range(pad), *(position + self.padding for position in at)]
        if mask is None:
            mask = padding_mask(self.model, [0] * others + [self.padding], slots)
        elif isinstance(mask, dict):
            mask = {kind: self._widened(part) for kind, part in mask.items()}
        else:
            mask = self._widened(mask)
        return super().feed(
            [*neighbours, [text[0]] * pad + list(text)],
            [*[[None] * len(slots)] * others, [*[None] * pad, *places[0]]],
            keep,
            positions=[*[ahead] * others, [0] * pad + list(at)],
            mask=mask,
            cached=cached,
        )[-1:]

    def retain(self, slots: Sequence[int]) -> None:
        super().retain([*range(self.padding), *(slot + self.padding for slot in slots)])

    def _widened(self, mask: Tensor) -> Tensor:
        hidden = torch.finfo(mask.dtype).min
        mask = torch.nn.functional.pad(mask, (self.padding, 0), value=hidden)
        return mask.repeat(self.size, 1, 1, 1)
