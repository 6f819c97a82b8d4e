"""What a verdict from the interpreter must say beside it."""

import sys
import warnings

from samebits._core.gpus import emulated_gpu, interpreting_triton

_STOCK_INTERPRETER = (
    "Triton's interpreter may be the cause, and not the kernel: its tl.dot depends on a row's "
    "place, and its bf16 is wrong. Measure again with samebits.emulate or --emulate"
)
_NO_LAUNCH = "no Triton kernel ran, so these are the CPU's own bits"

noted: set[str] = set()
launched: set[str] = set()  # the names of the kernels that have run


def note(text: str) -> None:
    if text not in noted:
        warnings.warn(text, stacklevel=1)
        noted.add(text)


def forget_caveats() -> None:
    noted.clear()
    launched.clear()


def caveat(suspect: bool) -> str | None:
    """For all that ran since `forget_caveats`. `suspect` says that it differed or was wrong."""
    if emulated_gpu():
        return "; ".join(sorted(noted)) or (None if launched else _NO_LAUNCH)
    interpreted = interpreting_triton() and "triton.runtime.interpreter" in sys.modules
    return _STOCK_INTERPRETER if suspect and interpreted else None
