"""Running compiled code on torch's own OpenMP threads. A second pool would fight them for cores."""

import ctypes
import os
from time import perf_counter
from typing import Any

import torch

_CYCLES_A_THREAD = 20_000  # less work than this does not repay waking a thread
_SHORT_CALL = 20_000_000  # cycles
_SLOWEST_CYCLE, _LATE = 2e-9, 1e-3  # seconds
_was_late, _busy_until = False, 0.0

# Every OpenMP runtime on Linux and macOS has this entry. Without it, kernels use one thread.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    _parallel.restype = None


def _stay_on_one_thread() -> None:
    """OpenMP would wait for ever for threads that a fork left behind."""
    global _parallel
    _parallel = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_on_one_thread)


def threads_for(cycles: int) -> int:
    if cycles < 2 * _CYCLES_A_THREAD:
        return 1
    return min(torch.get_num_threads(), cycles // _CYCLES_A_THREAD)


def run_on(threads: int, cycles: int, entry: Any, address: int) -> None:
    """Each thread calls `entry(address)`, without the GIL. One thread alone would do every task.

    On a busy machine, waiting for a thread that has no core costs milliseconds. After two such
    waits in a row, short calls stay on one thread for a while.
    """
    global _was_late, _busy_until
    if threads == 1 or _parallel is None:
        return entry(address)
    start = perf_counter()
    if start < _busy_until and cycles < _SHORT_CALL:
        return entry(address)
    _parallel(entry, address, threads, 0)
    delay = perf_counter() - start - cycles * _SLOWEST_CYCLE
    if delay > _LATE and _was_late:
        _busy_until = start + min(1.0, 100 * delay)
    _was_late = delay > _LATE
