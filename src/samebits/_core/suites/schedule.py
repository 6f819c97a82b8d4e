"""A schedule is one way to turn an op's inputs into kernel calls. A trial compares two."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from samebits._core.errors import UsageError

# "sharp" is the second set of order-sensitive inputs. A witness selects it by `Schedule.sharp`.
Inputs = Literal["realistic", "sensitive", "sharp"]
INPUTS: tuple[Inputs, ...] = ("sensitive", "realistic")
Neighbours = Literal["other", "huge", "zero", "nan", "inf", "masked"]

_Positive = Annotated[int, Meta(ge=1, le=2**24)]
_Count = Annotated[int, Meta(ge=0, le=2**24)]


class Schedule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """A schedule says how to make the calls. Witnesses store it, so its fields never change."""

    count: _Positive = 1  # rows or requests that are compared; later ones only fill the last call
    batch: _Positive = 1  # rows or requests to a call
    shift: _Count = 0  # places by which each call is rotated
    neighbours: Neighbours | None = None  # what replaces the odd-numbered rows or requests
    masked: bool = False  # every row has the same entries at -inf, as under a grammar
    distinct: _Count = 0  # rows or requests repeat after this many; 0 for never
    sharp: bool = False  # order-sensitive inputs are of the op's second kind, if it has one
    layout: str | None = None  # operand:arrangement
    pad_before: _Count = 0
    pad_after: _Count = 0

    prefix: _Count = 0  # tokens already in the cache
    tokens: _Positive = 1  # tokens that follow it
    step: _Count = 0  # tokens to a call; 0 for all at once
    tree: bool = False
    ragged: bool = False  # each request's prefix is shortened by a different amount
    neighbour_prefix: _Count | None = None
    neighbour_tokens: _Count | None = None
    page_size: _Positive | None = None
    shuffle_pages: bool = False
    shared: _Count = 0  # leading tokens whose pages are shared by the requests that repeat
    max_kv_len: _Count = 0  # the bound that a paged kernel is given, if that is higher
    spare: _Count = 0  # unused cache slots that the kernel is handed
    unseen: Literal["garbage", "nan"] | None = None  # what unused slots hold; else zeros
    accepted: _Count = 0  # tokens verified, with the rejected ones, before decoding goes on
    rejected: _Count = 0

    threads: Annotated[int, Meta(ge=1, le=256)] | None = None
    ranks: Annotated[int, Meta(ge=0, le=256)] = 0  # how many share K; 0 for the usual number
    rank: _Count = 0  # the rank whose result is read
    process: bool = False
    graph: bool = False
    variant: _Count = 0  # which of a function's variants is called in its place, from 1
    # The kernel starts afresh, and its first call has this many rows or requests, and tokens.
    first_batch: _Count = 0
    first_tokens: _Positive = 1

    def but(self, **changes: object) -> "Schedule":
        return msgspec.structs.replace(self, **changes)

    @property
    def filled(self) -> int:
        """The rows or requests in all the calls together."""
        return -(-self.count // self.batch) * self.batch

    @property
    def is_finite(self) -> bool:
        """Whether its inputs are all finite, as they must be to measure accuracy or drift."""
        strange = self.neighbours in ("nan", "inf", "masked") or self.unseen == "nan"
        return not (strange or self.masked)

    @property
    def first_call(self) -> "Schedule":
        return Schedule(batch=self.first_batch, tokens=self.first_tokens, distinct=1)

    def text(self) -> str:
        fields = msgspec.to_builtins(self) or {"count": 1}
        return ",".join(key if value is True else f"{key}={value}" for key, value in fields.items())


def parse_schedule(text: str) -> Schedule:
    fields = {key: value or True for key, _, value in (p.partition("=") for p in text.split(","))}
    try:
        return msgspec.convert(fields, Schedule, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad schedule {text!r}: {error}") from None
