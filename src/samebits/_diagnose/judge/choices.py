"""Was a token that is not the best one sampled, pushed up by a penalty, or wrongly chosen?

Sampling leaves the best token mostly at near ties. A fault leaves it whatever the margin. The
likelihoods of the two accounts, each at its best setting, tell them apart.
"""

from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np
import torch

from samebits._core.text import figure
from samebits._diagnose.judge.evidence import TINY, Flags, Floats, Integers, Rows
from samebits._diagnose.judge.judge import (
    MIN_ROWS,
    MIN_SHARE,
    Judgement,
    allowed_logit_gaps,
    doubted,
    judge,
)
from samebits._diagnose.judge.sampler import OUTPUT, RECENT, WHOLE_TEXT, Penalty

TEMPERATURES = 2.0 ** (np.arange(-15, 5) / 3)  # from 0.03 to 2.5
_UNIT = 15  # the index of 1.0
_TOP_KS = range(2, 6)
_STRENGTHS = (*(np.arange(1, 51) / 100).tolist(), *(np.arange(6, 21) / 10).tolist(), 5, 100)
_SCOPES = (WHOLE_TEXT, OUTPUT), (OUTPUT, OUTPUT), (RECENT, RECENT)

# Chosen by judgement: as log odds, 20 to 1 to excuse a token and 1,000 to 1 to accuse it.
_SAMPLED, _NOT_SAMPLED = 3.0, -7.0
# Fitted:
_PLAINLY_SAMPLED = (0.6, 1.6)  # cooler only swaps near rivals and hotter takes any, as faults do
_RUNNER_UP, _IN_TOP_K = 3, 6  # times the baseline error, by which rounding may blur a rank
_FAULT_RATES = 0.5, 0.9  # from half a step in the trace, to this share of all steps
_FEW_REPEATS = 3  # strays that avoid a repeat could be chance, if there are fewer
# Chosen by judgement: a penalty must remove this share of all logit gaps. One that is made up to
# excuse a wrong token opens a gap wherever a repeat narrowly won.
_PENALTY_REMOVES = 0.5


@dataclass(frozen=True)
class Choices:
    """One entry per generated token, as in `Rows`."""

    normalisers: Floats  # [rows, temperatures]: log of the oracle's sum of exp(-logit gap / T)
    logits: Floats  # [rows, 1 + K]: the oracle's, for the chosen token and then for its K best
    repeats: Integers  # [rows, scopes, 1 + K]: how often each of those came before
    penalised: Floats  # [rows, ways]: the logit gap under each way to apply the known penalties
    ranked: Flags  # the engine lists more than the token that it chose
    off_top: Flags  # the engine's own values put another token higher
    log_ratio: Floats  # the oracle's logprob of the chosen token less the engine's, or NaN
    raised: Floats  # [rows, 2]: the reverse, after penalties; and the part that no cut explains


def judge_decoding(
    rows: Rows,
    choices: Choices,
    dtype: str,
    *,
    routed: bool,
    stated: float | None,
    tempered: bool,
    unstated: list[str],
) -> tuple[Judgement, float | None]:
    """The verdict, and the temperature at which the tokens were sampled, if they were.

    `stated` is the temperature of decoding, if the trace or the user gives it. `tempered` says
    that the engine's logprobs show one. `unstated` holds the penalties that a server may have set.
    """
    of_values = judge(rows, dtype, routed=routed, greedy=False)
    if stated:
        return of_values, stated
    gaps = choices.penalised[:, choices.penalised.sum(0).argmin()]
    off_top, rows = choices.off_top, replace(rows, logit_gap=gaps)
    as_greedy = judge(rows, dtype, routed=routed)
    allowed = allowed_logit_gaps(rows, dtype)
    strays = gaps > allowed
    if (gaps != choices.penalised[:, 0]).any():
        off_top, as_greedy = off_top & strays, replace(as_greedy, gap=None)
    if not strays.any() and not off_top.any():
        return as_greedy, None
    if of_values.verdict != "fault" and (excuse := _penalty_for(choices, gaps, allowed, unstated)):
        return doubted(as_greedy, excuse) if as_greedy.verdict != "rounding" else as_greedy, None
    shown_greedy = not off_top.any() and (
        choices.ranked[strays].all() or choices.ranked.sum() >= max(MIN_ROWS, MIN_SHARE * len(rows))
    )
    if stated == 0 or shown_greedy:
        return as_greedy, None
    odds, best_odds, temperature = _odds_of_sampling(rows, choices)
    if odds > _SAMPLED:
        plain = tempered or _PLAINLY_SAMPLED[0] <= temperature <= _PLAINLY_SAMPLED[1]
        if of_values.verdict == "rounding" and not plain:
            doubt = "a lenient acceptance of drafts could have chosen these tokens"
            of_values = doubted(of_values, doubt)
        return of_values, temperature
    if best_odds < _NOT_SAMPLED or of_values.verdict == "fault" or not strays.any():
        return as_greedy, None
    doubt = f"sampling at a temperature of {figure(temperature)} could do that too"
    return doubted(as_greedy, doubt), None


