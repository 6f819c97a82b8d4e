"""Reduces a block of logits to the few numbers for each row that a verdict needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits._diagnose.judge.faults import KNOWN_FAULTS
from samebits._diagnose.judge.oracle import Block
from samebits._diagnose.judge.storage import Storage
from samebits._diagnose.traces.trace import NOT_KNOWN, Floats, Generation

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

TINY = 1e-12  # keeps a quotient finite

_LEADERS = 8  # the best tokens of a row, on which the baseline error is also measured
_BROKEN = 1e6  # the error of a row that is not finite


@dataclass(frozen=True)
class Rows:
    """Holds the scores, with one entry for each generated token. Errors are in nats.

    An error is the RMS difference from the oracle over the candidates that the engine recorded, or
    NaN if it recorded none. Their mean is removed, since a constant added to logits does nothing.
    """

    sequence: Integers
    step: Integers
    position: Integers  # of the generated token, counting the prompt
    error: Floats
    baseline: Floats  # [rows, paths]: each baseline path's error on the same candidates
    slack: Floats  # how much of `error` may come from storing the values coarsely
    scale: Floats  # baseline error on the oracle's leading tokens; known even with tokens alone
    logit_gap: Floats  # the oracle's best logit less that of the chosen token
    baseline_logit_gap: Floats  # the same for the tokens that baseline paths choose
    # [rows, known faults, 2 + paths]: the change that a fault makes, multiplied by itself, by the
    # engine's error and by each baseline path's error. Zero in rows where it was not planted.
    signatures: Floats

    def __len__(self) -> int:
        return len(self.step)

    @property
    def noise(self) -> Floats:
        """Return how far rounding moves each row's leading logits, but no less than the mean."""
        return np.maximum(self.scale, max(self.scale.mean(), TINY))

    def where(self, keep: Flags | Integers) -> "Rows":
        return Rows(*(column[keep] for column in vars(self).values()))

    def tokens_only(self) -> "Rows":
        return replace(self, error=np.full(len(self), np.nan))


def concatenated(parts: Sequence[Any]) -> Any:
    """Concatenate dataclasses whose fields are all arrays."""
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return type(parts[0])(*map(np.concatenate, columns))


def join(parts: Sequence[Rows]) -> Rows:
    """Join the parts, in order of sequence and step."""
    rows = concatenated(parts)
    return rows.where(np.lexsort((rows.step, rows.sequence)))


@dataclass(frozen=True)
class Recorded:
    """Holds the logprobs or logits that an engine recorded for some rows, and how to read them."""

    values: Tensor  # [R, K] logprobs or logits; not finite where missing
    ids: Tensor | None = None  # [R, K]; None if the columns are the whole vocabulary
    temperature: float = 1.0  # that the logits were divided by
    raw: bool = False  # logits, not logprobs. It matters only in rows with a single value
    grain: Tensor | None = None  # [R, K] spacing of the stored numbers; zero where missing
    coarse: bool = False  # stored in less than the model's dtype, which no baseline path does
    survivors: Tensor | None = None  # [R, V]: the tokens over which logprobs were renormalised

    def best(self) -> tuple[Tensor, Tensor]:
        """Return each row's highest value, and its token, as [R, 1]."""
        values, at = self.values.max(1, keepdim=True)
        return values, at if self.ids is None else self.ids.gather(1, at)

    def value_of(self, tokens: Tensor) -> Tensor:
        """Return the values [R, 1] of tokens [R, 1], or -inf where one is not listed."""
        if self.ids is None:
            return self.values.gather(1, tokens)
        return self.values.where(self.ids == tokens, -torch.inf).amax(1, keepdim=True)

    def dense(self, like: Tensor) -> Tensor:
        """Return the values as [R, V], with -inf for tokens that are not listed."""
        if self.ids is None:
            return self.values.to(like.dtype)
        return torch.full_like(like, -torch.inf).scatter_reduce_(1, self.ids, self.values, "amax")

    def picked(self, logits: Tensor) -> Tensor:
        """Return what the engine would record for logits [R, V], times its temperature."""
        picked = logits if self.ids is None else logits.gather(1, self.ids)
        if self.linear:
            return picked
        if self.survivors is not None:
            logits = logits.where(self.survivors, -torch.inf)
        shift = (logits.double() / self.temperature).logsumexp(1, keepdim=True)
        return picked - shift * self.temperature

    def moved(self, oracle: Tensor, change: Tensor) -> Tensor:
        """Return how the recorded values would move if `change` were added to the logits."""
        if self.linear:
            return self.centred(self.picked(change))
        return self.centred(self.picked(oracle + change) - self.picked(oracle))

    def centred(self, differences: Tensor) -> Tensor:
        """Subtract each row's mean, unless it has a single value. Missing values become 0."""
        differences = differences.float()  # they are small, so nothing is lost
        if bool((self.counts == self.values.shape[1]).all()) and self.values.shape[1] > 1:
            return differences - differences.mean(1, keepdim=True)
        present = self.values.isfinite()
        means = differences.where(present, 0).sum(1) / self.counts
        return (differences - means.where(self.counts > 1, 0)[:, None]).where(present, 0)

    def error(self, oracle: Tensor) -> Tensor:
        scaled = self.values if self.temperature == 1 else self.values.double() * self.temperature
        return self.centred(scaled - self.picked(oracle))

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """Return each row's mean of a·b over its candidates, or NaN if it has none."""
        return torch.einsum("rk,rk->r", a, b).double() / self.counts

    @cached_property
    def counts(self) -> Tensor:
        return self.values.isfinite().sum(1)

    @cached_property
    def linear(self) -> bool:
        """Tell whether no row needs its normaliser. Only a lone logprob does."""
        return self.raw or not bool((self.counts == 1).any())


