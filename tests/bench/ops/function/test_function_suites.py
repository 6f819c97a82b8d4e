"""Functions in a suite file: running, replaying and tracking them."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from command_line import samebits
from in_process import InProcess
from samebits._core.records.files import read_records

SUITE = """
device = "cpu"
sweep = { batch = [1, 2, 9], sizes = [1, 3], reruns = 2, threads = [2], timed_seconds = 0 }
[[case]]
op = "function"
kernel = "engine:pooling"
dtype = "bf16"
shape = "terms=24"
"""
ENGINE = """
import torch, samebits
from function_testing import total

def pool(x): return total(x, len(x) > 4).to(x.dtype)

def pooling(dtype, terms=8):
    variants = {"a,b=c": lambda x: total(x).to(x.dtype)}
    return dict(fn=pool, args=(torch.randn(2, terms).to(dtype),), variants=variants)

@samebits.declare(claims="batch")
def claiming(): return pooling(torch.bfloat16)
def raising(): raise OSError("no weights")
def sideways(): return dict(fn=torch.t, args=(torch.randn(2, 3).bfloat16(),))
def mistyped(): return claiming() | {"mutate": 0}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "s.toml").write_text(SUITE)
    (tmp_path / "engine.py").write_text(ENGINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
    monkeypatch.setattr("samebits._bench.harness.runner.Worker", InProcess)
    yield
    sys.modules.pop("engine", None)


def run(words, out="out"):
    ran = samebits("run", *shlex.split(words), "--out", out)
    return ran, list(read_records(Path(out), pytest.fail)) if Path(out).exists() else []


def test_a_witness_replays_with_the_same_values():
    ran, [record] = run("s.toml")
    assert (ran.status, record.case) == (0, "function/engine:pooling/bf16/terms=24")
    for name in ("batch", "variants"):
        witness = record.checks[name].witness
        replayed = samebits(*shlex.split(witness.command)[1:])
        assert replayed.out.startswith("differs") and witness.values[1] in replayed.out
    assert "not judged" in samebits("show", "out").out


def test_the_gate_and_the_dashboard_track_it():
    Path("engine.py").write_text(ENGINE.replace("len(x) > 4", "False"))
    first = run("s.toml", "old")[1][0]
    assert run("s.toml", "again")[1][0].input_digest == first.input_digest
    assert samebits("compare", "old", "again").status == 0
    Path("engine.py").write_text(ENGINE)
    del sys.modules["engine"]
    run("s.toml", "new.jsonl")
    gate = samebits("compare", "old", "new.jsonl")
    assert gate.status == 1 and "batch" in gate.out
    assert samebits("report", "new.jsonl", "--out", "site").status == 0
    assert any("engine:pooling" in page.read_text() for page in Path("site").rglob("*.html"))


def test_it_needs_no_suite_and_may_claim():
    ran, (other, _, own) = run("--op function --kernel engine:claiming --check batch --device cpu")
    assert (other.status, "is in bf16" in other.reason) == ("skipped", True)
    assert (ran.status, own.case) == (1, "function/engine:claiming/bf16/example")
    assert own.timings and "breaks its claim to batch" in ran.words


def test_a_bad_example_costs_one_record():
    kernels = "engine:raising,engine:sideways,engine:mistyped,engine:pooling"
    ran, records = run(f"s.toml --kernel {kernels} --shape example --check rerun")
    causes = "OSError: no weights", "not batch-first", "Did you mean 'mutates'"
    assert [cause in record.reason for record, cause in zip(records, causes, strict=False)] == [
        True
    ] * 3
    assert (ran.status, records[3].status) == (1, "ok")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("engine:pooling", "engine:pool", "missing a required argument: 'x'.*builds an example"),
        ("terms=24", "width=24", "unexpected keyword argument 'width'"),
        ("terms=24", "llama-3-8b", "keys for its builder"),
        ('kernel = "engine:pooling"', "", "builds the example"),
        ('"function"', '["function", "matmul"]', "to itself"),
    ],
)
def test_a_mistake_in_the_suite_stops_it_at_once(old, new, message):
    Path("s.toml").write_text(SUITE.replace(old, new))
    ran, records = run("s.toml")
    assert (ran.status, records) == (2, []) and re.search(message, " ".join(ran.err.split()))
