"""Models what a sampler does to logits, and finds which of those steps an engine's logprobs show.

What a trace states may or may not show in its logprobs, so each way is tried. Other settings are
searched for whatever it states, since a server has defaults and may ignore a request.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from samebits._diagnose.judge.diagnosis import Settings
from samebits._diagnose.judge.oracle import Block
from samebits._diagnose.judge.scoring import Recorded
from samebits._diagnose.traces.request import REPEAT_LAST_N
from samebits._diagnose.traces.trace import CUTS, PENALTIES, Sampling

WHOLE_TEXT, OUTPUT, RECENT = range(3)  # where an engine looks for repeats
# As vLLM and transformers count them, as SGLang does, and as llama.cpp and Ollama do.
SCOPES = (WHOLE_TEXT, OUTPUT), (OUTPUT, OUTPUT), (RECENT, RECENT)

_HEAD = 1024  # tokens that are sorted first, since most cuts fall within them
_CANDIDATES = 16  # of full logits, that a fit looks at
_ROUNDS = 3  # one each for a temperature, a penalty and a cut
_TEMPERATURES = np.geomspace(0.02, 20, 25)
_STRENGTHS = np.geomspace(0.01, 2, 13)  # of a penalty
_USUAL_CUTS = {
    "top_p": (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.98, 0.99),
    "top_k": (2, 3, 5, 10, 20, 40, 50, 64, 100),
    "min_p": (0.01, 0.05, 0.1),
}
# Noise also flattens a fit, so a setting that is not stated must earn its place:
_TEMPERATURE_LEAVES = 0.85  # at most this share of the error,
_TEMPERATURE_MISSES = 0.25  # and of the error of values that are all equal
_SETTING_LEAVES = 0.5  # the same for a penalty or a cut
_ROUNDER_COSTS = 1.01  # times the error: people set round figures
_MOSTLY = 0.75  # of logprobs are too high, if the tail was cut off


@dataclass(frozen=True)
class Repeats:
    """Counts how often each token of a text has come before each step of a block."""

    ids: Tensor  # [U]
    counts: Tensor  # [R, scopes, U]

    @staticmethod
    def before(block: Block, stated: Sampling) -> "Repeats":
        device, start = block.oracle.device, len(block.text.prompt)
        ids, places = torch.tensor(block.text.fed).unique(return_inverse=True)
        recent = REPEAT_LAST_N if stated.repeat_last_n is None else stated.repeat_last_n
        rows = [
            places[first:end].bincount(minlength=len(ids))
            for end in range(start + block.steps.start, start + block.steps.stop)
            for first in (0, start, max(end - recent, 0) if recent >= 0 else 0)
        ]
        return Repeats(ids.to(device), torch.stack(rows).view(-1, RECENT + 1, len(ids)).to(device))

    def of(self, tokens: Tensor) -> Tensor:
        """Return the counts [R, scopes, K] of tokens [R, K]."""
        at = torch.searchsorted(self.ids, tokens).clamp(max=len(self.ids) - 1)
        return self.counts.take_along_dim(at[:, None], 2) * (self.ids[at] == tokens)[:, None]


@dataclass(frozen=True)
class LogprobTransform:
    """Applies penalties, then a temperature, then top-k, top-p and min-p. By default, none."""

    raw: bool = False  # the values are logits, not logprobs
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    scopes: tuple[int, int] = SCOPES[0]  # of the repetition penalty, and of the other two
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    cut_first: bool = False  # before the temperature, as in llama.cpp

    def settings(self, keys: Iterable[str] = ("temperature", *PENALTIES, *CUTS)) -> Settings:
        """Return those of these settings that do something."""
        return {k: getattr(self, k) for k in keys if getattr(self, k) != getattr(UNCHANGED, k)}

    def stronger(self, penalty: str, scopes: tuple[int, int], by: float) -> "LogprobTransform":
        return replace(self, scopes=scopes, **{penalty: getattr(UNCHANGED, penalty) + by})

    def penalised(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Penalise logits [R, K], of tokens that have the counts [R, scopes, K]."""
        logits, factor = logits.double(), self.repetition_penalty
        repeated, times = counts[:, self.scopes[0]] > 0, counts[:, self.scopes[1]].double()
        lowered = torch.where(logits > 0, logits / factor, logits * factor).where(repeated, logits)
        return lowered - self.presence_penalty * times.sign() - self.frequency_penalty * times

    def penalised_rows(self, logits: Tensor, seen: Repeats) -> Tensor:
        if not self.settings(PENALTIES):
            return logits
        rows = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        rows[:, seen.ids] = self.penalised(rows[:, seen.ids], seen.counts).to(rows.dtype)
        return rows

    def read(self, recorded: Recorded, oracle: Tensor, lenient: bool = True) -> Recorded:
        """Attach this temperature and cut to an engine's values, given the penalised logits.

        With `lenient`, the cut may keep one token more or fewer, as rounding can make it do.
        """
        recorded = replace(recorded, temperature=self.temperature, raw=self.raw)
        if not self.settings(CUTS) or recorded.linear:
            return recorded
        ids, counts = self._survivors(oracle)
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

    def _survivors(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the leading ids [R, N] in order, and how many of them [R] the cuts keep."""
        scaled = logits.double() / (1 if self.cut_first else self.temperature)
        width = logits.shape[1]
        for head in (min(max(_HEAD, self.top_k + 1), width), width):
            values, ids = scaled.topk(head)
            left = values[:, : self.top_k] if self.top_k else scaled
            chances = (values - left.logsumexp(1, keepdim=True)).exp()
            kept = chances >= self.min_p * chances[:, :1]
            kept &= (chances.cumsum(1) - chances < self.top_p) | (self.top_p >= 1)
            kept[:, self.top_k or head :] = False
            if not kept[:, -1].any():
                break
        return ids, kept.sum(1).clamp(min=1)


UNCHANGED = LogprobTransform()


def stated_penalties(stated: Sampling) -> list[LogprobTransform]:
    """Return the stated penalties, in each of two ways that an engine may count repeats."""
    sizes: Any = {key: size for key in PENALTIES if (size := getattr(stated, key))}
    if sizes.get("repetition_penalty", 1) < 0:
        del sizes["repetition_penalty"]
    ways = SCOPES[:2] if stated.repeat_last_n is None else SCOPES[2:] * 2
    return [LogprobTransform(scopes=scopes, **sizes) for scopes in ways]


class Sample(NamedTuple):
    """Holds an engine's values for one block, with what is needed to predict them."""

    recorded: Recorded
    block: Block
    repeats: Repeats


def fit_transform(samples: list[Sample], stated: Sampling) -> LogprobTransform:
    """Find the steps of sampling that, applied to the oracle, best predict an engine's values."""
    samples = _with_values(samples, lambda recorded, _: _narrowed(recorded))
    raw, error = _are_raw(samples), partial(_error, samples)
    lone = not any((values.counts > 1).any() for values, _, _ in samples)
    cuts: list[Any] = [{}]
    if stated.cuts_tail and not raw:
        cut = {key: size for key in CUTS if (size := getattr(stated, key) or 0) > 0}
        cuts += [cut, cut | {"cut_first": True}]
    options = product(
        dict.fromkeys((UNCHANGED, *(p for p in stated_penalties(stated) if p.settings()))),
        dict.fromkeys((1.0, (stated.temperature or 1.0) if stated.sampled else 1.0)),
        cuts if lone else cuts[:1],
    )
    best = min((replace(p, raw=raw, temperature=t, **cut) for p, t, cut in options), key=error)

    floor = _baseline_error(samples, raw)
    for _ in range(_ROUNDS):
        if error(best) <= floor:
            break
        better = [*_other_temperature(best, samples), *_other_penalties(best, samples, stated)]
        better += _other_cuts(best, samples) if lone and stated.temperature != 0 else ()
        if not better:
            break
        best = min(better, key=error)
    if lone or raw or stated.temperature == 0:
        return best
    # Among several values a cut changes no difference, so it shows only in their size.
    tops = _with_values(samples, lambda recorded, _: Recorded(*recorded.best()))
    best = min((replace(best, **cut) for cut in cuts), key=partial(_error, tops))
    return min(_other_cuts(best, tops), key=partial(_error, tops), default=best)


def _with_values(
    samples: list[Sample], change: Callable[[Recorded, Block], Recorded]
) -> list[Sample]:
    return [Sample(change(recorded, block), block, seen) for recorded, block, seen in samples]


def _misses(
    samples: list[Sample], transform: LogprobTransform
) -> Iterator[tuple[Recorded, Tensor]]:
    for values, block, seen in samples:
        oracle = transform.penalised_rows(block.oracle, seen)
        read = transform.read(values, oracle, lenient=False)
        yield read, read.error(oracle)


def _error(samples: list[Sample], transform: LogprobTransform) -> float:
    total = 0.0
    for read, miss in _misses(samples, transform):
        # Errors are scaled by the temperature. For lone logprobs that would favour zero.
        scale = torch.where((read.counts == 1) & (not read.raw), transform.temperature, 1.0)
        total += float((read.product(miss, miss).sqrt() / scale).nansum())
    return total


def _baseline_error(samples: list[Sample], raw: bool) -> float:
    """Return the error of a baseline path that recorded the same tokens. No fit can beat it."""

    def as_baseline(values: Recorded, block: Block) -> Recorded:
        picked = replace(values, raw=raw).picked(block.baseline[0]).double()
        return replace(values, values=picked.where(values.values.isfinite(), -torch.inf))

    return _error(_with_values(samples, as_baseline), LogprobTransform(raw))


def _other_temperature(best: LogprobTransform, samples: list[Sample]) -> list[LogprobTransform]:
    other = _fitted(lambda size: replace(best, temperature=size), _TEMPERATURES, samples, math.inf)
    flat = _with_values(samples, lambda recorded, _: replace(recorded, values=recorded.values * 0))
    bound = min(
        _TEMPERATURE_LEAVES * _error(samples, best), _TEMPERATURE_MISSES * _error(flat, other)
    )
    return [other] if _error(samples, other) < bound else []


def _other_penalties(
    best: LogprobTransform, samples: list[Sample], stated: Sampling
) -> list[LogprobTransform]:
    before, scopes = _error(samples, best), {way.scopes for way in stated_penalties(stated)}
    ways = (partial(best.stronger, *way) for way in product(PENALTIES, sorted(scopes)))
    tried = (_fitted(way, _STRENGTHS, samples, before) for way in ways)
    return [other for other in tried if _error(samples, other) < _SETTING_LEAVES * before]


def _other_cuts(best: LogprobTransform, samples: list[Sample]) -> list[LogprobTransform]:
    misses = torch.cat([miss[read.counts > 0].sum(1) for read, miss in _misses(samples, best)])
    if best.raw or (misses > 0).float().mean() < _MOSTLY:
        return []
    bound = _SETTING_LEAVES * _error(samples, best)
    cuts: Any = ({key: size} for key, sizes in _USUAL_CUTS.items() for size in sizes)
    return [other for cut in cuts if _error(samples, other := replace(best, **cut)) < bound]


def _fitted(
    make: Callable[[float], LogprobTransform], scan: Any, samples: list[Sample], worth: float
) -> LogprobTransform:
    """Take the best size in `scan`. If its error is under `worth`, refine and round it."""
    errors = [_error(samples, make(size)) for size in scan.tolist()]
    at = int(np.argmin(errors))
    if errors[at] >= worth:
        return make(float(scan[at]))
    bounds = np.log(scan[[max(at - 1, 0), min(at + 1, len(scan) - 1)]])
    options = {"bounds": bounds, "method": "bounded", "options": {"xatol": 1e-9}}
    least = minimize_scalar(lambda x: _error(samples, make(math.exp(x))), **options)
    best, bound = math.exp(least.x), _ROUNDER_COSTS * least.fun
    rounded = (round(best * steps) / steps for steps in (10, 20, 100))
    return make(next((x for x in rounded if x and _error(samples, make(x)) <= bound), best))


def _are_raw(samples: list[Sample]) -> bool:
    """Tell whether the highest value of most rows is nearer to its logit than to its logprob."""
    votes = []
    for recorded, block, _ in samples:
        values, ids = recorded.best()
        misses = values - block.oracle.gather(1, ids)
        nearer = misses.abs() < (misses + block.oracle.logsumexp(1, keepdim=True)).abs()
        votes += (nearer | (values > 0))[values.isfinite()].tolist()
    return votes.count(True) > votes.count(False)


def _narrowed(recorded: Recorded) -> Recorded:
    """Keep only the best few of full logits, which are enough for a fit."""
    if recorded.ids is not None:
        return recorded
    return Recorded(*recorded.values.topk(min(_CANDIDATES, recorded.values.shape[1])))
