"""Decides whether an engine has more error against the oracle than the baseline paths have.

In bf16 the error is mostly the rounding of activations, which every engine shares, so honest
engines lie close together. In fp16 some accumulate in 16 bits as well. In fp32 the error is mostly
the order of summation, which is free, while any fault stands out a hundredfold. That explains the
limits' order, but does not derive them. `samebits calibrate` tests them on any model.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from samebits._diagnose.findings import Finding, Kind
from samebits._diagnose.judge.diagnosis import (
    LIMITS,
    MIN_ROWS,
    MIN_SHARE,
    Estimate,
    Judgement,
    Onset,
)
from samebits._diagnose.judge.faults import KNOWN_FAULTS
from samebits._diagnose.judge.scoring import TINY, Flags, Integers, Rows
from samebits._diagnose.traces.trace import Floats

_STRETCHES = (1, 8, 32)  # in steps
_SCATTER = 4  # of one step's ratio, as a multiple of the limit. A mean of n has 1/√n of it
_ALLOWED_GAP = 6  # times the fault limit times a row's baseline error
_DOUBT = 0.7  # of a limit: too near it to clear an engine
# In a mixture of experts, a change of expert explains:
_REROUTED_GAP = 10  # a logit gap of up to this many times the step's error,
_REROUTED_SHARE, _REROUTED_COUNT = 0.25, 8  # such gaps in under this share, or number, of steps,
_REROUTED_MEDIAN, _REROUTED_SEQUENCES = 2, 3  # and no median of twice the limit in three sequences
# Shares of a planted fault that its signature shows:
_PRESENT = 1 / 3  # surely there: a fault
_HINTED, _HINTED_LIKELY = 1 / 6, 0.5  # surely, or likely, there: too much to clear an engine
_ABSENT = 0.75  # the most that may be there when it is ruled out
_TOUCHED = 1e-4  # of its mean squared size, in a step that it changes at all
# These place and name a fault, and never decide one:
_SPIKE = 3  # times the limit, in one step
_LOWEST_LEVEL = 1.2  # of an error ratio that counts as raised
_VOTES = -0.7, 1.0  # the most that one step's log ratio counts against an onset, and for it
_POSITION_FACTOR, _POSITION_LEAD = 1.1, 2  # by which a position must outvote a step
_ONLY_SOME = 0.5  # of the sequences
# For intervals, and for reading signatures:
_ENOUGH_SEQUENCES, _RUN = 6, 8  # with fewer sequences, an interval counts runs of this many steps
_FEWEST_GROUPS = 3  # for an interval
_DETECTABLE = 4  # a signature's size in units of the noise: two standard errors, squared
_SURELY = 0.999  # the confidence of an accusation by signature
_NAMED = 0.5  # of the excess error, that a signature must explain to name the fault
_NEARLY_CLEAR = 0.9  # of the first limit


@dataclass(frozen=True)
class Quotient:
    """Gives a ratio of two sums, with its standard error over some groups of steps."""

    value: float
    standard_error: float
    groups: int

    def margin(self, confidence: float = 0.95) -> float:
        if self.groups < _FEWEST_GROUPS:
            return math.inf
        return float(stdtrit(self.groups - 1, (1 + confidence) / 2)) * self.standard_error

    def estimate(self, log_scale: bool = False) -> Estimate:
        """Return the 95% interval. A ratio's scatter is about symmetric on a log scale."""
        if math.isinf(margin := self.margin()):
            return Estimate(self.value)
        if not log_scale:
            return Estimate(self.value, self.value - margin, self.value + margin)
        factor = math.exp(margin / max(self.value, TINY))
        return Estimate(self.value, self.value / factor, self.value * factor)


def quotient(above: Floats, below: Floats, groups: Integers) -> Quotient:
    """Return sum(above) / sum(below), with a standard error from how the groups scatter."""
    _, member = np.unique(groups, return_inverse=True)
    tops, bottoms = np.bincount(member, above), np.bincount(member, below)
    count, total = int(np.count_nonzero(bottoms)), float(bottoms.sum())
    if count == 0:
        return Quotient(0.0, math.inf, 0)
    value = float(tops.sum()) / total
    scatter = float(np.square(tops - value * bottoms).sum()) * count / max(count - 1, 1)
    return Quotient(value, math.sqrt(scatter) / total, count)


