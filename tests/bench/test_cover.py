"""A verdict says what was tried, and a kernel that cannot take the wide sweep does not fail."""

import itertools
import json
import sys

import engine_flaws
import pytest
import torch

import samebits
import specimens
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness import checking, subject, verdicts, wide
from samebits._bench.ops import new_op
from samebits._core import pulse
from samebits._core.suites.shapes import resolve_shape
from small import HEADS, measured

TINY = {"shape": "k=32,n=4", "device": "cpu", "checks": ["batch"]}
# A few sizes, and then the wide sweep.
WIDE = {"batch": [1, 2, 3], "sizes": [1, 3], "wide": True, "wide_seconds": 1e6, "timed_seconds": 0}


def up_to(rows, error):
    def kernel(a, b):
        if len(a) > rows:
            raise error
        return specimens.matmul(a, b)

    return kernel


@pytest.mark.parametrize("error", [NotImplementedError("no room"), AssertionError("no room")])
def test_added_sizes_may_be_refused_in_any_way(error, capsys):
    record = samebits.assert_same_bits("matmul", up_to(100, error), sweep=WIDE, **TINY)
    result = record.checks["batch"]
    assert max(result.sizes) == max(result.counted["M"]) == 100
    assert result.cover.startswith("M ≤ 100 (")
    assert result.declined == result.wide_lost > result.trials / 2
    assert "no room" in result.reason
    assert f"{result.declined} of {result.trials} trials declined" in capsys.readouterr().err


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, weight, eps: specimens.rmsnorm(x.view(-1, 576), weight, eps),
        lambda x, weight, eps: specimens.rmsnorm(x, weight, eps) * (x.shape[1] / 576) ** -0.5,
    ],
    ids=["raises", "is wrong"],
)
def test_a_kernel_for_one_shape_declines_the_added_ones(kernel):
    sweep = WIDE | {"wide_batch": 8}
    record = samebits.assert_same_bits("rmsnorm", kernel, checks="batch", sweep=sweep, device="cpu")
    assert record.checks["batch"].declined
    assert "width=" in record.checks["batch"].reason
    assert "width=" not in record.checks["batch"].cover


def test_a_named_check_that_lost_most_of_its_trials_fails():
    with pytest.raises(AssertionError, match=r"batch was barely tried: [\d,]+ of") as failure:
        samebits.assert_same_bits("matmul", up_to(2, NotImplementedError()), **TINY)
    assert "batch: same for M = 2;" in str(failure.value)


def test_every_layout_may_be_declined_but_one():
    def kernel(a, b):
        if not (a.is_contiguous() and b.T.is_contiguous()):
            raise NotImplementedError
        return specimens.matmul(a, b)

    options = TINY | {"checks": "layout", "sweep": "quick"}
    result = samebits.assert_same_bits("matmul", kernel, **options).checks["layout"]
    assert result.declined > result.trials / 2


class Slow:
    """A kernel that takes `cost(a, b)` seconds, on a clock that only it moves."""

    def __init__(self, monkeypatch, cost, kernel=specimens.matmul):
        now = [0.0]
        self.monotonic = lambda: now[0]
        for module in (checking, subject, verdicts, wide):
            monkeypatch.setattr(module, "time", self)

        def slowly(a, b):
            now[0] += cost(a, b)
            return kernel(a, b)

        self.kernel = slowly


def test_a_slow_kernel_is_cut_at_a_minute_and_the_record_says_so(monkeypatch):
    slow = Slow(monkeypatch, lambda a, _: len(a) / 50)
    sweep = WIDE | {"wide_seconds": None}
    result = samebits.assert_same_bits("matmul", slow.kernel, sweep=sweep, **TINY).checks["batch"]
    assert 30 < slow.monotonic() < 60 + 30  # the basic sweep and accuracy come before the minute
    assert (result.verdict, result.cut) == ("same", result.wide_lost)
    assert f"{result.cut} of {result.trials} trials cut for time, the first when M" in result.reason
    assert max(result.sizes) < 8192


def test_a_slow_kernel_meets_the_cheap_bands_before_the_large_calls(monkeypatch):
    slow = Slow(monkeypatch, lambda a, _: len(a) / 100, engine_flaws.in_band("matmul", 97, 104))
    sweep = WIDE | {"wide_seconds": 60, "sizes": [2], "reruns": 1}
    record = samebits.check("matmul", slow.kernel, sweep=sweep, **TINY | {"checks": None})
    assert record.checks["batch"].verdict == "differs"


def test_a_shape_at_which_one_call_would_take_too_long_is_not_begun(monkeypatch):
    widths = set()
    slow = Slow(monkeypatch, lambda _, b: widths.add(b.shape[1]) or b.shape[1] / 16)
    sweep = WIDE | {"wide_seconds": 60, "wide_shapes": True, "wide_batch": 4}
    record = samebits.check("matmul", slow.kernel, sweep=sweep, **TINY | {"shape": "k=64,n=1"})
    assert widths == {1}
    assert record.checks["batch"].cut


