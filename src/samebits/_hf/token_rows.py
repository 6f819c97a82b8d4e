"""Splitting a tensor that a module took or gave into a row for each token of the call."""

from collections import defaultdict
from itertools import permutations

import numpy as np

from samebits._hf.steps import Step

Layout = np.ndarray  # for each vector along a tensor's last axis, the slot of its token
Layouts = dict[tuple[int, ...], Layout]  # by shape


class Splitter:
    """For the tensors of one step, in the order in which they were made.

    Vectors that were all seen before are known by their bits, however they were transposed, sliced
    or gathered since. New ones lie as in the enclosing module's input, or else as their shape says.
    """

    def __init__(self, step: Step) -> None:
        self.slots = step.slots
        self.last = np.where(step.padding, self.slots[:, :1], self.slots).max(1)
        self.seen: defaultdict[int, list[int]] = defaultdict(list)

    def split(self, x: np.ndarray, known: Layouts, by_shape: bool) -> dict[int, np.ndarray]:
        """Each slot's row, or nothing if that is in doubt. Adds the layout of x to `known`."""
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
        """Repeated tokens may have equal vectors, so a regular layout that fits is preferred."""
        tail = self.slots[:, -max(1, len(digests) // len(self.slots)) :]
        for layout in (*first, *self._by_axes(shape), tail):
            pairs = zip(layout.ravel().tolist(), digests, strict=False)
            if layout.size == len(digests) and all(slot in self.seen[own] for slot, own in pairs):
                return layout.reshape(shape)
        taken: list[int] = []
        for digest in digests:
            owners = self.seen[digest]
            taken.append(next((slot for slot in owners if slot not in taken), owners[0]))
        return np.reshape(taken, shape)

    def _guessed(self, shape: tuple[int, ...]) -> list[Layout]:
        """Several, if as many heads as tokens leave it open."""
        batch = len(self.slots)
        if not (layouts := self._by_axes(shape)):
            # With no axis for the tokens, it is what a sequence came to at its last one.
            return [_spread(self.last, shape, [0])] if shape[:1] == (batch,) else []
        leading = [own for own in layouts if np.isin(own[:1], self.slots[:1]).all()]
        return leading if batch > 1 and leading else layouts

    def _by_axes(self, shape: tuple[int, ...]) -> list[Layout]:
        """Each way to find the grid among the axes, or else flattened into one."""
        for slots in (self.slots.squeeze(), self.slots.ravel()):
            choices = permutations(range(len(shape)), slots.ndim)
            if fitting := [own for own in choices if tuple(shape[n] for n in own) == slots.shape]:
                return [_spread(slots, shape, list(axes)) for axes in fitting]
        return []


def _spread(slots: np.ndarray, shape: tuple[int, ...], axes: list[int]) -> Layout:
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(slots.transpose(np.argsort(axes).tolist()).reshape(sizes), shape)
