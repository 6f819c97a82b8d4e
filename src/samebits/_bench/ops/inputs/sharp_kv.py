"""Attention inputs that show order in a single token, at any context, in any tiling.

They do what `sensitive_kv` cannot: the running max moves from tile to tile, everything lies within
fp8's range, and the ties hold where P is rounded to 16 bits. Keys repeat every four positions, but
the first of the four grows along the context. Each query takes one of four views of them:

- rising: the growing key scores highest, so the running max moves in every tile;
- steep: the same, in jumps that set off a kernel which rescales only when it must;
- level: the growing key is out of sight, and the other three have similar weights;
- peaked: one of the three has the weight 1, which rounding leaves alone, and the others
  about 2^-22.

Most value channels hold a run of values, then its negative, then zeros, each channel with its own
timing. During the zeros, the output is a small floor plus rounding error. The floor hides the error
of an fp64 sum, as the last rounding would. Every fourth channel averages to a rounding tie, which
shows the order of the softmax's sum, and every eighth does so on a tensor core. A longer draw
extends a shorter one.
"""

import torch
from torch import Tensor

from samebits._bench.ops.inputs.sensitive_kv import cancel_in_scores
from samebits._core import draws

PERIOD = 4
_QUERIES = 1021  # distinct ones
_FLOOR = 2.0**-9  # fp8's smallest number
_RUNS = (4, 8, 16, 4, 32, 8, 64, 4, 128, 16, 256, 8, 512, 32, 1024, 4, 2048)


def queries_and_keys(positions: int, heads: int, kv_heads: int, dim: int) -> tuple[Tensor, Tensor]:
    """Return q[1021, H, D] and k[positions, Hkv, D]."""
    q = 0.75 * draws.normal("sharp q", _QUERIES, heads, dim)
    k = draws.normal("sharp k", PERIOD, kv_heads, dim)
    k[0] = 0
    cancel_in_scores(q, k, 2.0**6)
    t = torch.arange(positions)
    k = k[t % PERIOD]
    if dim < 4:
        return q, k
    coarse, fine, peak = draws.permutation("score pairs", dim)[-3:]  # none of them is in a pair
    # From 1 up, by a thirteenth in each doubling. Two channels keep the steps that fp8 would lose.
    mantissa, exponent = torch.frexp(t + 1.0)
    height = (1 + (exponent + 2 * mantissa - 2) / 13).where(t % PERIOD == 0, 0)[:, None]
    rounded = height.to(torch.float8_e4m3fn).float()
    k[..., coarse], k[..., fine] = rounded, height - rounded
    # Unequal, since every tree of pairs would add up a repeating pattern alike.
    lower = draws.integers("peak depths", 8, positions) / 128 * (t % PERIOD > 1)
    k[..., peak] = (torch.tensor([0, 0, -1, -1.125])[t % PERIOD] - lower)[:, None]

    view = (torch.arange(_QUERIES)[:, None] + torch.arange(heads)) % 3
    steep = draws.integers("steep", 12, _QUERIES, heads) == 0
    q[..., coarse] = q[..., fine] = (
        torch.where(view == 0, 1.5, -25).masked_fill(steep, 25) * dim**0.5
    )
    q[..., peak] = (view == 2) * 14.5 * dim**0.5
    return q, k


def values(positions: int, channels: int, dtype: torch.dtype, window: int | None) -> Tensor:
    """Return v as [positions, channels]."""
    t, channel = torch.arange(positions)[:, None], torch.arange(channels)
    cancelling = _cancelling(t, channel, window)
    if dtype == torch.float16:  # whose range would lose the errors of a long context
        cancelling[:, 1::4] *= 2.0**7
    cancelling[:, 3::4] = _ties(t, channel[3::4] // 4, dtype)
    cancelling[:, 6::8] = _ties_when_truncated(t, channel[6::8] // 8, dtype)
    return cancelling


def _cancelling(t: Tensor, channel: Tensor, window: int | None) -> Tensor:
    # Large and small values alternate, so that even the shortest run is rounded as it is summed.
    sizes = torch.tensor([0, 2.0**7, 2.0**-4, 2.0**6])[t % PERIOD]
    drawn = draws.spread("sharp v", 1, len(t), len(channel)) * sizes
    run = torch.tensor(_RUNS)[channel % len(_RUNS)]
    since = t - draws.integers("run starts", 2**20, len(channel)) % (2 * run)
    part = (since // run % 4).masked_fill_(since < 0, 3)
    # A sliding window must always hold a floor. A value whose partner would lie there is dropped.
    spacing = max(window // PERIOD, 2) * PERIOD if window else 2**30
    first = torch.where(part == 0, t, t - run).clamp_min_(0)
    clear = (first % spacing >= PERIOD) & ((first + run) % spacing >= PERIOD)
    signs = ((part == 0).float() - (part == 1).float()) * clear
    return (drawn.gather(0, first) * signs + 0.0).masked_fill_(t % spacing < PERIOD, _FLOOR)


def _ties(t: Tensor, channel: Tensor, dtype: torch.dtype) -> Tensor:
    """Return values at random distances from a tie, so that no two channels err alike."""
    turn = t // PERIOD
    odd = (channel >> (t - 1) % PERIOD) % 2
    since = turn - 3 * odd
    distances = 1 + 2 * draws.integers("tie distances", 16, len(t), len(channel))
    pair = (t - since % 2 * PERIOD).clamp_min(0)
    offset = distances.gather(0, pair) * (1 - 2 * (since % 2))
    offset = torch.where(since < 0, 1 - 3 * (turn == 2).long(), offset)
    return 1 + (1 + offset) * torch.finfo(dtype).eps / 2


def _ties_when_truncated(t: Tensor, channel: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor core drops the peaked view's small products, which leaves `_ties` just too low.

    So here the small keys' values come in rare lumps, large enough to survive. Each channel's add
    up to another share of what is missing, and some channel then lands on the tie.
    """
    turn = t // PERIOD + 1
    is_lump = (turn & (turn - 1) == 0) & (t % PERIOD > 1)
    share = 0.5 + channel * 0.618 % 1
    lumps = is_lump * turn.clamp_max(256) * share
    return torch.where(t % PERIOD == 1, _ties(t, channel, dtype), lumps)
