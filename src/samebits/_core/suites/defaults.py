"""The checks, shape and sweep of a case that is measured from Python, with no suite."""

from collections.abc import Iterable, Mapping
from typing import Any

from samebits._core.errors import UsageError, known
from samebits._core.gpus import emulated_gpu
from samebits._core.suites.case import LARGEST, Sweep, parse_sweep
from samebits._core.suites.ops import OPS, checks_of
from samebits._core.suites.shapes import ShapeSpec, parse_spec
from samebits._core.suites.suite import Group, load_suite, shipped_suites

SweepSpec = str | Mapping[str, Any]


def chosen_checks(op: str, checks: Iterable[str] | None) -> tuple[str, ...]:
    if checks is None:
        return tuple(checks_of(op))
    names = [checks] if isinstance(checks, str) else list(checks)
    if not names:
        raise UsageError("checks is empty; leave it out to run them all")
    for name in names:
        known(f"{op} check", name, checks_of(op))
    return tuple(name for name in checks_of(op) if name in names)


def shape_and_sweep(
    op: str, shape: ShapeSpec | None, wanted: SweepSpec | None, *, timed: bool
) -> tuple[ShapeSpec, Sweep]:
    named = {} if shape is None else parse_spec(shape, any_keys=OPS[op].takes_any_keys)
    if emulated_gpu():  # which is far too slow for the usual sizes
        table = _table_for(op, "emulated")
        shape = shape or (table.shape[0] if op in table.op else None)
        wanted = wanted or "emulated"
    if isinstance(wanted, str):
        sweep = _table_for(op, wanted).sweep
        sweep = sweep.but(wide=sweep.is_wide)  # whoever asks for `quick` by name wants only that
    elif wanted is None or isinstance(wanted, Mapping):
        sweep = Sweep(wide_context=LARGEST, wide_shapes=not emulated_gpu())
    else:
        raise UsageError(f"sweep is 'quick' or a dict of a suite's sweep keys, not {wanted!r}")
    sweep = sweep.within(named) if named else sweep
    if isinstance(wanted, Mapping):
        kept = {"wide_context": sweep.wide_context, "wide_shapes": sweep.wide_shapes}
        sweep = parse_sweep(kept | dict(wanted))
    shape = OPS[op].default_shape if shape is None else shape
    return shape, sweep if timed else sweep.but(timed_seconds=0)


def _table_for(op: str, suite: str) -> Group:
    groups = load_suite(known("sweep", suite, shipped_suites())).groups
    return next((group for group in groups if op in group.op), groups[0])
