"""Keys and values that expose the order of attention's sums at every context length.

Keys repeat every three positions, so those positions get equal weights from any query. Values use
that in two ways, each channel with its own timing, so that some channels are armed at any length:

- Cancelling channels hold a huge value and, some multiple of three positions later, its negative.
  What is added between the two loses its low bits, and which bits depends on the order.
- Tie channels alternate between two neighbouring numbers, so that the exact output lies halfway
  between them. The least error in the weighted sum or in the softmax's sum decides the rounding.
"""

import torch
from torch import Tensor

from samebits._core import draws

KEY_PERIOD = 3
SMALL = 2.0**-4  # the size of ordinary values
_HUGE = 2.0**14  # twice this fits fp16, and an fp32 sum that holds it keeps 5 bits of the rest


def value_pattern(positions: int, channels: int, dtype: torch.dtype) -> Tensor:
    """Return [positions, channels] of the values that position decides, and 0 for the rest."""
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
