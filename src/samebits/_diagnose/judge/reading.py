"""How to read an engine's values: as raw logits, or as logprobs after which steps of a sampler.

What a trace states may or may not show in its logprobs, so each way is tried. What it does not
state is searched for, since a server has defaults.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from samebits._diagnose.judge.reference import Block
from samebits._diagnose.judge.sampler import (
    PENALTIES,
    Cut,
    Penalty,
    Repeats,
    stated_cuts,
    stated_penalties,
)
from samebits._diagnose.judge.scoring import Recorded
from samebits._diagnose.traces.trace import Sampling

_CANDIDATES = 16  # of full logits, that a fit looks at
_ROUNDS = 3  # one each for a temperature, a penalty and a cut
_TEMPERATURES = np.geomspace(0.02, 20, 25)
_STRENGTHS = np.geomspace(0.01, 2, 13)  # of a penalty
_USUAL_CUTS = {
    "top_p": (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.98, 0.99),
    "top_k": (2, 3, 5, 10, 20, 40, 50, 64, 100),
    "min_p": (0.01, 0.05, 0.1),
}
# Noise also flattens a fit, so a setting that is not stated must earn its place. Fitted, by trial:
_TEMPERATURE_LEAVES = 0.85  # at most this share of the error,
_TEMPERATURE_MISSES = 0.25  # and of the error of values that say nothing
# Chosen by judgement, not fitted:
_SETTING_LEAVES = 0.5  # the same for a penalty or a cut
_ROUNDER_COSTS = 1.01  # times the error: people set round figures
_MOSTLY = 0.75  # of logprobs are too high, if the tail was cut off


@dataclass(frozen=True)
class Reading:
    raw: bool = False
    temperature: float = 1.0
    penalty: Penalty = field(default_factory=Penalty)
    cut: Cut = field(default_factory=Cut)
    unstated_temperature: float | None = None  # would explain the values, but another is stated

    def of(self, recorded: Recorded, oracle: Tensor, lenient: bool = True) -> Recorded:
        """`oracle` has had the penalty. Rounding moves a cut, so `lenient` allows one token."""
        recorded = replace(recorded, temperature=self.temperature, raw=self.raw)
        if not self.cut or recorded.linear:
            return recorded
        ids, counts = self.cut.survivors(oracle, self.temperature)
        if lenient:
            value, token = recorded.best()
            scaled = oracle.double() / self.temperature
            normalisers = scaled.gather(1, ids).logcumsumexp(1)
            near = (counts[:, None] + torch.arange(-1, 2, device=ids.device)).clamp(1, ids.shape[1])
            misses = scaled.gather(1, token) - normalisers.gather(1, near - 1) - value
            counts = near.gather(1, misses.abs().argmin(1, keepdim=True))[:, 0]
        kept = torch.arange(ids.shape[1], device=ids.device) < counts[:, None]
        survivors = torch.zeros_like(oracle, dtype=torch.bool).scatter_(1, ids, kept)
        return replace(recorded, survivors=survivors)


_Sample = tuple[Recorded, Block, Repeats]
_Error = Callable[[Reading], float]


def fit_reading(blocks: list[tuple[Recorded, Block]], stated: Sampling) -> Reading:
    samples = [
        (_narrowed(values), block, Repeats.before(block, stated)) for values, block in blocks
    ]
    plain = Reading(raw=_are_raw(samples))
    lone = not any((values.counts > 1).any() for values, _, _ in samples)
    error = partial(_error, samples)
    temperatures = dict.fromkeys((1.0, stated.temperature if stated.sampled else 1.0))
    penalties = dict.fromkeys((Penalty(), *filter(None, stated_penalties(stated))))
    cuts = [Cut(), *(stated_cuts(stated) if not plain.raw else ())]
    options = product(temperatures, penalties, cuts if lone else cuts[:1])
    best = min((Reading(plain.raw, t or 1, *rest) for t, *rest in options), key=error)

    floor = _baseline_error(samples, plain)
    for _ in range(_ROUNDS):
        if error(best) <= floor:
            break
        found = [*_other_penalties(best, error, stated)]
        found += _other_cuts(best, samples, stated) if lone else ()
        if tempered := _other_temperature(best, samples):
            if stated.sampled:
                best = replace(best, unstated_temperature=tempered.temperature)
            else:
                found.append(tempered)
        if not found:
            break
        best = replace(min(found, key=error), unstated_temperature=None)
    if lone or plain.raw:
        return best
    # Among several values a cut changes no difference, so it shows only in their size.
    tops = [(Recorded(*values.best()), block, seen) for values, block, seen in samples]
    best = min((replace(best, cut=cut) for cut in cuts), key=partial(_error, tops))
    return min(_other_cuts(best, tops, stated), key=partial(_error, tops), default=best)


def _misses(samples: list[_Sample], reading: Reading) -> Iterator[tuple[Recorded, Tensor]]:
    for values, block, seen in samples:
        oracle = reading.penalty.on_rows(block.oracle, seen)
        read = reading.of(values, oracle, lenient=False)
        yield read, read.error(oracle)


def _error(samples: list[_Sample], reading: Reading) -> float:
    total = 0.0
    for read, miss in _misses(samples, reading):
        # Errors are scaled by the temperature. For lone logprobs that would favour zero.
        scale = torch.where((read.counts == 1) & (not read.raw), reading.temperature, 1.0)
        total += float((read.product(miss, miss).sqrt() / scale).nansum())
    return total


def _baseline_error(samples: list[_Sample], plain: Reading) -> float:
    def as_baseline(values: Recorded, block: Block) -> Recorded:
        picked = replace(values, raw=plain.raw).picked(block.baseline[0]).double()
        return replace(values, values=picked.where(values.values.isfinite(), -torch.inf))

    return _error([(as_baseline(v, block), block, seen) for v, block, seen in samples], plain)


def _other_temperature(reading: Reading, samples: list[_Sample]) -> Reading | None:
    def error(temperature: float) -> float:
        return _error(samples, replace(reading, temperature=temperature))

    best = _minimum(error, _TEMPERATURES, math.inf)
    found = replace(reading, temperature=best)
    silent = [(replace(v, values=v.values * 0), block, seen) for v, block, seen in samples]
    bound = _TEMPERATURE_LEAVES * error(reading.temperature)
    return found if error(best) < min(bound, _TEMPERATURE_MISSES * _error(silent, found)) else None


def _other_penalties(reading: Reading, error: _Error, stated: Sampling) -> Iterator[Reading]:
    before = error(reading)
    scopes = dict.fromkeys(penalty.scopes for penalty in stated_penalties(stated))
    for kind, scope in product(PENALTIES, scopes):
        if getattr(stated, f"{kind}_penalty") is not None:
            continue

        def penalised(strength: float, kind: str = kind, scope: tuple = scope) -> Reading:
            penalty = replace(reading.penalty, scopes=scope).stronger(kind, strength)
            return replace(reading, penalty=penalty)

        found = penalised(_minimum(lambda size: error(penalised(size)), _STRENGTHS, before))
        if error(found) < _SETTING_LEAVES * before:
            yield found


def _other_cuts(reading: Reading, samples: list[_Sample], stated: Sampling) -> list[Reading]:
    misses = torch.cat([miss[read.counts > 0].sum(1) for read, miss in _misses(samples, reading)])
    if reading.raw or stated.temperature == 0 or (misses > 0).float().mean() < _MOSTLY:
        return []
    bound = _SETTING_LEAVES * _error(samples, reading)
    tried = (
        replace(reading, cut=replace(reading.cut, **{key: size}))  # type: ignore[arg-type]
        for key, sizes in _USUAL_CUTS.items()
        if getattr(stated, key) is None
        for size in sizes
    )
    return [found for found in tried if _error(samples, found) < bound]


def _minimum(function: Callable[[float], float], scan: np.ndarray, worth: float) -> float:
    """The best point of `scan`; refined, if it is under `worth`, and rounded if that is as good."""
    values = [function(x) for x in scan.tolist()]
    at = int(np.argmin(values))
    if values[at] >= worth:
        return float(scan[at])
    bounds = np.log(scan[[max(at - 1, 0), min(at + 1, len(scan) - 1)]])
    found = minimize_scalar(
        lambda x: function(math.exp(x)), bounds=bounds, method="bounded", options={"xatol": 1e-9}
    )
    best = math.exp(found.x)
    rounded = (round(best * steps) / steps for steps in (10, 20, 100))
    return next((x for x in rounded if x and function(x) <= _ROUNDER_COSTS * found.fun), best)


def _are_raw(samples: list[_Sample]) -> bool:
    """Whether the highest value of most rows is nearer to its logit than to its logprob."""
    votes = []
    for recorded, block, _ in samples:
        values, ids = recorded.best()
        misses = values - block.oracle.gather(1, ids)
        nearer = misses.abs() < (misses + block.oracle.logsumexp(1, keepdim=True)).abs()
        votes += (nearer | (values > 0))[values.isfinite()].tolist()
    return votes.count(True) > votes.count(False)


def _narrowed(recorded: Recorded) -> Recorded:
    if recorded.ids is not None:
        return recorded
    return Recorded(*recorded.values.topk(min(_CANDIDATES, recorded.values.shape[1])))
