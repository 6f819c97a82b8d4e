"""Runs Triton kernels on a CPU as the PTX that a GPU gets. docs/reference/gpu.md has the limits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

from samebits._bench.emulator.launches import Launch, switches, watching_launches
from samebits._bench.emulator.limits import adopt_caveats, caveats, forget_caveats
from samebits._core.errors import UsageError
from samebits._core.gpus import gpu_name, marked_as_emulated, refuse_interpreter

__all__ = [
    "Launch",
    "adopt_caveats",
    "caveats",
    "emulate",
    "forget_caveats",
    "switches",
    "watching_launches",
]


def emulate(gpu: str) -> AbstractContextManager[None]:
    """Inside the block, Triton compiles kernels for `gpu`, and their PTX runs on CPU tensors.

    `gpu` is "a100", "ada", "h100" or "b200". A launch raises NotImplementedError if it needs an
    instruction that is not emulated. It warns of a load outside every tensor, and of arithmetic
    that no real GPU's results have confirmed.
    """
    name = gpu_name(gpu)
    if not find_spec("triton"):
        raise UsageError("emulation needs Triton, which is not installed")
    refuse_interpreter()
    return _emulating(name)


@contextmanager
def _emulating(gpu: str) -> Iterator[None]:
    from samebits._bench.emulator.driver import Driver, answering_for, driving

    forget_caveats()
    with driving(Driver(gpu)), answering_for(gpu), marked_as_emulated(gpu):
        yield
