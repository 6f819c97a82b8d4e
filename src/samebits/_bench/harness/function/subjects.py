"""From a case of the op `function` to something that the checks can run, and its limits."""

from dataclasses import replace

import torch
from msgspec import structs

from samebits._bench.adapters.example import builder_options, built
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._bench.ops.base import TORCH_DTYPES
from samebits._bench.ops.function import FunctionOp
from samebits._core.declare import declaration_of
from samebits._core.errors import Unsupported
from samebits._core.records.record import CheckResult
from samebits._core.suites.case import Case
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.ops import FUNCTION, checks_of
from samebits._core.text import listing


def make_subject(
    case: Case, kernel: Kernel, device: torch.device, child: Child | None = None
) -> Subject:
    """For a case of any op. This calls no kernel, though it may build a function's example."""
    if case.op != FUNCTION:
        return Subject(make_op(case.op, case.shape, case.dtype, device), kernel, child)
    kernel = kernel if kernel.example else _with_example(kernel, case, device)
    assert kernel.function and kernel.example
    op = FunctionOp(kernel.function, kernel.example, case.shape, case.dtype, device)
    return Subject(op, kernel, child)


def _with_example(builder: Kernel, case: Case, device: torch.device) -> Kernel:
    assert builder.function is not None
    offered = {"dtype": TORCH_DTYPES[case.dtype], "device": device}
    taken = builder_options(builder.function, builder.name, case.shape.sizes)
    options = {name: offered[name] for name in taken} | case.shape.sizes
    function, example = built(builder.function, options, device)
    if "dtype" not in taken and example.dtype in FLOATS and example.dtype != case.dtype:
        raise Unsupported(f"its example is in {example.dtype}, and its builder takes no dtype")
    if example.device.type != device.type:
        raise Unsupported(f"its example is on {example.device.type}, not on {device.type}")
    declared = declaration_of(function)
    claims = [name for name in checks_of(FUNCTION) if name in builder.claims + declared.claims]
    precision = builder.precision or declared.precision
    return replace(
        builder, function=function, example=example, claims=tuple(claims), precision=precision
    )


def limited(
    op: FunctionOp, checks: dict[str, CheckResult], unjudged: list[str]
) -> tuple[dict[str, CheckResult], list[str]]:
    """The verdicts with what they leave out, and sentences for the record."""
    found, example, not_widened, notes = op.found, op.example, op.not_widened, []
    outputs = {part.name: found.on_example[:, part.columns] for part in found.results.parts}
    broken = [name for name, x in outputs.items() if x.numel() and not x.isfinite().any()]
    for name, result in checks.items():
        if result.verdict == "same" and broken:  # the other outputs must not vouch for it
            reason = f"no value of {listing(broken)} is finite on the example"
            result = structs.replace(result, verdict="skipped", reason=reason, cover=None)
        if result.cover and not_widened:
            result = structs.replace(result, cover=f"{result.cover}, in {op.dtype_name} only")
        checks = checks | {name: result}
    if not_widened:
        notes.append(
            f"tried in {op.dtype_name} only, whose rounding can hide a change of order "
            f"({not_widened})"
        )
    if found.smallest > 1:
        notes.append(f"it takes no batch below {found.smallest}, so batches are set against that")
    if not found.varies:
        notes.append("only the example's own rows were tried")
    if pools := [f"argument {n}" for n in example.mutates if n not in example.batched]:
        notes.append(f"what it writes to {listing(pools)}, which is not batched, was not compared")
    if found.all_zero:
        notes.append("its outputs are all zero, which hides any order")
    if unjudged:
        notes.append(f"the reference does not give {listing(unjudged)}, so that was not judged")
    return checks, notes
