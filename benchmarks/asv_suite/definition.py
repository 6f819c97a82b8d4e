"""Which cases asv tracks, and what makes two measurements of them comparable.

asv imports this in a new process for every figure, so nothing here may import torch.
"""

import os
import re
from hashlib import sha256
from pathlib import Path

import samebits
from samebits._suites.suite import Selection, list_cases, load_suite, shipped_suites

from . import ROOT

_MEASURING_CODE = (
    "_base/bits.py",
    "_base/draws.py",
    "_base/trees.py",
    "_checks/*.py",
    "_measure/*.py",
    "_ops/**/*.py",
)
_COMMENTS_AND_LAYOUT = re.compile(r'""".*?"""|#[^\n]*|\s+', re.DOTALL)


def _suite() -> str:
    """asv runs in a temporary folder, so a relative path is taken from the project's root."""
    name = os.environ.get("SAMEBITS_SUITE") or "benchmarks/suite.toml"
    return name if name in shipped_suites() else str(ROOT / name)


def _kernel_names(op: str, dtype: str, written: str) -> list[str]:
    if written != "all":
        return [written]
    from samebits._kernels.registry import kernel_names  # only torch knows them all

    return kernel_names(op, dtype, written)


def _version() -> str:
    """Of the sweeps and the code that measures. The kernels are what is under test, so not them."""
    package = Path(samebits.__file__).parent
    files = [path for pattern in _MEASURING_CODE for path in sorted(package.glob(pattern))]
    code = [_COMMENTS_AND_LAYOUT.sub("", path.read_text("utf-8")) for path in files]
    sweeps = sorted({repr((case.op, case.checks, case.sweep)) for case in _CASES})
    return sha256(repr((code, sweeps)).encode()).hexdigest()


SUITE = _suite()
# The GPU's cases are listed on every machine: parameters that varied would erase the history.
_CASES = list_cases(load_suite(SUITE), Selection(), True, _kernel_names)
CASE_IDS = [case.id for case in _CASES]
VERSION = _version()
