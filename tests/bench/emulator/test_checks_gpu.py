"""The harness's own checks, on tiny shapes, through its own calls to Triton kernels."""

from contextlib import nullcontext
from functools import partial

import pytest
import user_kernels

import samebits
from samebits._core.records.cause import Kind, find_cause
from samebits._core.suites.ops import checks_of
from samebits_kernels import triton as kernels
from samebits_kernels.triton._configs import MatmulConfig
from samebits_kernels.triton._matmul import multiply_into
from triton_testing import (
    DEVICE,
    EMULATED,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    emulated_only,
    require_fp8,
)

pytestmark = [RUNS_KERNELS, NEEDS_COMPILING]
SWEEP = {
    "batch": [1, 5],
    "sizes": [2],
    "lengths": [3],
    "drafts": [2],
    "trees": [4],
    "reruns": 1,
    "realistic": "fewer",
    "drift_context": 16,
    "timed_seconds": 0,
}
# A fresh process takes seconds to start, and no kernel here runs on CPU threads.
LEFT_OUT = {"process", "threads", *(["graph"] if EMULATED else [])}


def measured(op, kernel, dtype, shape, checks=None, **sweep):
    checks = checks or [check for check in checks_of(op) if check not in LEFT_OUT]
    options = {"dtype": dtype, "shape": shape, "device": DEVICE, "checks": checks}
    record = samebits.check(op, kernel, **options, sweep=SWEEP | sweep)
    assert record.status == "ok", record.reason
    assert record.accurate
    return record


def verdicts(*case, **sweep):
    return {check: result.verdict for check, result in measured(*case, **sweep).checks.items()}


@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [
        ("matmul", "bf16", "k=1024,n=16"),
        ("matmul", "fp8", "k=128,n=16"),
        ("log_softmax", "fp32", "width=96"),
        ("rmsnorm", "fp16", "width=96"),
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
    by_check = verdicts(op, "triton", dtype, shape)
    assert by_check == dict.fromkeys(by_check, "same")


def test_the_split_k_control_is_caught():
    by_check = verdicts("matmul", "split-k", "bf16", "k=256,n=16", ["rerun", "batch"])
    assert by_check == {"rerun": "same", "batch": "differs"}


@emulated_only
@pytest.mark.parametrize("gpu", ["a100", "b200"])
def test_the_other_gpus_tell_our_kernels_from_the_control(gpu):
    with samebits.emulate(gpu):
        ours = verdicts("matmul", "triton", "bf16", "k=256,n=16", ["batch"])
        control = verdicts("matmul", "split-k", "bf16", "k=256,n=16", ["batch"])
    assert (ours, control) == ({"batch": "same"}, {"batch": "differs"})


@emulated_only
@pytest.mark.parametrize("gpu", ["a100", "ada", "b200"])
def test_fp8_is_measured_refused_or_called_unconfirmed(gpu):
    warning = pytest.warns(match="no real GPU") if gpu == "b200" else nullcontext()
    with samebits.emulate(gpu), warning:
        record = samebits.check(
            "matmul", "triton", dtype="fp8", shape="k=256,n=16", checks=["batch"], sweep=SWEEP
        )
    if gpu == "a100":
        assert (record.status, "8.9" in record.reason) == ("skipped", True)
        return
    assert (record.checks["batch"].verdict, record.accurate) == ("same", True)
    assert bool(find_cause(record.causes, Kind.UNCONFIRMED)) == (gpu == "b200")


@emulated_only
def test_a_record_says_when_no_triton_kernel_ran():
    record = measured("matmul", "portable", "bf16", "k=32,n=16", ["rerun"])
    assert find_cause(record.causes, Kind.NO_LAUNCH)


@emulated_only
def test_autotuning_on_the_batch_size_is_caught():
    case = "matmul", user_kernels.autotuned_matmul, "bf16", "k=256,n=16", ["batch"]
    record = measured(*case, batch=[1, 2, 3, 4, 5, 6, 7, 8])
    assert record.checks["batch"].verdict == "differs"


def fp8_matmul(a, b, split_when_alone):
    (a8, a_scale), (weight, b_scale) = kernels.quantize_fp8(a), kernels.quantize_fp8(b.T)
    split = split_when_alone if len(a) == 1 else 1024
    out = a.new_empty(len(a), b.shape[1])
    config = MatmulConfig(split, False, 64, 64, 128, warps=4, stages=3)
    multiply_into(out, a8, weight.T, config, (a_scale, b_scale))
    return out


@pytest.mark.parametrize(("split", "verdict"), [(1024, "same"), (512, "differs")])
def test_split_k_shows_in_fp8(split, verdict):
    """A tensor core sums fp8 products in so few bits that most inputs then add up exactly."""
    require_fp8()
    kernel = partial(fp8_matmul, split_when_alone=split)
    assert verdicts("matmul", kernel, "fp8", "k=1024,n=16", ["batch"]) == {"batch": verdict}


@pytest.mark.parametrize(("scan", "verdict"), [(False, "same"), (True, "differs")])
def test_a_reordered_softmax_sum_shows_when_p_has_16_bits(scan, verdict):
    """A tensor core truncates P·V, which moves a sum off a tie that exact arithmetic keeps."""
    kernel = partial(user_kernels.attention, decode_sums_by_scan=scan)
    shape = "heads=1,kv_heads=1,head_dim=128,context=64"
    by_check = verdicts("attention", kernel, "bf16", shape, ["cache"], lengths=[33, 48, 56])
    assert by_check == {"cache": verdict}
