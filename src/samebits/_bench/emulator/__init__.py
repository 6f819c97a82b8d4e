"""Triton's interpreter with a GPU's arithmetic. docs/reference/gpu.md gives its limits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

from samebits._bench.emulator.launches import Launch, switches, watching_launches
from samebits._bench.emulator.limits import adopt_caveats, caveats, forget_caveats
from samebits._core.errors import UsageError
from samebits._core.gpus import gpu_name, interpreting_triton, marked_as_emulated

__all__ = [
    "Launch",
    "adopt_caveats",
    "caveats",
    "emulate",
    "forget_caveats",
    "switches",
    "watching_launches",
]

# Until the harness has switched to `caveats()`.
vars(caveats).update(noted=set(), launched=set(), forget_caveats=forget_caveats)


def caveat(suspect: bool) -> None:
    return None


# The interpreter has no public hooks, so each version's internals have to be tried.
_TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


def emulate(gpu: str) -> AbstractContextManager[None]:
    """Inside the block, Triton kernels take CPU tensors and `tl.dot` gives `gpu`'s bits.

    `gpu` is "a100", "ada", "h100" or "b200". Set TRITON_INTERPRET=1 before Triton is imported.
    Arithmetic that no real GPU's results have confirmed raises a UserWarning.
    """
    name = gpu_name(gpu)
    _require_interpreter()
    return _emulating(name)


@contextmanager
def _emulating(gpu: str) -> Iterator[None]:
    from samebits._bench.emulator.interpreter import patched

    with patched(gpu), marked_as_emulated(gpu):
        yield


def _require_interpreter() -> None:
    if not find_spec("triton"):
        raise UsageError("emulation needs Triton, which is not installed")
    too_late = UsageError(
        "emulation runs in Triton's interpreter: set TRITON_INTERPRET=1 before Triton is imported"
    )
    if not interpreting_triton():
        raise too_late
    import triton

    if ".".join(triton.__version__.split(".")[:2]) not in _TRITON_VERSIONS:
        oldest, newest = _TRITON_VERSIONS[0], _TRITON_VERSIONS[-1]
        raise UsageError(
            f"emulation knows the interpreter of Triton {oldest} to {newest}, and this is Triton "
            f"{triton.__version__}. Install one of those: pip install 'triton=={newest}.*'"
        )
    if isinstance(triton.language.sum, triton.JITFunction):
        raise too_late
