"""Comparing the two schedules of a witness again."""

import re
from dataclasses import dataclass

from samebits._base.bits import Difference, difference
from samebits._base.errors import UsageError, describe, known
from samebits._checks import why_skipped
from samebits._checks.series import Trial
from samebits._kernels.registry import find_kernel
from samebits._measure.case import why_refused
from samebits._measure.child import Child
from samebits._measure.subject import Subject, shared_rows
from samebits._measure.verdicts import Mismatch, locate
from samebits._ops import make_op
from samebits._records.environment import pick_device
from samebits._suites.case import Case, Sweep
from samebits._suites.dtypes import dtype_name
from samebits._suites.ops import OPS, checks_of
from samebits._suites.schedule import Inputs, Schedule
from samebits._suites.shapes import resolve_shape

_RACE_TRIES = 256  # a race need not show at once
_MAX_TREE = 256


@dataclass(frozen=True)
class Replayed:
    difference: Difference
    mismatch: Mismatch | None
    tries: int
    claimed: bool


def replay(
    text: str, check: str, base: Schedule, other: Schedule, wanted: str | None, inputs: Inputs
) -> Replayed:
    # A kernel named by its file holds slashes of its own.
    parts = re.fullmatch(r"([^/]+)/(.+)/([^/]+)/([^/]+)", text)
    if parts is None:
        raise UsageError(f"a case is op/kernel/dtype/shape, not {text!r}")
    op, dtype = known("op", parts[1], OPS), dtype_name(parts[3])
    known(f"{op} check", check, checks_of(op))
    kernel, device = find_kernel(op, parts[2], dtype), pick_device(wanted)
    case = Case(op, parts[2], dtype, resolve_shape(op, parts[4]), (check,), _sweep(base, other))
    reason = why_refused(case, kernel, device) or why_skipped(check, kernel, device)
    if reason or (reason := _why_impossible(case, base, other, device.type)):
        raise UsageError(f"cannot replay {check} for {text}: {reason}")
    with Child() as child:
        subject = Subject(make_op(op, case.shape, dtype, device), kernel, child)
        try:
            first = subject.outputs(inputs, base)
            for tries in range(1, (_RACE_TRIES if base == other else 1) + 1):  # noqa: B007
                keys, a, b = shared_rows(first, subject.outputs(inputs, other))
                if not keys:
                    raise UsageError("the two schedules share no row, so nothing can be compared")
                if (found := difference(a, b)).differing:
                    break
        except NotImplementedError as refusal:
            raise UsageError(f"the kernel declines this schedule: {describe(refusal)}") from None
    mismatch = locate(Trial("", base, other), inputs, keys, a, b) if found.differing else None
    return Replayed(found, mismatch, tries, check in kernel.claims)


def _sweep(*schedules: Schedule) -> Sweep:
    """One as large as these schedules, by which to estimate their memory."""
    rows = (max(max(schedule.count, schedule.batch) for schedule in schedules),)
    return Sweep(batch=rows, sizes=rows, trees=(1,), timed_batch=(1,), timed_prefill=(1,))


def _why_impossible(case: Case, base: Schedule, other: Schedule, device: str) -> str | None:
    for schedule in (base, other):
        if schedule.graph and device != "cuda":
            return "a CUDA graph needs a GPU"
        if schedule.tree and schedule.tokens > _MAX_TREE:
            return f"a tree has at most {_MAX_TREE} nodes"
        context = case.shape.sizes.get("context")
        if context and schedule.prefix + schedule.tokens > context + 2 * _MAX_TREE:
            return f"the schedule runs far past the shape's context of {context}"
    return None
