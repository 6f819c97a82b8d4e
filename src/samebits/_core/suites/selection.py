"""What a run was asked to measure, as each of its records states it, and its shards."""

import re
from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from samebits._core.errors import UsageError
from samebits._core.suites.case import Case

FILTERS = ("op", "kernel", "dtype", "shape", "check")


class Selection(Struct, frozen=True, omit_defaults=True):
    """The command line's choices. `op` narrows a suite, and the others replace what it lists."""

    op: tuple[str, ...] = ()
    kernel: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    check: tuple[str, ...] = ()

    def options(self) -> list[str]:
        pairs = ((f"--{key}", name) for key in FILTERS for name in getattr(self, key))
        return [word for pair in pairs for word in pair]


class Selected(Selection, frozen=True, kw_only=True):
    """A selection with its suite and shard."""

    # A shipped suite's name, or a file's path from the current folder, or else the file's name.
    suite: str
    shard: tuple[int, int] = (1, 1)  # part I of N
    cases: int = 0  # how many the suite and filters chose, in all shards together

    def scope(self) -> "Selected":
        """Return the suite and filters alone, which stay equal from one night to the next."""
        filters = {name: tuple(sorted(set(getattr(self, name)))) for name in FILTERS}
        return replace(self, shard=(1, 1), cases=0, **filters)


def parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--shard takes I/N, where I counts from 1 to N, not {text!r}")
    return int(parts[1]), int(parts[2])


def in_shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Deal the cases out in turn. Each shape starts one shard on, to spread the slow kernels."""
    alike = groupby(cases, lambda case: (case.op, case.shape, case.dtype))
    return [
        case
        for start, (_, kernels) in enumerate(alike)
        for place, case in enumerate(kernels)
        if (start + place) % count == index - 1
    ]
