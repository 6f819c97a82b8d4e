"""Measuring one kernel from Python. torch is imported only when one of these is called."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from samebits._core.errors import UsageError, known
from samebits._core.gpus import emulated_gpu
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import Record, barely_tried, with_verdict
from samebits._core.suites.case import LARGEST, Case, Sweep, parse_sweep
from samebits._core.suites.dtypes import dtype_name
from samebits._core.suites.ops import FUNCTION, OPS, checks_of
from samebits._core.suites.shapes import Shape, ShapeSpec, parse_spec, resolve_shape
from samebits._core.suites.suite import Group, load_suite, shipped_suites
from samebits._report.cover import drift_note, not_finite, tried_lines
from samebits._report.record import worded
from samebits._report.wording import accuracy_problem, left_out, record_left_out, witness_lines

if TYPE_CHECKING:
    import torch

    from samebits._bench.adapters.kernel import Kernel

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
    return _asserted(record, _problems(record, named=names is not None))


def check_function(
    fn: Callable[..., Any],
    args: Sequence[Any],
    batched: int | Iterable[int] = (0,),
    mutates: int | Iterable[int] = (),
    reference: Callable[..., Any] | None = None,
    variants: Mapping[str, Callable[..., Any]] | None = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
) -> Record:
    """Measure any function, and return its record.

    `args` are example arguments, which are never changed. `batched` gives the places of those
    whose first axis is the batch, and `mutates` of those that `fn` writes to. It returns a tensor
    or a tuple of them, batch first. Each of `variants` must give the same bits as `fn`. Accuracy
    is judged only against a `reference`. `checks`, `sweep` and errors are as in `check`.
    """
    described = args, batched, mutates, reference, variants
    return _measure_function(fn, described, _names(checks), sweep, timed=True)


def assert_invariant(
    fn: Callable[..., Any],
    args: Sequence[Any],
    batched: int | Iterable[int] = (0,),
    mutates: int | Iterable[int] = (),
    reference: Callable[..., Any] | None = None,
    variants: Mapping[str, Callable[..., Any]] | None = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
) -> Record:
    """As `check_function`, untimed. Raises AssertionError where `assert_same_bits` would.

    It fails too if `batch` compared nothing, or if a variant was never compared.
    """
    __tracebackhide__ = True
    names, described = _names(checks), (args, batched, mutates, reference, variants)
    record = _measure_function(fn, described, names, sweep, timed=False)
    problems = _problems(record, named=names is not None)
    for name in with_verdict(record, "skipped") if names is None else ():
        if name == "batch" or (name == "variants" and variants):
            problems.append(f"{name} was skipped: {record.checks[name].reason}")
    return _asserted(record, problems)


def _asserted(record: Record, problems: list[str]) -> Record:
    __tracebackhide__ = True
    if problems:
        notes = [record.reason if record.status == "ok" else None, drift_note(record)]
        lines = [record.case, *problems, *filter(None, notes), *tried_lines(record)]
        raise AssertionError("\n  ".join(lines))
    limits = [record_left_out(record)]
    if record.op == FUNCTION:
        limits += [not_finite(record.checks.values()), record.reason]
    if lost := "; ".join(filter(None, limits)):  # not a warning, which a strict test would fail on
        print(f"samebits: {record.case} was not fully tried. {lost}", file=sys.stderr)
    return record


def _problems(record: Record, *, named: bool) -> list[str]:
    problems = [] if record.status == "ok" else [f"{record.status}: {record.reason}"]
    problems += [accuracy_problem(record)] if record.accurate is False else []
    for name in with_verdict(record, "differs"):
        problems += witness_lines(record, name)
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
        sweep = sweep.within(parse_spec(shape, any_keys=op == FUNCTION))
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
    chosen = _chosen(op, checks)
    if emulated_gpu():  # the interpreter is far too slow for the usual sizes
        table = _table_for(op, "emulated")
        shape, wanted = shape or (table.shape[0] if op in table.op else None), wanted or "emulated"
    sweep = _sweep(op, wanted, shape)

    from samebits._bench.adapters.registry import find_kernel
    from samebits._bench.harness.case import why_refused
    from samebits._core.records.environment import pick_device

    found = find_kernel(op, kernel, precision)
    sizes = resolve_shape(op, OPS[op].default_shape if shape is None else shape)
    sweep = sweep if timed else sweep.but(timed_seconds=0)
    case, place = Case(op, found.name, precision, sizes, chosen, sweep), pick_device(device)
    if not found.unavailable(place, precision) and (reason := why_refused(case, found, place)):
        raise UsageError(f"{case.id} is {reason}")
    return _run(case, found, place)


def _measure_function(
    fn: Callable[..., Any],
    described: tuple[Any, ...],
    checks: list[str] | None,
    wanted: SweepSpec | None,
    *,
    timed: bool,
) -> Record:
    chosen = _chosen(FUNCTION, checks)
    sweep = _sweep(FUNCTION, "emulated" if wanted is None and emulated_gpu() else wanted, None)

    from samebits._bench.adapters.example import example_of
    from samebits._bench.adapters.registry import find_kernel
    from samebits._core.records.environment import pick_device

    example = example_of(fn, *described)
    # No other process has these arguments, so it has no name by which to be replayed.
    named = find_kernel(FUNCTION, fn.func if isinstance(fn, partial) else fn, example.dtype)
    kernel = replace(named, function=fn, dtypes=(example.dtype,), example=example, spec=None)
    shape = Shape((("rows", example.rows), ("width", example.width)))
    sweep = sweep if timed else sweep.but(timed_seconds=0)
    case = Case(FUNCTION, kernel.name, example.dtype, shape, chosen, sweep)
    return _run(case, kernel, pick_device(example.device))


def _chosen(op: str, checks: list[str] | None) -> tuple[str, ...]:
    for name in checks or ():
        known(f"{op} check", name, checks_of(op))
    return tuple(name for name in checks_of(op) if checks is None or name in checks)


def _run(case: Case, kernel: "Kernel", device: "torch.device") -> Record:
    from samebits._bench.harness.case import Run, measure
    from samebits._bench.harness.child import Child
    from samebits._bench.harness.ranks.joined import measure_together
    from samebits._bench.ops import forget_inputs
    from samebits._core.ranks import in_a_group

    # A child of its own: one kept from an earlier call could hold an older version of the kernel.
    try:
        with Child() as child, _progress(case.id) as on_stage:
            alone = partial(measure, case, kernel, Run(device, child, on_stage=on_stage))
            together = case.op == "tp_matmul" and in_a_group()
            record = measure_together(alone, child.team, kernel, device) if together else alone()
    finally:
        forget_inputs()
    if mistake := find_cause(record.causes, Kind.MISDESCRIBED):
        raise UsageError(mistake.detail)
    return worded(record)


@contextmanager
def _progress(case: str) -> Iterator[Callable[[str], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from samebits._report.terminal import progress

    with progress() as show:
        yield lambda stage: show(f"{stage}  {case}")
