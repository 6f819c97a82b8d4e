"""The harness's own checks, on tiny shapes, through its own calls to the Triton kernels."""

from dataclasses import replace

import pytest
import torch
from triton_testing import DEVICE, INTERPRETED, RUNS_KERNELS, require_fp8

from samebits._kernels.registry import find_kernel
from samebits._measure.case import Run, measure
from samebits._measure.child import Child
from samebits._suites.case import Case, Sweep
from samebits._suites.ops import checks_of
from samebits._suites.shapes import resolve_shape

pytestmark = [RUNS_KERNELS, *[pytest.mark.slow] * INTERPRETED]
SWEEP = Sweep(
    batch=(1, 5),
    sizes=(2,),
    lengths=(3,),
    drafts=(2,),
    trees=(4,),
    reruns=1,
    drift_context=16,
    timed_seconds=0,
)
# A fresh process would lack the interpreter's patches, and no kernel here runs on CPU threads.
LEFT_OUT = {"process", "threads", *(["graph"] if INTERPRETED else [])}


def on_this_device(kernel):
    if not INTERPRETED:
        return kernel
    parts = {op: on_this_device(part) for op, part in kernel.parts.items()}
    return replace(kernel, devices=("cpu",), missing=lambda: None, parts=parts)


def measured(op, name, dtype, shape):
    checks = tuple(check for check in checks_of(op) if check not in LEFT_OUT)
    case = Case(op, name, dtype, resolve_shape(op, shape), checks, SWEEP)
    with Child() as child:
        kernel = on_this_device(find_kernel(op, name, dtype))
        record = measure(case, kernel, Run(torch.empty(0, device=DEVICE).device, child))
    assert record.status == "ok", record.reason
    assert record.accurate
    return {check: result.verdict for check, result in record.checks.items()}


@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [
        ("matmul", "bf16", "k=1024,n=16"),
        ("matmul", "fp8", "k=128,n=16"),
        ("softmax", "bf16", "width=100"),
        ("log_softmax", "fp32", "width=100"),
        ("rmsnorm", "fp16", "width=100"),
        ("attention", "bf16", "heads=2,kv_heads=1,head_dim=16,context=12,window=9,softcap=20"),
        (
            "verify",
            "bf16",
            "hidden=16,intermediate=16,heads=1,head_dim=16,context=8,layers=1,vocab=16",
        ),
    ],
)
def test_every_claim_holds(op, dtype, shape):
    if dtype == "fp8":
        require_fp8()
    verdicts = measured(op, "triton", dtype, shape)
    assert verdicts == dict.fromkeys(verdicts, "same")


def test_the_split_k_control_is_caught():
    verdicts = measured("matmul", "split-k", "bf16", "k=256,n=16")
    assert (verdicts["rerun"], verdicts["batch"]) == ("same", "differs")
