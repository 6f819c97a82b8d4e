"""Running compiled code on torch's own OpenMP threads. A second pool would fight them for cores."""

import ctypes
import os
from typing import Any

import torch

_CYCLES_A_THREAD = 20_000  # less work than this does not repay waking a thread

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
    if cycles < 2 * _CYCLES_A_THREAD or _parallel is None:
        return 1
    return min(torch.get_num_threads(), cycles // _CYCLES_A_THREAD)


def run_on(threads: int, entry: Any, address: int) -> None:
    """Each thread calls `entry(address)`, without the GIL."""
    if threads > 1 and _parallel is not None:
        _parallel(entry, address, threads, 0)
    else:
        entry(address)
