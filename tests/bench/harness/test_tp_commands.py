"""`tp_matmul` as users start it: by the command, under torchrun, and in their own group."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).with_name("rank_kernels.py")
SUITE = """
op = "tp_matmul"
dtype = "{dtype}"
shape = "{shape}"
check = "ranks"
sweep = {{ batch = [1], sizes = [8], reruns = 1, timed_seconds = 0, realistic = "fewer" }}
"""
IN_A_GROUP = """
import json, os, sys, torch.distributed as dist, samebits, rank_kernels as k

dist.init_process_group("gloo")
callers = set()

def mine(a, b, group):
    callers.add(os.getpid())
    return k.rank_by_rank(a, b, group)

sweep = dict(batch=[1], sizes=[8], reruns=1, timed_seconds=0)
options = dict(dtype="fp32", shape="k=32,n=8", checks="ranks", sweep=sweep)
found = [samebits.check("tp_matmul", each, **options) for each in (k.raises, mine, k.gathered)]
assert callers == ({os.getpid()} if dist.get_rank() < 2 else set())
dist.barrier()
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump([r.reason or r.checks["ranks"].verdict for r in found], file)
dist.destroy_process_group()
"""


class Job:
    """Its processes are known by a mark in their environment."""

    def __init__(self, folder, *words):
        self.mark = uuid4().hex
        path = os.pathsep.join([str(KERNELS.parent), *sys.path])
        own = {"JOB_MARK": self.mark, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, words)]
        self.process = subprocess.Popen(command, cwd=folder, env=os.environ | own)

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("JOB_MARK") == self.mark]

    def finish(self):
        status = self.process.wait()
        assert not psutil.wait_procs(self.processes(), 30)[1]
        return status


def torchrun(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", port]
    return ["-m", "torch.distributed.run", "--nproc-per-node", count, *place]


def start(folder, kernels, *more, launcher=(), dtype="fp32", shape="k=32,n=8"):
    (folder / "suite.toml").write_text(SUITE.format(dtype=dtype, shape=shape))
    named = ",".join(name if name == "triton" else f"{KERNELS}:{name}" for name in kernels)
    words = ["run", "suite.toml", "--kernel", named, "--out", "out.jsonl", *more]
    return Job(folder, *launcher, "-m", "samebits", *words)


def records(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_a_rank_that_hangs_costs_one_case_and_a_witness_replays(tmp_path):
    job = start(tmp_path, ["hangs", "rank_by_rank"], "--hang-limit", 15, "--device", "cpu")
    assert job.finish() == 1
    hung, after = records(tmp_path)
    assert "--hang-limit 15 s" in hung["reason"] and hung["causes"][0]["stage"].endswith(" of 4")
    words = after["checks"]["ranks"]["witness"]["command"].split()
    replayed = subprocess.run(
        [sys.executable, "-m", *words], capture_output=True, text=True, cwd=tmp_path
    )
    assert replayed.stdout.startswith("differs"), replayed.stderr


def test_no_rank_outlives_a_command_that_is_killed(tmp_path):
    job = start(tmp_path, ["hangs"], "--device", "cpu")
    while len(job.processes()) < 13:  # the command, two workers with their keepers, and 8 ranks
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(0.5)
    job.process.kill()
    job.finish()


def test_under_torchrun_a_rank_that_dies_costs_one_case(tmp_path):
    job = start(tmp_path, ["dies", "gathered"], "--device", "cpu", launcher=torchrun(2))
    assert job.finish() == 1
    dead, after = records(tmp_path)
    assert dead["causes"] == [{"kind": "killed", "detail": "SIGKILL", "stage": "a call on rank 1"}]
    result = after["checks"]["ranks"]
    assert (result["verdict"], result["sizes"]) == ("same", [2])
    assert result["reason"] == "4 and 8 ranks were not tried: torchrun started 2 processes"


def test_in_a_users_group_every_rank_gets_the_record(tmp_path):
    (tmp_path / "script.py").write_text(IN_A_GROUP)
    assert Job(tmp_path, *torchrun(3), "script.py").finish() == 0
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first] * 2 and first[1:] == ["differs", "same"]
    assert first[0].startswith("on rank 1, the kernel raised RuntimeError: no such tile")


@pytest.mark.parametrize("depth", [256, 200])  # the second's parts are padded
def test_the_triton_kernel_and_its_flawed_twin_on_an_emulated_gpu(tmp_path, depth):
    pytest.importorskip("triton")
    kernels = ["triton", *["triton_with_a_tree_for_each_rank"] * (depth == 256)]
    job = start(tmp_path, kernels, "--emulate", "h100", dtype="bf16", shape=f"k={depth},n=16")
    assert job.finish() == 0
    for record, verdict in zip(records(tmp_path), ["same", "differs"], strict=False):
        assert record["accurate"] and record["checks"]["ranks"]["verdict"] == verdict
        assert "no_launch" not in [cause["kind"] for cause in record["causes"]]
