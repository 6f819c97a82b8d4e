"""Products and dense attention that add their terms one at a time, from first to last.

A zero term changes no bit of such a sum, so masked keys may lie anywhere. This takes a few cheap
calls where the exact sums of `_attention.py` take many, which is what a decode step needs.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from samebits_kernels.portable._exact import sum_fractions

_LANES = 32  # rows are padded to whole vectors, so that no column falls in a scalar tail
_CPU_BLOCK = 2**18  # scores at a time
_GPU_BLOCK = 2**25
_MIN_QUERIES = 16
_LOWEST = torch.finfo(torch.float32).min


def ordered_matmul(a: Tensor, b: Tensor, keep: Tensor | None = None) -> Tensor:
    """a[..., M, K] @ b[..., K, N] in fp32, for equal leading axes, by one FMA after another.

    Where `keep`, which broadcasts to a's shape, is false, the term is left out even if it is NaN.
    """
    # A row of the result is a weighted bag of b's rows, and embedding_bag adds a bag in order.
    *outer, terms, columns = b.shape
    groups, width = math.prod(outer), columns + -columns % _LANES
    if width == columns and keep is None:
        table = b.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        table = table.view(-1, width)
    else:
        table = b.new_zeros(groups * terms + 1, width, dtype=torch.float32)
        table[:-1].view(*outer, terms, width)[..., :columns] = b
    count = a.numel()
    bags = _bags if count <= _CPU_BLOCK else _bags.__wrapped__
    indices, starts = bags(groups, count // (groups * terms), terms, a.device)
    if keep is not None:
        indices = torch.where(keep, indices.view(a.shape), groups * terms).reshape(-1)
    weights = a.float().contiguous().view(-1)
    out = torch.embedding_bag(table, indices, starts, False, 0, False, weights)[0]
    out = out.view(*a.shape[:-1], width)
    return out if width == columns else out[..., :columns]


@lru_cache(maxsize=16)  # every layer asks for the same ones
def _bags(groups: int, rows: int, terms: int, device: torch.device) -> tuple[Tensor, Tensor]:
    count = groups * rows * terms
    dtype = torch.int32 if count < 2**31 else torch.int64
    indices = torch.arange(groups * terms, dtype=dtype, device=device).view(groups, 1, terms)
    starts = torch.arange(0, count, terms, dtype=dtype, device=device)
    return indices.expand(groups, rows, terms).contiguous().view(-1), starts


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """q[B, H, L, D] over k[B, Hkv, S, D] and v[B, Hkv, S, Dv], in fp32 and rounded once.

    `visible[B or 1, L, S]` defaults to all, and `bias[B, H or 1, L, S]` is added to the scores. A
    query's bits depend on the ordered list of keys that it sees. Seeing none gives zeros.
    """
    (size, heads, length, dim), keys = q.shape, k.shape[2]
    scale = dim**-0.5 if scale is None else scale
    step = max(_MIN_QUERIES, (_CPU_BLOCK if q.is_cpu else _GPU_BLOCK) // (size * heads * keys))
    if length <= step:
        return _attend(q, k.mT, v, visible, scale, softcap, bias).to(q.dtype)

    out = q.new_zeros(size, heads, length, v.shape[-1])
    k_transposed, v = k.mT.contiguous().float(), v.float()
    for start in range(0, length, step):
        queries, seen, mask = slice(start, start + step), slice(None), None
        if visible is not None:
            used = visible[:, queries].any(1).any(0).nonzero()
            if not len(used):
                continue
            seen = slice(int(used[0]), int(used[-1]) + 1)
            mask = visible[:, queries, seen]
        operands = q[:, :, queries], k_transposed[..., seen], v[:, :, seen]
        own_bias = None if bias is None else bias[:, :, queries, seen]
        out[:, :, queries] = _attend(*operands, mask, scale, softcap, own_bias)
    return out


def _attend(
    q: Tensor,
    k_transposed: Tensor,
    v: Tensor,
    visible: Tensor | None,
    scale: float,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    # The heads of a group are adjacent, so they count as further rows of their key head's product.
    scores = ordered_matmul(q, k_transposed) * scale
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    if bias is not None:
        scores += bias
    if visible is not None:
        visible = visible[:, None]
        scores = torch.where(visible, scores, -torch.inf)
    top = scores.amax(-1, keepdim=True)
    weights = scores.sub_(top if visible is None else top.clamp_min_(_LOWEST)).exp_()
    # On a CPU, one thread adds each row of a running sum from left to right.
    total = weights.cumsum(-1)[..., -1:] if weights.is_cpu else sum_fractions(weights)
    if visible is not None:
        total = total.clamp_min(1.0)
    return ordered_matmul(weights, v, visible) / total
