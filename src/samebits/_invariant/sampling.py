"""Sampling by the Gumbel-max trick, with noise that is a hash of the seed, position and token."""

import hashlib
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from samebits._core.errors import UsageError

_BLOCK = 2**20  # logits held in fp64 at once
_UNIT = 2**36  # top-p counts probability in integers, since those add up alike in any order

Integers = Tensor | Sequence[int] | int


def sample(
    logits: Tensor,
    seeds: Integers,
    positions: Integers,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """Token ids [B] from logits [B, V]. Each depends only on its row, its seed and its position.

    `seeds` and `positions` hold an integer for each row, or one for all. The logits are divided
    by `temperature`, then cut to the `top_k` best, then to the fewest whose share reaches `top_p`.
    Among equal logits the lower id ranks first, and temperature 0 takes the first.

    A logit of -inf rules its token out. NaN, +inf or a row with no token left raises ValueError.
    """
    _check_options(temperature, top_k, top_p)
    _check_logits(logits)
    keys = _keys(_integers("seeds", seeds, logits), _integers("positions", positions, logits))
    if temperature == 0 or not keys:
        return logits.argmax(1)
    rows, chosen = max(1, _BLOCK // logits.shape[1]), []
    # By a tensor: a GPU divides by a plain number through its reciprocal.
    divisor = torch.tensor(temperature, dtype=torch.float64, device=logits.device)
    for first in range(0, len(keys), rows):
        block = logits[first : first + rows].detach().double().contiguous()
        scores = _truncated((block - block.amax(1, keepdim=True)) / divisor, top_k, top_p)
        chosen.append((scores + _gumbel(keys[first : first + rows], scores)).argmax(1))
    return torch.cat(chosen)


def _truncated(scores: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    if top_k is None and top_p in (None, 1):
        return scores
    ranked, ids = (scores + 0.0).sort(dim=1, descending=True, stable=True)  # -0.0 becomes 0.0
    ranked, ids = ranked[:, :top_k].contiguous(), ids[:, :top_k]
    if top_p is not None and top_p < 1:
        weights = (ranked.exp() * _UNIT).round().long()
        sums = weights.cumsum(1)
        ranked = ranked.masked_fill(sums - weights >= sums[:, -1:].double() * top_p, -math.inf)
    return torch.full_like(scores, -math.inf).scatter(1, ids, ranked)


def _keys(seeds: list[int], positions: list[int]) -> list[int]:
    if min(positions, default=0) < 0:
        raise UsageError(f"positions count from 0, but one is {min(positions)}")
    texts = (b"%x,%x" % pair for pair in zip(seeds, positions, strict=True))
    return [int.from_bytes(hashlib.sha256(text).digest()[:8], signed=True) for text in texts]


def _gumbel(keys: list[int], like: Tensor) -> Tensor:
    """Each row's noise comes from the SplitMix64 stream that starts at its key."""
    counts = torch.arange(1, like.shape[1] + 1, device=like.device)
    bits = torch.tensor(keys, device=like.device)[:, None] + counts * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _shifted(bits, shift)) * (factor - 2**64)
    uniform = (_shifted(bits ^ _shifted(bits, 31), 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().log_().neg_()


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A shift to the right that brings in zeros, which torch lacks for 64 bits."""
    return (bits >> count) & (2 ** (64 - count) - 1)


def _integers(name: str, given: Integers, logits: Tensor) -> list[int]:
    values: Any = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Sequence) else [values] * len(logits)
    values = [value.tolist() if isinstance(value, Tensor) else value for value in values]
    if len(values) != len(logits):
        raise UsageError(f"{name} has {len(values)} values for {len(logits)} rows of logits")
    for value in values:
        if not _is(value, Integral):
            raise UsageError(f"{name} must hold one integer for each row, not {value!r:.40}")
    return [int(value) for value in values]


def _check_options(temperature: float, top_k: int | None, top_p: float | None) -> None:
    if not (_is(temperature, Real) and 0 <= temperature < math.inf):
        raise UsageError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
    if top_k is not None and not (_is(top_k, Integral) and top_k >= 1):
        raise UsageError(f"top_k must be a positive integer, or None for no limit, not {top_k!r}")
    if top_p is not None and not (_is(top_p, Real) and 0 < top_p <= 1):
        raise UsageError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}")


def _check_logits(logits: Tensor) -> None:
    if not isinstance(logits, Tensor):
        raise UsageError(f"logits must be a tensor, not a {type(logits).__name__}")
    if logits.ndim != 2 or not logits.shape[1] or not logits.is_floating_point():
        found = f"{logits.dtype} {list(logits.shape)}"
        raise UsageError(f"logits must be floats of shape [batch, vocabulary], not {found}")
    best = logits.detach().amax(1)
    for row in (~best.isfinite()).nonzero()[:1, 0].tolist():
        problem = "is all -inf" if best[row] < 0 else f"holds {float(best[row])}"
        raise UsageError(f"row {row} of the logits {problem}, so no token can be drawn from it")


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
