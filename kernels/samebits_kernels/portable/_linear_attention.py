"""Linear attention as a recurrence of elementwise torch ops, one token at a time."""

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import LEAST_STATE, check_linear_attention


@guarded
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute what `cpu.linear_attention` does, with its arguments, its flush and its padding.

    Only the order differs. Each product is rounded to fp32, and a sum along Dk adds the upper half
    of its terms to the lower until one is left.
    """
    check_linear_attention(q, k, v, g, beta, state)
    out, state = v.new_empty(v.shape), state.clone(memory_format=torch.contiguous_format)
    for t in range(q.shape[1]):
        key, update = k[:, t, :, :, None].float(), v[:, t, :, None].float()
        log_decay = g[:, t, :, None, None]
        decay, unwritten = log_decay.double().exp().float(), (key == 0).all(2, keepdim=True)
        decayed = state.masked_fill(state.abs() < LEAST_STATE / decay.double(), 0).mul_(decay)
        if beta is not None:
            rate = beta[:, t, :, None, None]
            update, unwritten = (update - _sum_rows(key * decayed)) * rate, unwritten | (rate == 0)
        state = torch.where(unwritten & (log_decay == 0), state, decayed.add_(key * update))
        out[:, t] = _sum_rows(q[:, t, :, :, None] * state)[:, :, 0]
    return out, state


def _sum_rows(terms: Tensor) -> Tensor:
    """Sum terms[B, H, Dk, Dv] to [B, H, 1, Dv] in place. torch's own order follows the shape."""
    rows = terms.shape[2]
    while rows > 1:
        half = (rows + 1) // 2
        terms[:, :, : rows - half].add_(terms[:, :, half:rows])
        rows = half
    return terms[:, :, :1]
