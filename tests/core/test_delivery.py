"""Installing the package, and the scripts that run on a GPU machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("stored") / "format-1.jsonl"
ONE_CASE = "--device cpu --op rmsnorm --shape width=32 --kernel portable --dtype bf16 --check batch"


def run(*command, cwd=ROOT, **variables):
    variables = os.environ | variables
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(source, tmp_path):
    what = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        assert run(sys.executable, "-m", "build", "--outdir", tmp_path).returncode == 0
        (what,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    done = run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, what)
    assert done.returncode == 0, done.stderr
    for extra in ("transformers", "pytest", "asv", "triton"):  # none of these may be needed
        (site / f"{extra}.py").write_text(f"raise ModuleNotFoundError(name={extra!r})")
    elsewhere = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    done = run(site / "bin/samebits", "run", *ONE_CASE.split(), "--check", "process", **elsewhere)
    assert "portable gave the same bits in batch and process" in done.stdout, done.stderr
    code = "from samebits._core.suites.suite import *; print(shipped_suites()['quick'])"
    assert run(sys.executable, "-c", code, **elsewhere).stdout.startswith(str(site))


def test_speed_targets_use_torchs_fastest_kernel(tmp_path):
    def made_up(kernel, *ratios):
        record = json.loads(STORED.read_text().splitlines()[0])
        pairs = zip(record["timings"], ratios, strict=False)
        timings = [timing | {"vs_torch": ratio} for timing, ratio in pairs]
        case = f"matmul/{kernel}/bf16/llama-3-8b"
        changes = {"case": case, "kernel": kernel, "model": "llama-3-8b", "timings": timings}
        return json.dumps(record | changes) + "\n"

    (tmp_path / "r").write_text(made_up("triton", 1.0, 1.0) + made_up("torch-compile", 4.0, 0.5))
    paths = os.pathsep.join(sys.path)
    out = run(sys.executable, "scripts/speed-targets", tmp_path / "r", PYTHONPATH=paths).stdout
    rows = {line.split()[0]: line.split()[1:7] for line in out.splitlines()}
    assert rows["matmul"] == ["2", "0.50", "(0.90)", "0.25", "(0.75)", "missed"]
    assert "unmeasured" in rows["attention"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="a script for GPU machines")
def test_gpu_check_needs_no_transformers(tmp_path):
    hiding = "import sys; sys.modules.update(transformers=None, tokenizers=None)"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    files = [path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*gpu*.py")]
    models = [str(file) for file in files if file.parts[1] == "diagnose"]
    bare = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "PYTHON": sys.executable}
    done = run("scripts/gpu-check", tmp_path, STAGES="tests", TESTS=" ".join(models), **bare)
    assert (done.returncode, done.stdout.count("no transformers")) == (0, len(models)), done.stdout
    others = [file for file in files if str(file) not in models]
    done = run(sys.executable, "-m", "pytest", "--collect-only", "-q", *others, **bare)
    assert done.returncode == 0, done.stdout
