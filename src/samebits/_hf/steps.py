"""What a call of any module says of its tokens: their ids, their positions and their padding."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

_TOKENS = ("input_ids", "idx", "tokens", "ids", "token_ids", "inputs_embeds", "x")
_POSITIONS = ("position_ids", "input_pos", "positions", "pos", "cache_position")
_STARTS = ("start_pos", "offset", "start", *_POSITIONS)
_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask")  # true at padding, as in torch.nn

Place = tuple[int, int]  # a sequence and a position in it


@dataclass(frozen=True)
class Step:
    """One call of the model. Its tokens fill a grid of slots, numbered row by row from `first`."""

    first: int
    keys: np.ndarray  # [B, L] or [L, B]: each token's id, or the hash of its vector
    embedded: bool  # the tokens came as vectors
    padding: np.ndarray
    positions: np.ndarray | None
    start: int | None  # the tokens that came before, if a cache or an argument says so

    @property
    def slots(self) -> np.ndarray:
        return self.first + np.arange(self.keys.size).reshape(self.keys.shape)


def as_array(x: Tensor) -> np.ndarray:
    """fp32 holds every narrower float exactly."""
    widen = x.is_floating_point() and x.element_size() < 4
    return (x.detach().cpu().float() if widen else x).numpy(force=True)


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def read_step(module: Module, args: Any, kwargs: Any, first: int) -> Step | None:
    """None if no argument holds tokens."""
    named = _by_name(module, args, kwargs)
    others = [name for name in named if name not in _POSITIONS and "mask" not in name]
    tokens = _first(named, (*_TOKENS, *others))
    if tokens is None:
        return None
    embedded = tokens.dtype.kind == "f" or tokens.ndim > 2
    if embedded:
        # [B, L, width] holds a token in each vector. Anything else is a batch of single items.
        tokens = np.atleast_2d(tokens)
        grid = tokens.shape[:2] if tokens.ndim == 3 else (len(tokens), 1)
        vectors = tokens.reshape(grid[0] * grid[1], -1)
        tokens = np.reshape([hash(vector.tobytes()) for vector in vectors], grid)
    keys = np.atleast_2d(tokens).copy()  # a caller may write its next tokens in the same place
    positions = _on_grid(_first(named, _POSITIONS), keys.shape)
    return Step(first, keys, embedded, _padding(named, keys.shape), positions, _start(named))


def _by_name(module: Module, args: Any, kwargs: Any) -> dict[str, Any]:
    names = [*inspect.signature(module.forward).parameters, *[""] * len(args)]
    named = {name or str(n): arg for n, (name, arg) in enumerate(zip(names, args, strict=False))}
    for name, value in {**named, **kwargs}.items():
        if isinstance(value, Mapping) and "mask" not in name:  # a batch given as one dict
            named |= {str(key): item for key, item in value.items()}
        else:
            named[name] = value[0] if isinstance(value, tuple | list) and value else value
    return named


def _first(named: Mapping[str, Any], names: Collection[str]) -> np.ndarray | None:
    found = (named[name] for name in names if is_dense(named.get(name)))
    return next((as_array(x) for x in found if x.numel()), None)


def _on_grid(x: np.ndarray | None, grid: tuple[int, ...]) -> np.ndarray | None:
    if x is None or x.ndim > 2 or x.dtype.kind != "i":
        return None
    for shaped in (x, np.atleast_2d(x).T):
        if shaped.size > 1 or 1 in grid:
            with suppress(ValueError):
                return np.broadcast_to(shaped, grid).copy()
    return None


def _padding(named: Mapping[str, Any], grid: tuple[int, ...]) -> np.ndarray:
    real, hidden = _first(named, ["attention_mask"]), _first(named, _PADDING_MASKS)
    mask = real == 0 if real is not None else None if hidden is None else hidden != 0
    if mask is not None and mask.ndim == 2:
        if real is None and mask.shape != grid:
            mask = mask.T
        own = mask[:, -grid[1] :]
        # A mask as wide as a static cache ends in slots that are not yet written.
        if own.shape == grid and (mask.shape == grid or not own.all()):
            return own
    return np.zeros(grid, bool)


def _start(named: Mapping[str, Any]) -> int | None:
    for name, value in named.items():
        if name in _STARTS and type(value) is int:
            return value
        if hasattr(value, "get_seq_length"):
            with suppress(ValueError, NotImplementedError):  # recurrent state has no length
                return int(value.get_seq_length())
    return None
