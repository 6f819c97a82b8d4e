"""Comparing a path with plain decoding, a row of logits at a time."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from samebits._core.bits import Difference, as_integers, difference
from samebits._core.drafts import draft_mismatch
from samebits._core.records.model import Drafting, Flip
from samebits._diagnose.judge.evidence import Rows
from samebits._hf.batching import ALONE, Batching


@dataclass(frozen=True, order=True)
class Departure:
    """A sequence's first flip: where it would have left plain decoding's text."""

    step: int
    token: int
    margin: float


@dataclass
class Tally:
    """All that is kept of one path in one schedule. It grows by a few numbers a row."""

    path: Any = None
    batching: Batching | None = ALONE  # None if the path batches the texts with one another
    skipped: str | None = None
    seconds: list[float] = field(default_factory=list)  # per token, for each group of texts
    total_seconds: float = 0.0
    tokens: int = 0
    difference: Difference = field(default_factory=Difference)
    rows: int = 0
    identical_rows: int = 0
    nonfinite_rows: int = 0
    total_kl: float = 0.0
    max_kl: float = 0.0
    flips: list[Flip] = field(default_factory=list)
    departures: dict[int, Departure | None] = field(default_factory=dict)  # None: not finite
    drift_by_text: dict[int, float] = field(default_factory=dict)
    evidence: list[Rows] = field(default_factory=list)
    sha: Any = field(default_factory=hashlib.sha256)
    drafted: int = 0
    accepted: int = 0
    max_ratio_error: float = 0.0
    total_lost: float = 0.0

    @property
    def further(self) -> bool:
        """Whether this is one of a check's further schedules, which take one text only."""
        return self.batching not in (ALONE, None)

    def digest(self, row: Tensor) -> None:
        self.sha.update(as_integers(row).contiguous().numpy().data)

    def compare(self, plain: Tensor, row: Tensor, text: int, step: int, position: int) -> bool:
        """Count one row. Returns whether it has the same bits."""
        found = difference(plain, row)
        self.difference += found
        self.rows += 1
        self.drift_by_text[text] = max(found.max_abs, self.drift_by_text.get(text, 0.0))
        if found.nonfinite and not finite_alike(plain, row):
            self.nonfinite_rows += 1
            self.departures.setdefault(text, None)
            return False
        if not found.differing:
            self.identical_rows += 1
            return True
        ours, theirs = _log_probabilities(plain), _log_probabilities(row)
        kl = max(0.0, float((ours.exp() * (ours - theirs)).sum()))
        self.total_kl, self.max_kl = self.total_kl + kl, max(self.max_kl, kl)
        if (token := int(row.argmax())) != int(plain.argmax()):
            best, second = plain.topk(2).values.tolist()
            self.flips.append(Flip(request=text, position=position, margin=best - second))
            self.departures.setdefault(text, Departure(step, token, best - second))
        return False

    def verify(self, draft: Tensor, target: Tensor) -> None:
        """Count one drafted token: the draft's best."""
        if not finite_alike(target, draft):
            self.nonfinite_rows += finite_alike(target, target)  # or it is counted already
            return
        q, p = _log_probabilities(draft), _log_probabilities(target)
        ratio_error, lost = draft_mismatch(p, q, draft.argmax())
        self.drafted += 1
        self.accepted += int(draft.argmax()) == int(target.argmax())
        self.max_ratio_error = max(self.max_ratio_error, float(ratio_error))
        self.total_lost += float(lost)

    def drafting(self) -> Drafting | None:
        if not self.drafted:
            return None
        return Drafting(
            drafted=self.drafted,
            accepted=self.accepted,
            max_ratio_error=self.max_ratio_error,
            acceptance_lost=self.total_lost / self.drafted,
        )


def finite_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two rows are finite, but for tokens that both rule out with -inf."""
    tops = a.max().isfinite() and b.max().isfinite()
    return bool(tops) and torch.equal(a.isfinite(), b.isfinite())


def _log_probabilities(logits: Tensor) -> Tensor:
    """In fp64, since fp32 paths differ by a KL of 1e-10. A logit of -inf would give 0 × inf."""
    return torch.log_softmax(logits.double().nan_to_num(neginf=-1e300), -1)
