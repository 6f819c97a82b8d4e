"""Emulation from outside, as a user meets it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import samebits as command
from samebits import emulate
from samebits._core.records.files import read_records

pytest.importorskip("triton")

MINE = Path(__file__).with_name("user_kernels.py")


def measure(folder, *options, k=256):
    case = "--op", "matmul", "--shape", f"k={k},n=16", "--out", folder / "out.jsonl"
    ran = command("run", "emulated", *case, *options)
    return ran, list(read_records(folder / "out.jsonl", pytest.fail))


def test_the_interpreter_must_be_asked_for_first(monkeypatch):
    for value in ("0", "1"):  # Triton is imported already, so 1 comes too late
        monkeypatch.setenv("TRITON_INTERPRET", value)
        with pytest.raises(ValueError, match="set TRITON_INTERPRET=1 before Triton is imported"):
            emulate("h100")


@pytest.mark.slow
def test_a_users_matmul_is_cleared_and_its_flawed_twin_caught(tmp_path):
    kernels = f"{MINE}:matmul,{MINE}:split_k_matmul"
    ran, (good, flawed) = measure(
        tmp_path, "--emulate", "H100", "--kernel", kernels, "--check", "batch"
    )
    assert (ran.status, "emulated h100" in ran.words) == (0, True), ran.err
    for record, verdict in ((good, "same"), (flawed, "differs")):
        assert (record.checks["batch"].verdict, record.accurate) == (verdict, True)
        assert (record.emulated, record.machine, record.timings) == ("h100", "emulated-h100", ())

    words = shlex.split(flawed.checks["batch"].witness.command)
    replay = [sys.executable, "-m", "samebits", *words[words.index("replay") :]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(replay, env=env, capture_output=True, text=True)
    assert (done.returncode, "differs: " in done.stdout) == (0, True), done.stderr  # no claim


@pytest.mark.slow
def test_the_stock_interpreter_is_named_as_a_suspect(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = "--kernel", f"{MINE}:split_k_matmul", "--dtype", "fp32", "--check", "batch"
    ran, (record,) = measure(tmp_path, *options, k=1024)  # several blocks in each split
    assert (record.checks["batch"].verdict, record.emulated) == ("differs", None)
    assert "Triton's interpreter may be the cause" in ran.words
