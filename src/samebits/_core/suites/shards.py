"""Dividing a suite's cases among several machines."""

import re
from collections.abc import Sequence
from itertools import groupby

from samebits._core.errors import UsageError
from samebits._core.suites.case import Case


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard takes I/N, where I counts from 1 to N, not {text!r}")
    return int(found[1]), int(found[2])


def shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Dealt in turn, each shape's kernels starting one shard on, so that none gets all the slow."""
    alike = groupby(cases, lambda case: (case.op, case.shape, case.dtype))
    return [
        case
        for start, (_, own) in enumerate(alike)
        for place, case in enumerate(own)
        if (start + place) % count == index - 1
    ]
