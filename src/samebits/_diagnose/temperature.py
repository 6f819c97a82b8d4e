"""Whether one temperature explains an engine's values."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from samebits._diagnose.scoring import Recorded

_RANGE = (0.02, 20.0)
_CANDIDATES = 16


def fit_reading(blocks: list[tuple[Recorded, Tensor]]) -> tuple[float, bool]:
    """From some rows and the oracle's logits for them: the temperature, and if values are raw."""
    blocks = [(_narrowed(recorded), oracle) for recorded, oracle in blocks]
    raw = _are_raw(blocks)

    def error(temperature: float, silent: bool = False) -> float:
        total = 0.0
        for recorded, oracle in blocks:
            values = recorded.values * 0 if silent else recorded.values
            read = replace(recorded, values=values, temperature=temperature, raw=raw)
            found = read.error(oracle)
            # Errors are scaled by the temperature. For lone logprobs that would favour zero.
            scale = torch.where((read.counts == 1) & (not raw), temperature, 1.0)
            total += float((read.product(found, found).sqrt() / scale).nansum())
        return total

    best = math.exp(_minimum(lambda x: error(math.exp(x)), *map(math.log, _RANGE)))
    # People set round temperatures.
    least = error(best)
    rounded = (round(best * steps) / steps for steps in (10, 20, 100))
    best = next((t for t in rounded if t and error(t) <= 1.01 * least), best)
    # Noise also flattens a fit, so a temperature must remove much error and leave little.
    helps = least < 0.85 * error(1.0) and least < 0.25 * error(best, silent=True)
    return best if helps and abs(best - 1) > 0.01 else 1.0, raw


def _are_raw(blocks: list[tuple[Recorded, Tensor]]) -> bool:
    """Whether the highest value of a row is nearer to its logit than to its logprob."""
    votes = []
    for recorded, oracle in blocks:
        assert recorded.ids is not None
        values, at = recorded.values.max(1)
        logits = oracle.gather(1, recorded.ids.gather(1, at[:, None]))[:, 0]
        nearer = (values - logits).abs() < (values - logits + oracle.logsumexp(1)).abs()
        votes.append((nearer | (values > 0))[values.isfinite()])
    return bool(torch.cat(votes).float().mean() > 0.5)


def _narrowed(recorded: Recorded) -> Recorded:
    if recorded.ids is not None:
        return recorded
    values, ids = torch.topk(recorded.values, min(_CANDIDATES, recorded.values.shape[1]))
    return Recorded(values, ids)


def _minimum(function: Callable[[float], float], low: float, high: float) -> float:
    """A coarse scan, then golden-section search around its best point."""
    step = (high - low) / 24
    centre = min((low + n * step for n in range(25)), key=function)
    low, high, golden = centre - step, centre + step, (math.sqrt(5) - 1) / 2
    inner, value = centre, function(centre)
    for _ in range(36):
        wide_above = high - inner > inner - low
        trial = inner + (1 - golden) * (high - inner if wide_above else low - inner)
        if (tried := function(trial)) < value:
            low, high = (inner, high) if wide_above else (low, inner)
            inner, value = trial, tried
        else:
            low, high = (low, trial) if wide_above else (trial, high)
    return inner
