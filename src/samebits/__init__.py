"""Measure whether inference kernels give the same bits however the work is scheduled."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits._api import assert_invariant, assert_same_bits, check, check_function
from samebits._bench.emulator import emulate
from samebits._core.declare import declare
from samebits._core.records.record import CheckResult, Record, Timing, Witness
from samebits._invariant import Coverage, NotInvariantError, invariant

if TYPE_CHECKING:
    from samebits._invariant.sampling import sample
    from samebits._report.model.location import Location, locate

# These import torch, which reading records must not.
_ON_FIRST_USE = {
    "Location": "_report.model.location",
    "locate": "_report.model.location",
    "sample": "_invariant.sampling",
}

__all__ = [
    "CheckResult",
    "Coverage",
    "Location",
    "NotInvariantError",
    "Record",
    "Timing",
    "Witness",
    "assert_invariant",
    "assert_same_bits",
    "check",
    "check_function",
    "declare",
    "emulate",
    "invariant",
    "locate",
    "sample",
]


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(import_module(f"samebits.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
