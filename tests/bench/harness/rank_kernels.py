"""Row-parallel matmuls, each with one flaw."""

import os
import signal
import time

import torch
import torch.distributed as dist


def partial_sums(a, b, group):
    """Every rank's, each added from left to right."""
    own = sum(a.float().T[:, :, None] * b.float()[:, None])
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    return everyone


def gathered(a, b, group):
    """Slow, and with no flaw: every rank gets all the operands."""
    both = torch.cat([a.T, b], 1).float().contiguous()
    shards = [torch.empty_like(both) for _ in range(group.size())]
    dist.all_gather(shards, both, group=group)
    left, right = torch.cat(shards).split([len(a), b.shape[1]], 1)
    return sum(left[:, :, None] * right[:, None]).to(a.dtype)


def rank_by_rank(a, b, group):
    return sum(partial_sums(a, b, group)).to(a.dtype)


def flawed_when(condition):
    """`gathered`, but in another order when `condition(a, group)` holds on this rank."""

    def kernel(a, b, group):
        right, other = gathered(a, b, group), gathered(a.flip(1), b.flip(0), group)
        return torch.where(torch.as_tensor(condition(a, group)), other, right)

    return kernel


_calls = [0]


def _every_other_call(a, group):
    _calls[0] += 1
    return _calls[0] % 2 == 0


at_8_ranks = flawed_when(lambda a, group: group.size() == 8)
on_rank_5 = flawed_when(lambda a, group: group.rank() == 5)
from_3_rows = flawed_when(lambda a, group: len(a) >= 3)
in_the_last_row = flawed_when(lambda a, group: (torch.arange(len(a)) == len(a) - 1)[:, None])
beside_zeros = flawed_when(lambda a, group: (a == 0).all(1).any())
alternating = flawed_when(_every_other_call)


def only_rank_0_gets_the_sum(a, b, group):
    whole = gathered(a, b, group)
    return a @ b if group.rank() else whole


def on_rank_1(act):
    def kernel(a, b, group):
        if group.rank() == 1:
            act(a)
        return gathered(a, b, group)

    return kernel


def _raise(_):
    raise RuntimeError("no such tile")


raises = on_rank_1(_raise)
alters_its_shard = on_rank_1(lambda a: a.mul_(2))
dies = on_rank_1(lambda a: os.kill(os.getpid(), signal.SIGKILL))
dies_when_wide = on_rank_1(lambda a: len(a) > 16 and os._exit(0))
hangs = on_rank_1(lambda a: time.sleep(3600))


def in_the_default_group(a, b, group):
    out = a @ b
    dist.all_reduce(out)
    return out


def declines_8_ranks(a, b, group):
    if group.size() == 8:
        raise NotImplementedError("too many")
    return gathered(a, b, group)


def triton_with_a_tree_for_each_rank(a, b, group):
    """Ours, but each rank cuts its own shard into 8 parts."""
    from samebits_kernels import _tensor_parallel
    from samebits_kernels.triton import _parts

    return _tensor_parallel.add_ranks(_parts.subtree(a, b, 8), group, a.dtype)
