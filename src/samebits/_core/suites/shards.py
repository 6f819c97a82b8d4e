"""Dividing a suite's cases among several machines."""

import re
from collections.abc import Sequence
from itertools import groupby

from samebits._core.errors import UsageError
from samebits._core.suites.case import Case


def parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard takes I/N, where I counts from 1 to N, not {text!r}")
    return int(parts[1]), int(parts[2])


def shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Deal the cases out in turn. Each shape starts one shard on, to spread the slow kernels."""
    alike = groupby(cases, lambda case: (case.op, case.shape, case.dtype))
    return [
        case
        for start, (_, kernels) in enumerate(alike)
        for place, case in enumerate(kernels)
        if (start + place) % count == index - 1
    ]
