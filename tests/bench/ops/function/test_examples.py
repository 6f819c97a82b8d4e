"""The examples do what they say."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from function_testing import SMALL, differing

import command_line
import samebits
from samebits._core.records.files import read_records

ROOT = Path(__file__).parents[4]
FLAWS = {
    "fused_add_rmsnorm": ("batch", "from 255 to 256"),
    "mixture_of_experts": ("neighbours", "rows beside it"),
    "int8_weights": ("batch", "from 32 to 33"),
    "quantised_kv_cache": ("neighbours", "rows beside it"),
    "chunked_scan": ("cache", "decoded with a cache"),
}


@pytest.mark.parametrize("name", FLAWS)
def test_flawed_and_then_cured(name):
    names, (check, witness) = runpy.run_path(ROOT / f"examples/{name}.py"), FLAWS[name]
    torch.manual_seed(0)
    options = {"checks": [check], "sweep": SMALL | {"batch": [300], "sizes": [64], "lengths": [20]}}
    flawed = samebits.check_function(**names["example"](names["flawed"]), **options)
    assert differing(flawed) == {check} and witness in flawed.checks[check].witness.text
    samebits.assert_invariant(**names["example"](names["cured"]), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAWS)
def test_as_a_script(name, capsys):
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")
    out = capsys.readouterr().out
    assert FLAWS[name][1] in out and "cured: same for" in out


@pytest.mark.slow
def test_the_suite_in_workers(tmp_path):
    out = tmp_path / "out"
    ran = command_line.samebits("run", ROOT / "examples/functions.toml", "--out", out)
    flawed, cured = read_records(out, pytest.fail)
    assert (ran.status, differing(flawed), differing(cured)) == (0, {"batch"}, set())
    assert cured.accurate and "batch" in cured.claims and cured.timings


@pytest.mark.slow
def test_pytest_benchmark_times_a_function(tmp_path):
    suite = tmp_path / "s.toml"
    kernel = (ROOT / "examples/fused_add_rmsnorm.py").as_posix()
    suite.write_text(f'op = "function"\nkernel = "{kernel}:cured_case"\ndtype = "bf16"\n'
                     'check = "rerun"\nsweep.sizes = [2]')  # fmt: skip
    command = [sys.executable, "-m", "pytest", "benchmarks", "-k", "prefill", "--benchmark-disable"]
    variables = os.environ | {"SAMEBITS_SUITE": str(suite)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
