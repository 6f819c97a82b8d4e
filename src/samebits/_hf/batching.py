"""Feeding one text as the last row of a batch, behind left padding, without the caller knowing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits._core.errors import Unsupported
from samebits._hf.session import Places, Session, Watch, arguments_of, has_attention


class Batching(NamedTuple):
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
    """The 2D mask of a call that fills `slots`, for rows that start with this much padding."""
    if any(padding) and "attention_mask" not in arguments_of(model):
        raise Unsupported("the model takes no attention mask, so it cannot be padded")
    # A purely recurrent model has no earlier slots to hide.
    covered = torch.arange(0 if has_attention(model) else slots.start, slots.stop)
    return (covered >= torch.tensor(padding)[:, None]).long().to(model.device)


class _BatchedSession(Session):
    """The other rows hold other tokens and no padding, so their positions run ahead."""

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
        (own,), others = ids, self.size - 1
        self.filler += own[::-1]
        pad = 0 if self.length else self.padding
        slots = range(self.length, self.length + pad + len(own))
        at = positions[0] if positions else [slot - self.padding for slot in slots[pad:]]
        neighbours = [
            [self.filler[(slot // 2 + row) % len(self.filler)] for slot in slots]
            for row in range(others)
        ]
        ahead = [*range(pad), *(position + self.padding for position in at)]
        if mask is None:
            mask = padding_mask(self.model, [0] * others + [self.padding], slots)
        elif isinstance(mask, dict):
            mask = {kind: self._widened(each) for kind, each in mask.items()}
        else:
            mask = self._widened(mask)
        return super().feed(
            [*neighbours, [own[0]] * pad + list(own)],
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
