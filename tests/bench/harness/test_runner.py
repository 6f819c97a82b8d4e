"""Which cases share a worker, what a bad kernel costs, and what resuming keeps."""

import json
import os
import shlex
import sys
import threading
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import command_line
import specimens  # noqa: F401 - its import sets a variable, which --resume would see
from in_process import InProcess
from samebits._bench.harness import global_state
from samebits._core.flags import with_flags
from samebits._core.records.files import latest_run, read_records
from samebits._core.records.record import was_cut
from samebits._gate.ledger import Ledger

SUITE = """
op = "matmul"
device = "cpu"
dtype = "fp32"
shape = "k=32,n=4"
check = "batch"
sweep = { batch = [1, 2], timed_seconds = 0 }
"""
KERNELS = """
import ctypes, os, sys, time, torch
from specimens import matmul as good
good2 = good
def segfault(a, b): ctypes.string_at(0)
def hang(a, b): time.sleep(600)
def raising(a, b): raise RuntimeError(os.fsdecode(b"caf\\xe9"))
def exits_when_timed(a, b): return sys.exit(0) if len(a) == 11 else good(a, b)
def variable(a, b): os.environ["UNRULY"] = str(time.time_ns()); return good(a, b)
def vandal(a, b):
    print("noise"); os.chdir("/"); torch.set_default_dtype(torch.bfloat16); torch.cat = None
    return good(a, b)
def hangs_in_a_fresh_process(a, b):
    if os.environ.setdefault("FIRST", str(os.getpid())) != str(os.getpid()): hang(a, b)
    return good(a, b)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "tiny.toml").write_text(SUITE)
    (tmp_path / "bad.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
    monkeypatch.delitem(sys.modules, "bad", raising=False)
    return lambda words: command_line.samebits("run", "tiny.toml", *shlex.split(words))


@pytest.fixture
def workers(monkeypatch):
    """Each run's worker, kept in this process."""
    started = []

    def start(*arguments, **options):
        started.append(InProcess(*arguments, **options))
        return started[-1]

    monkeypatch.setattr("samebits._bench.harness.runner.Worker", start)
    monkeypatch.setenv("UNRULY", "")
    return started


def records(path="out"):
    return list(read_records(Path(path), pytest.fail))


def keep_lines(count, path="out"):
    Path(path).write_text("".join(Path(path).read_text().splitlines(keepends=True)[:count]))


def test_a_dead_worker_costs_one_record(run):
    status, out, _ = run("--kernel bad:segfault,portable --out out")
    crash, after = records()
    assert (status, crash.status, after.status) == (1, "error", "ok")
    assert "crashed: SIGSEGV" in crash.reason and "SIGSEGV" in out
    assert "in segfault" in crash.traceback


@pytest.mark.slow
def test_no_misdeed_reaches_another_case(run):
    Path("tiny.toml").write_text(SUITE.replace("= 0 }", "= 0.001, timed_prefill = [11] }"))
    Path("on_import.py").write_text("import os; os.abort()")
    causes = {
        "portable": None,
        "bad:hang": "--hang-limit 8 s",
        "bad:raising": "caf\\udce9",
        "bad:exits_when_timed": "SystemExit",
        "on_import:f": "SIGABRT [during import]",
        "bad:vandal": "NoneType",
        "bad:good": None,
    }
    status, out, err = run(f"--kernel {','.join(causes)} --hang-limit 8 --out out")
    assert (status, "noise" in out, "noise" in err) == (1, False, True)
    for record, (kernel, cause) in zip(records(), causes.items(), strict=True):
        assert (record.kernel, record.status) == (kernel, "error" if cause else "ok")
        assert (cause or "") in (record.reason or "")


@pytest.mark.slow
def test_the_fresh_process_has_the_hang_limit_too(run):
    run("--kernel bad:hangs_in_a_fresh_process --check process --hang-limit 5 --out out")
    (cause,) = records()[0].causes
    assert (cause.kind, cause.limit, cause.stage) == ("hung", 5, "a call in a fresh process")


@pytest.mark.slow
def test_a_stuck_case_does_not_eat_the_time_limit(run):
    status, out, _ = run("--kernel bad:hang,portable --case-limit 6 --time-limit 500 --out out")
    cut, after = records()
    assert (status, cut.status, after.status) == (3, "skipped", "ok")
    assert was_cut(cut) and "--case-limit inf" in out


def test_only_built_in_kernels_share_a_worker(run, workers):
    run("--kernel torch,portable,bad:good,bad:good2 --shape k=8,n=4")
    assert list(filter(None, workers[0].lives)) == [
        ["torch", "portable"],
        ["bad:good"],
        ["bad:good2"],
    ]


@pytest.mark.parametrize(("kernel", "kept"), [("good", 1), ("variable", 0), ("raising", 0)])
def test_a_users_worker_is_kept_only_while_clean(run, workers, kernel, kept):
    run(f"--kernel bad:{kernel} --dtype fp32,bf16")
    assert list(map(len, workers[0].lives)) == ([2] if kept else [1, 1])


@contextmanager
def setting(set_to, value, usual):
    set_to(value)
    try:
        yield
    finally:
        set_to(usual)


@contextmanager
def a_thread():
    end = threading.Event()
    threading.Thread(target=end.wait).start()
    try:
        yield
    finally:
        end.set()


