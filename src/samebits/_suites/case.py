"""What to measure: one op, kernel, dtype and shape, and the sizes to sweep."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from samebits._suites.shapes import Shape, shape_text

Size = Annotated[int, Meta(ge=1, le=2**20)]
Sizes = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=1024)]
SmallSizes = Annotated[tuple[Annotated[int, Meta(ge=1, le=256)], ...], Meta(min_length=1)]


def around_powers_of_two(low: int, high: int) -> tuple[int, ...]:
    powers = (2**bit for bit in range(low.bit_length() - 1, high.bit_length()))
    return tuple(sorted({power + step for power in powers for step in (-1, 0, 1)} - {0}))


class Sweep(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The sizes that a case visits. docs/suites.md explains each."""

    batch: Sizes = (*range(1, 66), *around_powers_of_two(128, 512))
    sizes: Sizes = (1, 2, 3, 8, 17, 64, 130, 257, 513)
    lengths: Sizes | None = None
    drafts: SmallSizes = (1, 2, 3, 4, 7, 8, 16)
    trees: SmallSizes = (4, 16, 64)
    threads: SmallSizes = (2, 3, 4)
    reruns: Annotated[int, Meta(ge=1, le=100_000)] = 32
    realistic: Literal["every", "fewer"] = "every"
    drift_context: Annotated[int, Meta(ge=16, le=2**20)] = 72
    timed_batch: Sizes = (1, 8)
    timed_prefill: Sizes = (256,)
    timed_seconds: Annotated[float, Meta(ge=0, le=600)] = 0.1


@dataclass(frozen=True)
class Case:
    op: str
    kernel: str
    dtype: str
    shape: Shape
    checks: tuple[str, ...]
    sweep: Sweep

    @property
    def id(self) -> str:
        return f"{self.op}/{self.kernel}/{self.dtype}/{shape_text(self.op, self.shape)}"
