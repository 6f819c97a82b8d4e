"""Comparing the two schedules of a witness again."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from samebits._bench.adapters.registry import find_kernel
from samebits._bench.checks import why_skipped
from samebits._bench.harness.case import make_subject
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.witness import locate, witness_of
from samebits._bench.ops.base import Op
from samebits._bench.ops.outputs import shared_rows
from samebits._bench.ops.series import Trial
from samebits._core.bits import Difference
from samebits._core.errors import Unsupported, UsageError, describe, known
from samebits._core.records.environment import memory_limit, pick_device
from samebits._core.records.record import WIDENED, Witness
from samebits._core.suites.case import Case, Sweep, split_case
from samebits._core.suites.dtypes import dtype_name
from samebits._core.suites.ops import OPS, checks_of
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import resolve_shape

# A race may take several tries to show, and many more between identical calls.
_TRIES, _RERUN_TRIES = 8, 256
_MAX_TREE = 256
_MAX_CONTEXT = 2**20 + _MAX_TREE


@dataclass(frozen=True)
class Replayed:
    difference: Difference
    mismatch: Witness | None
    tries: int
    claimed: bool


def replay(
    text: str, check: str, base: Schedule, other: Schedule, device: str | None, inputs: Inputs
) -> Replayed:
    with Child() as child, torch.no_grad():
        try:
            subject = _subject(text, check, _sweep(base, other), device, child)
            op, kernel = subject.op, subject.kernel
            reason = why_skipped(check, kernel, op.device) or _why_impossible(op, base, other)
        except NotImplementedError as refusal:
            reason = describe(refusal)
        if reason:
            raise UsageError(f"cannot replay {check} for {text}: {reason}")
        if other.first_batch:  # the base side must begin as it did when it was measured
            with suppress(NotImplementedError):
                subject.outputs(inputs, op.signature()[0])
        most = _RERUN_TRIES if base == other else 1 if other.process else _TRIES
        try:
            first = subject.outputs(inputs, base)
            for tries in range(1, most + 1):  # noqa: B007
                keys, a, b = shared_rows(first, subject.outputs(inputs, other))
                if not keys:
                    raise UsageError("the two schedules share no row, so nothing can be compared")
                if (difference := op.difference(a, b)).differing:
                    break
        except NotImplementedError as refusal:
            raise UsageError(f"the kernel declines this schedule: {describe(refusal)}") from None
    mismatch = locate(Trial(base, other), inputs, keys, a, b) if difference.differing else None
    witness = witness_of(subject, mismatch) if mismatch else None
    return Replayed(difference, witness, tries, check in kernel.claims)


def _subject(text: str, check: str, sweep: Sweep, device: str | None, child: Child) -> Subject:
    parts = split_case(text)
    if parts is None:
        raise UsageError(f"a case is op/kernel/dtype/shape, not {text!r}")
    op, dtype = known("op", parts["op"], OPS), dtype_name(parts["dtype"].removesuffix(WIDENED))
    known(f"{op} check", check, checks_of(op))
    kernel = find_kernel(op, parts["kernel"], dtype)
    case = Case(op, parts["kernel"], dtype, resolve_shape(op, parts["shape"]), (check,), sweep)
    subject = make_subject(case, kernel, pick_device(device), child)
    if not parts["dtype"].endswith(WIDENED):
        return subject
    for target in subject.op.further_targets(subject.kernel, sweep):
        if target.name == WIDENED:
            return Subject(target.op, target.kernel, child)
    raise Unsupported("it has no 16-bit arguments that can be widened")


def _sweep(*schedules: Schedule) -> Sweep:
    """Return a sweep as large as these schedules, by which to estimate their memory."""
    rows = (max(side.distinct or max(side.count, side.batch) for side in schedules),)
    return Sweep(batch=rows, sizes=rows, trees=(1,), timed_batch=(1,), timed_prefill=(1,))


def _why_impossible(op: Op, base: Schedule, other: Schedule) -> str | None:
    for schedule in (base, other):
        if schedule.graph and op.device.type != "cuda":
            return "a CUDA graph needs a GPU"
        if (schedule.tree or schedule.neighbours == "masked") and schedule.tokens > _MAX_TREE:
            return f"a tree has at most {_MAX_TREE} nodes"
        calls = [schedule, *([schedule.first_call] if schedule.first_batch else [])]
        if (needed := max(op.demands(call)[1] for call in calls)) > memory_limit(op.device):
            return f"the schedule needs an estimated {needed / 2**30:,.1f} GiB of memory"
        if max(op.extents(schedule).get("context", 0), schedule.max_kv_len) > _MAX_CONTEXT:
            return f"a context has at most {_MAX_CONTEXT:,} tokens"
    return None
