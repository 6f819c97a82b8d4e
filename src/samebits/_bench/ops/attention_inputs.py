"""Attention inputs in which a change in the order of a sum changes the output's bits.

There are two sets, because each misses flaws that the other shows. In both, keys repeat along the
context, so that a query gives many positions the same weight. Values then use that in two ways:

- A cancelling channel holds large values and, later, their negatives. What is added between the two
  loses its low bits, and which bits depends on the order.
- A tie channel averages to a number halfway between two of the dtype's. The least error in the
  weighted sum, or in the softmax's sum, then decides how it rounds.

Each channel has its own timing, so that some channels show the order at any context length.
"""

import torch
from torch import Tensor

from samebits._core import draws

KEY_PERIOD = 3  # of the first set's keys
SMALL = 2.0**-4  # the size of ordinary values
_HUGE = 2.0**14  # twice this fits fp16, and an fp32 sum that holds it keeps 5 bits of the rest
_PERIOD = 4  # of the sharp set's keys
_QUERIES = 1021  # distinct queries in the sharp set
_FLOOR = 2.0**-9  # fp8's smallest number
_RUNS = (4, 8, 16, 4, 32, 8, 64, 4, 128, 16, 256, 8, 512, 32, 1024, 4, 2048)  # by channel


def value_pattern(positions: int, channels: int, dtype: torch.dtype) -> Tensor:
    """Return the first set's values as [positions, channels], with 0 where any value will do."""
    t, channel = torch.arange(positions)[:, None], torch.arange(channels)
    gap = KEY_PERIOD * 2 ** (channel % 9 * (channel % 5 > 0))
    phase = (t + draws.integers("phases", 2**20, channels)) % (3 * gap)
    sign = (phase == 0).float() - ((phase == gap) & (t >= gap)).float()
    cancelling = sign * _HUGE * draws.spread("huge", 1, channels)

    # In half-ULPs from the tie. A key's values sum to 0 after an even count, or, where they open
    # with +1 +1 -2, after an odd one. The channels cover every mix of the two among the three keys.
    turn = t // KEY_PERIOD
    odd = (channel // 4 >> t % KEY_PERIOD) % 2 == 1
    offset = torch.where(odd & (turn < 3), 1 - 3 * (turn == 2).long(), 1 - 2 * (turn % 2))
    ties = SMALL / 2 * (1 + (1 + offset) * torch.finfo(dtype).eps / 2)
    return torch.where(channel % 4 == 3, ties, cancelling).to(dtype)


def with_pattern(ordinary: Tensor, pattern: Tensor) -> Tensor:
    return torch.where(pattern != 0, pattern, ordinary * SMALL)


def cancel_in_scores(q: Tensor, k: Tensor, size: float = 2.0**8) -> None:
    """Give q·k large terms that cancel in pairs, which exposes the order along the head."""
    dim = q.shape[-1]
    pairs = dim // 8
    order = draws.permutation("score pairs", dim)
    left, right = order[:pairs], order[pairs : 2 * pairs]
    q[..., right] = q[..., left]
    k[..., left] *= size
    k[..., right] = -k[..., left]


def sharp_queries_and_keys(
    positions: int, heads: int, kv_heads: int, dim: int
) -> tuple[Tensor, Tensor]:
    """Return the sharp set's q[1021, H, D] and k[positions, Hkv, D].

    Unlike the first set, it moves the running max from tile to tile, stays within fp8's range, and
    keeps its ties where P is rounded to 16 bits. Of every four keys, the first grows along the
    context. Each query takes one of four views of them:

    - rising: the growing key scores highest, so the running max moves in every tile;
    - steep: the same, in jumps that set off a kernel which rescales only when it must;
    - level: the growing key gets no weight, and the other three get similar weights;
    - peaked: one of the three has the weight 1, which never rounds, and the others about 2^-22.
    """
    q = 0.75 * draws.normal("sharp q", _QUERIES, heads, dim)
    k = draws.normal("sharp k", _PERIOD, kv_heads, dim)
    k[0] = 0
    cancel_in_scores(q, k, 2.0**6)
    t = torch.arange(positions)
    k = k[t % _PERIOD]
    if dim < 4:
        return q, k
    coarse, fine, peak = draws.permutation("score pairs", dim)[-3:]  # none of them is in a pair
    # From 1 up, by a thirteenth in each doubling. Two channels keep the steps that fp8 would lose.
    mantissa, exponent = torch.frexp(t + 1.0)
    height = (1 + (exponent + 2 * mantissa - 2) / 13).where(t % _PERIOD == 0, 0)[:, None]
    rounded = height.to(torch.float8_e4m3fn).float()
    k[..., coarse], k[..., fine] = rounded, height - rounded
    # The small weights vary, since any pairwise order would add up a repeating pattern alike.
    lower = draws.integers("peak depths", 8, positions) / 128 * (t % _PERIOD > 1)
    k[..., peak] = (torch.tensor([0, 0, -1, -1.125])[t % _PERIOD] - lower)[:, None]

    view = (torch.arange(_QUERIES)[:, None] + torch.arange(heads)) % 3
    steep = draws.integers("steep", 12, _QUERIES, heads) == 0
    q[..., coarse] = q[..., fine] = (
        torch.where(view == 0, 1.5, -25).masked_fill(steep, 25) * dim**0.5
    )
    q[..., peak] = (view == 2) * 14.5 * dim**0.5
    return q, k


def sharp_values(positions: int, channels: int, dtype: torch.dtype, window: int | None) -> Tensor:
    """Return the sharp set's v as [positions, channels]. A longer draw extends a shorter one.

    Every fourth channel is a tie, and every eighth is a tie on a tensor core. The rest cancel.
    """
    t, channel = torch.arange(positions)[:, None], torch.arange(channels)
    cancelling = _cancelling(t, channel, window)
    if dtype == torch.float16:  # the errors of a long context would underflow
        cancelling[:, 1::4] *= 2.0**7
    cancelling[:, 3::4] = _ties(t, channel[3::4] // 4, dtype)
    cancelling[:, 6::8] = _ties_when_truncated(t, channel[6::8] // 8, dtype)
    return cancelling


def _cancelling(t: Tensor, channel: Tensor, window: int | None) -> Tensor:
    """Return channels that hold a run of values, then its negative, and then zeros.

    During the zeros, the output is rounding error plus a small floor. The floor hides the error of
    an fp64 sum, as the last rounding would.
    """
    # Large and small values alternate, so that even the shortest run is rounded as it is summed.
    sizes = torch.tensor([0, 2.0**7, 2.0**-4, 2.0**6])[t % _PERIOD]
    drawn = draws.spread("sharp v", 1, len(t), len(channel)) * sizes
    run = torch.tensor(_RUNS)[channel % len(_RUNS)]
    since = t - draws.integers("run starts", 2**20, len(channel)) % (2 * run)
    part = (since // run % 4).masked_fill_(since < 0, 3)
    # A sliding window must always hold a floor. A value whose partner would lie there is dropped.
    spacing = max(window // _PERIOD, 2) * _PERIOD if window else 2**30
    first = torch.where(part == 0, t, t - run).clamp_min_(0)
    clear = (first % spacing >= _PERIOD) & ((first + run) % spacing >= _PERIOD)
    signs = ((part == 0).float() - (part == 1).float()) * clear
    return (drawn.gather(0, first) * signs + 0.0).masked_fill_(t % spacing < _PERIOD, _FLOOR)


def _ties(t: Tensor, channel: Tensor, dtype: torch.dtype) -> Tensor:
    """Return values at random distances from a tie, so that no two channels err alike."""
    turn = t // _PERIOD
    odd = (channel >> (t - 1) % _PERIOD) % 2
    since = turn - 3 * odd
    distances = 1 + 2 * draws.integers("tie distances", 16, len(t), len(channel))
    pair = (t - since % 2 * _PERIOD).clamp_min(0)
    offset = distances.gather(0, pair) * (1 - 2 * (since % 2))
    offset = torch.where(since < 0, 1 - 3 * (turn == 2).long(), offset)
    return 1 + (1 + offset) * torch.finfo(dtype).eps / 2


def _ties_when_truncated(t: Tensor, channel: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ties for a tensor core, which drops the peaked view's small products.

    That would leave `_ties` just too low, so here the small keys' values come in rare lumps that
    are large enough to survive. They make up another share of the gap in each channel, and some
    channel then lands on the tie.
    """
    turn = t // _PERIOD + 1
    is_lump = (turn & (turn - 1) == 0) & (t % _PERIOD > 1)
    share = 0.5 + channel * 0.618 % 1
    lumps = is_lump * turn.clamp_max(256) * share
    return torch.where(t % _PERIOD == 1, _ties(t, channel, dtype), lumps)
