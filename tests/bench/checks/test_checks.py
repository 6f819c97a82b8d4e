"""Every check catches its flaw in bf16, and passes the same kernel without the flaw."""

import itertools

import pytest
import torch

import specimens
from samebits._core.suites.ops import DECODER_OPS, OPS
from small import measured, verdicts
from specimens import CLEAN, from_size, reordered_when, with_flaw


def queries(low, high):
    return lambda q, *_: low <= q.shape[2] <= high


def flaws():
    for op in CLEAN:
        yield op, "rerun", "every seventh call", reordered_when(op, specimens.every_seventh_call())
        yield op, "process", "by process", getattr(specimens, f"{op}_by_process")
        yield (
            op,
            "threads",
            "by threads",
            reordered_when(op, lambda *_: torch.get_num_threads() > 1),
        )
        yield op, "layout", "by stride", reordered_when(op, lambda x, *_: x.stride(-1) > 1)
        yield op, "layout", "by address", reordered_when(op, lambda x, *_: x.data_ptr() % 16)
        yield op, "batch", "from 3", reordered_when(op, from_size(3))
        yield op, "position", "last row", specimens.reordered_last_row(op)
        zeros = reordered_when(op, lambda x, *_: (x.flatten(1) == 0).all(1).any())
        yield op, "neighbours", "beside zeros", zeros
    yield "matmul", "layout", "by weight", reordered_when("matmul", lambda _, b: b.is_contiguous())
    for op in ("softmax", "log_softmax"):
        yield op, "padding", "by width", reordered_when(op, lambda x: x.shape[1] > 512)
    for where in ("scores", "weights", "values"):
        for check, span in (("cache", (1, 1)), ("chunk", (20, 999)), ("chain", (2, 8))):
            yield (
                "attention",
                check,
                where,
                reordered_when("attention", queries(*span), where=where),
            )
    ragged = reordered_when("attention", lambda q, k, v, mask: mask[:, 0, -1].sum(-1).diff().any())
    yield "attention", "neighbours", "by length", ragged
    yield "attention", "padding", "physical order", with_flaw("physical order")
    yield "attention", "tree", "physical order", with_flaw("physical order")
    yield "attention", "stale", "finite mask", with_flaw("finite mask")
    yield "attention", "stale", "max before mask", with_flaw("max before mask")
    yield "attention", "poison", "unmasked values", with_flaw("unmasked values")
    yield "attention", "page", "memory order", specimens.paged_attention_in_memory_order
    yield from (("verify", *flaw) for flaw in decoder_flaws())


def decoder_flaws():
    yield "rerun", "matmul", {"matmul": reordered_when("matmul", specimens.every_seventh_call())}
    yield "process", "attention", {"attention": specimens.attention_by_process}
    threaded = reordered_when("rmsnorm", lambda *_: torch.get_num_threads() > 1)
    yield "threads", "rmsnorm", {"rmsnorm": threaded}
    for op in ("matmul", "rmsnorm", "attention"):
        yield "batch", op, {op: reordered_when(op, from_size(3))}
        yield "position", op, {op: specimens.reordered_last_row(op)}
    for check in ("cache", "chain", "tree"):
        yield check, "matmul", {"matmul": reordered_when("matmul", from_size(2))}
        yield check, "attention", {"attention": reordered_when("attention", queries(1, 1))}
    yield "neighbours", "matmul", {"matmul": reordered_when("matmul", from_size(17))}
    yield "chunk", "attention", {"attention": reordered_when("attention", queries(20, 999))}
    yield "tree", "physical order", {"attention": with_flaw("physical order")}
    yield "rollback", "max before mask", {"attention": with_flaw("max before mask")}


FLAWS = list(flaws())


@pytest.mark.parametrize(
    ("op", "check", "kernel"),
    [
        pytest.param(op, check, kernel, id=f"{op}-{check}-{name}")
        for op, check, name, kernel in FLAWS
    ],
)
def test_a_flaw_is_caught(op, check, kernel):
    record = measured(op, kernel, [check])
    assert verdicts(record) == {check: "differs"}
    result = record.checks[check]
    assert 0 < result.differing <= result.compared
    assert result.witness.values[0] != result.witness.values[1]


def test_every_check_of_every_op_has_a_flaw():
    # `graph` needs a GPU; its flaw is in test_harness_gpu.py. test_tp_matmul.py has `ranks`.
    wanted = {(op, check) for op in DECODER_OPS for check in OPS[op].checks if check != "graph"}
    assert {(op, check) for op, check, *_ in FLAWS} == wanted


@pytest.mark.parametrize(
    ("op", "kernel", "skipped"),
    [
        *((op, CLEAN[op], ["page"] * (op == "attention")) for op in CLEAN),
        ("attention", specimens.paged_attention, []),
        ("verify", CLEAN, []),
    ],
)
def test_a_clean_kernel_passes(op, kernel, skipped):
    record = measured(op, kernel)
    assert {name for name, verdict in verdicts(record).items() if verdict != "same"} == {
        "graph",
        *skipped,
    }
    assert all(record.checks[name].compared for name in record.checks.keys() - {"graph", *skipped})
    assert record.accurate


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("op", DECODER_OPS)
def test_portable_keeps_its_claims(op, dtype):
    record = measured(op, "portable", dtype=dtype, realistic="fewer", reruns=1)
    assert set(record.claims) == set(record.checks)
    assert {name for name, verdict in verdicts(record).items() if verdict != "same"} == {"graph"}
    assert record.accurate


@pytest.mark.parametrize("op", ["matmul", "softmax", "rmsnorm"])
@pytest.mark.parametrize("threshold", [4, 37, 200])
def test_the_witness_is_the_size_where_the_kernel_switches(op, threshold):
    kernel = reordered_when(op, from_size(threshold))
    witness = measured(op, kernel, ["batch"], batch=(1, 2, 8, 257)).checks["batch"].witness
    assert witness.text.endswith(f"changes when M goes from {threshold - 1} to {threshold}")
    assert witness.inputs == "sensitive"


def test_the_witness_of_a_race_does_not_blame_the_batch():
    calls = itertools.count()
    kernel = reordered_when("matmul", lambda a, _: len(a) == 8 and next(calls) % 2 == 0)
    witness = measured("matmul", kernel, ["batch"]).checks["batch"].witness
    assert witness.text.endswith("changes between identical calls (M = 8)")


def test_a_flaw_differs_only_in_the_checks_that_it_touches():
    by_check = verdicts(measured("attention", with_flaw("unmasked values")))
    assert [name for name, verdict in by_check.items() if verdict == "differs"] == ["poison"]


def test_signed_zeros_differ():
    def kernel(x):
        out = specimens.softmax(x)
        return out.where(out > 1e-9, 0.0 if len(x) == 1 else -0.0)

    result = measured("softmax", kernel, ["batch"]).checks["batch"]
    assert (result.verdict, result.max_abs) == ("differs", 0)


def test_a_reused_output_buffer_hides_nothing():
    buffer = torch.empty(64, 16, dtype=torch.bfloat16)
    flawed = reordered_when("matmul", specimens.every_seventh_call())
    record = measured("matmul", lambda a, b: buffer[: len(a)].copy_(flawed(a, b)), ["rerun"])
    assert verdicts(record) == {"rerun": "differs"}
