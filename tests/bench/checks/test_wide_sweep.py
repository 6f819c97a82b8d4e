"""At its default sizes and in bf16, `check` catches the flaws that engines ship."""

import shlex
from functools import partial

import pytest
import torch

import engine_flaws as flaws
import samebits
from engine_flaws import CLEAN, in_band, retiled, switching
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness.replay import replay
from samebits._bench.harness.steps import wide_steps
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._bench.ops.base import Target
from samebits._bench.ops.series import Tier
from samebits._core.suites.defaults import shape_and_sweep
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import parse_schedule
from samebits._core.suites.shapes import resolve_shape

# Narrow, to be quick. None names a context, so that the sweep goes as far as it does by default.
NARROW = {
    "matmul": "k=64,n=16",
    "rmsnorm": "width=576",
    "softmax": "width=300",
    "log_softmax": "width=300",
    "attention": "heads=1,head_dim=32",
}
# The wide sweep must find these flaws, so the basic one is cut to almost nothing.
LEAN = {"batch": [1, 2], "sizes": [1, 2], "lengths": [33], "realistic": "fewer", "reruns": 1}
LEAN |= {"wide": True, "timed_seconds": 0, "drift_context": 16}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("op", NARROW)
def test_the_default_sweep_has_every_wide_trial_that_these_tests_rely_on(op):
    def trials(keys, check):
        shape, sweep = shape_and_sweep(op, NARROW[op], keys, timed=False)
        inputs = make_op(op, resolve_shape(op, shape), "bf16", torch.device("cpu"))
        subject = Subject(inputs, find_kernel(op, "cpu", "bf16"))
        steps = wide_steps(check, {Target(inputs, subject.kernel, sweep): subject}, sweep)
        return {step.trial for step in steps if step.series.tier > Tier.LARGE}

    for check in {*checks_of(op)} - {"process", "threads", "graph", "layout"}:
        assert trials(LEAN, check) == trials(None, check)
    assert len(trials(None, "batch")) > 200


def checked(op, kernel, check, *, narrow=True):
    shape = NARROW[op] if narrow else None
    record = samebits.check(op, kernel, shape=shape, device="cpu", checks=[check], sweep=LEAN)
    assert (record.status, record.accurate) == ("ok", True), record
    return record.checks[check]


def witness(op, kernel, check, **options):
    result = checked(op, kernel, check, **options)
    assert result.verdict == "differs"
    return result.witness.text


@pytest.mark.parametrize("op", ["matmul", *map(slow, ("rmsnorm", "softmax", "log_softmax"))])
def test_a_clean_kernel_meets_every_band_of_8_and_passes(op):
    result = checked(op, CLEAN[op], "batch")
    sizes = set(result.counted["M"])
    assert (result.verdict, result.declined, result.cut) == ("same", 0, 0)
    assert all(sizes & set(range(low, low + 8)) for low in range(1, 1025))
    assert result.cover == f"M ≤ {65536 if op == 'matmul' else 8193:,} ({len(sizes)} sizes)"


@pytest.mark.parametrize(
    ("op", "low", "high"),
    [
        ("matmul", 97, 111),
        ("matmul", 1010, 1017),
        ("matmul", 601, 10**9),
        ("matmul", 8193, 10**9),
        ("rmsnorm", 300, 307),
        slow("rmsnorm", 4097, 10**9),
        slow("softmax", 700, 707),
        slow("log_softmax", 2049, 10**9),
    ],
)
def test_a_band_or_a_threshold_of_rows(op, low, high):
    text = witness(op, in_band(op, low, high), "batch")
    assert text.endswith(f"changes when M goes from {low - 1} to {low}")


@pytest.mark.parametrize(
    ("op", "sizes"), [("matmul", range(200, 208)), slow("rmsnorm", range(601, 10**9))]
)
def test_only_the_last_row_of_a_call(op, sizes):
    """A tie shows order in only some rows, so one row of a norm needs more sizes than a band's."""

    def kernel(x, *rest):
        out = CLEAN[op](x, *rest)
        if len(x) in sizes:
            out[-1:] = CLEAN[op](x[-1:], *rest, True)
        return out

    assert "M goes from" in witness(op, kernel, "batch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "condition", "where"),
    [
        ("matmul", lambda a, b: len(b) > 8192 and len(a) <= 4, "k=14336"),
        ("matmul", lambda a, b: len(b) > 32768 and len(a) <= 16, "k=53248"),
        ("matmul", lambda a, b: b.shape[1] > 128000 and len(a) > 8, "n=151936"),
        ("rmsnorm", lambda x, *_: x.shape[1] > 8192 and len(x) < 32, "width=16384"),
        ("softmax", lambda x: x.shape[1] > 32768 and len(x) < 8, "width=50257"),
        ("log_softmax", lambda x: x.shape[1] > 131072 and len(x) < 4, "width=262144"),
    ],
)
def test_a_long_k_or_a_real_vocabulary(op, condition, where):
    assert where in witness(op, switching(op, condition), "batch", narrow=False)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("matmul", lambda rows: flaws.autotuned("matmul", lambda a: len(a) >= rows)),
        slow("rmsnorm", lambda rows: flaws.autotuned("rmsnorm", lambda x: len(x) >= rows)),
        ("matmul", flaws.GrowingWorkspace),
        slow("attention", lambda rows: flaws.autotuned("attention", lambda q: q.shape[2] >= rows)),
    ],
)
def test_a_choice_that_history_makes(op, make):
    assert "first call has" in witness(op, make(1000), "rerun")
    assert checked(op, make(10**9), "rerun").verdict == "same"


