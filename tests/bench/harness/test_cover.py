"""What is a pass: only NotImplementedError declines, and a verdict says what was tried."""

import itertools
import json
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import engine_flaws
import samebits
import specimens
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness import case, steps, subject, sweep
from samebits._bench.ops import make_op
from samebits._core import pulse
from samebits._core.errors import NotEmulated, Unsupported
from samebits._core.records.cause import Kind
from samebits._core.records.record import failed, inconclusive
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.shapes import resolve_shape
from small import HEADS, measured

TINY = {"shape": "k=32,n=4", "device": "cpu", "checks": ["batch"]}
# A few sizes, and then the wide sweep.
WIDE = {"batch": [1, 2, 3], "sizes": [1, 3], "wide": True, "wide_batch": 700, "timed_seconds": 0}


def up_to(rows, error):
    def kernel(a, b):
        if len(a) > rows:
            raise error
        return specimens.matmul(a, b)

    return kernel


def test_large_sizes_may_be_declined(capsys):
    kernel = up_to(100, NotImplementedError("no room"))
    result = samebits.assert_same_bits("matmul", kernel, sweep=WIDE, **TINY).checks["batch"]
    assert max(result.sizes) == max(result.counted["M"]) == 100
    assert result.cover.startswith("M ≤ 100 (")
    assert result.declined == result.wide_lost > result.trials / 2
    assert "no room" in result.reason
    assert f"{result.declined} of {result.trials} trials declined" in capsys.readouterr().err


@pytest.mark.parametrize("error", [IndexError("grid"), AssertionError(), torch.OutOfMemoryError()])
def test_any_other_exception_fails_until_the_sweep_is_narrowed(error):
    with pytest.raises(AssertionError, match=f"raised {type(error).__name__}") as failure:
        samebits.assert_same_bits("matmul", up_to(600, error), sweep=WIDE, **TINY)
    assert "raise NotImplementedError" in str(failure.value) and "wide_batch" in str(failure.value)
    samebits.assert_same_bits("matmul", up_to(600, error), sweep=WIDE | {"wide_batch": 600}, **TINY)


def declines_other_widths(x, weight, eps):
    if x.shape[1] != 576:
        raise NotImplementedError
    return specimens.rmsnorm(x, weight, eps)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x, *rest: specimens.rmsnorm(x.view(len(x), 576), *rest), "RuntimeError.*width="),
        (lambda x, *rest: specimens.rmsnorm(x, *rest) * (x.shape[1] <= 1024), "wrong.*width=4096"),
    ],
)
def test_an_added_shape_may_be_declined_but_not_failed(kernel, problem):
    options = {"checks": "position", "sweep": WIDE | {"wide_batch": 8}, "device": "cpu"}
    with pytest.raises(AssertionError, match=problem):
        samebits.assert_same_bits("rmsnorm", kernel, **options)
    result = samebits.assert_same_bits("rmsnorm", declines_other_widths, **options).checks[
        "position"
    ]
    assert "width=" in result.reason and "width=" not in result.cover


def test_a_wrong_answer_in_a_large_call_fails_whichever_check_was_chosen():
    def kernel(a, b):
        return specimens.matmul(a, b) * (len(a) < 700)

    options = TINY | {"checks": "rerun", "sweep": WIDE}
    assert samebits.check("matmul", kernel, **options).accurate is False


@pytest.mark.parametrize("checks", [["batch"], None])
def test_a_check_that_was_barely_tried_is_no_pass(checks):
    options = TINY | {"checks": checks, "sweep": "quick"}
    kernel = up_to(2, NotImplementedError())
    with pytest.raises(AssertionError, match=r"batch was barely tried: [\d,]+ of"):
        samebits.assert_same_bits("matmul", kernel, **options)
    record = measured("matmul", kernel, ["batch"])
    assert record.checks["batch"].verdict == "skipped" and inconclusive(record)
    assert not inconclusive(measured("matmul", specimens.matmul, ["batch"]))


def test_a_built_in_kernel_that_was_barely_tried_is_no_pass_either():
    assert not inconclusive(measured("matmul", "torch", ["position"]))
    assert inconclusive(measured("matmul", "torch", ["position"], sizes=(1,)))


FEW = {"batch": [1, 2, 3], "sizes": [1, 3], "reruns": 1, "threads": [2], "drift_context": 16}


