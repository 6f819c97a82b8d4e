"""Measure whether inference kernels give the same bits however the work is scheduled."""

from samebits._api import assert_same_bits, check
from samebits._invariant import invariant
from samebits._kernels.declare import declare

__all__ = ["assert_same_bits", "check", "declare", "invariant"]
