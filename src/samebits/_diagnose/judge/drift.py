"""How far apart two traces' values are, on the steps that both computed from the same tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from samebits._diagnose.judge.evidence import Floats
from samebits._diagnose.judge.storage import TYPICAL_LOGIT, Storage
from samebits._diagnose.traces.trace import UNDECODABLE, Generation, Sampling, Step, Token

_BLOCK = 64
_WHOLE = 1 - 1e-4  # listed probabilities that sum to this are all there are, within fp32's error
# What renormalising looks like. Chosen by judgement, not fitted:
_SURE = 4  # standard deviations by which one side must be higher more often
_AGAINST = 0.1  # the most that steps may move the other way, as a share of the shift
_WHOLE_SHARE = 0.1  # of steps, in which only the higher side lists all that is left


@dataclass(frozen=True)
class StepDrift:
    same: bool
    drift: float | None = None  # the largest difference; None if no token has a value on both sides
    shift: float = 0.0  # the mean of A's logprobs less B's
    residual: float = 0.0  # the largest difference less that
    grain: float = 0.0  # what storing the values coarsely may have added
    whole: int = 0  # 1 if only A's listed probabilities sum to one, -1 if only B's
    log_ratio: float = math.nan  # B's logprob less A's, of the token that both took


def common_steps(one: Generation, other: Generation) -> int:
    """The step of a flip is the last that both sides computed from the same tokens."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=False))
    return next((n + 1 for n, (x, y) in pairs if x != y), min(len(one.tokens), len(other.tokens)))


def last_tokens(one: Generation | None, other: Generation | None) -> list[Generation]:
    """Two scored prompts, cut to the tokens that both have."""
    count = min(len(side.tokens) if side else 0 for side in (one, other))
    return [
        replace(side, tokens=side.tokens[-count:], top=side.top and side.top[-count:])
        for side in (one, other)
        if side and count
    ]


def step_drifts(one: Generation, other: Generation, storages: list[Storage]) -> list[StepDrift]:
    count = common_steps(one, other)
    taken = (x if x == y else None for x, y in zip(one.tokens, other.tokens, strict=False))
    steps = zip(steps_of(one, count), steps_of(other, count), taken, strict=False)
    return [_step_drift(mine, theirs, token, storages) for mine, theirs, token in steps]


def steps_of(one: Generation, stop: int, start: int = 0) -> Iterator[Step | Floats]:
    if one.logits is None:
        yield from one.top[start:stop] if one.top else ({} for _ in range(start, stop))
        return
    for first in range(start, stop, _BLOCK):
        yield from one.logits.read(first, min(first + _BLOCK, stop)).astype(np.float64)


def value_at(step: Step | Floats, token: Token | None) -> float | None:
    if isinstance(step, dict):
        named = token is not None and not (isinstance(token, bytes) and UNDECODABLE in token)
        return step.get(token) if named else None  # type: ignore[arg-type]
    known = isinstance(token, int) and token < len(step) and np.isfinite(step[token])
    return float(step[token]) if known else None  # type: ignore[index]


def _step_drift(
    mine: Step | Floats, theirs: Step | Floats, token: Token | None, storages: list[Storage]
) -> StepDrift:
    x, y = _paired(mine, theirs)
    if isinstance(mine, dict) and isinstance(theirs, dict):
        same = mine == theirs
    else:
        same = len(mine) == len(theirs) == len(x) and np.array_equal(x, y)
    known = np.isfinite(x) & np.isfinite(y)
    if not known.any():
        return StepDrift(same)
    x, y = x[known], y[known]
    shift = float((x - y).mean())
    residual = float(np.abs(x - y - shift).max())
    # A constant between two rows of raw logits is no drift.
    logprobs = max(x.max(), y.max()) <= 0 and min(x.max(), y.max()) > -TYPICAL_LOGIT
    counted = logprobs or len(x) == 1
    (ours, whole), (others, also_whole) = _logprob(mine, token), _logprob(theirs, token)
    return StepDrift(
        same,
        float(np.abs(x - y).max()) if counted else residual,
        shift if counted else 0.0,
        residual,
        max(float(storage.spacing(np.abs(x).max(keepdims=True))[0]) for storage in storages),
        whole - also_whole,
        others - ours,
    )


def _logprob(step: Step | Floats, token: Token | None) -> tuple[float, bool]:
    """The token's logprob, or NaN; and whether a list of logprobs holds all the probability."""
    value = value_at(step, token)
    value = math.nan if value is None else value
    if not isinstance(step, dict):
        return value - _normaliser(step), False
    if max(step.values()) > 0:  # raw logits
        return math.nan, False
    return value, sum(map(math.exp, step.values())) > _WHOLE


def _normaliser(row: Floats) -> float:
    return float(row.max() + np.log(np.exp(row - row.max()).sum()))


def _paired(mine: Step | Floats, theirs: Step | Floats) -> tuple[Floats, Floats]:
    """Both sides' values for the tokens that both list, whatever their rank."""
    if not isinstance(mine, dict) and not isinstance(theirs, dict):
        return mine[: len(theirs)], theirs[: len(mine)]
    listed, full = (mine, theirs) if isinstance(mine, dict) else (theirs, mine)
    shared = [token for token in listed if value_at(full, token) is not None]
    x, y = (np.array([value_at(step, token) for token in shared]) for step in (mine, theirs))
    if len(shared) == 1 and not isinstance(full, dict):  # a lone logprob needs a normalised row
        return (x, y - _normaliser(full)) if full is theirs else (x - _normaliser(full), y)
    return x, y


def renormalised_side(steps: list[StepDrift], stated: list[Sampling]) -> str | None:
    """A or B, if its logprobs are higher in just the way that cutting off the tail makes them.

    That raises all of a step's logprobs by one amount, for top-p at most -log(top_p). Rounding
    moves them either way.
    """
    sign = 1 if sum(step.shift for step in steps) > 0 else -1
    shifts = sign * np.array([step.shift for step in steps])
    up, down = shifts[shifts > 0], -shifts[shifts < 0]
    if (
        len(up) - len(down) <= _SURE * math.sqrt(len(up) + len(down))
        or down.sum() > _AGAINST * up.sum()
        or sum(step.residual for step in steps) > shifts.sum()
    ):
        return None
    cuts = [one for one in stated if one.cuts_tail]
    bound = max((-math.log(one.top_p or 1) or math.inf for one in cuts), default=0.0)
    if any((one.top_k or 0) > 0 or one.min_p for one in cuts):
        bound = math.inf
    within = np.maximum(up - bound, 0).sum() <= _AGAINST * up.sum()
    shown = sign * sum(step.whole for step in steps) >= _WHOLE_SHARE * len(steps)
    return ("A" if sign > 0 else "B") if within or shown else None
