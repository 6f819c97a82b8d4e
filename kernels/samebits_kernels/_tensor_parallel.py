"""Shares a sum over K among 1, 2, 4 or 8 ranks. Each owns a subtree of one tree over 8 parts."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

PARTS = 8
# Up to this many bytes from each rank, one exchange of everything is quicker than two of a share.
_ONE_EXCHANGE = 2**20


def parts_of_rank(group: "dist.ProcessGroup | None") -> int:
    """Count a rank's parts. Part p starts at ⌊pK/8⌋, so equal shards hold whole parts for any K."""
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("this process is not a rank of the group")
    if PARTS % ranks:
        raise ValueError(f"the tree over {PARTS} parts of K takes 1, 2, 4 or 8 ranks, not {ranks}")
    return PARTS // ranks


def add_pairwise(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Add fp32 sums[2^n, ...] along the first axis, neighbours first, and then round."""
    while len(sums) > 2:
        sums = sums[0::2] + sums[1::2]
    return (sums[0] + sums[1] if len(sums) == 2 else sums[0]).to(dtype)


def add_ranks(
    subtree: Tensor,
    group: "dist.ProcessGroup | None",
    dtype: torch.dtype,
    add: Callable[[Tensor, torch.dtype], Tensor] = add_pairwise,
) -> Tensor:
    """Apply `add` to every rank's dense fp32 subtree[M, N], which may be overwritten.

    A library's all-reduce orders its sum by the message's size and the element's place. So the
    library only moves the values, except between two GPUs, whose sum has no order.
    """
    ranks, size = dist.get_world_size(group), subtree.numel()
    if ranks == 1 or not size:
        return add(subtree[None], dtype)
    if ranks == 2 and dtype == torch.float32 and subtree.is_cuda:
        dist.all_reduce(subtree, group=group)
        return subtree

    def exchanged(rows: Tensor) -> Tensor:
        """Send row r to rank r, in one hop. An all-gather would pass it round a ring."""
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    if (ranks - 1) * subtree.nbytes <= _ONE_EXCHANGE:
        return add(exchanged(subtree.expand(ranks, -1, -1)), dtype)
    shares = pad(subtree.view(-1), (0, -size % ranks)) if size % ranks else subtree
    share = add(exchanged(shares.view(ranks, -1)), dtype)
    return exchanged(share.expand(ranks, -1)).view(-1)[:size].view(subtree.shape)