@pytest.mark.slow
def test_a_choice_that_only_a_fresh_process_makes_again():
    result = checked("matmul", flaws.matmul_tuned_once, "process")
    assert result.witness.text.endswith("when the kernel's first call in a process has 1025 rows")
    case, check, *schedules = shlex.split(result.witness.command)[2:6]
    assert replay(case, check, *map(parse_schedule, schedules), "cpu", "sensitive").mismatch


def decode_past(context):
    return switching("attention", lambda q, k, *_: q.shape[2] == 1 and k.shape[2] > context)


def drafts(count):
    return retiled(lambda q, *_: q.shape[2] == count + 1)


P_IN_BF16 = {"p_dtype": torch.bfloat16}
ATTENTION = [
    slow("cache", decode_past(2048), id="split-KV past 2k"),
    slow("cache", decode_past(8192), id="split-KV past 8k"),
    slow("cache", retiled(lambda q, k, *_: k.shape[2] > 4096), id="tiles by context"),
    slow("cache", retiled(lambda q, *_: 400 <= q.shape[2] < 408), id="a band of prompts"),
    slow("chunk", retiled(lambda q, *_: q.shape[2] > 2048), id="a long chunk"),
    slow("batch", in_band("attention", 256, 10**9), id="256 requests"),
    slow("batch", in_band("attention", 97, 104), id="a band of requests"),
    slow(
        "batch",
        switching("attention", lambda q, k, *_: len(q) < 8 and k.shape[2] > 4096),
        id="split-KV for few long requests",
    ),
    slow("neighbours", retiled(lambda q, k, *_: k.shape[2] > 4096), id="tiles by the longest"),
    *(slow("page", flaws.retiled_at_page_size(n), id=f"pages of {n}") for n in (2, 64, 128)),
    pytest.param("chain", drafts(6), id="6 drafts"),
    *(slow("chain", drafts(count), id=f"{count} drafts") for count in (1, 5, 8)),
]


@pytest.mark.parametrize(("check", "kernel"), ATTENTION)
def test_where_attention_switches(check, kernel, monkeypatch):
    # Bisecting for the smallest witness would take a dozen more long prefills.
    monkeypatch.setattr("samebits._bench.harness.sweep.shrink", lambda _, step, mismatch: mismatch)
    assert witness("attention", kernel, check)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "what", "sizes"),
    [
        ("cache", "context", {8193}),
        ("chunk", "context", {8193}),
        ("batch", "B", {256, 257}),
        ("neighbours", "context", {8193}),
        ("chain", "drafts", set(range(1, 9))),
        ("page", "page size", {1, 2, 4, 8, 32, 64, 128, 256}),
    ],
)
def test_clean_attention_passes_there(check, what, sizes):
    kernel = flaws.retiled_at_page_size(None) if check == "page" else flaws.flash
    result = checked("attention", kernel, check)
    assert (result.verdict, result.cut) == ("same", 0)
    # The paged specimen declines windows and soft caps, and nothing else.
    assert "neither windows" in result.reason if check == "page" else not result.declined
    assert sizes <= set(result.counted[what])


@pytest.mark.parametrize(
    ("flawed", "clean"),
    [
        pytest.param(flaws.fp8_cache(96), flaws.fp8_cache(192), id="fp8 tiles"),
        pytest.param(
            flaws.only_decode(slack=8), partial(flaws.flash, slack=8), id="lazy rescaling"
        ),
        pytest.param(
            partial(flaws.only_decode(other_sum=True), **P_IN_BF16),
            partial(flaws.flash, **P_IN_BF16),
            id="the softmax's sum, with P in bf16",
        ),
    ],
)
def test_even_quick_sees_what_the_running_max_and_sum_change(flawed, clean):
    options = {"shape": "heads=3,head_dim=64,context=129", "device": "cpu", "sweep": "quick"}
    with pytest.raises(AssertionError, match="cache differs") as failure:
        samebits.assert_same_bits("attention", flawed, checks=["cache"], **options)
    assert "wrong answer" not in str(failure.value)
    assert "--realistic" not in str(failure.value)
    assert samebits.assert_same_bits("attention", clean, checks=["cache"], **options).accurate
