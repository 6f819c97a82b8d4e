"""Calls a transformers model step by step, alone or as the last row of a padded batch."""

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
Mask = Tensor | dict[str, Tensor]  # or one for each kind of attention layer

_STATE_NAMES = ("cache_params", "state")
_CACHE_NAMES = ("cache", "past_key_values", *_STATE_NAMES)
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


class Batching(NamedTuple):
    """A batch size, and the left padding of the text under test."""

    size: int = 1
    padding: int = 0

    def __str__(self) -> str:
        return f"batch size {self.size} with {self.padding or 'no'} padding"


ALONE = Batching()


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
    """Return the layers' windows, with None for full attention. Refuse any cache but a KV cache."""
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


def additive_masks(model: Any, visible: Mapping[int | None, Tensor]) -> Mask:
    """Turn each window's boolean mask [queries, keys] into the model's 4D additive mask."""
    masks = {}
    for window, seen in visible.items():
        mask = torch.zeros(1, 1, *seen.shape, dtype=model.dtype, device=model.device)
        mask.masked_fill_(~seen.to(model.device), torch.finfo(model.dtype).min)
        masks["sliding_attention" if window else "full_attention"] = mask
    return masks if len(masks) > 1 else next(iter(masks.values()))


def padding_mask(model: Any, padding: Sequence[int], slots: range) -> Tensor:
    """Return the 2D mask of a call that fills `slots`, for rows with this much left padding."""
    if any(padding) and "attention_mask" not in arguments_of(model):
        raise Unsupported("the model takes no attention mask, so it cannot be padded")
    # A purely recurrent model has no earlier slots to hide.
    covered = torch.arange(0 if has_attention(model) else slots.start, slots.stop)
    return (covered >= torch.tensor(padding)[:, None]).long().to(model.device)


def _cache_layers(model: Any) -> list[Any]:
    from transformers import DynamicCache

    try:
        return list(DynamicCache(config=model.config).layers)
    except (AttributeError, KeyError):  # a configuration from before caches were described in it
        return []


class Session:
    """One cache, and the calls that fill it. `watch` is called before each of them.

    With a `batching`, the one text that is fed runs as the last row of a batch, behind its padding.
    Only an `editable` cache can drop entries.
    """

    def __init__(
        self,
        model: Any,
        watch: Watch | None = None,
        batching: Batching = ALONE,
        editable: bool = False,
    ) -> None:
        self.model, self.watch, self.batching = model, watch, batching
        self.accepted, self.cache_name = arguments_of(model), cache_argument(model)
        self.cache: Any = None
        self.length = 0  # of the cache, with its padding
        self._filler: list[int] = []  # the ids from which the batch's other rows are made up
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
        mask: Mask | None = None,
        cached: bool = True,
    ) -> Tensor:
        """Return the logits [B, keep, V] that follow the last `keep` of ids[B][L]."""
        device, rows = self.model.device, len(ids)
        if self.batching != ALONE:
            ids, places, positions, mask = self._in_batch(ids[0], places[0], positions, mask)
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
        return output.logits[-rows:, -keep:]

    def retain(self, slots: Sequence[int]) -> None:
        """Keep only the padding, and these entries after it."""
        slots = [*range(self.batching.padding), *(slot + self.batching.padding for slot in slots)]
        self.length = len(slots)
        index = torch.tensor(slots, device=self.model.device)
        for layer in self.cache.layers:
            if layer.get_seq_length():
                layer.keys, layer.values = layer.keys[:, :, index], layer.values[:, :, index]

    def _in_batch(
        self,
        ids: Sequence[int],
        places: Sequence[tuple[int, int] | None],
        positions: Sequence[Sequence[int]] | None,
        mask: Mask | None,
    ) -> tuple[list[list[int]], Places, list[list[int]], Mask]:
        """Return a call's arguments with the text padded, and with unpadded rows above it."""
        size, padding = self.batching
        self._filler += ids[::-1]
        pad = 0 if self.length else padding
        slots, others = range(self.length, self.length + pad + len(ids)), range(size - 1)
        at = positions[0] if positions else [slot - padding for slot in slots[pad:]]
        neighbours = [
            [self._filler[(slot // 2 + row) % len(self._filler)] for slot in slots]
            for row in others
        ]
        ahead = [*range(pad), *(position + padding for position in at)]

        def widened(mask: Tensor) -> Tensor:
            mask = torch.nn.functional.pad(mask, (padding, 0), value=torch.finfo(mask.dtype).min)
            return mask.repeat(size, 1, 1, 1)

        if mask is None:
            mask = padding_mask(self.model, [0] * len(others) + [padding], slots)
        elif isinstance(mask, dict):
            mask = {kind: widened(part) for kind, part in mask.items()}
        else:
            mask = widened(mask)
        return (
            [*neighbours, [ids[0]] * pad + list(ids)],
            [*([None] * len(slots) for _ in others), [*[None] * pad, *places]],
            [*(ahead for _ in others), [0] * pad + list(at)],
            mask,
        )
