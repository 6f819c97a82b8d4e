"""The command line, as a user meets it."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
import torch

import command_line
import in_process
from samebits._bench.adapters.registry import find_kernel, kernel_names
from samebits._core.records.files import read_records
from samebits._core.suites.case import default_lengths
from samebits._core.suites.selection import Selected
from samebits._core.suites.suite import Selection, list_cases, load_suite

SPECIMENS = Path(__file__).parents[1] / "support/specimens.py"
SUITE = """
op = ["matmul", "rmsnorm"]
dtype = "bf16"
shape = ["k=32,n=4", "width=32"]
check = ["batch"]
sweep = { batch = [1, 2, 8], sizes = [1], timed_seconds = 0.001, timed_prefill = [8] }
"""
KERNELS = """
import os, time, samebits, specimens
varying = specimens.reordered_when("matmul", specimens.from_size(4))
boastful = samebits.declare(claims="all")(lambda a, b: varying(a, b))
def crashing(a, b): raise RuntimeError("[bold]no[/bold] \\x1b[2J")
def nan(a, b): return a.new_full((len(a), 4), float("nan"))
def fussy(a, b):
    if len(a) > 1: raise NotImplementedError("at most 1 row")
    return specimens.matmul(a, b)
def stuck(a, b):
    if not os.path.exists("stuck"): open("stuck", "w").close(); time.sleep(600)
    return specimens.matmul(a, b)
