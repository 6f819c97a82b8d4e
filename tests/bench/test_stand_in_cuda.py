"""The code that runs only with CUDA, driven over the stand-in device of tests/stand_in_cuda."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samebits._core.records.files import read_records
from small import SHAPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU"),
]
ROOT = Path(__file__).parents[2]
SUITE = """
device = "cuda"
kernel = "triton"
dtype = "bf16"
check = ["graph", "batch", "cache"]

[sweep]
batch = [1, 2]
sizes = [2]
lengths = [3]
drafts = [2]
trees = [4]
realistic = "fewer"
drift_context = 16
timed_batch = [1]
timed_prefill = [8]
timed_seconds = 1e-6
"""
TINY_MODEL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 32,
}


def run(*command, cwd=ROOT, **variables):
    folders = [ROOT / "tests/stand_in_cuda", ROOT / "src", ROOT / "kernels"]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path, "PYTHON": sys.executable, **variables}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        (
            "bench/harness/test_harness_gpu.py",
            "(triton and rmsnorm) or captured or synchronises or fatal",
        ),
        ("diagnose/model/test_models_gpu.py", "chosen or narrow"),
        ("diagnose/judge/test_diagnose_gpu.py", "judged or bf16"),
        ("bench/ops/function/test_function_gpu.py", "graph"),
    ],
    ids=["harness", "models", "diagnose", "functions"],
)
def test_the_gpu_tests_pass(file, chosen):
    options = "-q", "-p", "no:cacheprovider", "-k", chosen
    done = run(sys.executable, "-m", "pytest", *options, f"tests/{file}")
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    passed, skipped = (re.search(rf"(\d+) {word}", done.stdout) for word in ("passed", "skipped"))
    assert not skipped and int(passed[1]) >= len(chosen.split(" or "))


def test_gpu_check_ends_with_bits_and_speed_for_every_op_despite_a_failure(tmp_path):
    (tmp_path / "dying.py").write_text("def kernel(*_): raise RuntimeError")
    (tmp_path / "config.json").write_text(json.dumps(TINY_MODEL))
    cases = [f'[[case]]\nop = "{op}"\nshape = "{shape}"\n' for op, shape in SHAPES.items()]
    dying = '[[case]]\nop = "rmsnorm"\nshape = "width=32"\nkernel = "dying:kernel"\n'
    (tmp_path / "tiny.toml").write_text("".join([SUITE, dying, *cases]))
    done = run(
        *(ROOT / "scripts/gpu-check", "a b"),
        cwd=tmp_path,
        BUDGET="9000",
        TESTS="tests/stand_in_cuda/refusals.py",
        SUITE=str(tmp_path / "tiny.toml"),
        TUNE=f"--op matmul --model {tmp_path}/config.json --time-limit 0.1",
    )
    log = (tmp_path / "a b/gpu-check.log").read_text()
    assert (done.returncode, re.findall("FAILED.*", log)) == (1, ["FAILED: measure"]), log
    assert "6 passed" in log

    (dead, *first), tuned = (
        list(read_records(tmp_path / "a b" / name, pytest.fail))
        for name in ("records.jsonl", "tuned.jsonl")
    )
    assert dead.status == "error"
    assert [record.op for record in first + tuned] == [*SHAPES, "matmul", "attention"]
    for record in first + tuned:
        assert {check.verdict for check in record.checks.values()} == {"same"}, record
        assert record.accurate and record.env.device_type == "cuda"
        assert any(timing.graph_vs_torch for timing in record.timings), record
    assert first[0].env.flags["tuning_table"] == "none" != tuned[0].env.flags["tuning_table"]
