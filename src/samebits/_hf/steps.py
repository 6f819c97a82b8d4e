"""Finds the tokens in a call of any module, and splits its tensors into a row for each."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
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
Layout = np.ndarray  # for each vector along a tensor's last axis, the slot of its token
Layouts = dict[tuple[int, ...], Layout]  # by shape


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
    """Convert to numpy. fp32 holds every narrower float exactly."""
    widen = x.is_floating_point() and x.element_size() < 4
    return (x.detach().cpu().float() if widen else x).numpy(force=True)


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def read_step(module: Module, args: Any, kwargs: Any, first: int) -> Step | None:
    """Read a call's ids, positions and padding. Return None if no argument holds tokens."""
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
    dense = (named[name] for name in names if is_dense(named.get(name)))
    return next((as_array(x) for x in dense if x.numel()), None)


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
        latest = mask[:, -grid[1] :]
        # A mask as wide as a static cache ends in slots that are not yet written.
        if latest.shape == grid and (mask.shape == grid or not latest.all()):
            return latest
    return np.zeros(grid, bool)


def _start(named: Mapping[str, Any]) -> int | None:
    for name, value in named.items():
        if name in _STARTS and type(value) is int:
            return value
        if hasattr(value, "get_seq_length"):
            with suppress(ValueError, NotImplementedError):  # recurrent state has no length
                return int(value.get_seq_length())
    return None


class Splitter:
    """Finds which token each vector of a tensor belongs to. Give it a step's tensors in order.

    Vectors that were all seen before are known by their bits, however they were transposed, sliced
    or gathered since. New ones are taken to be laid out like the enclosing module's input of the
    same shape. Failing that, the tokens' axes are found by their sizes.
    """

    def __init__(self, step: Step) -> None:
        self.slots = step.slots
        self.last = np.where(step.padding, self.slots[:, :1], self.slots).max(1)
        self.seen: defaultdict[int, list[int]] = defaultdict(list)

    def split(self, x: np.ndarray, known: Layouts, by_shape: bool) -> dict[int, np.ndarray]:
        """Return each slot's row, or nothing if that is in doubt. Add its layout to `known`."""
        batch, length = self.slots.shape
        if x.ndim < 2 or (x.shape == (batch, length) and length > 1):  # a number for each token
            x = x[..., None]
        if x.ndim == 3 and x.shape[:2] == (1, length) and batch > 1:  # shared, as rotary angles are
            x = np.broadcast_to(x, (batch, *x.shape[1:]))
        shape, vectors = x.shape[:-1], x.reshape(-1, x.shape[-1])
        few = len(vectors) <= self.slots.size
        digests = [hash(vector.tobytes()) for vector in vectors] if few else []
        layouts = [known[shape]] if shape in known else []
        if few and all(digest in self.seen for digest in digests):
            layouts = [self._recognised(digests, shape, layouts)]
        elif by_shape and not layouts:
            layouts = self._guessed(shape)
        if len(layouts) != 1:
            return {}
        known[shape] = layouts[0]
        owners = layouts[0].ravel()
        slots = np.unique(owners).tolist()
        if len(slots) == len(digests):
            for digest, slot in zip(digests, owners.tolist(), strict=True):
                self.seen[digest].append(slot)
        elif len(set(np.bincount(owners - slots[0]).tolist()) - {0}) > 1:
            return {}
        rows = vectors[owners.argsort(kind="stable")].reshape(len(slots), -1)
        return dict(zip(slots, rows, strict=True))

    def _recognised(
        self, digests: list[int], shape: tuple[int, ...], first: list[Layout]
    ) -> Layout:
        """Lay out vectors by their bits. Repeated tokens may tie, so try regular layouts first."""
        tail = self.slots[:, -max(1, len(digests) // len(self.slots)) :]
        for layout in (*first, *self._by_axes(shape), tail):
            pairs = zip(layout.ravel().tolist(), digests, strict=False)
            if layout.size == len(digests) and all(slot in self.seen[bits] for slot, bits in pairs):
                return layout.reshape(shape)
        taken: list[int] = []
        for digest in digests:
            owners = self.seen[digest]
            taken.append(next((slot for slot in owners if slot not in taken), owners[0]))
        return np.reshape(taken, shape)

    def _guessed(self, shape: tuple[int, ...]) -> list[Layout]:
        """Return the layouts that fit a shape. Several do if there are as many heads as tokens."""
        batch = len(self.slots)
        if not (layouts := self._by_axes(shape)):
            # A tensor with no axis for the tokens belongs to each sequence's last token.
            return [_spread(self.last, shape, [0])] if shape[:1] == (batch,) else []
        leading = [way for way in layouts if np.isin(way[:1], self.slots[:1]).all()]
        return leading if batch > 1 and leading else layouts

    def _by_axes(self, shape: tuple[int, ...]) -> list[Layout]:
        """Return each way to find the grid among the axes, or else flattened into one."""
        for slots in (self.slots.squeeze(), self.slots.ravel()):
            choices = permutations(range(len(shape)), slots.ndim)
            if fitting := [way for way in choices if tuple(shape[n] for n in way) == slots.shape]:
                return [_spread(slots, shape, list(axes)) for axes in fitting]
        return []


def _spread(slots: np.ndarray, shape: tuple[int, ...], axes: list[int]) -> Layout:
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(slots.transpose(np.argsort(axes).tolist()).reshape(sizes), shape)