@pytest.mark.parametrize(
    "change",
    [
        lambda: chdir(os.sep),
        lambda: mock.patch.dict(os.environ, UNRULY="1"),
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(torch.set_flush_denormal, True, False),
        lambda: with_flags(onednn=False),
        lambda: setting(torch.backends.cuda.enable_flash_sdp, False, True),
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: FlopCounterMode(display=False),
        lambda: mock.patch.object(torch, "mm", print),
        lambda: mock.patch.object(torch.Tensor, "sum", print),
        lambda: mock.patch.object(torch.nn.functional, "linear", print),
        a_thread,
    ],
)
def test_a_change_of_global_state_is_seen(change):
    cpu = torch.device("cpu")
    before = global_state.snapshot(cpu)
    assert not global_state.has_changed(before, cpu)
    with change():
        assert global_state.has_changed(before, cpu)


def test_a_slow_case_cuts_its_trials_to_fit_its_limit(run, workers, monkeypatch):
    monkeypatch.setattr("samebits._bench.harness.runner._OVERRUN", 1e9)
    assert run("--kernel torch --case-limit 1e-3 --out out").status == 3
    [record] = records()
    assert (record.status, record.reason) == ("ok", "cut at its limit of 0.001 s")
    assert record.checks["batch"].cut


def test_the_wide_sweeps_own_allowance_is_not_the_case_limit(run, workers):
    Path("tiny.toml").write_text(SUITE.replace("= 0 }", "= 0, wide = true, wide_seconds = 0 }"))
    assert run("--kernel bad:good --case-limit 600 --out out").status == 0
    assert records()[0].checks["batch"].cut


def test_a_cut_case_goes_last_and_then_has_all_the_time(run, workers, monkeypatch):
    monkeypatch.setattr("samebits._bench.harness.runner._SHARE", 1e-12)
    assert run("--kernel torch,portable --time-limit 600 --out out").status == 0
    found = [(record.kernel, record.status) for record in records()]
    assert found == [(k, status) for status in ("skipped", "ok") for k in ("torch", "portable")]


@pytest.mark.parametrize(
    ("file", "old", "new", "more", "again"),
    [
        ("bad.py", "", "", "", []),
        ("bad.py", "good2", "good3", "", ["bad:good"]),
        ("tiny.toml", "[1, 2]", "[1, 3]", "", ["torch", "bad:good"]),
        ("bad.py", "", "", "--check rerun --run-id one", ["torch", "bad:good"]),
    ],
)
def test_resuming_measures_again_what_changed(run, workers, file, old, new, more, again):
    command = "--kernel torch,bad:good,portable --out out"
    run(f"{command} --run-id one")
    keep_lines(2)
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert run(f"{command} --resume {more}").status == 0
    assert [record.kernel for record in records()[2:]] == [*again, "portable"]
    assert len({record.run for record in records()}) == 1


@pytest.mark.parametrize(
    ("cause", "status"),
    [
        ({"kind": "hung", "limit": 5}, 1),
        ({"kind": "hung", "limit": 2}, 0),
        ({"kind": "crashed", "detail": "SIGSEGV"}, 1),
        ({"kind": "exited", "amount": 0}, 1),
        ({"kind": "killed", "detail": "SIGKILL"}, 0),
        ({"kind": "safety_limit", "limit": 600}, 0),
    ],
)
def test_resuming_keeps_only_a_failure_that_would_recur(run, workers, cause, status):
    run("--kernel torch --out out --run-id one")
    lost = json.loads(Path("out").read_text()) | {"status": "error", "causes": [cause]}
    Path("out").write_text(json.dumps(lost) + "\n")
    ran = run("--kernel torch --out out --run-id one --resume --hang-limit 5")
    assert (ran.status, f"Reused {status} of 1 case" in ran.words) == (status, True)


@pytest.mark.parametrize(
    ("variable", "reused"), [("ANY_SWITCH", 0), ("SSH_CONNECTION", 1), ("SLURM_JOB_ID", 1)]
)
def test_resuming_sees_a_changed_environment(run, workers, monkeypatch, variable, reused):
    command = "--kernel bad:good --out out --run-id one --resume"
    run(command)
    monkeypatch.setenv(variable, "changed")
    words = run(command).words
    assert f"Reused {reused} of 1 case" in words and len(records()) == 2 - reused
    assert ("environment had changed" in words) == (not reused)


def test_a_run_that_is_resumed_with_more_cases_is_whole_to_the_gate(run, workers):
    run("--kernel torch --out out --run-id one")
    assert "Reused 1 of 2" in run("--kernel torch,portable --out out --run-id one --resume").words
    assert not Ledger().add(records()).shortfalls


def test_resuming_measures_a_case_that_can_now_run(run, workers):
    command = "--kernel torch,portable --out out --run-id one --resume"
    refusing = mock.patch(
        "samebits._bench.adapters.kernel.Kernel.unavailable",
        lambda kernel, *_: "no compiler" if kernel.name == "portable" else None,
    )
    with refusing:
        run(command)
    assert "Reused 1 of 2" in run(command).words
    assert [record.status for record in records()] == ["ok", "skipped", "ok"]


def test_a_refused_device_prints_only_its_message(run):
    status, out, err = run("--device cuda:99")
    assert (status, out, len(err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("out", ["--out out", ""])
@pytest.mark.parametrize(
    ("earlier", "kept", "obstacle"),
    [
        ("torch,portable", 2, "is finished"),
        ("torch", 1, "was not given these cases"),
        ("torch,bad:good", 1, "was not given these cases"),
    ],
)
def test_resuming_adopts_no_other_run(run, workers, earlier, kept, obstacle, out):
    run(f"--kernel {earlier} --run-id old {out}")
    old = Path("out" if out else "samebits-results/old.jsonl")
    keep_lines(kept, old)
    assert obstacle in run(f"--kernel torch,portable --resume {out}").err
    new = old if out else next(path for path in old.parent.iterdir() if path != old)
    assert [record.run != "old" for record in latest_run(records(new))] == [True, True]
    assert sum(record.run == "old" for record in records(old)) == kept
