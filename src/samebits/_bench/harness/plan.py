"""Choosing the cases to measure, from a suite and the command line's options."""

import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel, kernel_names
from samebits._core.errors import UsageError
from samebits._core.gpus import emulated_gpu
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.suite import Selection, Suite, list_cases


def plan(suite: Suite, chosen: Selection, device: torch.device) -> list[tuple[Case, Kernel]]:
    """Return each case with its kernel, for measuring in this process."""
    cases = chosen_cases(suite, chosen, device)
    return [(case, find_kernel(case.op, case.kernel, case.dtype, suite.folder)) for case in cases]


def chosen_cases(suite: Suite, chosen: Selection, device: torch.device) -> list[Case]:
    """Return the cases that the suite and the options select. This imports no user's module."""
    cases = list_cases(suite, chosen, device.type == "cuda" or bool(emulated_gpu()), kernel_names)
    if not cases:
        asked = " ".join(chosen.options()) or "on this device"
        raise UsageError(
            f"no case of the suite {suite.name} matches {asked}. "
            "`samebits list` shows which kernels, dtypes and checks each op has."
        )
    for name in chosen.kernel:
        ops = {case.op for case in cases if case.kernel == name}
        if not ops and name != "all":
            raise UsageError(f"{name} is not a kernel of any op that was chosen")
        if not is_builtin(name) and len(ops) > 1 and not chosen.op:
            raise UsageError(f"say which op {name} computes, for example with --op matmul")
    return cases
