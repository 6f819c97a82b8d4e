"""The checks. Each is one function that yields its series, given an op and a sweep.

`_core/suites/checks.py` is their table. A check yields the series of every tier, and the harness
leaves out those that the sweep does not want.
"""

import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.checks import batching, caching, execution, masking
from samebits._bench.ops.base import Op
from samebits._bench.ops.series import Series
from samebits._core import cuda
from samebits._core.suites.case import Sweep
from samebits._core.suites.checks import CHECKS


def series_of(check: str, op: Op, sweep: Sweep) -> list[Series]:
    """Call the function that has the check's name."""
    (module,) = (m for m in (batching, caching, execution, masking) if hasattr(m, check))
    return list(getattr(module, check)(op, sweep))


def why_skipped(check: str, kernel: Kernel, device: torch.device) -> str | None:
    """Say why the check does not apply to this kernel or device, if it does not."""
    match CHECKS[check].needs:
        case "importable" if kernel.spec is None:
            return "the kernel has no importable name; define it at the top level of a module"
        case "importable":
            return cuda.why_no_second_process(device)
        case "cpu" if device.type != "cpu":
            return "applies to the CPU"
        case "cuda" if device.type != "cuda":
            return "applies to CUDA GPUs"
        case "paged" if not kernel.serving:
            return "applies to kernels that take a paged cache"
        case "variants" if not (kernel.example and kernel.example.variants):
            return "applies to a function that is given variants"
        case "tokens" if kernel.example and not kernel.example.sequence:
            return "applies to a function that is given a sequence"
    return kernel.skips.get(check)
