"""Which cases asv tracks, and what makes two measurements of them comparable.

asv imports this in a new process for every figure, so nothing here may import torch.
"""

import os
import tomllib
from hashlib import sha256
from pathlib import Path

from samebits._core.files import read_text
from samebits._core.suites.suite import Selection, list_cases, load_suite, shipped_suites

from . import ROOT


def _suite() -> str:
    """Return the suite. A relative path starts at the project's root, since asv runs elsewhere."""
    name = os.environ.get("SAMEBITS_SUITE") or "benchmarks/suite.toml"
    return name if name in shipped_suites() else str(ROOT / name)


def _kernel_names(op: str, dtype: str, written: str) -> list[str]:
    if written != "all":
        return [written]
    from samebits._bench.adapters.registry import kernel_names  # only torch knows them all

    return kernel_names(op, dtype, written)


def version(*methods: int) -> str:
    """Join the methods' numbers to a digest of the sweeps and checks that the suite lists."""
    suite = tomllib.loads(read_text(shipped_suites().get(SUITE) or Path(SUITE)))
    tables = [suite, *suite.get("case", [])]
    asked = sorted(
        {repr(table[key]) for table in tables for key in table.keys() & {"sweep", "check"}}
    )
    return f"{'.'.join(map(str, methods))}-{sha256(repr(asked).encode()).hexdigest()[:12]}"


SUITE = _suite()
# The GPU's cases are listed on every machine: parameters that varied would erase the history.
CASES = list_cases(load_suite(SUITE), Selection(), True, _kernel_names)
