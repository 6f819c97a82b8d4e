"""Each flaw that only an engine's inputs show is caught, named by its cause, and replayed."""

import shlex

import engine_inputs as flaws
import pytest
import torch
from msgspec.structs import replace

import samebits
import specimens
from samebits._bench.harness.replay import replay
from samebits._core.records.upgrade import upgraded
from samebits._core.suites.schedule import parse_schedule
from samebits._report.witness import replay_command
from small import HEADS, measured

SHAPES = {"attention": f"{HEADS},context=70", "matmul": "k=64,n=16", "rmsnorm": "width=128"}


def checked(op, kernel, check, wide=True, **sweep):
    """No budget is needed: these calls are made whatever it is."""
    return measured(op, kernel, [check], shape=SHAPES.get(op), wide=wide, wide_work=0, **sweep)


def replays(record, check):
    case, check, base, other, *flags = shlex.split(replay_command(record, check))[2:]
    inputs = "realistic" if "--realistic" in flags else "sensitive"
    again = replay(case, check, parse_schedule(base), parse_schedule(other), "cpu", inputs)
    return again.mismatch and again.mismatch.values


FLAWS = [
    ("attention", "page", "cascade", "requests share the pages of their first"),
    ("attention", "page", "cascade_from_8", "tokens (B = 8,"),
    ("attention", "page", "whole_prompt_shared", "share the pages of their first 65 tokens"),
    ("attention", "page", "loose_bound", "max_kv_len is a loose bound"),
    ("attention", "page", "very_loose_bound", "max_kv_len is a loose bound of 4"),
    ("attention", "neighbours", "idle_request", "a request beside it has no query"),
    ("attention", "neighbours", "idle_first", "a request beside it has no query"),
    ("attention", "neighbours", "empty_request", "has no query and no keys"),
    ("attention", "neighbours", "beside_a_tree", "are masked differently"),
    ("attention", "neighbours", "dense_idle", "has no query"),
    ("attention", "neighbours", "dense_left_padded", "are masked differently"),
    ("attention", "neighbours", "dense_nan", "are NaN"),
    ("attention", "batch", "tuned_requests", "B goes from 103 to 104"),
    ("attention", "chunk", "tuned_tokens", "40"),
    ("attention", "batch", "aligned_window", "window=32"),
    ("attention", "cache", "windowed_decode", "window=32"),
    ("attention", "cache", "dense_window", "window=32"),
    ("attention", "cache", "capped_decode", "context=70,softcap=5"),
    ("matmul", "neighbours", "matmul_nan", "are NaN"),
    ("matmul", "batch", "matmul_tuned", "M goes from 327 to 328"),
    ("rmsnorm", "neighbours", "rmsnorm_inf", "are infinite"),
    ("rmsnorm", "batch", "rmsnorm_tuned", "M goes from 95 to 96"),
    ("softmax", "neighbours", "softmax_masked", "are masked differently"),
    ("softmax", "neighbours", "softmax_over_allowed", "are masked differently"),
    pytest.param("rmsnorm", "batch", "rmsnorm_many", "65535 to 65536", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("op", "check", "name", "cause"), FLAWS)
def test_the_flaw_is_caught_named_and_replayed(op, check, name, cause):
    # The neighbours are all in the basic sweep, as are the smaller changes of pages.
    wide = check != "neighbours" and name not in ("cascade", "whole_prompt_shared", "loose_bound")
    sizes = (1, 9) if op == "softmax" else (1, 3)
    record = checked(op, getattr(flaws, name), check, wide, sizes=sizes, realistic="fewer")
    witness = record.checks[check].witness
    assert record.accurate and witness and cause in witness.text
    assert replays(record, check) == witness.values


@pytest.mark.parametrize("check", ["page", "neighbours", "cache"])
def test_the_clean_twin_passes(check):
    result = checked("attention", flaws.clean, check).checks[check]
    assert (result.verdict, result.declined, len(result.further)) == ("same", 0, 3)


def test_an_option_that_is_ignored_is_a_wrong_answer():
    record = checked("attention", flaws.ignores_softcap, "cache")
    assert record.accurate is False and "softcap=5" in record.accuracy.worst


def row_sum(x, flip):
    return specimens.total(x.float(), bool(flip)).to(x.dtype)


@pytest.mark.parametrize(
    ("check", "flips", "cause"),
    [
        ("neighbours", lambda x, mask: x.isnan().any(), "are NaN"),
        ("neighbours", lambda x, mask: x.isposinf().any(), "are infinite"),
        ("neighbours", lambda x, mask: not mask.all(), "are masked differently"),
        ("batch", lambda x, mask: len(x) == 160, "M goes from 159 to 160"),
    ],
)
def test_a_function_gets_them_too(check, flips, cause):
    x = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    sweep = {"batch": [2], "sizes": [3], "wide": True, "wide_work": 0, "wide_batch": 200}
    options = {"args": (x, x < 99), "batched": (0, 1), "checks": check, "sweep": sweep}
    samebits.assert_invariant(lambda x, mask: row_sum(x, False), **options)
    with pytest.raises(AssertionError, match=cause):
        samebits.assert_invariant(lambda x, mask: row_sum(x, flips(x, mask)), **options)


def test_a_default_run_gives_them_to_a_users_kernel_alone():
    def sizes(kernel):
        record = measured("matmul", kernel, ["batch"], wide="user", wide_work=0, wide_batch=16)
        return record.checks["batch"].sizes

    assert (sizes(specimens.matmul), sizes("cpu")) == ((2, 3, 8, 16), (2, 3, 8))


@pytest.mark.parametrize("suffix", ["", " ; touch PASTED"])
def test_an_old_witness_replays_and_its_stored_command_is_never_offered(suffix):
    record = measured("matmul", flaws.matmul_nan, ["neighbours"])
    result = record.checks["neighbours"]
    witness = replace(result.witness, case=None, row=None, command=result.witness.command + suffix)
    old = replace(record, checks={"neighbours": replace(result, witness=witness)})
    old = upgraded(replace(old, method=replace(old.method, bits=2)))
    assert replay_command(old, "neighbours") == result.witness.command
    assert replays(old, "neighbours") == witness.values
