"""Times one call on the GPU."""

from collections.abc import Callable
from functools import cache
from statistics import median

import torch
from torch import Tensor

# Far more than it takes to empty L2: while the GPU clears this, the host queues the whole call, so
# the time holds no launch overhead.
_FLUSH_BYTES = 2**30
_SAMPLES = 5


@cache
def _flush_buffer() -> Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def gpu_seconds(run: Callable[[], object]) -> float:
    """The median of a few calls, each from a cold L2."""
    run()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_SAMPLES)]
    for start, end in pairs:
        _flush_buffer().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairs) / 1e3
