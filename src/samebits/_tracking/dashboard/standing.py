"""Where each kernel stands today: the table of trust, the grids, and the charts' data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from samebits._records.record import Record, with_verdict
from samebits._records.wording import grouped, listing, mean_speed, plural, shape_of, speed_ratio
from samebits._suites.checks import CHECKS
from samebits._suites.dtypes import DTYPES
from samebits._suites.ops import OPS
from samebits._tracking.dashboard.history import STATES, State, state_of


@dataclass(frozen=True)
class Chip:
    """A kernel's worst state over the shapes of one op and dtype."""

    dtype: str
    state: State
    record: Record  # one that shows that state


@dataclass(frozen=True)
class Trust:
    kernel: str
    control: bool
    state: State
    summary: str
    speed: float | None
    chips: dict[str, list[Chip]]  # by op


@dataclass(frozen=True)
class Grid:
    op: str
    dtype: str
    checks: list[str]
    shapes: dict[str, list[Record]]


def in_order(names: Iterable[str], usual: Collection[str]) -> list[str]:
    """The names that samebits knows in its own order, and then any others as they came."""
    present = dict.fromkeys(names)
    return [name for name in usual if name in present] + [n for n in present if n not in usual]


def arranged(records: Sequence[Record]) -> list[Record]:
    """By op, dtype, shape and kernel, however the shards came in."""
    ops = in_order((record.op for record in records), OPS)
    dtypes = in_order((record.dtype for record in records), DTYPES)
    kernels = in_order(sorted(record.kernel for record in records), ("torch", "portable", "triton"))
    return sorted(
        records,
        key=lambda r: (
            ops.index(r.op),
            dtypes.index(r.dtype),
            shape_of(r),
            kernels.index(r.kernel),
        ),
    )


def trust_table(records: Sequence[Record]) -> list[Trust]:
    """The kernels that ran, with those that can be trusted first and the controls last."""
    ran = [record for record in records if record.status != "skipped"]
    rows = [_trust(kernel, own) for kernel, own in grouped(ran, lambda r: r.kernel).items()]
    place = ("same", "failed", "partial", "differs")
    return sorted(rows, key=lambda row: (row.control, place.index(row.state)))


def _trust(kernel: str, records: Sequence[Record]) -> Trust:
    chips: dict[str, list[Chip]] = {}
    for (op, dtype), own in grouped(records, lambda record: (record.op, record.dtype)).items():
        worst = min(own, key=lambda record: STATES.index(state_of(record)))
        chips.setdefault(op, []).append(Chip(dtype, state_of(worst), worst))
    by_state = grouped(records, state_of)
    state = min(by_state, key=STATES.index)
    share = f"{len(by_state[state])} of {plural(len(records), 'case')}"
    summary = {"failed": "fails", "differs": "differs", "partial": "partly checked"}.get(state)
    return Trust(
        kernel,
        any(record.control for record in records),
        state,
        f"{summary or 'same'} in {share}",
        mean_speed(timing for record in records for timing in record.timings),
        chips,
    )


def trust_sentence(rows: Sequence[Trust]) -> str:
    def named(state: State) -> str:
        names = [row.kernel for row in rows if row.state == state and not row.control]
        return listing(names) if 0 < len(names) <= 4 else f"{len(names)} kernels" * bool(names)

    text = "No kernel gave the same bits in all its cases."
    if trusted := named("same"):
        text = f"{trusted} gave the same bits in every check."
    elif partly := named("partial"):
        text = f"Nothing differed for {partly}, but not every check was run."
    if failing := named("failed"):
        text += f" {failing} failed."
    return text if rows else "Every case was skipped."


def grids(records: Sequence[Record]) -> list[Grid]:
    return [
        Grid(
            op, dtype, in_order((n for r in own for n in r.checks), CHECKS), grouped(own, shape_of)
        )
        for (op, dtype), own in grouped(records, lambda record: (record.op, record.dtype)).items()
    ]


def case_data(record: Record, changed: bool) -> dict[str, Any]:
    """What the filters and charts need."""
    return {
        "op": record.op,
        "kernel": record.kernel,
        "dtype": record.dtype,
        "shape": shape_of(record),
        "state": state_of(record),
        "differs": with_verdict(record, "differs"),
        "changed": changed,
        "drift": record.max_logit_drift,
        "timings": [
            {
                "label": timing.label,
                "phase": timing.phase,
                "size": timing.size,
                "throughput": timing.throughput,
                "unit": timing.unit,
                "speed": speed_ratio(timing),
            }
            for timing in record.timings
        ],
    }
