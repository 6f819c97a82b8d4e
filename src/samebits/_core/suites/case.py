"""What to measure: one op, kernel, dtype and shape, and the sizes to sweep."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from samebits._core.errors import UsageError, known
from samebits._core.suites.shapes import Shape, shape_text

Size = Annotated[int, Meta(ge=1, le=2**20)]
Sizes = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=1024)]
SmallSizes = Annotated[tuple[Annotated[int, Meta(ge=1, le=256)], ...], Meta(min_length=1)]

LARGEST = 8193  # one past the largest threshold that the wide sweep covers


def around_powers_of_two(low: int, high: int) -> tuple[int, ...]:
    powers = (2**bit for bit in range(low.bit_length() - 1, high.bit_length()))
    return tuple(sorted({power + step for power in powers for step in (-1, 0, 1)} - {0}))


def ladder(low: int, high: int) -> list[int]:
    """Return one past each power of two from `low`, and then `high`."""
    steps = (2**bit + 1 for bit in range(low.bit_length() - 1, high.bit_length()))
    return sorted({high, *(step for step in steps if step < high)})


def default_lengths(context: int) -> tuple[int, ...]:
    """Return both sides of every likely block edge."""
    return tuple(n for n in (2, 3, 5, *around_powers_of_two(8, context)) if n <= context)


class Sweep(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The sizes that a case visits. docs/reference/suites.md explains each."""

    batch: Sizes = (*range(1, 66), *around_powers_of_two(128, 512))
    sizes: Sizes = (1, 2, 3, 8, 17, 64, 130, 257, 513)
    lengths: Sizes | None = None
    drafts: SmallSizes = (*range(1, 9), 16)
    trees: SmallSizes = (4, 16, 64)
    threads: SmallSizes = (2, 3, 4)
    reruns: Annotated[int, Meta(ge=1, le=100_000)] = 32
    realistic: Literal["every", "fewer"] = "every"
    drift_context: Annotated[int, Meta(ge=16, le=2**20)] = 72
    timed_batch: Sizes = (1, 8)
    timed_prefill: Sizes = (256,)
    timed_seconds: Annotated[float, Meta(ge=0, le=600)] = 0.1
    wide: bool | Literal["user"] | None = None
    wide_batch: Size | None = None
    wide_context: Size | None = None
    wide_shapes: bool = False
    widen_args: bool = True
    wide_work: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    wide_seconds: Annotated[float, Meta(ge=0, le=1e6)] | None = None

    @property
    def is_wide(self) -> bool:
        """Whether the wide sweep runs. By default it does, unless the sweep lists its sizes."""
        lists = ("batch", "sizes", "lengths", "drafts", "trees")
        unlisted = all(getattr(self, key) == getattr(Sweep(), key) for key in lists)
        return unlisted if self.wide is None else self.wide is True

    @property
    def largest_call(self) -> int:
        """The most rows or tokens that the wide sweep puts in a call."""
        return self.wide_batch or LARGEST

    def within(self, shape: Mapping[str, Any]) -> "Sweep":
        """Narrow the sweep to a shape that the user named, and to its context if it has one."""
        context = None if "context" in shape else self.wide_context
        return self.but(wide_shapes=False, wide_context=context)

    def but(self, **changes: object) -> "Sweep":
        return msgspec.structs.replace(self, **changes)


def parse_sweep(keys: Mapping[str, Any]) -> Sweep:
    for key in keys:
        known("sweep key", str(key), Sweep.__struct_fields__)
    listed = {key: list(value) if type(value) is range else value for key, value in keys.items()}
    try:
        return msgspec.convert(listed, Sweep)
    except msgspec.ValidationError as error:
        raise UsageError(f"sweep: {error}") from None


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


def split_case(text: str) -> dict[str, str] | None:
    """Split a case's id into its parts. A kernel named by its file holds slashes of its own."""
    parts = re.fullmatch(r"(?P<op>[^/]+)/(?P<kernel>.+)/(?P<dtype>[^/]+)/(?P<shape>[^/]+)", text)
    return parts.groupdict() if parts else None
