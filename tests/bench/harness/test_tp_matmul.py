"""The op `tp_matmul`, the check `ranks`, and our kernels for it. All ranks here use gloo."""

from pathlib import Path

import psutil
import pytest
import rank_kernels as k
import torch

from samebits._bench.adapters.registry import find_kernel, kernel_names
from samebits._bench.harness.case import Run, measure
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._core import ranks
from samebits._core.bits import same_bits
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import Schedule
from samebits._core.suites.shapes import resolve_shape
from samebits._core.suites.suite import Selection, list_cases, load_suite, with_ops
from samebits._report.cover import record_cover
from samebits._report.record import worded
from samebits_kernels import _tensor_parallel, cpu

OP, CPU = "tp_matmul", torch.device("cpu")
SMALL = Sweep(batch=(1, 3), sizes=(8,), reruns=1, timed_seconds=0, realistic="fewer")


@pytest.fixture(scope="module")
def child():
    with Child() as shared:
        yield shared


def measured(child, kernel, checks=None, dtype="fp32", shape="k=32,n=8", **sweep):
    adapter = find_kernel(OP, kernel, dtype)
    checks = tuple(checks or checks_of(OP))
    case = Case(OP, adapter.name, dtype, resolve_shape(OP, shape), checks, SMALL.but(**sweep))
    return worded(measure(case, adapter, Run(CPU, child)))


@pytest.mark.slow
def test_ours_keeps_its_claims_and_is_timed_against_torch(child):
    timed = {"timed_seconds": 1e-3, "timed_batch": (1,), "timed_prefill": (8,)}
    record = measured(child, "cpu", dtype="bf16", **timed)
    assert {name: result.verdict for name, result in record.checks.items()} == dict.fromkeys(
        record.claims, "same"
    )
    assert record.accurate and record.checks["ranks"].sizes == (2, 4, 8)
    assert record_cover(record).startswith("ranks ≤ 8")
    assert record.timings[0].label.endswith(" ranks")
    assert all(timing.disturbed == (timing.vs_torch is None) for timing in record.timings)


# 8 divides neither 20 nor 6, and the large results take two exchanges, the last with padding.
@pytest.mark.parametrize(
    ("dtype", "depth", "width", "rows"),
    [
        ("bf16", 200, 40, 3),
        ("bf16", 20, 9, 2),
        ("bf16", 6, 9, 2),
        ("bf16", 72, 2051, 129),
        pytest.param("fp32", 72, 2051, 129, marks=pytest.mark.slow),  # it compiles again
    ],
)
def test_ours_has_the_bits_of_the_cpu_matmul(child, dtype, depth, width, rows):
    op = make_op(OP, resolve_shape(OP, {"k": depth, "n": width}), dtype, CPU)
    subject = Subject(op, find_kernel(OP, "cpu", dtype), child)
    for inputs in ("sensitive", "realistic"):
        whole = cpu.matmul(op.rows(inputs, rows)[:rows], *op.weights(inputs))
        for count in op.rank_counts:
            schedule = Schedule(count=rows, batch=rows, ranks=count, rank=count - 1)
            assert same_bits(subject.outputs(inputs, schedule).values, whole), count


@pytest.mark.parametrize("count", [3, 6, 16])
def test_ours_refuses_what_its_tree_cannot_share(count, monkeypatch):
    monkeypatch.setattr(_tensor_parallel.dist, "get_world_size", lambda group: count)
    with pytest.raises(ValueError, match=f"1, 2, 4 or 8 ranks, not {count}"):
        cpu.tp_matmul(torch.ones(1, 8), torch.ones(8, 1))


