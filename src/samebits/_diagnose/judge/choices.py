"""Decides whether a token other than the argmax is due to sampling, a penalty or a fault.

A sampler departs from the argmax mostly at near ties, while a fault does so whatever the margin.
Each explanation is fitted to the chosen tokens, and the two likelihoods are compared.
"""

from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.diagnosis import MIN_ROWS, MIN_SHARE, Judgement
from samebits._diagnose.judge.judge import allowed_logit_gaps, judge
from samebits._diagnose.judge.sampler import SCOPES, UNCHANGED, WHOLE_TEXT, LogprobTransform
from samebits._diagnose.judge.scoring import Flags, Integers, Rows, to_numpy
from samebits._diagnose.traces.trace import PENALTIES, Floats

_TEMPERATURES = 2.0 ** (np.arange(-15, 5) / 3)  # from 0.03 to 2.5
_UNIT = 15  # the index of 1.0
_TOP_KS = range(2, 6)
_STRENGTHS = (*(np.arange(1, 51) / 100).tolist(), *(np.arange(6, 21) / 10).tolist(), 5, 100)

_SAMPLED, _NOT_SAMPLED = 3.0, -7.0  # log odds: 20 to 1 excuses a token, and 1,000 to 1 accuses it
_PLAINLY_SAMPLED = (0.6, 1.6)  # outside these temperatures, sampling looks much like a fault
_RUNNER_UP, _IN_TOP_K = 3, 6  # times the baseline error, by which rounding may blur a rank
_FAULT_RATES = 0.5, 0.9  # from half a step in the trace, to this share of all steps
_FEW_REPEATS = 3  # fewer choices that avoid a repeat could be chance
# A penalty must remove this share of all logit gaps. One that is made up to excuse a wrong token
# opens a gap wherever a repeat narrowly won.
_PENALTY_REMOVES = 0.5


@dataclass(frozen=True)
class Choices:
    """Holds the oracle's view of the tokens that an engine chose, with one entry for each step."""

    ids: Integers  # [rows, 1 + K]: the chosen token, and then the oracle's K best
    # [rows, 3, 1 + K]: their logits under the two ways to count repeats, and then with no penalty
    logits: Floats
    repeats: Integers  # [rows, scopes, 1 + K]: how often each of them came before
    normalisers: Floats  # [rows, temperatures]: log of the oracle's sum of exp(-logit gap / T)
    ranked: Flags  # the engine lists more than the token that it chose
    off_top: Flags  # the engine's own values put another token higher
    passed_over_end: Flags
    log_ratio: Floats  # the oracle's logprob of the chosen token less the engine's, or NaN
    raised: Floats  # [rows, 2]: the engine's logprob less the oracle's, and what no cut explains

    @property
    def plain(self) -> Floats:
        return self.logits[:, -1]


class Decoding(NamedTuple):
    """Says how an engine chose its tokens, and gives the verdict that follows."""

    judgement: Judgement
    logits: Floats  # [rows, 1 + K], under whatever penalty was at work
    penalised: bool = True  # the known penalties were at work, as far as the choices show
    guess: LogprobTransform = UNCHANGED  # a penalty that only the choices show
    sampled_at: float | None = None


def judge_decoding(
    rows: Rows,
    choices: Choices,
    dtype: str,
    is_moe: bool,
    stated: float | None,
    certain: bool,
    tempered: bool,
) -> Decoding:
    """Judge a trace. `stated` is its temperature, and `certain` that the user vouches for that.

    `tempered` says that the engine's logprobs show a temperature.
    """
    way = int(gaps_of(choices.logits).sum(0).argmin())  # a server may ignore a stated penalty
    logits, off_top = choices.logits[:, way], choices.off_top
    gaps = gaps_of(logits)
    of_values = judge(rows, dtype, is_moe=is_moe, greedy=False)
    if stated:
        return Decoding(of_values, logits, sampled_at=stated)
    rows = replace(rows, logit_gap=gaps)
    as_greedy, allowed = judge(rows, dtype, is_moe=is_moe), allowed_logit_gaps(rows, dtype)
    non_argmax = gaps > allowed
    if (gaps != gaps_of(choices.plain)).any():
        off_top, as_greedy = off_top & non_argmax, replace(as_greedy, gap=None)
    decoding = Decoding(as_greedy, logits, penalised=way < 2)
    if not non_argmax.any() and not off_top.any():
        return decoding

    def doubting(doubt: Finding) -> Judgement:
        return as_greedy if as_greedy.verdict == "rounding" else as_greedy.mark_inconclusive(doubt)

    if of_values.verdict != "fault" and (guess := _penalty_for(choices, gaps, allowed)):
        judged = doubting(Finding("penalty", settings=guess.settings()))
        return Decoding(judged, penalised(choices.plain, choices.repeats, guess), guess=guess)
    if of_values.verdict != "fault" and _avoid_repeats(choices, non_argmax):
        return decoding._replace(judgement=doubting(Finding("avoids_repeats")))
    ranked = choices.ranked
    shows_rivals = ranked[non_argmax].all() or ranked.sum() >= max(MIN_ROWS, MIN_SHARE * len(rows))
    if certain or (shows_rivals and not off_top.any()):
        return decoding
    odds, best_odds, temperature = _odds_of_sampling(rows, choices)
    plain = tempered or _PLAINLY_SAMPLED[0] <= temperature <= _PLAINLY_SAMPLED[1]
    if odds > _SAMPLED and stated is None:
        if of_values.verdict == "rounding" and not plain:
            of_values = of_values.mark_inconclusive(Finding("lenient_acceptance"))
        return Decoding(of_values, logits, sampled_at=temperature)
    # A stated temperature of 0 is a claim, which only plain signs of sampling put in doubt.
    maybe = best_odds >= _NOT_SAMPLED if stated is None else odds > _SAMPLED and plain
    if maybe and of_values.verdict != "fault" and non_argmax.any():
        doubt = Finding("maybe_sampled", temperature=temperature)
        return decoding._replace(judgement=as_greedy.mark_inconclusive(doubt))
    return decoding


