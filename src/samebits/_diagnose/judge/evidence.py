"""What is kept of each step once its logits are gone, and intervals over those steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

TINY = 1e-12  # keeps a quotient finite

# Chosen by judgement, not fitted. With fewer sequences, the groups are runs of this many steps:
_ENOUGH_SEQUENCES, _RUN = 6, 8
_FEWEST_GROUPS = 3  # for an interval
_LARGEST_EXPONENT = 300  # keeps a mean of ratios finite


@dataclass(frozen=True)
class Rows:
    """One entry per generated token. Errors are in nats, against the oracle.

    An error is the RMS over the candidates that the engine recorded, less their mean, since a
    constant added to a row of logits changes nothing. It is NaN where the engine recorded none.
    """

    sequence: Integers
    step: Integers
    position: Integers  # of the generated token, counting the prompt
    error: Floats
    baseline: Floats  # [rows, paths]: each baseline path's error on the same candidates
    slack: Floats  # how much of `error` may come from storing the values coarsely
    scale: Floats  # baseline error on the oracle's leading tokens; known even with tokens alone
    logit_gap: Floats  # the oracle's best logit less that of the chosen token
    baseline_logit_gap: Floats  # the same for the tokens that baseline paths choose
    # Per suspected fault, [rows, 2 + paths]: the change that it makes, multiplied by itself, by
    # the engine's error and by each baseline path's error. Zero in rows where it was not tried.
    signatures: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.step)

    def where(self, keep: Flags) -> "Rows":
        columns = {name: getattr(self, name)[keep] for name in _COLUMNS}
        return Rows(**columns, signatures={k: v[keep] for k, v in self.signatures.items()})

    def tokens_only(self) -> "Rows":
        return replace(self, error=np.full(len(self), np.nan), signatures={})


_COLUMNS = [column.name for column in fields(Rows) if column.name != "signatures"]


def join(parts: Sequence[Rows]) -> Rows:
    """All the parts, in order of sequence and step."""
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS}
    width = 2 + parts[0].baseline.shape[1]
    signatures = {
        name: np.concatenate([p.signatures.get(name, np.zeros((len(p), width))) for p in parts])
        for name in dict.fromkeys(name for part in parts for name in part.signatures)
    }
    order = np.lexsort((columns["step"], columns["sequence"]))
    return Rows(
        **{name: column[order] for name, column in columns.items()},
        signatures={name: column[order] for name, column in signatures.items()},
    )


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. The ends are None if there is too little to give one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Quotient:
    value: float
    standard_error: float
    groups: int

    def margin(self, confidence: float = 0.95) -> float:
        from scipy.special import stdtrit  # in the extra `models`, as is all that needs a margin

        if self.groups < _FEWEST_GROUPS:
            return math.inf
        return float(stdtrit(self.groups - 1, (1 + confidence) / 2)) * self.standard_error

    def estimate(self) -> Estimate:
        if math.isinf(margin := self.margin()):
            return Estimate(self.value)
        return Estimate(self.value, self.value - margin, self.value + margin)


def groups_of(rows: Rows) -> Integers:
    """Steps of one sequence share a cache and err together, so intervals count groups of them."""
    if len(np.unique(rows.sequence)) >= _ENOUGH_SEQUENCES:
        return rows.sequence
    return rows.sequence * (rows.step.max(initial=0) + 1) + rows.step // _RUN


def quotient(above: Floats, below: Floats, groups: Integers) -> Quotient:
    """sum(above) / sum(below), with a standard error from how the groups scatter around it."""
    _, member = np.unique(groups, return_inverse=True)
    tops, bottoms = np.bincount(member, above), np.bincount(member, below)
    count, total = int(np.count_nonzero(bottoms)), float(bottoms.sum())
    if count == 0:
        return Quotient(0.0, math.inf, 0)
    value = float(tops.sum()) / total
    scatter = float(np.square(tops - value * bottoms).sum()) * count / max(count - 1, 1)
    return Quotient(value, math.sqrt(scatter) / total, count)


@dataclass(frozen=True)
class ImportanceRatio:
    """One probability of each generated token over another, as RL weighs its samples."""

    mean: float
    lowest: float
    highest: float
    worst_sequence: float  # the product over a sequence that is furthest from 1
    tokens: int

    @staticmethod
    def in_words(ratio: float) -> str:
        """With two digits of its distance from 1."""
        if not 0.1 < ratio < 10:
            return f"{ratio:.2g}"
        return f"{ratio:.{max(2, 1 - math.floor(math.log10(abs(ratio - 1) or 1)))}f}"


def importance_ratio(log_ratios: Sequence[Sequence[float] | Floats]) -> ImportanceRatio | None:
    """From each sequence's differences of logprobs, which are NaN where not known."""
    logs = np.concatenate([np.asarray(sequence, float) for sequence in log_ratios])
    if not len(logs := logs[np.isfinite(logs)]):
        return None
    worst = max((float(np.nansum(sequence)) for sequence in log_ratios), key=abs)
    *each, whole = np.exp(np.minimum([*logs, worst], _LARGEST_EXPONENT)).tolist()
    return ImportanceRatio(sum(each) / len(each), min(each), max(each), whole, len(each))
