"""Measuring one kernel from Python. torch is imported only when one of these is called."""

from collections.abc import Iterable

from samebits._base.errors import UsageError, known
from samebits._records.record import Record, with_verdict
from samebits._suites.case import Case, Sweep
from samebits._suites.dtypes import dtype_name
from samebits._suites.ops import OPS, checks_of
from samebits._suites.shapes import ShapeSpec, resolve_shape


def check(
    op: str,
    kernel: object,
    *,
    dtype: object = "bf16",
    shape: ShapeSpec | None = None,
    device: object = None,
    checks: Iterable[str] | None = None,
) -> Record:
    """Measure `kernel` with the full sweep, and return its record.

    `kernel` is a function, a name from `samebits list`, or, for `verify`, a dict of either by op.
    `device` defaults to the GPU if there is one, and `checks` to all that the op has. Bad arguments
    raise ValueError. A kernel that fails gives a record whose `status` is `"error"`.
    """
    return _measure(op, kernel, dtype, shape, device, _names(checks), Sweep())


def assert_same_bits(
    op: str,
    kernel: object,
    *,
    dtype: object = "bf16",
    shape: ShapeSpec | None = None,
    device: object = None,
    checks: Iterable[str] | None = None,
) -> Record:
    """As `check`, untimed. Raises AssertionError unless the kernel is accurate and invariant.

    A check that is named in `checks` and then skipped fails too, since it proved nothing.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    names = _names(checks)
    record = _measure(op, kernel, dtype, shape, device, names, Sweep(timed_seconds=0))
    from samebits._records.wording import accuracy_problem, witness_lines

    problems = [] if record.status == "ok" else [f"{record.status}: {record.reason}"]
    problems += [accuracy_problem(record)] if record.accurate is False else []
    for name in with_verdict(record, "differs"):
        problems += witness_lines(name, record.checks[name])
    if names is not None:
        skipped = with_verdict(record, "skipped")
        problems += [f"{name} was skipped: {record.checks[name].reason}" for name in skipped]
    if problems:
        raise AssertionError("\n  ".join([record.case, *problems]))
    return record


def _names(checks: Iterable[str] | None) -> list[str] | None:
    if checks is None:
        return None
    names = [checks] if isinstance(checks, str) else list(checks)
    if not names:
        raise UsageError("checks is empty; leave it out to run them all")
    return names


def _measure(
    op: str,
    kernel: object,
    dtype: object,
    shape: ShapeSpec | None,
    device: object,
    checks: list[str] | None,
    sweep: Sweep,
) -> Record:
    from samebits._kernels.registry import find_kernel
    from samebits._measure.case import Run, measure, why_refused
    from samebits._measure.child import Child
    from samebits._ops import forget_inputs
    from samebits._records.environment import pick_device

    known("op", op, OPS)
    precision = dtype_name(dtype)
    if precision not in OPS[op].dtypes:
        takers = ", ".join(name for name in OPS if precision in OPS[name].dtypes)
        raise UsageError(f"{precision} is for {takers}, not {op}")
    for name in checks or ():
        known(f"{op} check", name, checks_of(op))
    chosen = tuple(name for name in checks_of(op) if checks is None or name in checks)
    found = find_kernel(op, kernel, precision)
    sizes = resolve_shape(op, OPS[op].default_shape if shape is None else shape)
    case = Case(op, found.name, precision, sizes, chosen, sweep)
    place = pick_device(device)
    if not found.unavailable(place, precision) and (reason := why_refused(case, found, place)):
        raise UsageError(f"{case.id} is {reason}")
    # A child of its own: one kept from an earlier call could hold an older version of the kernel.
    try:
        with Child() as child:
            return measure(case, found, Run(place, child))
    finally:
        forget_inputs()