def _groups(rows: Rows) -> Integers:
    """Group the steps for an interval, since those of a sequence share a cache and err together."""
    if len(np.unique(rows.sequence)) >= _ENOUGH_SEQUENCES:
        return rows.sequence
    return rows.sequence * (rows.step.max(initial=0) + 1) + rows.step // _RUN


def allowed_logit_gaps(rows: Rows, dtype: str) -> Floats:
    """Return how far below the best token rounding alone can put each step's choice."""
    return _ALLOWED_GAP * LIMITS[dtype][1] * rows.noise


def judge(rows: Rows, dtype: str, *, is_moe: bool = False, greedy: bool = True) -> Judgement:
    """Judge an engine's logprobs and, if it was `greedy`, the tokens that it chose."""
    valued = rows.where(np.isfinite(rows.error))
    allowed = allowed_logit_gaps(rows, dtype)
    excess = rows.logit_gap / allowed if greedy else np.zeros(len(rows))
    likelihood = rows.baseline_logit_gap - rows.logit_gap
    judged = Judgement(
        "inconclusive",
        Finding("tokens_alone"),
        len(rows),
        len(valued),
        worst_logit_gap=float(rows.logit_gap.max()),
        allowed_logit_gap=float(allowed.min()),
        non_argmax=int((excess > 1).sum()),
        gap=quotient(likelihood, np.ones(len(rows)), _groups(rows)).estimate() if greedy else None,
    )
    if len(valued):
        judged = _judge_values(judged, valued, dtype, is_moe)
    if judged.verdict != "fault" and judged.non_argmax:
        return _judge_choices(judged, rows, excess > 1, is_moe)
    if judged.verdict == "rounding" and excess.max() > _DOUBT:
        token = Finding("distant_token", gap=judged.worst_logit_gap)
        return replace(judged, verdict="inconclusive", reason=Finding("near_limit", finding=token))
    return judged


def _judge_choices(judged: Judgement, rows: Rows, wrong: Flags, is_moe: bool) -> Judgement:
    count, gap, allowed = judged.non_argmax, judged.worst_logit_gap, judged.allowed_logit_gap
    reason = Finding("non_argmax", count=count, total=len(rows), gap=gap, allowed=allowed)
    valued = np.isfinite(rows.error[wrong]).any()
    kind = Finding("wrong_choice" if valued else "wrong_logits_or_choice")
    onset = Onset(int(rows.step[wrong].min()), _listed(rows.sequence[wrong]))
    judged = replace(judged, verdict="fault", reason=reason, onset=onset, kind=kind)
    # A change of expert would have moved the logprobs of that step as well.
    unexplained = (rows.logit_gap[wrong] > _REROUTED_GAP * rows.error[wrong]).any()
    if is_moe and count < max(_REROUTED_SHARE * len(rows), _REROUTED_COUNT) and not unexplained:
        return judged.mark_inconclusive(Finding("experts"))
    return judged


