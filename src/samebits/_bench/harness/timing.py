"""Throughput, timed in alternation with torch so that both meet the same noise."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.base import Op, Workload
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core import cuda
from samebits._core.records.build import timing_of
from samebits._core.records.record import Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import OPS
from samebits_kernels._gpu_timer import gpu_seconds

_MIN_SAMPLES = 5
_MAX_SAMPLES = 200
_GRAPH_BELOW = 1e-2  # seconds under which launch overhead can hide a kernel
_CEILING_SIZES = {"cpu": (2**24, 512), "cuda": (2**27, 8192)}  # words copied, and a matmul's side


@dataclass(frozen=True)
class Ceilings:
    """The best that this device was measured to do, in bytes and FLOPs a second."""

    bandwidth: float
    matmul: float


@dataclass(frozen=True)
class _Contender:
    kernel: Kernel
    run: Callable[[], object]
    eager: bool = True


def seconds(run: Callable[[], object], device: torch.device, *, eager: bool = True) -> float:
    """An `eager` time includes the host's work, as a CPU's always does."""
    if device.type == "cuda":
        return gpu_seconds(run, with_host=eager)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    def best(run: Callable[[], object]) -> float:
        return min(seconds(run, device, eager=False) for _ in range(6))

    gpu = device.type == "cuda"
    copied, side = _CEILING_SIZES[device.type]
    source = torch.arange(copied, dtype=torch.int32, device=device)
    target = torch.empty_like(source)
    rates = []
    # A CPU without 16-bit instructions is fastest by way of fp32.
    for kind in {dtype} if gpu else {dtype, torch.float32}:
        x = (
            torch.linspace(0, side * side, side * side, device=device)
            .sin_()
            .view(side, -1)
            .to(kind)
        )
        rates.append(2 * side**3 / best(lambda x=x: x @ x.T))  # type: ignore[misc]
    return Ceilings(2 * source.nbytes / best(lambda: target.copy_(source)), max(rates))


def timed_call(op: Op, caller: Caller, workload: Workload) -> Callable[[], Tensor]:
    """The workload's one call, warmed up. Run it inside `caller.kernel.configured()`."""
    with caller.kernel.configured():
        run = next(op.calls(caller, "realistic", workload.schedule)).run
        run()
    return run


@torch.no_grad()
def time_workloads(subject: Subject, sweep: Sweep) -> tuple[Timing, ...]:
    op, kernel = subject.op, subject.kernel
    if subject.team and isinstance(op, TPMatmul):
        return subject.team.timings(op, kernel, sweep)
    stock = None if kernel.example else find_kernel(op.name, "torch", op.dtype_name)
    baseline = stock and Caller(stock, guarded=False)
    timings = []
    for workload in op.workloads(sweep, kernel.serving):
        try:
            contenders = [_Contender(kernel, timed_call(op, subject.bare_caller, workload))]
        except NotImplementedError:
            continue
        if baseline and kernel is not stock and workload.comparable:
            contenders += _rival(op, baseline, workload)
        timings.append(_time(op, workload, contenders, sweep.timed_seconds, stock))
    return tuple(timings)


def _rival(op: Op, baseline: Caller, workload: Workload) -> list[_Contender]:
    """torch, unless it cannot run this workload, which is no fault of the kernel under test."""
    if not baseline.kernel.unavailable(op.device, op.dtype_name):
        with suppress(NotImplementedError, torch.OutOfMemoryError):
            return [_Contender(baseline.kernel, timed_call(op, baseline, workload))]
    return []


def _time(
    op: Op, workload: Workload, contenders: list[_Contender], budget: float, baseline: Kernel | None
) -> Timing:
    def ratio(timed: Sequence[_Contender], samples: list[list[float]]) -> float | None:
        if not samples or timed[-1].kernel is not baseline:
            return None
        return statistics.median(t / own for t, own in zip(samples[-1], samples[0], strict=True))

    waits, start = _cpu_waits(), time.perf_counter()
    samples = _alternate(contenders, op, budget)
    waited = _share_waited(waits, time.perf_counter() - start)
    median = statistics.median(samples[0])
    capturable = op.device.type == "cuda" and "graph" in OPS[op.name].checks
    graphs = _as_graphs(contenders) if capturable and median < _GRAPH_BELOW else []
    replays = _alternate(graphs, op, budget) if graphs else []
    graph_seconds = statistics.median(replays[0]) if replays else None
    fastest, peak = min(median, graph_seconds or median), ceilings(op.device, op.dtype)
    work = {"TFLOP/s": workload.flops / 1e12, "GB/s": workload.bytes / 1e9}
    return timing_of(
        samples[0],
        work.get(op.unit, workload.tokens),
        label=workload.label,
        phase=workload.phase,
        size=workload.size,
        unit=op.unit,
        waited=waited,
        vs_torch=ratio(contenders, samples),
        graph_seconds=graph_seconds,
        graph_vs_torch=ratio(graphs, replays),
        of_bandwidth=workload.bytes / fastest / peak.bandwidth,
        of_matmul=None if op.unit == "GB/s" else workload.flops / fastest / peak.matmul,
    )


def _cpu_waits() -> dict[str, int]:
    """Nanoseconds for which each thread has been ready to run and had no CPU. Only Linux says."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            waits[path.parent.name] = int(path.read_bytes().split()[1])
    return waits


def _share_waited(before: dict[str, int], elapsed: float) -> float | None:
    waits = [total - before.get(thread, 0) for thread, total in _cpu_waits().items()]
    return sum(waits) / 1e9 / elapsed if waits else None


def _as_graphs(contenders: list[_Contender]) -> list[_Contender]:
    """The contenders' replays, up to the first that cannot be captured."""
    graphs = []
    with suppress(NotImplementedError):
        for contender in contenders:
            kernel = contender.kernel
            with kernel.configured():
                replay, _ = cuda.capture(contender.run, trusted="graph" in kernel.claims)  # type: ignore[arg-type]
            graphs.append(_Contender(kernel, replay, eager=False))
    return graphs


def _alternate(contenders: list[_Contender], op: Op, budget: float) -> list[list[float]]:
    samples: list[list[float]] = [[] for _ in contenders]
    deadline = time.perf_counter() + budget
    warm_up = 3 if op.device.type == "cuda" else 0
    for turn in range(-warm_up, _MAX_SAMPLES):
        if op.on_any_rank(turn >= _MIN_SAMPLES and time.perf_counter() > deadline):
            break
        order = list(zip(contenders, samples, strict=True))
        for contender, own in order if turn % 2 else reversed(order):  # neither always goes first
            with contender.kernel.configured():
                taken = seconds(contender.run, op.device, eager=contender.eager)
            if turn >= 0:
                own.append(taken)
    return samples
