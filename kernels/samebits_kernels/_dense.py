"""Turns a call with a dense mask into one that a paged kernel can serve."""

from itertools import accumulate

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch


def paged_from_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, PagedBatch, Tensor]:
    """Make a paged call of q[B, H, L, D], k and v [B, Hkv, S, D] and a boolean mask[B, 1, L, S].

    Returns the packed queries, both caches, the batch, and the packed queries' indices into B × L;
    a query that sees nothing is left out. Pages hold one key, so that a block table can list each
    query's visible keys in order. A run of queries that each see one more key than the last shares
    a table. This reads the device.
    """
    size, heads, length, dim = q.shape
    keys = k.shape[2]
    rows = mask.expand(size, 1, length, keys).reshape(size * length, keys)
    counts = rows.sum(-1)
    newest = keys - 1 - rows.flip(-1).byte().argmax(-1)
    earlier = rows.scatter(1, newest[:, None], False)
    continues = torch.zeros_like(counts, dtype=torch.bool)
    continues[1:] = (earlier[1:] == rows[:-1]).all(-1) & (counts[:-1] > 0)
    continues[::length] = False

    runs: list[list[int]] = []
    for row, (count, joined) in enumerate(zip(counts.tolist(), continues.tolist(), strict=True)):
        if count and joined:
            runs[-1].append(row)
        elif count:
            runs.append([row])

    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    last, packed = indices([run[-1] for run in runs]), indices([i for run in runs for i in run])
    visible_first = (~rows[last]).byte().argsort(dim=-1, stable=True)
    batch = PagedBatch(
        block_table=(visible_first + (last // length * keys)[:, None]).int(),
        query_start=indices([0, *accumulate(map(len, runs))]),
        kv_len=counts[last].int(),
        max_query_len=max(map(len, runs), default=1),
        max_kv_len=keys,
    )
    k_cache, v_cache = (x.transpose(1, 2).reshape(size * keys, 1, -1, dim) for x in (k, v))
    return q.transpose(1, 2).reshape(-1, heads, dim)[packed], k_cache, v_cache, batch, packed