def gaps_under(penalty: Penalty, logits: Floats, repeats: Integers) -> Floats:
    lowered = penalty.applied(torch.from_numpy(logits), torch.from_numpy(repeats))
    return (lowered.amax(1) - lowered[:, 0]).numpy()


def _penalty_for(choices: Choices, gaps: Floats, allowed: Floats, kinds: list[str]) -> str | None:
    """Words for a penalty that the trace does not state, if one explains every choice."""
    for kind in kinds:  # in a short trace they look alike, so the commonest comes first
        tried = [
            [Penalty(scopes=scopes).stronger(kind, x) for x in _STRENGTHS] for scopes in _SCOPES
        ]
        left = np.array(
            [[gaps_under(p, choices.logits, choices.repeats) for p in row] for row in tried]
        )
        # Neighbouring strengths often make the same choices, so the middle one is named.
        scopes, strengths = np.nonzero(left.sum(2) == left.sum(2).min())
        scope, strength = scopes[0], median_low(strengths[scopes == scopes[0]])
        least = left[scope, strength]
        if (least <= allowed).all() and least.sum() < (1 - _PENALTY_REMOVES) * gaps.sum():
            return f"{tried[scope][strength]}, such as a server's default, explains every choice"
    # Other penalties, such as a ban on repeated n-grams, also take the best token that is new.
    new = choices.repeats[:, WHOLE_TEXT] == 0
    best_new = np.where(new, choices.logits, -np.inf).max(1)
    avoids_repeat = (new[:, 0] & ~new[:, 1] & (choices.logits[:, 0] >= best_new))[gaps > allowed]
    if "repetition" in kinds and len(avoids_repeat) >= _FEW_REPEATS and avoids_repeat.all():
        return "each avoids a repeat, as a repetition penalty would"
    return None


def _odds_of_sampling(rows: Rows, choices: Choices) -> tuple[float, float, float]:
    """Log odds against a fault, for plain sampling and for any top-k; the best temperature."""
    gaps, leaders = rows.logit_gap, choices.logits[:, 1:2] - choices.logits[:, 1:]
    weights, margin = -gaps[:, None] / TEMPERATURES, leaders[:, 1]
    sampling = weights - choices.normalisers
    # Greedy decoding blurred by rounding, and now and then the runner-up or any other token.
    blur = np.maximum(rows.scale, max(rows.scale.mean(), TINY))
    greedy = -gaps / blur - np.logaddexp(0, -margin / blur)
    runner_up = np.where((gaps > 0) & (gaps <= margin + _RUNNER_UP * blur), 0, -np.inf)
    other = np.logaddexp.reduce([runner_up, sampling[:, _UNIT], sampling[:, -1]]) - np.log(3)
    faulty = max(
        np.logaddexp(greedy + np.log1p(-rate), wrong + np.log(rate)).sum()
        for wrong in (runner_up, other)
        for rate in np.geomspace(_FAULT_RATES[0] / len(rows), _FAULT_RATES[1], 16)
    )
    totals = sampling.sum(0)
    truncated = totals.max()
    for k in _TOP_KS:
        if (gaps <= leaders[:, k - 1] + _IN_TOP_K * blur).all():
            kept = np.logaddexp.reduce(-leaders[:, :k, None] / TEMPERATURES, axis=1)
            truncated = max(truncated, (weights - kept).sum(0).max())
    temperature = round(float(TEMPERATURES[totals.argmax()]), 2)
    return float(totals.max() - faulty), float(truncated - faulty), temperature
