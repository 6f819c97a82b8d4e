"""The verdict: is an engine's error against the oracle more than baseline paths show?

In bf16 the error is mostly the rounding of activations, which every engine shares, so honest
engines lie close together. In fp16 some accumulate in 16 bits as well. In fp32 the error is mostly
the order of summation, which is free, while any fault stands out a hundredfold. That explains the
limits' order, but does not derive them: they were fitted to baseline paths and planted faults.

Throughout this package, a threshold is "derived" only if it follows from arithmetic. "Fitted" ones
were set by trial on small models, and those "chosen by judgement" have no measurement behind them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from samebits._core.text import figure, plural
from samebits._diagnose.judge.evidence import (
    TINY,
    Estimate,
    Flags,
    Floats,
    Rows,
    groups_of,
    quotient,
)
from samebits._diagnose.judge.shape import Onset, describe_error, describe_strays
from samebits._diagnose.judge.signatures import Match, match_signatures

# Error ratios: up to the first is rounding, beyond the second a fault. Fitted.
LIMITS = {"bf16": (1.5, 2.0), "fp16": (2.0, 5.0), "fp32": (6.0, 20.0)}
LIMITS |= dict.fromkeys(("int8", "fp8"), LIMITS["bf16"])  # borrowed: these round activations too
MIN_ROWS, MIN_SHARE = 32, 0.5  # of steps with logprobs, to clear an engine. Chosen by judgement

# Fitted:
_STRETCHES = (1, 8, 32)  # in steps
_SCATTER = 4  # of one step's ratio, as a multiple of the limit. A mean of n has 1/√n of it
_STRAY = 6  # times the fault limit times a row's baseline error: the logit gap that rounding allows
_DOUBT = 0.7  # of a limit: too near it to clear an engine
# Fitted, and tested only on tiny random mixtures of experts. A change of expert explains:
_REROUTED_GAP = 10  # a logit gap of up to this many times the step's error,
_REROUTED_SHARE, _REROUTED_COUNT = 0.25, 8  # strays in fewer than this share, or number, of steps,
_REROUTED_MEDIAN, _REROUTED_SEQUENCES = 2, 3  # and no median of twice the limit in three sequences
# These choose only the words, and were chosen by judgement:
_NAMED = 0.5  # of the excess error, that a signature must explain to name the fault
_NEARLY_CLEAR = 0.9  # of the first limit


@dataclass(frozen=True)
class Judgement:
    verdict: str  # rounding, fault or inconclusive
    reason: str  # a clause that follows "Fault: " or the like
    rows: int
    valued_rows: int  # that have logprobs or logits
    error: float | None = None
    baseline_error: float | None = None
    ratio: Estimate | None = None  # of the two errors
    worst_logit_gap: float = 0.0
    allowed_logit_gap: float = 0.0  # in a typical row
    strays: int = 0  # chosen tokens that rounding cannot explain
    gap: Estimate | None = None  # oracle log-likelihood per token, less that of baseline choices
    onset: Onset | None = None
    kind: str | None = None
    ruled_out: tuple[str, ...] = ()  # suspected faults whose signature would have shown
    unseen: tuple[str, ...] = ()  # and those too faint for this evidence


def allowed_logit_gaps(rows: Rows, dtype: str) -> Floats:
    return _STRAY * LIMITS[dtype][1] * np.maximum(rows.scale, max(rows.scale.mean(), TINY))


def doubted(found: Judgement, doubt: str) -> Judgement:
    reason = f"{found.reason}; but {doubt}"
    return replace(found, verdict="inconclusive", reason=reason, onset=None, kind=None)


def judge(
    rows: Rows,
    dtype: str,
    *,
    routed: bool = False,
    greedy: bool = True,
    best: str = "the oracle's best",
) -> Judgement:
    """`routed` is for a mixture of experts. Without `greedy`, chosen tokens are not judged."""
    valued = rows.where(np.isfinite(rows.error))
    allowed = allowed_logit_gaps(rows, dtype)
    excess = rows.logit_gap / allowed if greedy else np.zeros(len(rows))
    found = Judgement(
        "inconclusive",
        "",
        len(rows),
        len(valued),
        worst_logit_gap=float(rows.logit_gap.max()),
        allowed_logit_gap=float(allowed.min()),
        strays=int((excess > 1).sum()),
        gap=quotient(
            rows.baseline_logit_gap - rows.logit_gap, np.ones(len(rows)), groups_of(rows)
        ).estimate(),
    )
    if len(valued):
        found = _judge_values(found, valued, dtype, routed)
    else:
        found = replace(found, reason="tokens alone never clear an engine")
    if found.verdict == "fault":
        return found
    if found.strays:
        return _judge_strays(found, rows, excess > 1, routed, best)
    if found.verdict == "rounding" and excess.max() > _DOUBT:
        reason = f"a chosen token is {figure(found.worst_logit_gap)} nats below {best}"
        return replace(found, verdict="inconclusive", reason=f"{reason}, near rounding's limit")
    return found


def _judge_strays(
    found: Judgement, rows: Rows, strays: Flags, routed: bool, best: str
) -> Judgement:
    reason = (
        f"{plural(found.strays, 'chosen token')} of {len(rows):,} "
        f"{'lies' if found.strays == 1 else 'lie'} up to {figure(found.worst_logit_gap)} nats "
        f"below {best}, where rounding explains about {figure(found.allowed_logit_gap)}"
    )
    # A change of expert would have moved the logprobs of that step as well.
    unexplained = (rows.logit_gap[strays] > _REROUTED_GAP * rows.error[strays]).any()
    few = found.strays < max(_REROUTED_SHARE * len(rows), _REROUTED_COUNT)
    if routed and few and not unexplained:
        return doubted(replace(found, reason=reason), _ROUTING)
    onset, kind = describe_strays(rows, strays)
    return replace(found, verdict="fault", reason=reason, onset=onset, kind=kind)


_ROUTING = "in a mixture of experts, rounding can send a token to another expert"


def _judge_values(found: Judgement, rows: Rows, dtype: str, routed: bool) -> Judgement:
    clear, limit = LIMITS[dtype]
    # The yardstick is the noisiest baseline path.
    baseline = np.maximum(rows.baseline[:, rows.baseline.mean(0).argmax()], TINY)
    certain = np.maximum(rows.error - rows.slack, 0)
    ratio, least = _ratio(rows.error, baseline, rows), _ratio(certain, baseline, rows)
    stretch, stretch_reason = _worst_stretch(rows, certain, baseline, limit)
    matches = match_signatures(rows, baseline)
    by_signature = False
    suspect = max(
        matches,
        key=lambda match: (match.strength > 1, match.hinted, match.strength),
        default=Match(""),
    )
    found = replace(
        found,
        error=float(rows.error.mean()),
        baseline_error=float(baseline.mean()),
        ratio=ratio,
        ruled_out=tuple(match.name for match in matches if match.excluded),
        unseen=tuple(match.name for match in matches if not match.excluded),
    )
    size = f"the error is {figure(ratio.value)}× that of baseline {dtype} paths"
    signature = f"it follows the pattern of {suspect.name}"

    if (least.low or 0) > limit:
        accusation = size
    elif stretch > 1:
        accusation = stretch_reason
    elif suspect.strength > 1:
        accusation, by_signature = f"{size}, and {signature}", True
    else:
        accusation = None
    if accusation and routed and not _everywhere(rows, certain, limit * baseline.mean()):
        return doubted(replace(found, reason=accusation), _ROUTING)
    if accusation:
        onset, kind = describe_error(rows, certain, baseline, limit)
        explains = max(matches, key=lambda match: match.explained, default=suspect)
        if by_signature or explains.explained > _NAMED:
            named = suspect if by_signature else explains
            onset = Onset(named.first_step, tuple(np.unique(rows.sequence).tolist()))
            kind = named.name
        return replace(found, verdict="fault", reason=accusation, onset=onset, kind=kind)

    # Where top-p leaves one token, its logprob is 0 whatever the logits were.
    if (telling := int((baseline > TINY).sum())) < MIN_ROWS:
        reason = f"{plural(telling, 'step')} with logprobs cannot clear an engine"
    elif len(rows) < MIN_SHARE * found.rows:
        reason = f"only {len(rows):,} of {found.rows:,} steps have logprobs"
    elif ratio.high is None or ratio.high > clear:
        if rows.slack.mean() > baseline.mean():
            reason = f"the values were stored too coarsely to show rounding in {dtype}"
        elif ratio.value <= _NEARLY_CLEAR * clear or ratio.value > limit:
            reason = f"{size}, but it varies too much between steps to be sure"
        else:
            reason = f"{size}: more than most honest kernels show, too little to prove a fault"
    elif stretch > _DOUBT:
        reason = f"{stretch_reason}, near rounding's limit"
    elif suspect.hinted:
        reason = f"{size}, but there is a sign that {signature}"
    else:
        return replace(found, verdict="rounding", reason=size)
    return replace(found, reason=reason)


def _ratio(error: Floats, baseline: Floats, rows: Rows) -> Estimate:
    """The interval is taken on a log scale, where a ratio's scatter is about symmetric."""
    found = quotient(error, baseline, groups_of(rows))
    if math.isinf(found.margin()):
        return Estimate(found.value)
    factor = math.exp(found.margin() / max(found.value, TINY))
    return Estimate(found.value, found.value / factor, found.value * factor)


