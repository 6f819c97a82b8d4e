"""Distances, drift, speculation, digests and timings."""

import json
import math

import pytest
import torch

import specimens
from samebits._bench.harness import timing
from samebits._core import draws
from samebits._core.bits import Difference, difference, digest
from small import measured


def test_distances():
    a = torch.tensor([1.0, 0.0, torch.nan, torch.inf, 2.0], dtype=torch.bfloat16)
    b = torch.tensor([1 + 3 / 128, -0.0, torch.nan, 1.0, 2.0], dtype=torch.bfloat16)
    assert difference(a, b) == Difference(5, 3, nonfinite=2, max_abs=3 / 128, max_ulp=3)
    tiny = torch.tensor([1e-45])
    assert difference(tiny, -tiny).max_ulp == 2


def test_inputs_are_the_same_under_every_version():
    parts = [draws.normal("a", 99), draws.spread("b", 4, 99), draws.permutation("c", 99)]
    assert digest(parts) == "bd6c727ffba90537"


def test_digests_follow_the_bits_and_not_the_sweep():
    clean = measured("matmul", specimens.matmul, ["rerun"])
    swept = measured("matmul", specimens.matmul, ["batch"], batch=(1, 5))
    other = measured("matmul", lambda a, b: specimens.matmul(a, b, True), ["rerun"])
    assert clean.input_digest == swept.input_digest == other.input_digest
    assert clean.output_digest == swept.output_digest != other.output_digest


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    return tmp_path


@pytest.mark.parametrize("op", ["matmul", "rmsnorm", "attention"])
def test_drift_is_what_one_kernel_causes_in_the_decoder(op, config):
    def drift(kernel):
        shape = {"preset": config, "context": 20}
        return measured(op, kernel, ["rerun"], dtype="fp32", shape=shape).max_logit_drift

    assert drift(specimens.CLEAN[op]) == 0
    assert 0 < drift(specimens.reordered_when(op, specimens.from_size(2))) < 1e-3


def test_drift_is_null_where_there_is_no_model():
    flawed = specimens.reordered_when("matmul", specimens.from_size(2))
    assert measured("matmul", flawed, ["batch"]).max_logit_drift is None


def test_softmax_drift_is_in_log_probability():
    def kernel(x):
        return specimens.softmax(x) * (1 if len(x) == 1 else math.exp(0.25))

    drift = measured("softmax", kernel, ["batch"], dtype="fp32").max_logit_drift
    assert drift == pytest.approx(0.25, rel=1e-4)


def test_an_invariant_target_accepts_its_own_drafts():
    speculation = measured("verify", "portable", ["rollback"]).speculation
    assert speculation.identical_rows == speculation.rows == 60
    assert speculation.accepted == speculation.drafted == 48
    assert (speculation.flips, speculation.max_ratio_error, speculation.acceptance_lost) == (
        (),
        0,
        0,
    )


def test_a_varying_target_rejects_some():
    def matmul(a, b):
        return specimens.matmul(a, b) * (1.25 if len(a) > 4 else 1)

    speculation = measured("verify", {"matmul": matmul}, ["rollback"]).speculation
    assert speculation.identical_rows < speculation.rows == 60
    assert speculation.drafted - speculation.accepted > 0
    assert speculation.flips
    assert all(flip.margin >= 0 for flip in speculation.flips)
    assert 0 < speculation.acceptance_lost < 1
    assert speculation.max_ratio_error > 0


def test_timing_alternates_with_torch(monkeypatch):
    order = []

    def kernel(a, b):
        order.append("own")
        return a @ b

    def clock(run, _, eager):
        before = len(order)
        run()
        if len(order) == before:
            order.append("torch")
        return {"own": 4e-3, "torch": 1e-3}[order[-1]]

    monkeypatch.setattr(timing, "seconds", clock)
    monkeypatch.setattr(timing, "ceilings", lambda *_: timing.Ceilings(1e9, 1e9))
    monkeypatch.setattr("samebits._bench.harness.case.ceilings", timing.ceilings)
    record = measured("matmul", kernel, ["rerun"], timed_seconds=1e-9, timed_batch=(2,))
    assert [t.label for t in record.timings] == ["decode M=2", "verify M=10", "prefill M=256"]
    last = record.timings[-1]
    assert (last.seconds, last.spread, last.vs_torch) == (4e-3, 0, 0.25)
    assert last.throughput == pytest.approx(2 * 256 * 64 * 16 / 4e-3 / 1e12)
    assert last.of_matmul == pytest.approx(2 * 256 * 64 * 16 / 4e-3 / 1e9)
    assert order[-10:] == ["torch", "own", "own", "torch"] * 2 + ["torch", "own"]


@pytest.mark.parametrize("op", ["attention", "verify"])
def test_every_phase_is_timed(op):
    record = measured(op, "portable", ["rerun"], timed_seconds=1e-9, timed_batch=(2,))
    assert {t.phase for t in record.timings} >= {
        "decode",
        "verify",
        "tree of 8",
        "prefill",
        "mixed",
    }
    assert all(t.seconds > 0 and t.throughput > 0 for t in record.timings)


def test_no_verdict_comes_from_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="TRITON_INTERPRET is set"):
        measured("matmul", "torch", ["rerun"])
