"""Was a token that is not the best one sampled, or wrongly chosen?

Sampling leaves the best token mostly at near ties. A fault leaves it whatever the margin. The
likelihoods of the two accounts, each at its best setting, tell them apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from samebits._diagnose.evidence import Flags, Floats, Rows
from samebits._diagnose.judge import MIN_ROWS, Judgement, allowed_logit_gaps, judge
from samebits._records.wording import figure

TEMPERATURES = 2.0 ** (np.arange(-15, 5) / 3)  # from 0.03 to 2.5
_UNIT = 15  # the index of 1.0

# Log-likelihood ratios. An accusation needs odds of about a thousand to one.
_SAMPLED, _NOT_SAMPLED = 3.0, -7.0
# Cooler sampling only swaps near rivals, and hotter sampling takes any token, as faults do.
_PLAINLY_SAMPLED = (0.6, 1.6)


@dataclass(frozen=True)
class Choices:
    """One entry per generated token, as in `Rows`."""

    normalisers: Floats  # [rows, temperatures]: log of the oracle's sum of exp(-logit_gap / T)
    leaders: Floats  # [rows, 5]: the logit gaps of the oracle's best tokens
    ranked: Flags  # the engine lists more than the token that it chose
    off_top: Flags  # the engine's own values put another token higher
    avoids_repeat: Flags  # the oracle's best is in the text already, and the best new one was taken


@dataclass(frozen=True)
class Reading:
    judgement: Judgement
    sampled_at: float | None = None  # the temperature that the choices suggest, if they are sampled


def judge_decoding(
    rows: Rows,
    choices: Choices,
    dtype: str,
    *,
    routed: bool,
    stated: float | None,
    tempered: bool = False,
) -> Reading:
    """`stated` is the temperature of decoding, if the trace or the user gives it.

    `tempered` says that the engine's logprobs show a temperature.
    """
    if stated:
        return Reading(judge(rows, dtype, routed=routed, greedy=False), stated)
    as_greedy = judge(rows, dtype, routed=routed)
    strays = rows.logit_gap > allowed_logit_gaps(rows, dtype)
    if not strays.any() and not choices.off_top.any():
        return Reading(as_greedy)
    shown_greedy = not choices.off_top.any() and (
        choices.ranked[strays].all() or choices.ranked.sum() >= max(MIN_ROWS, len(rows) / 2)
    )
    of_values = judge(rows, dtype, routed=routed, greedy=False)
    if of_values.verdict != "fault" and strays.sum() >= 3 and choices.avoids_repeat[strays].all():
        return Reading(_doubted(as_greedy, "each avoids a repeat, as a repetition penalty would"))
    if stated == 0 or shown_greedy:
        return Reading(as_greedy)
    odds, best_odds, temperature = _odds_of_sampling(rows, choices)
    if odds > _SAMPLED:
        plain = tempered or _PLAINLY_SAMPLED[0] <= temperature <= _PLAINLY_SAMPLED[1]
        if of_values.verdict == "rounding" and not plain:
            doubt = "a lenient acceptance of drafts could have chosen these tokens"
            of_values = _doubted(of_values, doubt)
        return Reading(of_values, temperature)
    if best_odds < _NOT_SAMPLED or of_values.verdict == "fault" or not strays.any():
        return Reading(as_greedy)
    return Reading(
        _doubted(as_greedy, f"sampling at a temperature of {figure(temperature)} could do that too")
    )


def _doubted(found: Judgement, doubt: str) -> Judgement:
    reason = f"{found.reason}; but {doubt}"
    return replace(found, verdict="inconclusive", reason=reason, onset=None, kind=None)


def _odds_of_sampling(rows: Rows, choices: Choices) -> tuple[float, float, float]:
    """Log odds against a fault, for plain sampling and for any top-k; the best temperature."""
    weights, margin = -rows.logit_gap[:, None] / TEMPERATURES, choices.leaders[:, 1]
    sampling = weights - choices.normalisers
    # Greedy decoding blurred by rounding, and now and then the runner-up or any other token.
    blur = np.maximum(rows.scale, max(rows.scale.mean(), 1e-12))
    greedy = -rows.logit_gap / blur - np.logaddexp(0, -margin / blur)
    runner_up = np.where((rows.logit_gap > 0) & (rows.logit_gap <= margin + 3 * blur), 0, -np.inf)
    other = np.logaddexp.reduce([runner_up, sampling[:, _UNIT], sampling[:, -1]]) - np.log(3)
    faulty = max(
        np.logaddexp(greedy + np.log1p(-rate), wrong + np.log(rate)).sum()
        for wrong in (runner_up, other)
        for rate in np.geomspace(0.5 / len(rows), 0.9, 16)
    )
    totals = sampling.sum(0)
    truncated = totals.max()
    for k in range(2, choices.leaders.shape[1] + 1):
        if (rows.logit_gap <= choices.leaders[:, k - 1] + 6 * blur).all():
            kept = np.logaddexp.reduce(-choices.leaders[:, :k, None] / TEMPERATURES, axis=1)
            truncated = max(truncated, (weights - kept).sum(0).max())
    temperature = round(float(TEMPERATURES[totals.argmax()]), 2)
    return float(totals.max() - faulty), float(truncated - faulty), temperature
