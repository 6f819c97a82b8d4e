"""Emulation from outside, as a user meets it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import samebits as command
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.files import read_records

pytest.importorskip("triton")

pytestmark = pytest.mark.slow
MINE = Path(__file__).with_name("user_kernels.py")


def measure(folder, op, shape, check, *names):
    kernels = ",".join(f"{MINE}:{name}" for name in names)
    options = "--op", op, "--shape", shape, "--check", check, "--kernel", kernels
    ran = command("run", "emulated", "--emulate", "H100", *options, "--out", folder / "out.jsonl")
    assert "emulated h100" in ran.words, ran.err
    return list(read_records(folder / "out.jsonl", pytest.fail))


def assert_replays(witness):
    words = shlex.split(witness.command)
    replay = [sys.executable, "-m", "samebits", *words[words.index("replay") :]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(replay, env=env, capture_output=True, text=True)
    assert "differs: " in done.stdout, done.stdout + done.stderr


def test_a_norm_is_caught_at_its_switch_and_skipped_where_it_cannot_run(tmp_path):
    names = "norm", "norm_by_occupancy", "timed_norm"
    good, flawed, timed = measure(tmp_path, "rmsnorm", "width=256", "batch", *names)
    for record, verdict in ((good, "same"), (flawed, "differs")):
        assert (record.checks["batch"].verdict, record.accurate) == (verdict, True)
        assert (record.emulated, record.machine, record.timings) == ("h100", "emulated-h100", ())
    assert "265" in flawed.checks["batch"].witness.command
    assert find_cause(good.checks["batch"].causes, Kind.MAY_FUSE)
    assert timed.status == "skipped"
    assert "globaltimer" in find_cause(timed.causes, Kind.NOT_EMULATED).detail


def test_atomics_are_caught_and_their_witness_replays(tmp_path):
    good, flawed = measure(tmp_path, "matmul", "k=128,n=16", "rerun", "matmul", "atomic_matmul")
    assert [record.checks["rerun"].verdict for record in (good, flawed)] == ["same", "differs"]
    assert_replays(flawed.checks["rerun"].witness)
