"""A worker may do anything, and its parent hears of it and is left with nothing running."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.errors import UsageError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the misdeeds are POSIX's"),
]


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    worker = Worker("unruly:Unruly")
    yield worker
    worker.stop()


def running():
    alive = []
    for pid in map(int, Path("pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return alive


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("misdeed", "cause", "output"),
    [
        ("segfault", "was killed by SIGSEGV", "in segfault"),
        ("abort", "was killed by SIGABRT", "the last words"),
        ("killed", "SIGKILL", ""),
        ("vanish", "exited with status 0", ""),
        ("exit", "was ended by SystemExit: 0", "in exit"),
        ("interrupt", "was ended by KeyboardInterrupt", "in interrupt"),
        ("close_files", "exited with status 1", "Bad file descriptor"),
    ],
)
def test_a_death_is_told_with_its_cause(worker, misdeed, cause, output):
    with pytest.raises(WorkerLost, match=cause) as lost:
        worker.call(misdeed)
    assert output in lost.value.output
    kinds = {"killed": "killed", "vanish": "exited", "close_files": "exited"}
    stored = lost.value.cause
    assert stored.kind == kinds.get(misdeed, "crashed")
    assert cause.endswith(stored.detail or f"status {stored.amount}")
    assert "by" not in (stored.detail or "")  # a name, for the report to word


def test_the_next_call_starts_a_new_process(worker):
    first = worker.call("pid")
    assert worker.call("pid") == first
    with pytest.raises(WorkerLost):
        worker.call("vanish")
    second = worker.call("pid")
    psutil.Process(second).kill()  # between two calls, so that neither is to blame
    wait_until(lambda: worker._keeper.poll() is not None)
    assert len({first, second, worker.call("pid")}) == 3


@pytest.mark.parametrize("misdeed", ["sleep", "spin", "hold_gil", "wait_for_a_sleeper"])
def test_a_hang_is_told_with_its_place(worker, misdeed):
    worker.hang_limit = 0.6
    with pytest.raises(WorkerLost, match=r"hung for 0\.6 s") as lost:
        worker.call(misdeed)
    assert f"in {misdeed}" in lost.value.output


@pytest.mark.parametrize("work", ["plod", "compile"])
def test_slow_work_is_no_hang(worker, work):
    worker.hang_limit = 2
    assert worker.call(work, 4) is None


def test_a_compiler_that_never_ends_is_a_hang(worker):
    worker.hang_limit = 0.3
    with pytest.raises(WorkerLost, match="hung"):
        worker.call("compile", 600)


def test_a_deadline_holds_despite_progress(worker):
    with pytest.raises(TimeoutError):
        worker.call("plod", 600, deadline=time.monotonic() + 1)


def test_printing_reading_and_refusing_leave_it_usable(worker, capsys):
    assert worker.call("chatter") == ""
    with pytest.raises(UsageError, match="no"):
        worker.call("refuse")
    worker.stop(grace=60)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("x" * 1000), "from C" in printed.err) == ("", 200, True)


@pytest.mark.parametrize("then", ["segfault", "hold_gil"])
def test_nothing_that_a_lost_worker_started_is_left(worker, then):
    worker.hang_limit = 2
    with pytest.raises(WorkerLost):
        worker.call("breed", then)
    assert running() == []


def test_nothing_outlives_a_killed_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "from samebits._bench.harness.supervisor import Worker\n"
    script += "Worker('unruly:Unruly').call('breed', 'hold_gil')"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], env=variables) as parent:
        try:
            wait_until(Path("pids").exists)
            assert len(running()) == 5
        finally:
            parent.kill()
        wait_until(lambda: not running())  # while the parent is still a zombie