def _judge_values(judged: Judgement, rows: Rows, dtype: str, is_moe: bool) -> Judgement:
    clear, limit = LIMITS[dtype]
    # The engine is measured against the noisiest baseline path.
    baseline = np.maximum(rows.baseline[:, rows.baseline.mean(0).argmax()], TINY)
    certain = np.maximum(rows.error - rows.slack, 0)
    ratio = quotient(rows.error, baseline, _groups(rows)).estimate(log_scale=True)
    least = quotient(certain, baseline, _groups(rows)).estimate(log_scale=True)
    stretch, where = _worst_stretch(rows, certain, baseline, limit)
    planted = rows.signatures[..., 0].any(0)
    matches = [_match(fault, rows, baseline) for fault in np.flatnonzero(planted).tolist()]
    suspect = max(matches, key=lambda m: (m.strength > 1, m.hinted, m.strength), default=_Match(""))
    size = Finding("ratio", ratio=ratio.value, dtype=dtype)
    judged = replace(
        judged,
        error=float(rows.error.mean()),
        baseline_error=float(baseline.mean()),
        ratio=ratio,
        ruled_out=tuple(match.name for match in matches if match.excluded),
        unseen=tuple(match.name for match in matches if not match.excluded),
    )
    if (everywhere := (least.low or 0) > limit) or stretch > 1 or suspect.strength > 1:
        reason = size if everywhere else where
        named = max(matches, key=lambda match: match.explained, default=suspect)
        if not everywhere and stretch <= 1:
            reason, named = Finding("signature", size=size, fault=suspect.name), suspect
        onset, kind = _onset(rows, certain, baseline, dtype)
        if reason.kind == "signature" or named.explained > _NAMED:
            onset = Onset(named.first_step, _listed(rows.sequence))
            kind = Finding("planted", fault=named.name)
        judged = replace(judged, verdict="fault", reason=reason, onset=onset, kind=kind)
        excused = is_moe and not _in_most_steps(rows, certain, limit * baseline.mean())
        return judged.mark_inconclusive(Finding("experts")) if excused else judged

    # Where top-p leaves one token, its logprob is 0 whatever the logits were.
    if (telling := int((baseline > TINY).sum())) < MIN_ROWS:
        reason = Finding("few_steps", count=telling)
    elif len(rows) < MIN_SHARE * judged.rows:
        reason = Finding("few_logprobs", count=len(rows), total=judged.rows)
    elif ratio.high is None or ratio.high > clear:
        between = _NEARLY_CLEAR * clear < ratio.value <= limit
        reason = Finding("borderline" if between else "scattered", size=size)
        if rows.slack.mean() > baseline.mean():
            reason = Finding("coarse_values", dtype=dtype)
    elif stretch > _DOUBT:
        reason = Finding("near_limit", finding=where)
    elif suspect.hinted:
        reason = Finding("signature_hint", size=size, fault=suspect.name)
    else:
        return replace(judged, verdict="rounding", reason=size)
    return replace(judged, reason=reason)


def _worst_stretch(
    rows: Rows, error: Floats, baseline: Floats, limit: float
) -> tuple[float, Finding]:
    """Find the worst short run of steps, which a mean would hide. Return its share of its limit."""
    usual = np.maximum(rows.baseline.max(1), rows.scale)
    runs = []
    for length in (length for length in _STRETCHES if length <= len(rows)):
        window = np.full(length, 1 / length)
        expected = np.maximum(np.convolve(usual, window, "valid"), baseline.mean())
        ratios = np.convolve(error, window, "valid") / expected
        ratios[rows.sequence[length - 1 :] != rows.sequence[: len(ratios)]] = 0
        at, ratio = int(ratios.argmax()), float(ratios.max())
        place = {"sequence": int(rows.sequence[at]), "step": int(rows.step[at]), "length": length}
        share = ratio / (limit * (1 + _SCATTER / math.sqrt(length)))
        runs.append((share, Finding("stretch", ratio=ratio, **place)))
    return max(runs, key=lambda run: run[0])


def _in_most_steps(rows: Rows, error: Floats, limit: float) -> bool:
    """Tell whether most steps of most sequences err, which no change of expert would cause."""
    medians = [np.median(error[rows.sequence == number]) for number in np.unique(rows.sequence)]
    enough = len(medians) >= _REROUTED_SEQUENCES and len(rows) >= MIN_ROWS
    return enough and bool(np.median(medians) > _REROUTED_MEDIAN * limit)


@dataclass(frozen=True)
class _Match:
    """Says how well an engine's error fits the signature of one known fault."""

    name: str
    strength: float = 0.0  # above 1: surely more than a third of the planted fault is there
    hinted: bool = False  # likely there, but not surely
    explained: float = 0.0  # its share of the squared error that baseline paths do not have
    excluded: bool = False  # surely less than the planted fault is there
    first_step: int = 0  # that the fault touches


