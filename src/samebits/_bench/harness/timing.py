"""Timing a kernel in alternation with torch, so that noise affects both alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.base import Op, Workload
from samebits._core import busy, cuda
from samebits._core.records.build import timing_of
from samebits._core.records.record import Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import OPS
from samebits_kernels._gpu_timer import gpu_seconds

_MIN_SAMPLES = 5
_MAX_SAMPLES = 200
_ROUNDS = 3  # in which a workload is timed, while the machine is busy
_RANKS_SECONDS = 0.3  # the least in which the system's counters tell ranks from other work
_GRAPH_BELOW = 1e-2  # seconds under which launch overhead can hide a kernel
_CEILING_SIZES = {"cpu": (2**24, 512), "cuda": (2**27, 8192)}  # words copied, and a matmul's side


@dataclass(frozen=True)
class Ceilings:
    """The device's measured peak rates, in bytes and FLOPs a second."""

    bandwidth: float
    matmul: float
    disturbed: bool = False


@dataclass(frozen=True)
class _Contender:
    kernel: Kernel
    run: Callable[[], object]
    eager: bool = True


def seconds(run: Callable[[], object], device: torch.device, *, eager: bool = True) -> float:
    """Time one call. An `eager` time includes the host's work, as a CPU's always does."""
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
    rates, watch = [], busy.Watch()
    # A CPU without 16-bit instructions is fastest by way of fp32.
    for kind in {dtype} if gpu else {dtype, torch.float32}:
        x = torch.linspace(0, side * side, side * side, device=device).sin_()
        x = x.view(side, -1).to(kind)
        rates.append(2 * side**3 / best(lambda x=x: x @ x.T))  # type: ignore[misc]
    bandwidth = 2 * source.nbytes / best(lambda: target.copy_(source))
    return Ceilings(bandwidth, max(rates), watch.read()[1] or cuda.used_by_others(device))


def timed_call(op: Op, caller: Caller, workload: Workload) -> Callable[[], Tensor]:
    """Return the workload's one call, warmed up. Run it inside `caller.kernel.configured()`."""
    with caller.kernel.configured():
        run = next(op.calls(caller, "realistic", workload.schedule)).run
        run()
    return run


@torch.no_grad()
def time_workloads(subject: Subject, sweep: Sweep) -> tuple[Timing, ...]:
    """Time each workload, and set it against torch and the device's ceilings unless disturbed."""
    op: Any = subject.op
    if subject.team:
        return subject.team.timings(op, subject.kernel, sweep)
    timed = time_here(subject, sweep)
    if all(timing.disturbed for _, timing in timed):
        return tuple(timing for _, timing in timed)
    if ceilings(op.device, op.dtype).disturbed:
        ceilings.cache_clear()
    peak, timings = ceilings(op.device, op.dtype), []
    for workload, timing in timed:
        if not (timing.disturbed or peak.disturbed):
            fastest = min(timing.seconds, timing.graph_seconds or timing.seconds)
            timing = replace(
                timing,
                of_bandwidth=workload.bytes / fastest / peak.bandwidth,
                of_matmul=None if op.unit == "GB/s" else workload.flops / fastest / peak.matmul,
            )
        timings.append(timing)
    return tuple(timings)


def time_here(subject: Subject, sweep: Sweep, ranks: int = 1) -> list[tuple[Workload, Timing]]:
    """Time the workloads in this process, and then again those that a busy machine disturbed."""
    op = subject.op
    workloads = dict(enumerate(op.workloads(sweep, subject.kernel.serving)))
    timings: dict[int, Timing] = {}
    waiting, budget = list(workloads), max(sweep.timed_seconds, _RANKS_SECONDS * (ranks > 1))
    for _ in range(_ROUNDS):
        for place in waiting:
            with suppress(NotImplementedError):
                timings[place] = _time(subject, workloads[place], budget, ranks)
        waiting = [place for place in waiting if place in timings]
        if not (waiting and op.on_any_rank(cuda.used_by_others(op.device))):
            waiting = [place for place in waiting if timings[place].disturbed]
    for place in waiting:
        timings[place] = replace(timings[place], disturbed=True, vs_torch=None, graph_vs_torch=None)
    return [(workloads[place], timing) for place, timing in timings.items()]


def _time(subject: Subject, workload: Workload, budget: float, ranks: int) -> Timing:
    op, kernel = subject.op, subject.kernel
    stock = None if kernel.example else find_kernel(op.name, "torch", op.dtype_name)
    contenders = [_Contender(kernel, timed_call(op, subject.bare_caller, workload))]
    rival = stock and kernel is not stock and workload.comparable
    if rival and stock and not stock.unavailable(op.device, op.dtype_name):
        # What torch cannot run is no fault of the kernel under test.
        with suppress(NotImplementedError, torch.OutOfMemoryError):
            run = timed_call(op, Caller(stock, guarded=False), workload)
            contenders.append(_Contender(stock, run))

    def ratio(timed: Sequence[_Contender], samples: list[list[float]]) -> float | None:
        if not samples or timed[-1].kernel is not stock:
            return None
        pairs = zip(samples[-1], samples[0], strict=True)
        return statistics.median(torchs / kernels for torchs, kernels in pairs)

    watch = busy.Watch(ranks)
    samples = _alternate(contenders, op, budget)
    waited, disturbed = watch.read()
    capturable = op.device.type == "cuda" and "graph" in OPS[op.name].checks
    short = capturable and statistics.median(samples[0]) < _GRAPH_BELOW
    graphs = _as_graphs(contenders) if short else []
    replays = _alternate(graphs, op, budget) if graphs else []
    work = {"TFLOP/s": workload.flops / 1e12, "GB/s": workload.bytes / 1e9}
    return timing_of(
        samples[0],
        work.get(op.unit, workload.tokens),
        label=workload.label,
        phase=workload.phase,
        size=workload.size,
        unit=op.unit,
        waited=waited,
        disturbed=op.on_any_rank(disturbed),
        vs_torch=ratio(contenders, samples),
        graph_seconds=statistics.median(replays[0]) if replays else None,
        graph_vs_torch=ratio(graphs, replays),
    )


def _as_graphs(contenders: list[_Contender]) -> list[_Contender]:
    """Return the contenders' replays, up to the first that cannot be captured."""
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
        for contender, times in order if turn % 2 else reversed(order):  # neither always goes first
            with contender.kernel.configured():
                taken = seconds(contender.run, op.device, eager=contender.eager)
            if turn >= 0:
                times.append(taken)
    return samples
