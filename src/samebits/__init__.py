"""Measure whether inference kernels give the same bits however the work is scheduled."""

from importlib import import_module
from typing import TYPE_CHECKING

from samebits._api import assert_invariant, assert_same_bits, check, check_function
from samebits._invariant import Coverage, invariant
from samebits._kernels.declare import declare
from samebits._kernels.emulation import emulate
from samebits._records.record import CheckResult, Record, Timing, Witness

if TYPE_CHECKING:
    from samebits._models.locate.location import Location
    from samebits._models.locate.search import locate
    from samebits._models.sampling import sample

# These import torch, which reading records must not.
_ON_FIRST_USE = {"Location": "locate.location", "locate": "locate.search", "sample": "sampling"}

__all__ = [
    "CheckResult",
    "Coverage",
    "Location",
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
    return getattr(import_module(f"samebits._models.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
