"""The checks. Each is one function from an op and a sweep to the series that it tries."""

from collections.abc import Callable
from typing import Any

import torch

from samebits._checks import batching, caching, execution, masking
from samebits._checks.series import Series
from samebits._kernels.kernel import Kernel
from samebits._suites.case import Sweep

CHECK_FUNCTIONS: dict[str, Callable[[Any, Sweep], list[Series]]] = {
    function.__name__: function
    for function in (
        execution.rerun,
        execution.process,
        execution.threads,
        execution.graph,
        execution.layout,
        batching.batch,
        batching.position,
        batching.neighbours,
        masking.padding,
        masking.page,
        masking.stale,
        masking.poison,
        caching.cache,
        caching.chunk,
        caching.chain,
        caching.tree,
        caching.rollback,
    )
}


def why_skipped(check: str, kernel: Kernel, device: torch.device) -> str | None:
    if check == "process" and kernel.spec is None:
        return "the kernel has no importable name; define it at the top level of a module"
    if check == "threads" and device.type != "cpu":
        return "applies to the CPU"
    if check == "graph" and device.type != "cuda":
        return "applies to CUDA GPUs"
    if check == "page" and not kernel.serving:
        return "applies to kernels that take a paged cache"
    return None
