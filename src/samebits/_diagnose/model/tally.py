"""Keeps rows of logits on disk, and compares a path's with those of plain decoding."""

import hashlib
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from samebits._core.bits import Difference, difference
from samebits._core.drafts import draft_mismatch
from samebits._core.errors import UsageError
from samebits._core.records.model import Drafting, Flip
from samebits._hf.session import ALONE, Batching


class RowStore:
    """Rows on disk, since a run has prompts × tokens × vocabulary of them. They load to the CPU."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.index: dict[Hashable, tuple[int, int, torch.dtype]] = {}
        self.end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def __setitem__(self, key: Hashable, row: Tensor) -> None:
        data = row.cpu().contiguous().view(torch.uint8).numpy()
        self.file.seek(self.end)
        try:
            data.tofile(self.file)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UsageError(f"cannot keep logits in {folder} ({error}); set TMPDIR") from None
        self.index[key] = self.end, len(row), row.dtype
        self.end += len(data)

    def __getitem__(self, key: Hashable) -> Tensor:
        start, count, dtype = self.index[key]
        row = torch.empty(count, dtype=dtype)
        self.file.seek(start)
        self.file.readinto(row.view(torch.uint8).numpy().data)
        return row


@dataclass(frozen=True, order=True)
class Departure:
    """A sequence's first flip: where it would have left plain decoding's text."""

    step: int
    token: int
    margin: float


@dataclass(eq=False)
class Tally:
    """The running totals of one path at one batch size and padding, against plain decoding."""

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
    evidence: list[Any] = field(default_factory=list)  # the judge's Rows
    sha: Any = field(default_factory=hashlib.sha256)
    drafted: int = 0
    accepted: int = 0
    max_ratio_error: float = 0.0
    total_lost: float = 0.0

    @property
    def rebatched(self) -> bool:
        """Whether it repeats its check at another batch size or padding, on one text only."""
        return self.batching not in (ALONE, None)

    def compare(self, plain: Tensor, row: Tensor, text: int, step: int, position: int) -> None:
        """Count one row of logits against plain decoding's."""
        change = difference(plain, row)
        self.difference += change
        self.rows += 1
        self.drift_by_text[text] = max(change.max_abs, self.drift_by_text.get(text, 0.0))
        if change.nonfinite and not finite_alike(plain, row):
            self.nonfinite_rows += 1
            self.departures.setdefault(text, None)
            return
        if not change.differing:
            self.identical_rows += 1
            return
        ours, theirs = _log_probabilities(plain), _log_probabilities(row)
        kl = max(0.0, float((ours.exp() * (ours - theirs)).sum()))
        self.total_kl, self.max_kl = self.total_kl + kl, max(self.max_kl, kl)
        if (token := int(row.argmax())) != int(plain.argmax()):
            best, second = plain.topk(2).values.tolist()
            self.flips.append(Flip(request=text, position=position, margin=best - second))
            self.departures.setdefault(text, Departure(step, token, best - second))

    def verify(self, draft: Tensor, target: Tensor) -> None:
        """Count one drafted token, which is taken to be the best in the draft's logits."""
        if not finite_alike(target, draft):
            self.nonfinite_rows += finite_alike(target, target)  # or it is counted already
            return
        q, p = _log_probabilities(draft), _log_probabilities(target)
        ratio_error, lost = draft_mismatch(p, q, draft.argmax())
        self.drafted += 1
        self.accepted += int(draft.argmax()) == int(target.argmax())
        self.max_ratio_error = max(self.max_ratio_error, float(ratio_error))
        self.total_lost += float(lost)

    @property
    def differs(self) -> bool:
        return bool(self.difference.differing or self.nonfinite_rows)

    def drafting(self) -> Drafting:
        return Drafting(
            drafted=self.drafted,
            accepted=self.accepted,
            max_ratio_error=self.max_ratio_error,
            acceptance_lost=self.total_lost / self.drafted,
        )


def copied(row: Tensor) -> Tensor:
    """Copy a row to the CPU by its bytes, so that `invariant` does not follow our ops on it."""
    return torch.from_numpy(row.cpu().contiguous().view(torch.uint8).numpy().copy()).view(row.dtype)


def finite_alike(a: Tensor, b: Tensor) -> bool:
    """Tell whether two rows are finite, but for tokens that both rule out with -inf."""
    tops = a.max().isfinite() and b.max().isfinite()
    return bool(tops) and torch.equal(a.isfinite(), b.isfinite())


def _log_probabilities(logits: Tensor) -> Tensor:
    """Take the log-softmax in fp64, since fp32 paths differ by a KL of 1e-10."""
    # A -inf would make the KL 0 × inf.
    return torch.log_softmax(logits.double().nan_to_num(neginf=-1e300), -1)
