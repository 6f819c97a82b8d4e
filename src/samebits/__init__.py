"""Measure whether inference kernels give the same bits however the work is scheduled."""

from samebits._api import assert_same_bits, check
from samebits._invariant import Coverage, invariant
from samebits._kernels.declare import declare
from samebits._kernels.emulation import emulate
from samebits._models.sampling import sample
from samebits._records.record import CheckResult, Record, Timing, Witness

__all__ = [
    "CheckResult",
    "Coverage",
    "Record",
    "Timing",
    "Witness",
    "assert_same_bits",
    "check",
    "declare",
    "emulate",
    "invariant",
    "sample",
]
