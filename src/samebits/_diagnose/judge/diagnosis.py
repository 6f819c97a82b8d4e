"""Defines a diagnosis and its parts, as data. Nothing here imports torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from samebits._diagnose.findings import Finding, Verdict
from samebits._diagnose.traces.trace import Detail, Floats, Name, Trace

# Error ratios: up to the first is rounding, and beyond the second is a fault.
LIMITS = {"bf16": (1.5, 2.0), "fp16": (2.0, 5.0), "fp32": (6.0, 20.0)}
LIMITS |= dict.fromkeys(("int8", "fp8"), LIMITS["bf16"])  # these round activations, as bf16 does
MIN_ROWS, MIN_SHARE = 32, 0.5  # of steps with logprobs, to clear an engine

_SAME_SETTING = 0.02  # relative: how far a fit to noisy logprobs may miss
_LARGEST_EXPONENT = 300  # keeps a mean of ratios finite

Settings = dict[str, float]  # of a sampler, by their names in a request


def same_setting(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_SETTING)


@dataclass(frozen=True)
class Estimate:
    """Gives a value with its 95% interval. The ends are None if there are too few steps for one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class ImportanceRatio:
    """Summarises the ratios of two probabilities of each token, by which RL weighs its samples."""

    mean: float
    lowest: float
    highest: float
    worst_sequence: float  # the product over a sequence that is furthest from 1
    tokens: int


def importance_ratio(log_ratios: Sequence[Sequence[float] | Floats]) -> ImportanceRatio | None:
    """Summarise each sequence's differences of logprobs, which are NaN where not known."""
    logs = np.concatenate([np.asarray(sequence, float) for sequence in log_ratios])
    if not len(logs := logs[np.isfinite(logs)]):
        return None
    worst = max((float(np.nansum(sequence)) for sequence in log_ratios), key=abs)
    *ratios, whole = np.exp(np.minimum([*logs, worst], _LARGEST_EXPONENT)).tolist()
    return ImportanceRatio(sum(ratios) / len(ratios), min(ratios), max(ratios), whole, len(ratios))


@dataclass(frozen=True)
class Onset:
    """Says where an error starts."""

    step: int  # among the generated tokens, from 0
    sequences: tuple[int, ...]  # that are affected
    position: int | None = None  # if the sequences agree on a position better than on a step


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: Finding
    rows: int
    valued_rows: int  # that have logprobs or logits
    error: float | None = None
    baseline_error: float | None = None
    ratio: Estimate | None = None  # of the two errors
    worst_logit_gap: float = 0.0
    allowed_logit_gap: float = 0.0  # in a typical row
    non_argmax: int = 0  # chosen tokens that trail the best by more than rounding explains
    gap: Estimate | None = None  # oracle log-likelihood per token, less that of baseline choices
    onset: Onset | None = None
    kind: Finding | None = None  # what the signature, or the shape of the error, points to
    ruled_out: tuple[str, ...] = ()  # known faults whose signature would have shown
    unseen: tuple[str, ...] = ()  # and those too faint for this evidence

    def mark_inconclusive(self, doubt: Finding) -> "Judgement":
        reason = self.reason.but(doubt)
        return replace(self, verdict="inconclusive", reason=reason, onset=None, kind=None)


class Choice(NamedTuple):
    """Gives the oracle's view of one step, in nats and under the engine's penalties."""

    token: int
    gaps: dict[int, float]  # below the best token, of this one and of the oracle's leaders
    allowed: float  # the gap that rounding explains

    @property
    def gap(self) -> float:
        return self.gaps[self.token]


@dataclass(frozen=True)
class TraceResult:
    """Holds the result for one trace against the model, or for two against each other."""

    judgement: Judgement
    longest: int  # the last position that was reached
    greedy: bool = True  # whether the chosen tokens were judged
    sampled_at: float | None = None
    applied: Settings = field(default_factory=dict)  # before the logprobs were taken
    penalties: Settings = field(default_factory=dict)  # under which the tokens were chosen
    guessed: bool = False  # only the choices show those penalties, so their size is rough
    choices: dict[int, list[Choice]] = field(default_factory=dict)  # by sequence
    importance_ratio: ImportanceRatio | None = None  # the oracle's probability over the engine's
    notes: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class SequencePair:
    """Compares one sequence. A margin is how far a side put its token above the other side's."""

    first_divergence: int | None  # None if they agree, or are texts that no model has tokenised
    lengths: tuple[int, int]
    character: int | None = None  # at which the texts part, where tokens do not show it
    tokens: tuple[int | str | None, int | str | None] = (None, None)  # None where a side had ended
    margins: tuple[float | None, float | None] = (None, None)
    margins_ulp: tuple[float | None, float | None] = (None, None)
    ulp: float | None = None
    max_drift: float | None = None
    oracle_margin: float | None = None  # between the two tokens, as the oracle sees them
    allowed_margin: float | None = None

    @property
    def parts(self) -> bool:
        return self.first_divergence is not None or self.character is not None


@dataclass(frozen=True)
class TracePair:
    """Compares two traces. The fields are the keys of `comparison` in `diagnose --json`."""

    sequences: list[SequencePair]
    aligned: int
    aligned_share: float
    compared_steps: int  # that both sides computed from the same tokens, and have values for
    max_drift: float | None
    median_drift: float | None
    identical: bool
    ulp_dtype: str | None  # None if a ULP was read from the gaps between logprobs
    prompt_steps: int  # of the compared steps
    differing_prompt_steps: int
    max_prompt_drift: float | None
    importance_ratio: ImportanceRatio | None  # B's probability of each shared token over A's
    renormalised: str | None  # A or B, if cutting off the tail explains why its values are higher
    unexplained_drift: float | None  # of a typical step, beyond renormalising and coarse storage
    printed_to: Finding | None  # a number of digits, if printing so few explains all of the drift
    unread_differences: list[Name]
    shuffled: bool  # nothing but their lines pairs the sequences, and those seem wrong


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    reason: Finding
    traces: list[Trace]
    comparison: TracePair | None = None
    results: list[TraceResult] = field(default_factory=list)  # one for each trace, given a model
    mutual: TraceResult | None = None  # in their place, with --quantised
    model: str | None = None
    dtype: str | None = None
    oracle_dtype: str | None = None
    baseline_dtype: str = ""  # what the baseline paths round to
    likelihood_gap: Estimate | None = None  # the second trace's, less the first's
    decode: Callable[[Any], str] | None = None  # turns a token id into text

    def as_identical(self) -> "Diagnosis":
        reason = Finding("identical", bare=self.traces[0].detail <= Detail.TOKENS)
        return replace(self, verdict="identical", reason=reason)
