"""The wide sweep: sizes at which engines switch kernels, and which not every kernel can take.

Each function here has the name of the check that it adds to. Large calls repeat a few rows or
requests, so that all of a call is compared with only those few computed alone.
"""

from samebits._bench.checks.series import Series
from samebits._bench.checks.wide import rows, sequences
from samebits._bench.ops.base import Op
from samebits._bench.ops.sequences import SequenceOp
from samebits._core.suites.case import Sweep


def wide_series_of(check: str, op: Op, sweep: Sweep) -> list[Series]:
    if isinstance(op, SequenceOp):
        listed = sequences.listed(check, op, sweep)
        added = getattr(sequences, check, None)
    else:
        listed, added = [], getattr(rows, check, None)
    return listed + (added(op, sweep) if added and sweep.is_wide else [])
