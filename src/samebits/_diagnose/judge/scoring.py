"""Reducing a block of logits to the few numbers per row that a verdict needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.judge.evidence import Floats, Rows

_LEADERS = 8
_BROKEN = 1e6  # the error of a row that is not finite


@dataclass(frozen=True)
class Recorded:
    """What an engine wrote down for some rows, and how to read it."""

    values: Tensor  # [R, K] logprobs or logits; not finite where missing
    ids: Tensor | None = None  # [R, K]; None if the columns are the whole vocabulary
    temperature: float = 1.0  # that the logits were divided by
    raw: bool = False  # logits, not logprobs. It matters only in rows with a single value
    grain: Tensor | None = None  # [R, K] spacing of the stored numbers; zero where missing
    coarse: bool = False  # stored in less than the model's dtype, which no baseline path does
    survivors: Tensor | None = None  # [R, V]: the tokens over which logprobs were renormalised

    def best(self) -> tuple[Tensor, Tensor]:
        """Each row's highest value, and its token, as [R, 1]."""
        values, at = self.values.max(1, keepdim=True)
        return values, at if self.ids is None else self.ids.gather(1, at)

    def value_of(self, tokens: Tensor) -> Tensor:
        """[R, 1] for tokens [R, 1]; -inf where one is not listed."""
        if self.ids is None:
            return self.values.gather(1, tokens)
        return self.values.where(self.ids == tokens, -torch.inf).amax(1, keepdim=True)

    def picked(self, logits: Tensor) -> Tensor:
        """What the engine would have recorded given logits [R, V], less its temperature."""
        picked = logits if self.ids is None else logits.gather(1, self.ids)
        if self.linear:
            return picked
        if self.survivors is not None:
            logits = logits.where(self.survivors, -torch.inf)
        shift = (logits.double() / self.temperature).logsumexp(1, keepdim=True)
        return picked - shift * self.temperature

    def moved(self, oracle: Tensor, change: Tensor) -> Tensor:
        if self.linear:
            return self.centred(self.picked(change))
        return self.centred(self.picked(oracle + change) - self.picked(oracle))

    def centred(self, differences: Tensor) -> Tensor:
        """Zero where missing, and less each row's mean unless the row has a single value."""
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
        """Each row's mean of a·b over its candidates; NaN for a row that has none."""
        return torch.einsum("rk,rk->r", a, b).double() / self.counts

    @cached_property
    def counts(self) -> Tensor:
        return self.values.isfinite().sum(1)

    @cached_property
    def linear(self) -> bool:
        """No row needs its normaliser: a lone logprob is the only value that does."""
        return self.raw or not bool((self.counts == 1).any())


def score(
    engine: Tensor | Recorded,
    oracle: Tensor,
    baseline: Sequence[Tensor],
    *,
    sequence: int,
    prompt_length: int,
    first_step: int = 0,
    chosen: Sequence[int] | None = None,
    suspects: Mapping[str, Tensor] | None = None,
) -> Rows:
    """Consecutive rows of one sequence. All logits are [R, V], computed from the same tokens.

    `engine` is the path on trial, `oracle` the model in a wider dtype, and `baseline` one or more
    trusted paths in the engine's dtype. `chosen` defaults to the best token of `engine`.
    `suspects` holds the change that each of some known faults makes to the logits.
    """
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

    signatures = {}
    for name, change in (suspects or {}).items():
        moved = recorded.moved(oracle, change)
        products = [product(moved, other) for other in (moved, error, *baseline_errors)]
        signatures[name] = np.nan_to_num(kept(torch.stack(products, 1)))

    best, leaders = oracle.topk(min(_LEADERS, oracle.shape[1]))
    scales = [(path.gather(1, leaders).double() - best).std(1, correction=0) for path in baseline]

    def logit_gap(ids: Tensor) -> Tensor:
        return best[:, 0].double() - oracle.gather(1, ids.to(oracle.device)[:, None])[:, 0]

    steps = np.arange(first_step, first_step + len(oracle))
    size = product(error, error).sqrt().clamp(max=_BROKEN)
    if isinstance(engine, Tensor):  # then a NaN or an infinity is no missing value, but wrong
        size[recorded.counts < oracle.isfinite().sum(1)] = _BROKEN
    return Rows(
        sequence=np.full(len(steps), sequence),
        step=steps,
        position=steps + prompt_length,
        error=kept(size),
        baseline=kept(torch.stack([(product(e, e) + storage).sqrt() for e in baseline_errors], 1)),
        slack=kept(slack),
        scale=kept(torch.stack(scales).amax(0)),
        logit_gap=np.minimum(kept(logit_gap(tokens)), _BROKEN),
        baseline_logit_gap=kept(
            torch.stack([logit_gap(path.argmax(1)) for path in baseline]).mean(0)
        ),
        signatures=signatures,
    )


def kept(x: Tensor) -> Floats:
    # A copy: small tensors that live on between large ones would fragment the heap.
    return x.double().cpu().numpy().copy()
