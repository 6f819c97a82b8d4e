"""Measuring one kernel from Python. torch is imported only when one of these is called."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from samebits._base.errors import UsageError, known
from samebits._base.gpus import emulated_gpu
from samebits._records.cover import drift_note, tried_lines
from samebits._records.record import Record, barely_tried, with_verdict
from samebits._records.wording import accuracy_problem, left_out, record_left_out, witness_lines
from samebits._suites.case import LARGEST, Case, Sweep, parse_sweep
from samebits._suites.dtypes import dtype_name
from samebits._suites.ops import OPS, checks_of
from samebits._suites.shapes import ShapeSpec, parse_spec, resolve_shape
from samebits._suites.suite import Group, load_suite, shipped_suites

SweepSpec = str | Mapping[str, Any]


def check(
    op: str,
    kernel: object,
    *,
    dtype: object = "bf16",
    shape: ShapeSpec | None = None,
    device: object = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
) -> Record:
    """Measure `kernel`, and return its record.

    `kernel` is a function, a name from `samebits list`, or, for `verify`, a dict of either by op.
    `device` defaults to the GPU if there is one, and `checks` to all that the op has. `sweep` is
    `"quick"` or a dict of a suite's sweep keys, and by default the full sweep. Bad arguments raise
    ValueError. A kernel that fails gives a record whose `status` is `"error"`.
    """
    return _measure(op, kernel, dtype, shape, device, _names(checks), sweep, timed=True)


def assert_same_bits(
    op: str,
    kernel: object,
    *,
    dtype: object = "bf16",
    shape: ShapeSpec | None = None,
    device: object = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
) -> Record:
    """As `check`, untimed. Raises AssertionError unless the kernel is accurate and invariant.

    A check that is named in `checks` fails too if it was skipped or lost most of its trials, since
    it proved little. Layouts, and the sizes and shapes of the wide sweep, may be declined.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    names = _names(checks)
    record = _measure(op, kernel, dtype, shape, device, names, sweep, timed=False)
    if problems := _problems(record, named=names is not None):
        notes = [record.reason if record.status == "ok" else None, drift_note(record)]
        lines = [record.case, *problems, *filter(None, notes), *tried_lines(record)]
        raise AssertionError("\n  ".join(lines))
    if lost := record_left_out(record):  # not a warning, which a strict test would fail on
        print(f"samebits: {record.case} was not fully tried. {lost}", file=sys.stderr)
    return record


def _problems(record: Record, *, named: bool) -> list[str]:
    problems = [] if record.status == "ok" else [f"{record.status}: {record.reason}"]
    problems += [accuracy_problem(record)] if record.accurate is False else []
    for name in with_verdict(record, "differs"):
        problems += witness_lines(name, record.checks[name])
    for name, result in record.checks.items() if named else ():
        if result.verdict == "skipped":
            problems.append(f"{name} was skipped: {result.reason}")
        elif name in barely_tried(record):
            problems.append(f"{name} was barely tried: {left_out([result])}")
    return problems


def _names(checks: Iterable[str] | None) -> list[str] | None:
    if checks is None:
        return None
    names = [checks] if isinstance(checks, str) else list(checks)
    if not names:
        raise UsageError("checks is empty; leave it out to run them all")
    return names


def _table_for(op: str, suite: str) -> Group:
    groups = load_suite(known("sweep", suite, shipped_suites())).groups
    return next((group for group in groups if op in group.op), groups[0])


def _sweep(op: str, wanted: SweepSpec | None, shape: ShapeSpec | None) -> Sweep:
    if isinstance(wanted, str):
        sweep = _table_for(op, wanted).sweep
    elif wanted is None or isinstance(wanted, Mapping):
        sweep = Sweep(wide_context=LARGEST, wide_shapes=True)
    else:
        raise UsageError(f"sweep is 'quick' or a dict of a suite's sweep keys, not {wanted!r}")
    if shape is not None:
        sweep = sweep.within(parse_spec(shape))
    if isinstance(wanted, Mapping):
        kept = {"wide_context": sweep.wide_context, "wide_shapes": sweep.wide_shapes}
        return parse_sweep(kept | dict(wanted))
    return sweep


def _measure(
    op: str,
    kernel: object,
    dtype: object,
    shape: ShapeSpec | None,
    device: object,
    checks: list[str] | None,
    wanted: SweepSpec | None,
    *,
    timed: bool,
) -> Record:
    known("op", op, OPS)
    precision = dtype_name(dtype)
    if precision not in OPS[op].dtypes:
        takers = ", ".join(name for name in OPS if precision in OPS[name].dtypes)
        raise UsageError(f"{precision} is for {takers}, not {op}")
    for name in checks or ():
        known(f"{op} check", name, checks_of(op))
    chosen = tuple(name for name in checks_of(op) if checks is None or name in checks)
    if emulated_gpu():  # the interpreter is far too slow for the usual sizes
        table = _table_for(op, "emulated")
        shape, wanted = shape or (table.shape[0] if op in table.op else None), wanted or "emulated"
    sweep = _sweep(op, wanted, shape)

    from samebits._base.ranks import in_a_group
    from samebits._kernels.registry import find_kernel
    from samebits._measure.case import Run, measure, why_refused
    from samebits._measure.child import Child
    from samebits._measure.ranks.joined import measure_together
    from samebits._ops import forget_inputs
    from samebits._records.environment import pick_device

    found = find_kernel(op, kernel, precision)
    sizes = resolve_shape(op, OPS[op].default_shape if shape is None else shape)
    sweep = sweep if timed else sweep.but(timed_seconds=0)
    case, place = Case(op, found.name, precision, sizes, chosen, sweep), pick_device(device)
    if not found.unavailable(place, precision) and (reason := why_refused(case, found, place)):
        raise UsageError(f"{case.id} is {reason}")
    # A child of its own: one kept from an earlier call could hold an older version of the kernel.
    try:
        with Child() as child, _progress(case.id) as on_stage:
            alone = partial(measure, case, found, Run(place, child, on_stage=on_stage))
            if op == "tp_matmul" and in_a_group():
                return measure_together(alone, child.team, found, place)
            return alone()
    finally:
        forget_inputs()


@contextmanager
def _progress(case: str) -> Iterator[Callable[[str], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from samebits._cli.render.terminal import progress

    with progress() as show:
        yield lambda stage: show(f"{stage}  {case}")
