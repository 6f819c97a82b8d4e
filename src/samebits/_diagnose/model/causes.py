"""Naming the cause of a fault by experiment: change one thing, and see whether the logits move."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._hf.paths import Path, Text
from samebits._hf.session import Places, cache_argument, is_recurrent

# As shares of the fault's own size, chosen by judgement. Where nothing leaks, they move by 0.
_MOVED, _CURED = 0.05, 0.25
_STATES = ("recurrent_states", "ssm_states")  # in transformers' caches

Meddling = Callable[[dict[str, Any], Places], None]  # changes the arguments of a call in place


def cause(
    model: Any, text: Text, wrong: Path, right: Path, unpadded: Path | None, drift: float
) -> str | None:
    """Why `wrong` left `right` by `drift` on this text. `unpadded` is `wrong` without padding."""
    found, expected = _logits(model, wrong, text), _logits(model, right, text)
    gaps = _gaps(found, expected)
    size = float(gaps.max())

    def moves(meddling: Meddling) -> Tensor:
        return _gaps(_logits(model, wrong, text, meddling), found)

    if not size > _CURED * drift:  # it takes the other texts to go wrong
        return None
    for hidden, kind in _LEAKS.items():
        if moves(partial(_replace_tokens, hidden)).max() > _MOVED * size:
            return kind
    if is_recurrent(model):
        wiped: list[Tensor] = []
        moved = moves(partial(_wipe_state, cache_argument(model) or "", wiped))
        first = int((gaps > _MOVED * size).byte().argmax())
        if wiped and moved[first] < _MOVED * gaps[first]:
            return (
                "a lost recurrent state: the first wrong logits stay as they are when the state "
                "in the cache is wiped"
            )
    if unpadded and _gaps(_logits(model, unpadded, text), expected).max() < _CURED * size:
        return (
            "wrong positions under padding: the logits are right without padding, and do not "
            "depend on what it holds"
        )
    return None


_LEAKS = {
    "padding": "padding that is not masked: the logits change with the tokens in it",
    "neighbours": "a leak between sequences: the logits change with the other rows of the batch",
    "drafts": "rejected drafts that stay visible: the logits change with their tokens",
}


def _logits(model: Any, path: Path, text: Text, meddling: Meddling | None = None) -> Tensor:
    told: list[Places] = []

    def before(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if meddling:
            meddling(inputs, told[-1])
        return args, inputs

    with model.register_forward_pre_hook(before, with_kwargs=True):
        return torch.stack([row.logits.cpu() for row in path(model, [text], told.append)])


def _gaps(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() - b.float()).nan_to_num(0.0).abs().amax(1)


def _replace_tokens(hidden: str, inputs: dict[str, Any], places: Places) -> None:
    ids = inputs["input_ids"] = inputs["input_ids"].clone()
    for row, own in enumerate(places):
        real = [slot for slot, place in enumerate(own) if place]
        for slot in (slot for slot, place in enumerate(own) if not place):
            kind = "neighbours" if not real else "padding" if slot < real[0] else "drafts"
            if kind == hidden:
                ids[row, slot] = ids[row, slot] // 2 if ids[row, slot] else 1


def _wipe_state(name: str, wiped: list[Tensor], inputs: dict[str, Any], _: Places) -> None:
    cache = inputs.get(name)
    for holder in (cache, *getattr(cache, "layers", ())):
        for state in _tensors([getattr(holder, key, None) for key in _STATES]):
            wiped.append(state.zero_())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
