"""What a sampler does to logits: penalties for repeats, and cutting off the tail."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samebits._core.text import listing
from samebits._diagnose.judge.reference import Block
from samebits._diagnose.traces.trace import Sampling

WHOLE_TEXT, OUTPUT, RECENT = range(3)  # where an engine looks for repeats
_HEAD = 1024  # tokens that are sorted first, since most cuts fall within them


@dataclass(frozen=True)
class Repeats:
    """How often each token of a text has come before each step of a block."""

    ids: Tensor  # [U]
    counts: Tensor  # [R, scopes, U]

    @staticmethod
    def before(block: Block, stated: Sampling) -> "Repeats":
        device, start = block.oracle.device, len(block.text.prompt)
        ids, places = torch.tensor(block.text.fed).unique(return_inverse=True)
        recent = stated.repeat_last_n if (stated.repeat_last_n or 0) > 0 else len(places)
        rows = [
            places[first:end].bincount(minlength=len(ids))
            for end in range(start + block.start, start + block.start + len(block.oracle))
            for first in (0, start, max(end - (recent or 0), 0))
        ]
        return Repeats(ids.to(device), torch.stack(rows).view(-1, RECENT + 1, len(ids)).to(device))

    def of(self, tokens: Tensor) -> Tensor:
        """Counts [R, scopes, K] for tokens [R, K]."""
        at = torch.searchsorted(self.ids, tokens).clamp(max=len(self.ids) - 1)
        counts = self.counts.take_along_dim(at[:, None], 2)
        return counts * (self.ids[at] == tokens)[:, None]


@dataclass(frozen=True)
class Penalty:
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    scopes: tuple[int, int] = (WHOLE_TEXT, OUTPUT)  # of repetition; of the other two

    def __bool__(self) -> bool:
        return (self.repetition, self.presence, self.frequency) != (1, 0, 0)

    def __str__(self) -> str:
        sizes = {kind: getattr(self, kind) for kind in PENALTIES}
        return listing(
            f"a {kind} penalty of {size:.3g}"
            for kind, size in sizes.items()
            if size != getattr(Penalty, kind)
        )

    def applied(self, logits: Tensor, counts: Tensor) -> Tensor:
        """For logits [R, K] of tokens with the counts [R, scopes, K]."""
        logits = logits.double()
        repeated, times = counts[:, self.scopes[0]] > 0, counts[:, self.scopes[1]].double()
        lowered = torch.where(logits > 0, logits / self.repetition, logits * self.repetition)
        return (
            lowered.where(repeated, logits) - self.presence * times.sign() - self.frequency * times
        )

    def on_rows(self, logits: Tensor, seen: Repeats) -> Tensor:
        if not self:
            return logits
        rows = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        rows[:, seen.ids] = self.applied(rows[:, seen.ids], seen.counts).to(rows.dtype)
        return rows

    def stronger(self, kind: str, strength: float) -> "Penalty":
        size: Any = getattr(Penalty, kind) + strength
        return replace(self, **{kind: size})


PENALTIES = ("repetition", "presence", "frequency")


def stated_penalties(stated: Sampling) -> list[Penalty]:
    """The same figures as vLLM and transformers apply them, and as SGLang does; or as llama.cpp."""
    repetition = stated.repetition_penalty if (stated.repetition_penalty or 0) > 0 else None
    sizes = repetition or 1.0, stated.presence_penalty or 0.0, stated.frequency_penalty or 0.0
    if stated.repeat_last_n is None:
        return [Penalty(*sizes), Penalty(*sizes, (OUTPUT, OUTPUT))]
    return [Penalty(*sizes, (RECENT, RECENT))] * 2


@dataclass(frozen=True)
class Cut:
    """Top-k, then top-p on what is left, then min-p."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    before_temperature: bool = False  # as in llama.cpp

    def __bool__(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def __str__(self) -> str:
        sizes = {key: getattr(self, key) for key in ("top_k", "top_p", "min_p")}
        return listing(
            f"{key.replace('_', '-')} {size:.3g}"
            for key, size in sizes.items()
            if size != getattr(Cut, key)
        )

    def survivors(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The leading ids [R, N] in order, and how many of them [R] are kept, which is under N."""
        scaled = logits.double() / (1 if self.before_temperature else temperature)
        width = logits.shape[1]
        for head in (min(max(_HEAD, self.top_k + 1), width), width):
            values, ids = scaled.topk(head)
            left = values[:, : self.top_k] if self.top_k else scaled
            chances = (values - left.logsumexp(1, keepdim=True)).exp()
            kept = chances >= self.min_p * chances[:, :1]
            kept &= (chances.cumsum(1) - chances < self.top_p) | (self.top_p >= 1)
            kept[:, self.top_k or head :] = False
            if not kept[:, -1].any():
                break
        return ids, kept.sum(1).clamp(min=1)


def stated_cuts(stated: Sampling) -> list[Cut]:
    if not stated.cuts_tail:
        return []
    cut = Cut(max(stated.top_k or 0, 0), min(stated.top_p or 1, 1), max(stated.min_p or 0, 0))
    return [cut, replace(cut, before_temperature=True)]
