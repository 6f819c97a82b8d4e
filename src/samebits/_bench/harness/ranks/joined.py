"""Measuring on the user's own process group, every rank of which makes the same call."""

from collections.abc import Callable
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.ranks.mail import post, take
from samebits._bench.harness.ranks.rank import Rank
from samebits._bench.harness.ranks.team import HANG_LIMIT, Team
from samebits._core.records.record import Record

_calls = count()


def measure_together(
    measure: Callable[[], Record], team: Team, kernel: Kernel, device: torch.device
) -> Record:
    """Rank 0 calls `measure`, which uses `team`. Every rank returns its record."""
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"samebits/{next(_calls)}", dist.group.WORLD.get_group_store())
    number, others = dist.get_rank(), range(1, dist.get_world_size())
    rank = Rank(store, device, timedelta(seconds=HANG_LIMIT), kernel)
    try:
        if number:
            while rank.serve():
                pass
            outcome = take(store, f"outcome/{number}")
        else:
            team.join(store, rank.serve)
            outcome = RuntimeError("rank 0 failed while it measured")
            try:
                outcome = measure()
            finally:
                for other in others:
                    post(store, f"to/{other}", None)
                    post(store, f"outcome/{other}", outcome)
    finally:
        rank.close()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