def assert_every_check(kernel, shape="k=32,n=4", **sweep):
    """The lambda cannot be imported, which saves starting a process."""
    options = {"shape": shape, "device": "cpu", "dtype": "fp32", "sweep": FEW | sweep}
    return samebits.assert_same_bits("matmul", lambda a, b: kernel(a, b), **options)


def test_a_check_with_nothing_to_compare_is_no_pass_though_it_was_not_named():
    assert_every_check(specimens.matmul)
    with pytest.raises(AssertionError, match="position was skipped"):
        assert_every_check(specimens.matmul, sizes=[1])


def test_a_kernel_that_cannot_be_captured_does_not_pass_graph(monkeypatch):
    def refuse(run, trusted):
        raise Unsupported("cannot be captured")

    monkeypatch.setitem(CHECKS, "graph", replace(CHECKS["graph"], needs=None))
    monkeypatch.setattr("samebits._core.cuda.replayed", lambda run, trusted: run())
    assert assert_every_check(specimens.matmul).checks["graph"].verdict == "same"
    monkeypatch.setattr("samebits._core.cuda.replayed", refuse)
    with pytest.raises(AssertionError, match=r"graph was skipped.*cannot be captured"):
        assert_every_check(specimens.matmul)


def test_a_kernel_that_overflows_on_the_order_sensitive_inputs_is_no_pass():
    def kernel(a, b):
        out = specimens.matmul(a, b)
        return torch.full_like(out, torch.inf) if b.abs().max() > 8 else out

    record = measured("matmul", kernel, ["batch"])
    assert record.accurate and record.checks["batch"].verdict == "skipped" and inconclusive(record)


def test_every_switch_of_a_launcher_is_tried_whatever_the_budget(monkeypatch):
    monkeypatch.setattr(steps, "emulated_gpu", lambda: "h100")
    monkeypatch.setattr(steps, "watching_launches", lambda skip: nullcontext(["a launch"]))
    monkeypatch.setattr(steps, "switches", lambda run, sizes: sizes[3:300:3])

    def batch(rows):
        kernel = specimens.reordered_when("matmul", lambda a, _: len(a) == rows)
        return measured("matmul", kernel, ["batch"], wide=True, wide_work=1e-9).checks["batch"]

    assert batch(299).witness.text.endswith("when M goes from 298 to 299")
    assert batch(300).verdict == "same"


def test_a_case_that_cannot_be_emulated_at_one_size_is_skipped_by_name():
    record = measured("matmul", up_to(3, NotEmulated("redux.sync")), ["batch"])
    assert (record.status, record.checks, failed(record)) == ("skipped", {}, False)
    assert record.causes[0].kind == Kind.NOT_EMULATED and "redux.sync" in record.reason


@pytest.mark.parametrize("error", [NotImplementedError, AssertionError])
def test_every_layout_may_be_declined_but_one(error):
    def kernel(a, b):
        if not (a.is_contiguous() and b.T.is_contiguous()):
            raise error
        return specimens.matmul(a, b)

    options = TINY | {"checks": "layout", "sweep": "quick"}
    result = samebits.assert_same_bits("matmul", kernel, **options).checks["layout"]
    assert result.declined > result.trials / 2


class Slow:
    """A kernel that takes `cost(a, b)` seconds, on a clock that only it moves."""

    def __init__(self, monkeypatch, cost, kernel=specimens.matmul):
        now = [0.0]
        self.monotonic = lambda: now[0]
        for module in (case, subject, sweep):
            monkeypatch.setattr(module, "time", self)

        def slowly(a, b):
            now[0] += cost(a, b)
            return kernel(a, b)

        self.kernel = slowly


def test_the_clock_does_not_decide_which_sizes_are_tried(monkeypatch):
    def sizes(kernel, work):
        record = samebits.check("matmul", kernel, sweep=WIDE | {"wide_work": work}, **TINY)
        assert record.checks["batch"].cut == 0
        return record.checks["batch"].sizes

    few = sizes(specimens.matmul, 0.002)
    assert {*range(8, 513, 8)} < {*few} < {*sizes(specimens.matmul, 1)}
    assert sizes(Slow(monkeypatch, lambda a, _: len(a) / 50).kernel, 0.002) == few


def test_the_safety_limit_is_no_pass(monkeypatch):
    slow = Slow(monkeypatch, lambda a, _: len(a))
    with pytest.raises(AssertionError, match="stopped by the safety limit"):
        samebits.assert_same_bits("matmul", slow.kernel, sweep=WIDE, **TINY)
    record = samebits.check("matmul", slow.kernel, sweep=WIDE, **TINY)
    assert record.checks["batch"].verdict == "skipped" and inconclusive(record)


