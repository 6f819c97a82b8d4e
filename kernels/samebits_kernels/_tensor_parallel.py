"""A sum over K that 1, 2, 4 or 8 ranks share: each owns a subtree of one tree over 8 parts."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

PARTS = 8
# Up to this many bytes from each rank, one exchange of everything is quicker than two of a share.
_ONE_EXCHANGE = 2**20


def parts_of_rank(group: "dist.ProcessGroup | None") -> int:
    """Part p starts at ⌊pK/8⌋, so equal shards hold whole parts even if 8 does not divide K."""
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("this process is not a rank of the group")
    if PARTS % ranks:
        raise ValueError(f"the tree over {PARTS} parts of K takes 1, 2, 4 or 8 ranks, not {ranks}")
    return PARTS // ranks


def add_pairwise(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds fp32 sums[2^n, ...] along the first axis, neighbours first, and then rounds."""
    while len(sums) > 2:
        sums = sums[0::2] + sums[1::2]
    return (sums[0] + sums[1] if len(sums) == 2 else sums[0]).to(dtype)


def add_ranks(own: Tensor, group: "dist.ProcessGroup | None", dtype: torch.dtype) -> Tensor:
    """`add_pairwise` of every rank's dense fp32 own[M, N], which it may overwrite.

    A library's all-reduce orders its sum by the message's size and the element's place. So the
    library only moves the values, except between two ranks, whose sum has no order.
    """
    ranks, size = dist.get_world_size(group), own.numel()
    if ranks == 1 or not size:
        return own.to(dtype)
    if ranks == 2 and dtype == torch.float32:
        dist.all_reduce(own, group=group)
        return own

    def exchanged(rows: Tensor) -> Tensor:
        """Row r goes to rank r, in one hop. An all-gather would pass it round a ring."""
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    if (ranks - 1) * own.nbytes <= _ONE_EXCHANGE:
        return add_pairwise(exchanged(own.expand(ranks, -1, -1)), dtype)
    shares = pad(own.view(-1), (0, -size % ranks)) if size % ranks else own
    share = add_pairwise(exchanged(shares.view(ranks, -1)), dtype)
    return exchanged(share.expand(ranks, -1)).view(-1)[:size].view(own.shape)
