"""Comparing the two schedules of a witness again."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.checks import why_skipped
from samebits._bench.checks.series import Trial
from samebits._bench.harness.case import why_refused
from samebits._bench.harness.checking import signature
from samebits._bench.harness.child import Child
from samebits._bench.harness.function.subjects import make_subject
from samebits._bench.harness.function.widening import WIDENED, widened
from samebits._bench.harness.subject import Subject, shared_rows
from samebits._bench.harness.witness import Mismatch, locate
from samebits._bench.ops.base import Op
from samebits._core.bits import Difference
from samebits._core.errors import Unsupported, UsageError, describe, known
from samebits._core.records.environment import memory_limit, pick_device
from samebits._core.suites.case import Case, Sweep, split_case
from samebits._core.suites.dtypes import dtype_name
from samebits._core.suites.ops import FUNCTION, OPS, checks_of
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import resolve_shape

_RACE_TRIES = 256  # a race need not show at once
_MAX_TREE = 256
_MAX_CONTEXT = 2**20 + _MAX_TREE


@dataclass(frozen=True)
class Replayed:
    difference: Difference
    mismatch: Mismatch | None
    tries: int
    claimed: bool


def replay(
    text: str, check: str, base: Schedule, other: Schedule, wanted: str | None, inputs: Inputs
) -> Replayed:
    parts = split_case(text)
    if parts is None:
        raise UsageError(f"a case is op/kernel/dtype/shape, not {text!r}")
    op, dtype = known("op", parts["op"], OPS), dtype_name(parts["dtype"].removesuffix(WIDENED))
    known(f"{op} check", check, checks_of(op))
    kernel, device = find_kernel(op, parts["kernel"], dtype), pick_device(wanted)
    case = Case(
        op, parts["kernel"], dtype, resolve_shape(op, parts["shape"]), (check,), _sweep(base, other)
    )
    with Child() as child, torch.no_grad():
        try:
            subject = _subject(case, kernel, device, child, parts["dtype"].endswith(WIDENED))
            kernel, made = subject.kernel, subject.op
            reason = why_skipped(check, kernel, device) or _why_impossible(made, base, other)
        except NotImplementedError as refusal:
            reason = describe(refusal)
        if reason:
            raise UsageError(f"cannot replay {check} for {text}: {reason}")
        if other.first_batch:  # the base side must begin as it did when it was measured
            with suppress(NotImplementedError):
                subject.outputs(inputs, signature(made)[0])
        try:
            first = subject.outputs(inputs, base)
            for tries in range(1, (_RACE_TRIES if base == other else 1) + 1):  # noqa: B007
                keys, a, b = shared_rows(first, subject.outputs(inputs, other))
                if not keys:
                    raise UsageError("the two schedules share no row, so nothing can be compared")
                if (found := made.difference(a, b)).differing:
                    break
        except NotImplementedError as refusal:
            raise UsageError(f"the kernel declines this schedule: {describe(refusal)}") from None
    mismatch = locate(made, Trial("", base, other), inputs, keys, a, b) if found.differing else None
    return Replayed(found, mismatch, tries, check in kernel.claims)


def _subject(case: Case, kernel: Kernel, device: torch.device, child: Child, wide: bool) -> Subject:
    if reason := why_refused(case, kernel, device):
        raise Unsupported(reason)
    subject = make_subject(case, kernel, device, child)
    if not wide:
        return subject
    if case.op == FUNCTION and (found := widened(subject)):
        return found
    raise Unsupported("it has no 16-bit arguments to widen")


def _sweep(*schedules: Schedule) -> Sweep:
    """One as large as these schedules, by which to estimate their memory."""
    rows = (max(each.distinct or max(each.count, each.batch) for each in schedules),)
    return Sweep(batch=rows, sizes=rows, trees=(1,), timed_batch=(1,), timed_prefill=(1,))


def _why_impossible(op: Op, base: Schedule, other: Schedule) -> str | None:
    for schedule in (base, other):
        if schedule.graph and op.device.type != "cuda":
            return "a CUDA graph needs a GPU"
        if schedule.tree and schedule.tokens > _MAX_TREE:
            return f"a tree has at most {_MAX_TREE} nodes"
        calls = [schedule, *([schedule.first_call] if schedule.first_batch else [])]
        if (needed := max(op.demands(each)[1] for each in calls)) > memory_limit(op.device):
            return f"the schedule needs an estimated {needed / 2**30:,.1f} GiB of memory"
        if op.extents(schedule).get("context", 0) > _MAX_CONTEXT:
            return f"a context has at most {_MAX_CONTEXT:,} tokens"
    return None
