"""From a suite and the command line's choices to the cases that one process measures."""

import re
from collections.abc import Sequence
from itertools import groupby

import msgspec
import torch

from samebits._base.errors import UsageError
from samebits._kernels.kernel import Kernel
from samebits._kernels.registry import find_kernel, is_builtin, kernel_names
from samebits._measure.case import why_refused
from samebits._records.record import Record
from samebits._suites.case import Case
from samebits._suites.suite import Selection, Suite, list_cases

Planned = tuple[Case, Kernel]


def plan(suite: Suite, chosen: Selection, device: torch.device) -> list[Planned]:
    """Every kernel is found now, so that a mistyped name costs no measuring."""
    cases = list_cases(suite, chosen, device.type == "cuda", kernel_names)
    if not cases:
        asked = [f"--{key} {value}" for key, values in vars(chosen).items() for value in values]
        raise UsageError(
            f"no case of the suite {suite.name} matches {' '.join(asked) or 'on this device'}. "
            "`samebits list` shows which kernels, dtypes and checks each op has."
        )
    for name in chosen.kernel:
        ops = {case.op for case in cases if case.kernel == name}
        if not ops and name != "all":
            raise UsageError(f"{name} is not a kernel of any op that was chosen")
        if not is_builtin(name) and len(ops) > 1 and not chosen.op:
            raise UsageError(f"say which op {name} computes, for example with --op matmul")
    planned = [
        (case, find_kernel(case.op, case.kernel, case.dtype, suite.folder)) for case in cases
    ]
    if all(why_refused(case, kernel, device) for case, kernel in planned):
        case, kernel = planned[0]
        raise UsageError(f"cannot measure {case.id}: {why_refused(case, kernel, device)}")
    return planned


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard takes I/N, where I counts from 1 to N, not {text!r}")
    return int(found[1]), int(found[2])


def shard(planned: Sequence[Planned], index: int, count: int) -> list[Planned]:
    """Dealt in turn, each shape's kernels starting one shard on, so that none gets all the slow."""
    alike = groupby(planned, lambda pair: (pair[0].op, pair[0].shape, pair[0].dtype))
    return [
        pair
        for start, (_, pairs) in enumerate(alike)
        for place, pair in enumerate(pairs)
        if (start + place) % count == index - 1
    ]


def answers(record: Record, case: Case) -> bool:
    """Whether resuming may keep `record` for `case`. A crash is kept, or it would only recur."""
    sweep = msgspec.json.decode(msgspec.json.encode(case.sweep))
    return record.status != "ok" or (
        set(case.checks) <= set(record.checks) and record.sweep == sweep
    )