"""


@pytest.fixture
def samebits(tmp_path, monkeypatch):
    (tmp_path / "tiny.toml").write_text(SUITE)
    (tmp_path / "mine.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("samebits._bench.harness.runner.Worker", in_process.InProcess)

    return lambda command: command_line.samebits(*shlex.split(command))


def records(path="out.jsonl"):
    return list(read_records(Path(path), pytest.fail))


def printed(out, name):
    line = next(line for line in out.splitlines() if f"samebits {name} " in line)
    return line[line.index(f"samebits {name} ") + len("samebits ") :]


def test_a_run_is_summarised_saved_and_shown(samebits):
    status, out, err = samebits("run tiny.toml")
    assert status == 0
    assert "[4/4] rmsnorm/portable/bf16/width=32" in err
    assert "portable gave the same bits in batch, over 2 cases" in out
    assert max(len(line) for line in out.splitlines() if "samebits " not in line) <= 100
    (path,) = Path("samebits-results").iterdir()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["format"] for line in lines] == [1] * 4
    assert len({line["run"] for line in lines}) == 1
    status, out, _ = samebits(f"{printed(out, 'show')} --case matmul/portable")
    assert status == 0
    assert "prefill M=8" in out
    assert "rmsnorm" not in out


def test_a_table_says_how_far_a_same_goes_and_what_it_left_out(samebits):
    status, out, _ = samebits("run tiny.toml --op matmul --kernel portable,mine:fussy")
    assert status == 3
    assert "same for M ≤ 8 (2 sizes)" in out
    assert out.count("  inconclusive") == 1 and "mine:fussy gave the same" not in out
    assert "mine:fussy/bf16/k=32,n=4: too little of batch was tried" in out
    assert "quick" not in out
    _, out, _ = samebits(f"{printed(out, 'show')} --case fussy")
    assert "at most 1 row" in " ".join(out.split())


def test_quick_calls_itself_a_glance(samebits):
    chosen = "--op rmsnorm --kernel portable --dtype bf16 --shape width=32 --check batch"
    status, out, _ = samebits(f"run {chosen}")
    assert (status, printed(out, "run")) == (0, f"run full {chosen}")
    assert "quick tries few sizes" in out


@pytest.mark.parametrize("kernel", ["mine:varying", "./mine.py:varying"])
def test_the_printed_command_replays_the_witness(samebits, kernel):
    status, out, _ = samebits(f"run tiny.toml --op matmul --kernel {kernel} --out out.jsonl")
    assert status == 0  # it claims nothing
    assert "row 0 changes when M goes from 3 to 4" in " ".join(out.split())
    assert out.count("samebits ") == 1  # the one next step
    out = samebits(printed(out, "show")).out
    assert printed(out, "explain").endswith(":varying --dtype bf16 --shape k=32,n=4 --device cpu")
    command = printed(out, "replay")
    status, out, _ = samebits(command)
    assert (status, out.split(":")[0]) == (0, "differs")
    assert all(value in out for value in records()[0].checks["batch"].witness.values)
    assert samebits(command.replace(kernel, "portable"))[1].startswith("same")


def test_a_broken_claim_exits_1(samebits):
    status, out, _ = samebits("run tiny.toml --op matmul --kernel mine:boastful")
    assert (status, "BROKEN: batch" in out) == (1, True)
    assert samebits(printed(samebits(printed(out, "show")).out, "replay"))[0] == 1


def test_other_cases_go_on_after_a_crash(samebits):
    kernels = "mine:crashing,mine:varying,triton"
    status, out, _ = samebits(f"run tiny.toml --op matmul --kernel {kernels} --out out.jsonl")
    assert status == 1
    assert [record.status for record in records()] == ["error", "ok", "skipped"]
    assert "[bold]no[/bold]" in out
    assert "needs a CUDA GPU" in out
    assert "\x1b" not in out


def test_a_suite_finds_kernels_beside_it(samebits):
    Path("deep").mkdir()
    Path("deep/beside.py").write_text("from specimens import matmul")
    Path("deep/suite.toml").write_text(f'kernel = "beside:matmul"\n{SUITE}')
    assert samebits("run deep/suite.toml --op matmul --check process --out out.jsonl")[0] == 0
    assert records()[0].checks["process"].verdict == "same"


@pytest.mark.parametrize(
    ("file", "written"),
    [
        ("lr=0.1/k0.py", "lr=0.1/k0.py"),
        ("a,b+c=d/k1.py", "a,b+c=d/k1.py"),
        ("k2.v2.py", "k2.v2.py"),
        ("matmul=3.py", "matmul=3.py"),
        ("taken/random.py", "taken/random.py"),
        ("x=1,y/k5.py", "k5"),
        ("x=1,y/engine6/gemm.py", "engine6.gemm"),
    ],
)
def test_any_path_may_hold_a_kernel(samebits, file, written):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("from mine import varying as f")
    sys.path.append(os.getcwd())
    suite = "tiny.toml" if written.endswith(".py") else shutil.copy("tiny.toml", "x=1,y")
    status, out, _ = samebits(f"run {suite} --op matmul --kernel {written}:f,portable --out o")
    assert status == 0
    found = [(record.kernel, record.checks["batch"].verdict) for record in records("o")]
    assert found == [(f"{written}:f", "differs"), ("portable", "same")]
    assert samebits(printed(samebits(printed(out, "show")).out, "replay"))[1].startswith("differs")
    in_a_set = find_kernel("verify", f"matmul={written}:f+rmsnorm=torch", "bf16", Path("x=1,y"))
    assert in_a_set.parts["matmul"].function is sys.modules["mine"].varying
    assert in_a_set.parts["rmsnorm"].name == "torch"


def test_a_case_that_two_tables_list_gets_all_that_both_ask(samebits):
    top = SUITE.replace("check", "#").replace("1, 2, 8", "1, 2")
    tables = '[[case]]\ncheck = "rerun"\n[[case]]\ncheck = "batch"\nsweep.batch = [1, 9]'
    Path("twice.toml").write_text(top + tables)
    samebits("run twice.toml --op matmul --kernel mine:varying --out out.jsonl")
    (record,) = records()
    assert {name: result.verdict for name, result in record.checks.items()} == {
        "rerun": "same",
        "batch": "differs",
    }


def test_a_table_without_lengths_loses_none_that_another_lists(samebits):
    top = 'op = "attention"\nkernel = "torch"\ndtype = "bf16"\n'
    tables = ['[[case]]\ncheck = "cache"\nsweep.lengths = [100, 500]\n', "[[case]]\n"]
    for text in (tables, tables[::-1]):
        Path("s.toml").write_text(top + "".join(text))
        (case,) = list_cases(load_suite("s.toml"), Selection(), False, kernel_names)
        assert set(case.sweep.lengths) == {100, 500, *default_lengths(case.shape["context"])}


def test_every_record_states_what_the_run_selected(samebits):
    samebits(
        "run ./tiny.toml --kernel portable,triton --dtype bfloat16 --shard 1/2 --out out.jsonl"
    )
    wanted = {"kernel": ("portable", "triton"), "dtype": ("bf16",), "shard": (1, 2), "cases": 4}
    assert [record.selected for record in records()] == [Selected(suite="tiny.toml", **wanted)] * 2


def test_a_run_that_compares_nothing_is_no_pass(samebits):
    status, out, _ = samebits("run tiny.toml --op matmul --kernel portable --check graph")
    assert (status, "No chosen check could run" in out) == (3, True)


def test_the_interpreter_is_refused(samebits, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, _, err = samebits("run tiny.toml")
    assert (status, "Unset it" in err) == (2, True)


def test_version(samebits):
    assert samebits("--version")[:2] == (0, f"samebits {metadata.version('samebits')}\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run quik", "Did you mean 'quick'"),
        ("run absent.toml", "cannot read absent.toml"),
        ("run --op matmull", "Did you mean 'matmul'"),
        ("run --op ''", "unknown op"),
        ("run --kernel tritn", "Did you mean 'triton'"),
        ("run --kernel triton", "needs a CUDA GPU"),
        ("run --kernel mine:varying", "--op matmul"),
        ("run --op matmul --kernel mine:absent", "mine has no 'absent'"),
        ("run --op matmul --kernel absent:f", "cannot import absent"),
        ("run --op matmul --kernel torch-flash", "no case of the suite quick matches"),
        ("run --op matmul --kernel torch,torch-flash", "torch-flash"),
        ("run --op softmax --dtype fp8", "no case"),
        ("run --dtype int8", "unknown dtype"),
        ("run --op matmul --shape k=0,n=4", "positive whole number"),
        ("run --op matmul --shape k=4", "lacks n"),
        ("run --op matmul --shape width=4", "matmul takes"),
        ("run --op matmul --shape k=9000000,n=9000000", "GiB"),
        ("run --op attention --shape heads=3,kv_heads=2,head_dim=8", "multiple of kv_heads"),
        ("run --op attention --shape llama-3-8b,context=100000000", "GiB"),
        ("run --device cuda", "CUDA was asked for"),
        ("run nightly", "CUDA was asked for"),
        ("run --shard 0/2", "counts from 1"),
        ("run --time-limit 0", "more than 0"),
        ("run --hang-limit nan", "more than 0"),
        ("run --emulate h10", "Did you mean 'h100'"),
        ("run --emulate h100 --device cuda", "runs on the CPU"),
        ("run --op matmul --kernel caf\udce9.py:f", "not UTF-8"),
        ("run --op verify --kernel matmul=torch+matmul=portable", "twice"),
        ("run --op verify --kernel matmull=mine:varying", "Did you mean 'matmul'"),
        ("run --op matmul --kernel lr=0.2/k.py:f", "there is no file lr=0.2/k.py"),
        ("run --resume", "no run to resume"),
        ("run tiny.toml --out mine.py", "left as it is"),
        ("run tiny.toml --out .", "cannot write"),
        ("show mine.py", "mine.py, line 2"),
        ("replay matmul batch count=1 count=1", "op/kernel/dtype/shape"),
        ("replay matmul/torch/bf16/k=4,n=4 batch count=1 size=1", "bad schedule"),
        ("replay attention/torch/bf16/smollm2-135m cache tokens=1 prefix=1", "share no row"),
    ],
)
def test_bad_input_gets_one_message(samebits, command, cause):
    status, out, err = samebits(command)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert Path("mine.py").read_text() == KERNELS
    assert not Path("samebits-results").exists()


def test_out_keeps_earlier_runs(samebits):
    samebits("run tiny.toml --op matmul --out out.jsonl")
    first = Path("out.jsonl").read_bytes()
    assert "already holds records" in samebits("run tiny.toml --op matmul --out out.jsonl")[2]
    assert Path("out.jsonl").read_bytes().startswith(first)
    assert len({record.run for record in records()}) == 2


def test_shards_cover_every_case_once(samebits):
    for index in (1, 2, 3, 4, 5):
        assert samebits(f"run tiny.toml --shard {index}/5 --run-id night --out out.jsonl")[0] == 0
    assert len(records()) == len({record.case for record in records()}) == 4
    assert {record.run for record in records()} == {"night"}


def test_resuming_drops_a_half_written_line(samebits):
    samebits("run tiny.toml --out out.jsonl")
    lines = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:99])
    status, _, err = samebits("run tiny.toml --out out.jsonl --resume")
    assert (status, "half-written" in err, "[2/4]" in err) == (0, True, False)
    assert Path("out.jsonl").read_bytes().startswith(b"".join(lines[:2]))
    assert (len(records()), len({record.run for record in records()})) == (4, 1)


def test_a_time_limit_stops_the_run_and_says_how_to_go_on(samebits):
    status, out, _ = samebits("run tiny.toml --time-limit 1e-9")
    assert status == 3
    assert samebits(printed(out, "run").replace("1e-9", "600"))[0] == 0
    (path,) = Path("samebits-results").iterdir()
    assert len(records(path)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_loses_no_finished_record(samebits, stop):
    command = "run tiny.toml --op matmul --kernel portable,mine:stuck --device cpu"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(
        [sys.executable, "-m", "samebits", *command.split()],
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("stuck").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(stop)
    out, _ = process.communicate()
    if stop == signal.SIGINT:
        assert (process.returncode, "--resume" in out) == (130, True)
    (path,) = Path("samebits-results").iterdir()
    (kept,) = records(path)
    resumed = [sys.executable, "-m", "samebits", *command.split(), "--resume"]
    assert subprocess.run(resumed, env=variables).returncode == 0
    assert [record.kernel for record in records(path)] == ["portable", "mine:stuck"]
    assert records(path)[0] == kept


def test_list_says_why_a_kernel_is_unavailable(samebits):
    status, out, _ = samebits("list")
    assert status == 0
    assert all(word in out for word in ("log_softmax", "rollback", "nightly", "llama-3-8b"))
    assert "needs a CUDA GPU" in next(line for line in out.splitlines() if "split-k" in line)
    assert max(map(len, out.splitlines())) <= 100
