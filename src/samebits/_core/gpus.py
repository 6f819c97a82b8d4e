"""The GPUs that can be emulated, and which of them is being emulated now."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from samebits._core.errors import UsageError, known

GPUS = {"a100": 80, "ada": 89, "h100": 90, "b200": 100}  # compute capabilities

_entered: list[str] = []


def gpu_name(text: object) -> str:
    return known("GPU", str(text).strip().lower(), GPUS)


def emulated_gpu() -> str | None:
    return _entered[-1] if _entered else None


@contextmanager
def marked_as_emulated(gpu: str) -> Iterator[None]:
    _entered.append(gpu)
    try:
        yield
    finally:
        _entered.pop()


def interpreting_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def refuse_interpreter() -> None:
    """Raise if Triton would interpret its kernels, which gives bits that no GPU would."""
    if interpreting_triton():
        raise UsageError(
            "TRITON_INTERPRET is set, and Triton's interpreter does not give a GPU's bits. Unset "
            "it: --emulate and samebits.emulate run a kernel's compiled code without a GPU"
        )
