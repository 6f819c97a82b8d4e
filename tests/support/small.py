"""Measuring at shapes and sweeps that are small enough for a test."""

import msgspec
import torch

from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness.case import Run, measure
from samebits._bench.harness.child import Child
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.ops import checks_of
from samebits._core.suites.shapes import resolve_shape
from samebits._report.record import worded

HEADS = "heads=2,kv_heads=1,head_dim=16"
SHAPES = {
    "matmul": "k=64,n=16",
    "softmax": "width=300",
    "log_softmax": "width=300",
    "rmsnorm": "width=192",
    "attention": f"{HEADS},context=40",
    "verify": f"hidden=32,intermediate=32,{HEADS},context=24,vocab=64,layers=1",
}
SWEEP = Sweep(
    batch=(1, 2, 3, 8),
    sizes=(1, 3),
    lengths=(5, 17),
    drafts=(1, 4),
    trees=(8,),
    threads=(2,),
    reruns=8,
    timed_seconds=0,
)
CHILD = Child()  # ends with its input, when this process does


def measured(op, kernel, checks=None, *, dtype="bf16", shape=None, device="cpu", **sweep):
    adapter = find_kernel(op, kernel, dtype)
    case = Case(
        op,
        adapter.name,
        dtype,
        resolve_shape(op, shape or SHAPES[op]),
        tuple(checks_of(op) if checks is None else checks),
        msgspec.structs.replace(SWEEP, **sweep),
    )
    return worded(measure(case, adapter, Run(torch.device(device), CHILD)))


def verdicts(record):
    assert record.status == "ok", record.reason
    return {name: result.verdict for name, result in record.checks.items()}
