"""Measuring one kernel from Python. torch is imported only when one of these is called."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from samebits._core.errors import UsageError, known
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import Record
from samebits._core.suites.case import Case
from samebits._core.suites.defaults import SweepSpec, chosen_checks, shape_and_sweep
from samebits._core.suites.dtypes import dtype_name
from samebits._core.suites.ops import FUNCTION, OPS
from samebits._core.suites.shapes import Shape, ShapeSpec, resolve_shape
from samebits._report.assertion import failure_message, shortfall
from samebits._report.record import worded

if TYPE_CHECKING:
    import torch

    from samebits._bench.adapters.kernel import Kernel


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
    return _measure(op, kernel, dtype, shape, device, checks, sweep, timed=True)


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

    A check that was barely tried fails too, as does one that is named in `checks` and skipped.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    record = _measure(op, kernel, dtype, shape, device, checks, sweep, timed=False)
    return _asserted(record, named=checks is not None)


def check_function(
    fn: Callable[..., Any],
    args: Sequence[Any],
    batched: int | Iterable[int] = (0,),
    mutates: int | Iterable[int] = (),
    reference: Callable[..., Any] | None = None,
    variants: Mapping[str, Callable[..., Any]] | None = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
    sequence: int | Iterable[int] = (),
    state: int | None = None,
) -> Record:
    """Measure any function, and return its record.

    `args` are example arguments, which are never changed. `batched` gives the places of those
    whose first axis is the batch, and `mutates` of those that `fn` writes to. It returns a tensor
    or a tuple of them, batch first. Each of `variants` must give the same bits as `fn`. Accuracy
    is judged only against a `reference`. `checks`, `sweep` and errors are as in `check`.

    `sequence` gives the places of the arguments whose second axis is tokens, as is that of each
    result, and adds the checks `cache` and `chunk`. `state` gives the place of an argument that is
    carried from call to call; the last result is its next value.
    """
    described = args, batched, mutates, reference, variants, sequence, state
    return _measure_function(fn, described, checks, sweep, timed=True)


def assert_invariant(
    fn: Callable[..., Any],
    args: Sequence[Any],
    batched: int | Iterable[int] = (0,),
    mutates: int | Iterable[int] = (),
    reference: Callable[..., Any] | None = None,
    variants: Mapping[str, Callable[..., Any]] | None = None,
    checks: Iterable[str] | None = None,
    sweep: SweepSpec | None = None,
    sequence: int | Iterable[int] = (),
    state: int | None = None,
) -> Record:
    """As `check_function`, untimed. Raises AssertionError where `assert_same_bits` would."""
    __tracebackhide__ = True
    described = args, batched, mutates, reference, variants, sequence, state
    record = _measure_function(fn, described, checks, sweep, timed=False)
    return _asserted(record, named=checks is not None)


def _asserted(record: Record, *, named: bool) -> Record:
    __tracebackhide__ = True
    if message := failure_message(record, named=named):
        raise AssertionError(message)
    if note := shortfall(record):  # not a warning, on which a strict test would fail
        print(note, file=sys.stderr)
    return record


def _measure(
    op: str,
    kernel: object,
    dtype: object,
    shape: ShapeSpec | None,
    device: object,
    checks: Iterable[str] | None,
    wanted: SweepSpec | None,
    *,
    timed: bool,
) -> Record:
    known("op", op, OPS)
    precision = dtype_name(dtype)
    if precision not in OPS[op].dtypes:
        takers = ", ".join(name for name in OPS if precision in OPS[name].dtypes)
        raise UsageError(f"{precision} is for {takers}, not {op}")
    chosen = chosen_checks(op, checks)
    shape, sweep = shape_and_sweep(op, shape, wanted, timed=timed)

    from samebits._bench.adapters.registry import find_kernel
    from samebits._bench.harness.case import why_refused
    from samebits._core.records.environment import pick_device

    adapter, place = find_kernel(op, kernel, precision), pick_device(device)
    case = Case(op, adapter.name, precision, resolve_shape(op, shape), chosen, sweep)
    if not adapter.unavailable(place, precision) and (reason := why_refused(case, adapter, place)):
        raise UsageError(f"cannot measure {case.id}: {reason}")
    return _run(case, adapter, place)


def _measure_function(
    fn: Callable[..., Any],
    described: tuple[Any, ...],
    checks: Iterable[str] | None,
    wanted: SweepSpec | None,
    *,
    timed: bool,
) -> Record:
    chosen = chosen_checks(FUNCTION, checks)
    _, sweep = shape_and_sweep(FUNCTION, None, wanted, timed=timed)

    from samebits._bench.adapters.example import example_of
    from samebits._bench.adapters.registry import find_kernel
    from samebits._core.records.environment import pick_device

    example = example_of(fn, *described)
    # No other process has these arguments, so it has no name by which to be replayed.
    named = find_kernel(FUNCTION, fn.func if isinstance(fn, partial) else fn, example.dtype)
    kernel = replace(named, function=fn, dtypes=(example.dtype,), example=example, spec=None)
    shape = Shape((("rows", example.rows), ("width", example.width)))
    case = Case(FUNCTION, kernel.name, example.dtype, shape, chosen, sweep)
    return _run(case, kernel, pick_device(example.device))


def _run(case: Case, kernel: "Kernel", device: "torch.device") -> Record:
    from samebits._bench.harness.case import Run, measure
    from samebits._bench.harness.child import Child
    from samebits._bench.harness.rank import measure_together
    from samebits._bench.ops import forget_inputs
    from samebits._core.ranks import in_a_group
    from samebits._report.terminal import progress

    showing = progress() if sys.stderr and sys.stderr.isatty() else nullcontext(lambda _: None)
    # A child of its own: one kept from an earlier call could hold an older version of the kernel.
    try:
        with Child() as child, showing as show:
            run = Run(device, child, on_stage=lambda stage: show(f"{stage}  {case.id}"))
            alone = partial(measure, case, kernel, run)
            together = OPS[case.op].on_ranks and in_a_group()
            record = measure_together(alone, child.team, kernel, device) if together else alone()
    finally:
        forget_inputs()
    if mistake := find_cause(record.causes, Kind.MISDESCRIBED):
        raise UsageError(mistake.detail)
    return worded(record)