@pytest.mark.skipif(sys.platform != "linux", reason="only there is memory capped")
def test_a_greedy_kernel_is_refused_its_memory(monkeypatch):
    def kernel(a, b):
        torch.empty(2**31 * (len(a) > 1000), dtype=torch.uint8)
        return specimens.matmul(a, b)

    monkeypatch.setattr(wide, "memory_limit", lambda _: 2**31)
    result = samebits.assert_same_bits("matmul", kernel, sweep=WIDE, **TINY).checks["batch"]
    assert result.declined
    assert 992 < max(result.sizes) <= 1000
    assert len(torch.empty(2**31, dtype=torch.uint8))  # the cap is lifted


def test_a_call_too_large_for_the_harness_is_cut_for_memory(monkeypatch, capsys):
    monkeypatch.setattr(wide, "memory_limit", lambda _: 2**31)
    sweep = WIDE | {"wide_batch": 2**20, "wide_seconds": 0}
    options = TINY | {"shape": "k=512,n=4", "sweep": sweep}
    result = samebits.assert_same_bits("matmul", specimens.matmul, **options).checks["batch"]
    assert 0 < result.cut_for_memory < result.cut
    assert f"cut for time and {result.cut_for_memory} cut for memory" in capsys.readouterr().err


def test_sizes_past_the_shape_and_past_64_requests_are_run():
    def cache(limit):
        kernel = engine_flaws.switching(
            "attention", lambda q, k, *_: q.shape[2] == 1 and k.shape[2] > limit
        )
        return measured("attention", kernel, ["cache"], lengths=(5, 300), wide_seconds=1e6)

    assert cache(200).checks["cache"].verdict == "differs"
    assert cache(300).checks["cache"].cover.startswith("context ≤ 300 (")
    record = measured(
        "attention", "portable", ["batch"], batch=(1, 2, 70), shape=f"{HEADS},context=8"
    )
    assert record.checks["batch"].counted["B"] == (2, 3, 64, 70)


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ("quik", "Did you mean 'quick'"),
        ({"batchs": [1]}, "Did you mean 'batch'"),
        ({"batch": [0]}, "batch"),
        (3, "sweep is 'quick' or a dict"),
    ],
)
def test_a_bad_sweep(sweep, cause):
    with pytest.raises(ValueError, match=cause):
        samebits.check("matmul", specimens.matmul, sweep=sweep, **TINY)


@pytest.mark.parametrize(
    ("sweep", "sizes"), [("quick", (2, 3, 4, 8, 17, 64, 257)), ({"batch": range(5)[1:]}, (2, 3, 4))]
)
def test_a_chosen_sweep_is_all_that_runs(sweep, sizes):
    record = samebits.assert_same_bits("matmul", specimens.matmul, sweep=sweep, **TINY)
    assert record.checks["batch"].sizes == sizes


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")  # a line for each stage, not one that is redrawn
    samebits.assert_same_bits("matmul", specimens.matmul, sweep="quick", **TINY)
    out, err = capsys.readouterr()
    assert (out, "batch  matmul/" in err, bool(err)) == ("", terminal, terminal)


def test_a_drift_that_seems_to_contradict_the_verdicts_is_explained(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(sizes))

    def record(condition):
        kernel = specimens.reordered_when("matmul", condition)
        shape = {"preset": tmp_path, "layer": "down"}
        return measured("matmul", kernel, ["batch"], dtype="fp32", shape=shape, drift_context=16)

    assert record(lambda *_: False).drift_note is None
    assert "No check differed, yet" in record(lambda a, b: len(a) > 1 and len(b) == 32).drift_note
    assert "A drift of 0 does not clear it" in record(lambda a, _: len(a) == 3).drift_note


@pytest.mark.parametrize("op", ["matmul", "verify"])
def test_a_kernel_for_cpus_says_why_it_is_skipped_elsewhere(op):
    reason = find_kernel(op, "cpu", "bf16").unavailable(torch.device("cuda"))
    assert reason == "runs only on a CPU, not on cuda; measure it with --device cpu"


def test_drawing_and_judging_a_large_weight_show_signs_of_life(monkeypatch):
    beats = itertools.count()
    monkeypatch.setattr(pulse, "listeners", [lambda _: next(beats)])
    monkeypatch.setattr("samebits._bench.ops.matmul._BLOCK", 64)
    op = new_op("matmul", resolve_shape("matmul", "k=64,n=10"), "bf16", torch.device("cpu"))
    op.reference([0], "fp64")
    assert next(beats) >= 20