def _match(fault: int, rows: Rows, baseline: Floats) -> _Match:
    """Look for a known fault beneath the noise.

    A fault moves the logits in a direction that planting it shows. Rounding does not favour that
    direction, so over many rows the fault shows even where it adds little to the error.
    """
    name, usual = list(KNOWN_FAULTS)[fault], baseline.mean()
    tried = rows.signatures[:, fault, 0] > 0
    rows, baseline = rows.where(tried), baseline[tried]
    size, along, *baseline_along = rows.signatures[:, fault].T
    weight = 1 / (np.maximum(baseline, usual) ** 2 + size)  # so that a few rows do not decide
    signal = float((weight * size).sum())
    if signal < _DETECTABLE:
        return _Match(name)
    # Rounded weights bias baseline paths too. An engine may share that bias or not.
    biases = 0, *baseline_along
    fits = [quotient(weight * (along - bias), weight * size, _groups(rows)) for bias in biases]
    fit = min(fits, key=lambda fit: abs(fit.value))
    surely = max(abs(fit.value) - fit.margin(_SURELY), 0)
    surplus = float((weight * (rows.error**2 - baseline**2)).sum())
    accounted = fit.value**2 * signal
    return _Match(
        name,
        strength=surely / _PRESENT,
        hinted=surely > _HINTED or abs(fit.value) > max(_HINTED_LIKELY, fit.margin()),
        explained=accounted / max(surplus, accounted) if surely else 0.0,
        excluded=max(abs(fit.value) + fit.margin() for fit in fits) < _ABSENT,
        first_step=int(rows.step[size > _TOUCHED * size.mean()].min()),
    )


def _onset(rows: Rows, error: Floats, baseline: Floats, dtype: str) -> tuple[Onset, Finding]:
    """Find where an error starts, and the kind of fault that starts so."""
    clear, limit = LIMITS[dtype]
    excess = error / ((baseline + baseline.mean()) / 2)
    numbers = np.unique(rows.sequence)
    spikes = error > _SPIKE * limit * np.maximum(rows.scale, np.maximum(baseline, baseline.mean()))
    # Halfway, on a log scale, between baseline error and this engine's.
    level = float(np.clip(np.sqrt(excess.mean()), _LOWEST_LEVEL, limit))
    raised = [n for n in numbers if excess[rows.sequence == n].mean() > level]
    affected = np.isin(rows.sequence, [*raised, *rows.sequence[spikes]])
    if not affected.any():
        affected[:] = True
    sequences = _listed(rows.sequence[affected])
    rows, excess, spikes = rows.where(affected), excess[affected], spikes[affected]

    votes = np.clip(np.log(np.maximum(excess, TINY) / level), *_VOTES)
    step, by_step = _change(rows.step, votes)
    position, by_position = _change(rows.position, votes)
    step = int(rows.step[spikes].min(initial=step))
    if step > 1 and by_position > _POSITION_FACTOR * by_step + _POSITION_LEAD:
        first = int(rows.step[rows.position >= position].min())
        return Onset(first, sequences, position), Finding("one_length")
    # An onset claims that the steps before it are right, so they must be there and show that.
    earlier = excess[rows.step < step]
    before = quotient(earlier, np.ones(len(earlier)), np.arange(len(earlier))).estimate()
    if not len(earlier) or before.value > clear or (before.high or 0) > limit:
        step = 0
    kind: Kind = "every_step" if step == 0 else "decoding_only" if step == 1 else "along_the_way"
    mostly_right = np.median(excess[rows.step >= step]) < level
    if spikes.any() and (mostly_right or step == rows.step.max() > 0):
        kind = "single_steps"
    elif len(sequences) <= _ONLY_SOME * len(numbers):
        kind = "some_requests"
    return Onset(step, sequences), Finding(kind)


def _change(places: Integers, votes: Floats) -> tuple[int, float]:
    """Return the step or position from which on the votes have their largest sum, and that sum."""
    known, member = np.unique(places, return_inverse=True)
    sums = np.bincount(member, votes)[::-1].cumsum()[::-1]
    return int(known[sums.argmax()]), float(sums.max())


def _listed(sequences: Integers) -> tuple[int, ...]:
    return tuple(np.unique(sequences).tolist())