def test_a_time_limit_that_the_caller_sets_cuts_the_wide_sweep_and_passes(monkeypatch):
    slow = Slow(monkeypatch, lambda a, _: len(a) / 50)
    options = TINY | {"sweep": WIDE | {"wide_seconds": 60}}
    result = samebits.assert_same_bits("matmul", slow.kernel, **options).checks["batch"]
    assert 60 < slow.monotonic() < 120
    assert (result.verdict, result.cut) == ("same", result.wide_lost)
    assert f"{result.cut} of {result.trials} trials cut for time" in result.reason


@pytest.mark.skipif(sys.platform != "linux", reason="only there is memory capped")
def test_a_greedy_kernel_fails_and_spares_the_machine(monkeypatch):
    def kernel(a, b):
        torch.empty(2**31 * (len(a) > 600), dtype=torch.uint8)
        return specimens.matmul(a, b)

    monkeypatch.setattr(sweep, "memory_limit", lambda _: 2**31)
    assert "allocate" in samebits.check("matmul", kernel, sweep=WIDE, **TINY).reason
    assert len(torch.empty(2**31, dtype=torch.uint8))  # the cap is lifted


def test_a_call_too_large_for_the_machine_is_cut_for_memory(monkeypatch):
    monkeypatch.setattr(sweep, "memory_limit", lambda _: 2**20)
    options = {"shape": f"{HEADS},context=200", "batch": (1, 2, 3, 512)}
    result = measured("attention", "cpu", ["batch"], **options).checks["batch"]
    assert (result.verdict, result.cut, result.cut_for_memory) == ("same", 2, 2)


def test_sizes_past_the_shape_and_past_64_requests_are_run():
    def cache(limit):
        kernel = engine_flaws.switching(
            "attention", lambda q, k, *_: q.shape[2] == 1 and k.shape[2] > limit
        )
        return measured("attention", kernel, ["cache"], lengths=(5, 300))

    assert cache(200).checks["cache"].verdict == "differs"
    assert cache(300).checks["cache"].cover.startswith("context ≤ 300 (")
    record = measured(
        "attention", "portable", ["batch"], batch=(1, 2, 70), shape=f"{HEADS},context=8"
    )
    assert record.checks["batch"].counted["B"] == (2, 3, 64, 70)


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ("quik", "Did you mean 'quick'"),
        ({"batchs": [1]}, "Did you mean 'batch'"),
        ({"batch": [0]}, "batch"),
        (3, "sweep is 'quick' or a dict"),
    ],
)
def test_a_bad_sweep(wanted, cause):
    with pytest.raises(ValueError, match=cause):
        samebits.check("matmul", specimens.matmul, sweep=wanted, **TINY)


@pytest.mark.parametrize(
    ("wanted", "sizes"),
    [("quick", (2, 3, 4, 8, 17, 64, 257)), ({"batch": range(5)[1:]}, (2, 3, 4))],
)
def test_a_chosen_sweep_is_all_that_runs(wanted, sizes):
    record = samebits.assert_same_bits("matmul", specimens.matmul, sweep=wanted, **TINY)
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

    def at_other_layers(a, b):
        return len(a) > 1 and len(b) == 32

    assert record(lambda *_: False).drift_note is None
    assert "No check differed, yet" in record(at_other_layers).drift_note
    assert "A drift of 0 does not clear it" in record(lambda a, _: len(a) == 3).drift_note
    assert_every_check(specimens.matmul, tmp_path)
    with pytest.raises(AssertionError, match="its logits drift"):
        assert_every_check(specimens.reordered_when("matmul", at_other_layers), tmp_path)


@pytest.mark.parametrize("op", ["matmul", "verify"])
def test_a_kernel_for_cpus_says_why_it_is_skipped_elsewhere(op):
    reason = find_kernel(op, "cpu", "bf16").unavailable(torch.device("cuda"))
    assert reason == "runs only on a CPU, not on cuda; measure it with --device cpu"


def test_drawing_and_judging_a_large_weight_show_signs_of_life(monkeypatch):
    beats = itertools.count()
    monkeypatch.setattr(pulse, "listeners", [lambda _: next(beats)])
    monkeypatch.setattr("samebits._bench.ops.matmul._BLOCK", 64)
    op = make_op("matmul", resolve_shape("matmul", "k=64,n=10"), "bf16", torch.device("cpu"))
    op.reference([0], "fp64")
    assert next(beats) >= 20
