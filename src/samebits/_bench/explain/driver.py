"""Runs `explain` in a worker, keeps it to a time limit, and goes on if the kernel kills it."""

import time
from collections.abc import Callable
from math import inf

from samebits._bench.explain.findings import (
    CaseInfo,
    Explanation,
    Recovered,
    Regime,
    RowHashes,
    Why,
)
from samebits._bench.explain.ranges import Scan
from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.records.cause import Cause
from samebits._core.suites.shapes import Shape

# For trying sizes, and for recovering a matmul's orders. The first is only a safety limit, so that
# the exit status does not depend on how busy the machine is.
_DEFAULT_SECONDS = 600.0, 90.0
_SCAN_SHARE = 0.25  # of a matmul's --time-limit
_MOST_LOSSES = 5  # of workers in each stage, since every loss costs a new process


def explain(
    case: tuple[str, str, str, Shape],
    device: str | None,
    gpu: str | None,
    time_limit: float | None,
    on_stage: Callable[[str], None],
) -> Explanation:
    """Explain an op, kernel, dtype and shape. Raises KernelError if no finding would hold."""
    host, hang_limit = f"{__package__}.host:ExplainHost", time_limit or sum(_DEFAULT_SECONDS)
    worker = Worker(host, *case, device, hang_limit=hang_limit, gpu=gpu)
    try:
        info: CaseInfo = worker.call("info")
        scan_seconds, order_seconds = _DEFAULT_SECONDS
        if time_limit:
            scan_seconds = time_limit * (_SCAN_SHARE if info.has_order else 1)
            order_seconds = time_limit * (1 - _SCAN_SHARE)
        on_stage("batch sizes")
        scan, stopped = _scan(worker, info, scan_seconds)
        regimes = sorted(scan.regimes, key=lambda regime: regime.sizes[0])
        if info.has_order:
            on_stage("orders of summation")
            _recover(worker, regimes, time.monotonic() + order_seconds)
        caveats = worker.call("finish")
    finally:
        worker.stop()
    return Explanation(info, regimes, list(scan.left_out.values()), stopped, caveats)


def _scan(worker: Worker, info: CaseInfo, seconds: float) -> tuple[Scan, Why | None]:
    deadline, fatal, stopped = inf, [], info.shortened

    def run_size(size: int, shift: int) -> RowHashes | Cause:
        nonlocal deadline
        try:
            return worker.call("run_size", size, shift)
        except WorkerLost as lost:
            fatal.append(size)
            return lost.cause
        finally:
            deadline = min(deadline, time.monotonic() + seconds)  # the first call may compile

    def may_try(size: int) -> bool:
        nonlocal stopped
        if time.monotonic() > deadline:
            stopped = Why.OUT_OF_TIME
        elif len(fatal) >= _MOST_LOSSES or (len(fatal) > 1 and size > min(fatal)):
            stopped = Why.KEEPS_DYING
        else:
            return True
        return False

    scan = Scan(run_size, may_try)
    for sizes in info.passes:
        scan.visit(sizes)
    return scan, stopped


def _recover(worker: Worker, regimes: list[Regime], deadline: float) -> None:
    ordered = [r for kind in ("fixed", "positional") for r in regimes if r.kind == kind]
    losses = 0
    for regime in ordered:
        left = deadline - time.monotonic()
        share = left if regime is ordered[-1] else left / 2  # one hard order starves no other
        if left <= 0 or losses >= _MOST_LOSSES:
            regime.recovered = Recovered(
                obstacle=(Why.KEEPS_DYING if left > 0 else Why.OUT_OF_TIME,)
            )
            continue
        try:
            regime.recovered = worker.call("recover", regime.sizes, regime.kind != "fixed", share)
        except WorkerLost as lost:
            losses += 1
            regime.recovered = Recovered(obstacle=(Why.PROBES_FAILED, lost.cause))