def _worst_stretch(rows: Rows, error: Floats, baseline: Floats, limit: float) -> tuple[float, str]:
    """A fault in a few steps vanishes in the mean. Gives the worst run's share of its limit."""
    usual = np.maximum(rows.baseline.max(1), rows.scale)
    worst, reason = 0.0, ""
    for length in (length for length in _STRETCHES if length <= len(rows)):
        window = np.full(length, 1 / length)
        yardstick = np.convolve(usual, window, "valid")
        ratios = np.convolve(error, window, "valid") / np.maximum(yardstick, baseline.mean())
        ratios[rows.sequence[length - 1 :] != rows.sequence[: len(ratios)]] = 0
        at = int(ratios.argmax())
        share = float(ratios[at]) / (limit * (1 + _SCATTER / math.sqrt(length)))
        if share > worst:
            first, last = rows.step[at], rows.step[at + length - 1]
            steps = f"step {first}" if length == 1 else f"steps {first} to {last}"
            worst, reason = (
                share,
                (
                    f"at {steps} of sequence {rows.sequence[at]} the error is "
                    f"{figure(ratios[at])}× that of baseline paths"
                ),
            )
    return worst, reason


def _everywhere(rows: Rows, error: Floats, limit: float) -> bool:
    """One change of expert can spoil the rest of a sequence, but not most steps of most."""
    medians = [np.median(error[rows.sequence == number]) for number in np.unique(rows.sequence)]
    enough = len(medians) >= _REROUTED_SEQUENCES and len(rows) >= MIN_ROWS
    return enough and bool(np.median(medians) > _REROUTED_MEDIAN * limit)
