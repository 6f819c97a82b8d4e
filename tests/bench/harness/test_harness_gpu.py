"""The harness on a CUDA GPU."""

import os
import subprocess
import sys

import pytest
import torch

import specimens
from samebits._core.flags import current_flags
from samebits._core.records.files import read_records
from samebits._core.suites.ops import DECODER_OPS
from small import measured, verdicts

pytestmark = pytest.mark.gpu

HEADS = "heads=4,kv_heads=2,head_dim=64"
SHAPES = {
    "matmul": "k=1024,n=320",
    "softmax": "width=20000",
    "log_softmax": "width=20000",
    "rmsnorm": "width=576",
    "attention": f"{HEADS},context=600",
    "verify": f"hidden=256,intermediate=512,{HEADS},context=80,vocab=512",
}


def on_gpu(op, kernel, checks=None, **options):
    return measured(op, kernel, checks, device="cuda", **{"shape": SHAPES[op]} | options)


@pytest.mark.parametrize("kernel", ["triton", "portable"])
@pytest.mark.parametrize("op", DECODER_OPS)
def test_our_kernels_keep_their_claims(op, kernel):
    record = on_gpu(op, kernel, batch=(1, 2, 17, 65, 257), realistic="fewer")
    assert {name for name, verdict in verdicts(record).items() if verdict != "same"} == {"threads"}
    assert record.accurate


@pytest.mark.parametrize(("kernel", "check"), [("split-k", "batch"), ("atomic", "rerun")])
def test_the_controls_are_caught(kernel, check):
    sweep = {"batch": (1, 17, 513), "sizes": (1, 64), "reruns": 64}
    record = on_gpu("matmul", kernel, [check], shape="k=4096,n=1024", **sweep)
    assert (verdicts(record), record.accurate) == ({check: "differs"}, True)


def test_a_kernel_that_changes_when_captured_is_caught():
    flawed = specimens.reordered_when("matmul", lambda *_: torch.cuda.is_current_stream_capturing())
    assert verdicts(on_gpu("matmul", flawed, ["graph"])) == {"graph": "differs"}
    assert verdicts(on_gpu("matmul", specimens.matmul, ["graph"])) == {"graph": "same"}


def test_a_kernel_that_synchronises_skips_the_graph_check():
    record = on_gpu("matmul", lambda a, b: a @ b * (a.abs().max().item() >= 0), ["graph"])
    assert "cannot be captured" in record.checks["graph"].reason


@pytest.mark.parametrize("op", DECODER_OPS)
def test_timing_by_events_and_by_graph(op):
    record = on_gpu(op, "torch", ["rerun"], timed_seconds=0.001)
    assert record.accurate
    assert any(timing.graph_seconds for timing in record.timings)
    assert record.env.bandwidth_gb_s > 0


def test_tf32_is_less_accurate_and_its_flag_is_restored():
    before = current_flags()
    tf32, ieee = (on_gpu("matmul", k, ["rerun"], dtype="fp32") for k in ("torch-tf32", "torch"))
    assert tf32.accurate
    assert tf32.error > ieee.accuracy.bound
    assert current_flags() == before


def test_a_fatal_error_costs_only_its_own_case(tmp_path):
    (tmp_path / "fatal.py").write_text("def kernel(a, b): return b[(a[:, 0] * 0 + 1e9).long()]")
    command = "run --op matmul --dtype bf16 --shape k=64,n=64 --check rerun --out o"
    command += " --kernel fatal:kernel,torch"
    done = subprocess.run(
        [sys.executable, "-m", "samebits", *command.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    records = list(read_records(tmp_path / "o", pytest.fail))
    assert [record.status for record in records] == ["error", "ok"]
    assert "CUDA error" in records[0].reason
