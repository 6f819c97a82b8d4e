"""Runs compiled code on torch's OpenMP threads, since a second pool would compete for the cores.

Where those cannot be borrowed, as on Windows or after a fork, it uses a pool of Python threads.
"""

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from time import perf_counter
from typing import Any

import torch

_CYCLES_A_THREAD = 20_000  # less work than this does not repay waking a thread
_SHORT_CALL = 20_000_000  # cycles
_SLOWEST_CYCLE, _LATE = 2e-9, 1e-3  # seconds
_was_late, _busy_until = False, 0.0

# Every OpenMP runtime on Linux and macOS has this entry point.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    _parallel.restype = None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "samebits")  # it starts only the threads that are needed


def _forget_threads() -> None:
    """Drop both pools in a forked child, which has none of their threads."""
    global _parallel
    _parallel = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def threads_for(cycles: int) -> int:
    shares = cycles // _CYCLES_A_THREAD
    return 1 if shares < 2 else min(torch.get_num_threads(), shares)


def _run_on_pool(threads: int, entry: Any, address: int) -> None:
    def work(worker: Future[None]) -> None:
        if worker.set_running_or_notify_cancel():  # a late thread must not touch freed memory
            worker.set_result(entry(address))

    workers = []
    try:
        with suppress(RuntimeError):  # no thread can start, as when Python is shutting down
            for _ in range(threads - 1):
                workers.append(worker := Future[None]())
                _pool().submit(work, worker)
        entry(address)
    finally:  # even after Ctrl-C, the tensors must outlive the threads that write to them
        wait([worker for worker in workers if not worker.cancel()])


def run_on(threads: int, cycles: int, entry: Any, address: int) -> None:
    """Call `entry(address)` on each thread, without the GIL. One thread alone would do every task.

    On a busy machine, waiting for a thread that has no core costs milliseconds. After two such
    waits in a row, short calls stay on one thread for a while.
    """
    global _was_late, _busy_until
    if threads == 1:
        return entry(address)
    if _parallel is None:
        return _run_on_pool(threads, entry, address)
    start = perf_counter()
    if start < _busy_until and cycles < _SHORT_CALL:
        return entry(address)
    _parallel(entry, address, threads, 0)
    delay = perf_counter() - start - cycles * _SLOWEST_CYCLE
    if delay > _LATE and _was_late:
        _busy_until = start + min(1.0, 100 * delay)
    _was_late = delay > _LATE
