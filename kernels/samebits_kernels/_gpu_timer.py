"""Times one call on a GPU, for the tuner and for the harness."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_FLUSH_BYTES = 256 * 2**20  # several times any L2
_FLUSHES_TO_HIDE_THE_HOST = 4  # each keeps an H100 busy for about 100 µs


@cache
def _flush_buffer(device: int) -> Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=f"cuda:{device}")


def gpu_seconds(run: Callable[[], object], *, with_host: bool) -> float:
    """Time one call between two events, starting from a cold L2.

    With `with_host` the GPU is idle at the start, so it waits for the call's Python as it would in
    an eager engine. Without, the host queues the call while the GPU is still flushing L2.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(1 if with_host else _FLUSHES_TO_HIDE_THE_HOST):
        _flush_buffer(torch.cuda.current_device()).zero_()
    if with_host:
        torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