@pytest.mark.parametrize(
    ("kernel", "check", "words"),
    [
        ("torch", "ranks", "from 1 rank to 2 (M = 8)"),
        (k.in_the_default_group, "ranks", "from 1 rank to"),
        (k.at_8_ranks, "ranks", "from 1 rank to 8 (M = 8)"),
        (k.on_rank_5, "ranks", "from 1 rank to 8 (M = 8, on rank 5)"),
        (k.from_3_rows, "batch", "when M goes from 2 to 3"),
        (k.in_the_last_row, "position", "rotated"),
        (k.beside_zeros, "neighbours", "are zero"),
        (k.alternating, "rerun", "between identical calls"),
    ],
)
def test_a_flaw_is_caught(child, kernel, check, words):
    record = measured(child, kernel, [check], dtype="bf16" if kernel == "torch" else "fp32")
    witness = record.checks[check].witness
    assert record.accurate and words in witness.text
    assert f"ranks={witness.other['ranks']}" in witness.command


def test_a_result_may_be_larger_than_a_store_takes_at_once(child):
    op = make_op(OP, resolve_shape(OP, "k=2,n=4096"), "fp32", CPU)
    subject = Subject(op, find_kernel(OP, "torch", "fp32"), child)
    values = subject.outputs("realistic", Schedule(count=600, batch=600)).values
    torch.testing.assert_close(values.double(), op.reference(range(600), "fp64"), atol=1e-4, rtol=0)


def test_every_ranks_answer_is_judged(child):
    record = measured(child, k.only_rank_0_gets_the_sum, ["rerun"])
    assert record.accurate is False and "rank=" in record.accuracy.worst


def test_a_function_with_no_name_is_copied_to_the_ranks(child):
    record = measured(child, lambda a, b, group: k.declines_8_ranks(a, b, group), ["ranks"])
    result = record.checks["ranks"]
    assert (result.verdict, result.sizes) == ("same", (2, 4))
    assert result.declined and "too many" in result.reason


@pytest.mark.parametrize(
    ("depth", "verdict", "reason"),
    [(12, "same", "8 ranks were"), (9, "skipped", "2, 4 and 8 ranks were")],
)
def test_sizes_that_do_not_divide_k_are_skipped(child, depth, verdict, reason):
    result = measured(child, k.gathered, ["ranks"], shape=f"k={depth},n=8").checks["ranks"]
    assert result.verdict == verdict
    assert result.reason == f"{reason} not tried: they do not divide K = {depth}"


@pytest.mark.parametrize(("gpus", "counts"), [(1, [1]), (3, [1, 2]), (16, [1, 2, 4, 8])])
def test_sizes_beyond_the_gpus_are_skipped(monkeypatch, gpus, counts):
    monkeypatch.setattr(ranks.torch.cuda, "device_count", lambda: gpus)
    op = make_op(OP, resolve_shape(OP, "k=32,n=8"), "bf16", torch.device("cuda"))
    assert op.rank_counts == counts
    limits = [cause.detail.rpartition("this machine has ")[2] for cause in op.caveats("ranks")]
    assert limits == [str(gpus)] * (gpus < 8)


def test_one_ranks_error_is_told_and_spoils_no_other_case(child):
    record = measured(child, k.raises)
    assert record.reason.startswith("on rank 1, the kernel raised RuntimeError: no such tile")
    assert Path(k.__file__).name in record.traceback
    assert child.team._requests  # the other ranks failed at once, so none had to be stopped
    assert "on rank 1, the kernel altered" in measured(child, k.alters_its_shard).reason
    assert measured(child, k.gathered, ["rerun"]).checks["rerun"].verdict == "same"


@pytest.mark.slow
def test_a_rank_that_dies_in_the_wide_sweep_is_no_refusal():
    before = set(psutil.Process().children(recursive=True))
    with Child() as child:
        record = measured(child, k.dies_when_wide, ["batch"], wide=True, wide_batch=33)
        assert (record.status, record.causes[0].stage) == ("error", "a call on rank 1")
        assert (record.causes[0].kind, record.causes[0].amount) == ("exited", 0)
        assert set(psutil.Process().children(recursive=True)) <= before


def test_naming_the_op_adds_it_to_the_default_suite():
    cases = list_cases(with_ops(load_suite("quick"), [OP]), Selection([OP]), False, kernel_names)
    assert {(case.op, case.kernel) for case in cases} == {(OP, "torch"), (OP, "cpu")}
