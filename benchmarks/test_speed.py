"""Each workload of each case, timed by pytest-benchmark, with the kernel's claims asserted."""

import pytest
import torch

from samebits._bench.harness.case import make_subject
from samebits._bench.harness.timing import timed_call
from samebits._core.records.record import broken_claims, inconclusive, shape_of, unproven
from samebits._core.suites.ops import OPS
from samebits._report.export import differing_share
from samebits._report.record import accuracy_problem
from samebits._report.witness import witness_lines


@torch.no_grad()
def test_case(benchmark, measured, device, case_id, label):
    case, kernel, record = measured(case_id)
    if record.status == "skipped":
        pytest.skip(record.reason)
    if record.status == "error":
        pytest.fail(f"{case_id}: {record.reason}", pytrace=False)

    benchmark.group = f"{case.op} {case.dtype} {shape_of(record)}: {label}"
    benchmark.extra_info.update(
        verdicts={name: result.verdict for name, result in record.checks.items()},
        differing_share=differing_share(record),
        max_logit_drift=record.max_logit_drift,
        accurate=record.accurate,
        fp64_error=record.error,
        output_digest=record.output_digest,
    )
    # pytest-benchmark never compares extra_info, so what must hold is asserted here.
    problems = [accuracy_problem(record)] if record.accurate is False else []
    for name in broken_claims(record):
        problems += witness_lines(record, name)
    if inconclusive(record):
        problems += [
            f"{name} was not shown: {record.checks[name].reason}" for name in unproven(record)
        ] or [record.reason]
    if problems:
        pytest.fail("\n  ".join([case_id, *problems]), pytrace=False)

    subject = make_subject(case, kernel, device)
    op = subject.op
    if OPS[op.name].on_ranks:
        pytest.skip(f"{op.name} runs on its ranks, which only `samebits run` times")
    workload = next(w for w in op.workloads(case.sweep, kernel.serving) if w.label == label)
    try:
        call = timed_call(op, subject.bare_caller, workload)
    except NotImplementedError as refusal:
        pytest.skip(f"the kernel declines this workload: {refusal}")

    def synchronised():
        call()
        torch.cuda.synchronize()

    with kernel.configured():
        if device.type == "cuda":
            synchronised()  # so that the first round does not wait for earlier work
        benchmark(synchronised if device.type == "cuda" else call)
