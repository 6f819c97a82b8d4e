"""Measuring on the user's own process group, every rank of which makes the same call."""

from collections.abc import Callable
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.rank import Rank
from samebits._bench.harness.ranks.store import StoreQueue
from samebits._bench.harness.ranks.team import HANG_LIMIT, Team
from samebits._core.records.record import Record

_calls = count()


def measure_together(
    measure: Callable[[], Record], team: Team, kernel: Kernel, device: torch.device
) -> Record:
    """Call `measure`, which uses `team`, on rank 0. Every rank returns its record."""
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"samebits/{next(_calls)}", dist.group.WORLD.get_group_store())
    rank, size = Rank(store, device, timedelta(seconds=HANG_LIMIT), kernel), dist.get_world_size()
    record = None
    try:
        if dist.get_rank() == 0:
            team.join(store, size, rank.serve)
            record = measure()
        else:
            while rank.serve():
                pass
            record = rank.requests.get()
    finally:
        for other in range(1, size) if dist.get_rank() == 0 else ():
            for message in (None, record):
                StoreQueue(store, f"to/{other}").put(message)
        rank.close()
    if record is None:
        raise RuntimeError("rank 0 failed while it measured")
    return record