def recorded_in(generation: Generation, block: Block) -> Recorded:
    """Return a sequence's logits or top logprobs at the steps of a block."""
    (count, width), device = block.oracle.shape, block.oracle.device
    if generation.logits:
        rows = torch.from_numpy(generation.logits.read(block.start, block.steps.stop)[:, :width])
        rows = torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=-torch.inf)
        # Some engines mask a token with a huge finite number.
        return Recorded(rows.where(rows > NOT_KNOWN, -torch.inf).to(device))
    steps = generation.top[block.steps] if generation.top else [{}] * count
    most = max(1, *map(len, steps))
    ids = torch.tensor([[*step, *[0] * (most - len(step))] for step in steps], device=device)
    values = [[*step.values(), *[-torch.inf] * (most - len(step))] for step in steps]
    return Recorded(torch.tensor(values, dtype=torch.float64, device=device), ids)


def grain_of(values: Tensor, storage: Storage) -> Tensor:
    """Return the spacing of the stored numbers at each value, or 0 where one is missing."""
    present = values.isfinite()
    spacing = storage.spacing(values.where(present, 1).double().cpu().numpy())
    return torch.from_numpy(spacing).to(present.device) * present


def score(
    engine: Tensor | Recorded, block: Block, sequence: int, chosen: Sequence[int] | None = None
) -> Rows:
    """Score what an engine gave for a block's rows. `chosen` defaults to its own best tokens."""
    oracle, baseline = block.oracle, block.baseline
    recorded = engine if isinstance(engine, Recorded) else Recorded(engine, raw=True)
    tokens = recorded.values.argmax(1) if chosen is None else torch.tensor(chosen)
    truth, error, product = recorded.picked(oracle), recorded.error(oracle), recorded.product
    baseline_errors = [recorded.centred(recorded.picked(logits) - truth) for logits in baseline]

    storage = slack = torch.zeros(len(oracle), dtype=torch.float64, device=oracle.device)
    if recorded.grain is not None:
        spacing = product(recorded.grain, recorded.grain) * recorded.temperature**2
        if recorded.coarse:
            slack = spacing.sqrt() / 2
        else:
            storage = spacing / 12  # the variance of rounding to nearest

    signatures = np.zeros((len(oracle), len(KNOWN_FAULTS), 2 + len(baseline)))
    for name, change in block.planted.items():
        moved = recorded.moved(oracle, change)
        products = torch.stack([product(moved, x) for x in (moved, error, *baseline_errors)], 1)
        signatures[:, list(KNOWN_FAULTS).index(name)] = np.nan_to_num(to_numpy(products))

    best, leaders = oracle.topk(min(_LEADERS, oracle.shape[1]))
    scales = [(path.gather(1, leaders).double() - best).std(1, correction=0) for path in baseline]

    def logit_gap(ids: Tensor) -> Floats:
        return to_numpy(best[:, 0]) - to_numpy(oracle.gather(1, ids.to(best.device)[:, None])[:, 0])

    steps = block.start + np.arange(len(oracle))
    size = product(error, error).sqrt().clamp(max=_BROKEN)
    if isinstance(engine, Tensor):  # then a NaN or an infinity is no missing value, but wrong
        size[recorded.counts < oracle.isfinite().sum(1)] = _BROKEN
    return Rows(
        sequence=np.full(len(steps), sequence),
        step=steps,
        position=steps + len(block.text.prompt),
        error=to_numpy(size),
        baseline=np.stack([to_numpy((product(e, e) + storage).sqrt()) for e in baseline_errors], 1),
        slack=to_numpy(slack),
        scale=to_numpy(torch.stack(scales).amax(0)),
        logit_gap=np.minimum(logit_gap(tokens), _BROKEN),
        baseline_logit_gap=np.mean([logit_gap(path.argmax(1)) for path in baseline], 0),
        signatures=signatures,
    )


def to_numpy(x: Tensor) -> Floats:
    """Copy to numpy. Small tensors that lived on between large ones would fragment the heap."""
    return x.double().cpu().numpy().copy()
