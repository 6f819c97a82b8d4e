"""Lists the GPUs that can be emulated, and knows which of them is being emulated now."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from samebits._core.errors import UsageError, known


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # the most bytes that one program may have
    memory_gib: int


CARDS = {
    "a100": Card(80, 108, 163 * 1024, 80),
    "ada": Card(89, 128, 99 * 1024, 24),  # an RTX 4090
    "h100": Card(90, 132, 227 * 1024, 80),
    "b200": Card(100, 148, 227 * 1024, 180),
}
GPUS = {name: card.capability for name, card in CARDS.items()}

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


def refuse_interpreter() -> None:
    """Raise if Triton would interpret its kernels, which gives bits that no GPU would."""
    if os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"):
        raise UsageError(
            "TRITON_INTERPRET is set, and Triton's interpreter does not give a GPU's bits. Unset "
            "it: --emulate and samebits.emulate run a kernel's compiled code without a GPU"
        )