def penalised(logits: Floats, repeats: Integers, penalty: LogprobTransform) -> Floats:
    return penalty.penalised(torch.from_numpy(logits), torch.from_numpy(repeats)).numpy()


def gaps_of(logits: Floats) -> Floats:
    """Return how far the chosen token, which is first on the last axis, is below the best."""
    return logits.max(-1) - logits[..., 0]


def normalisers(logits: Tensor) -> Floats:
    """Return [rows, temperatures]: the log of the sum of exp(-logit gap / T) over each row."""
    gaps = (logits - logits.amax(1, keepdim=True)).float()
    # Clamped, because exp is slow where its result is subnormal.
    sums = [(gaps / t).clamp_(min=-80).exp_().sum(1) for t in _TEMPERATURES.tolist()]
    return to_numpy(torch.stack(sums, 1).log())


def _penalty_for(choices: Choices, gaps: Floats, allowed: Floats) -> LogprobTransform | None:
    """Find a penalty that explains every choice."""
    for kind in PENALTIES:  # in a short trace they look alike, so the commonest comes first
        tried = [[UNCHANGED.stronger(kind, scopes, x) for x in _STRENGTHS] for scopes in SCOPES]
        plain, repeats = choices.plain, choices.repeats
        left = np.array([[gaps_of(penalised(plain, repeats, p)) for p in row] for row in tried])
        # Neighbouring strengths often make the same choices, so the middle one is named.
        scopes, strengths = np.nonzero(left.sum(2) == left.sum(2).min())
        scope, strength = scopes[0], median_low(strengths[scopes == scopes[0]])
        least = left[scope, strength]
        if (least <= allowed).all() and least.sum() < (1 - _PENALTY_REMOVES) * gaps.sum():
            return tried[scope][strength]
    return None


def _avoid_repeats(choices: Choices, non_argmax: Flags) -> bool:
    """Tell whether every choice other than the argmax is the best token that is not a repeat."""
    new = choices.repeats[:, WHOLE_TEXT] == 0
    best_new = np.where(new, choices.plain, -np.inf).max(1)
    avoids = (new[:, 0] & ~new[:, 1] & (choices.plain[:, 0] >= best_new))[non_argmax]
    return len(avoids) >= _FEW_REPEATS and bool(avoids.all())


def _odds_of_sampling(rows: Rows, choices: Choices) -> tuple[float, float, float]:
    """Return the log odds of sampling against a fault, and the likeliest temperature.

    The first odds are for plain sampling, and the second for the likeliest top-k.
    """
    gaps, leaders, noise = rows.logit_gap, choices.plain[:, 1:2] - choices.plain[:, 1:], rows.noise
    weights, margin = -gaps[:, None] / _TEMPERATURES, leaders[:, 1]
    sampling = weights - choices.normalisers
    # Greedy decoding blurred by rounding, and now and then the runner-up or any other token.
    greedy = -gaps / noise - np.logaddexp(0, -margin / noise)
    runner_up = np.where((gaps > 0) & (gaps <= margin + _RUNNER_UP * noise), 0, -np.inf)
    other = np.logaddexp.reduce([runner_up, sampling[:, _UNIT], sampling[:, -1]]) - np.log(3)
    faulty = max(
        np.logaddexp(greedy + np.log1p(-rate), wrong + np.log(rate)).sum()
        for wrong in (runner_up, other)
        for rate in np.geomspace(_FAULT_RATES[0] / len(rows), _FAULT_RATES[1], 16)
    )
    totals = sampling.sum(0)
    truncated = totals.max()
    for k in _TOP_KS:
        if (gaps <= leaders[:, k - 1] + _IN_TOP_K * noise).all():
            kept = np.logaddexp.reduce(-leaders[:, :k, None] / _TEMPERATURES, axis=1)
            truncated = max(truncated, (weights - kept).sum(0).max())
    temperature = round(float(_TEMPERATURES[totals.argmax()]), 2)
    return float(totals.max() - faulty), float(truncated - faulty), temperature
