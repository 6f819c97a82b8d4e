"""What a record of the op `model` holds beside the usual fields."""

from msgspec import Struct


class Flip(Struct, frozen=True, kw_only=True):
    request: int
    position: int
    margin: float  # between the top two logits of plain decoding; 0 is a tie


class Divergence(Struct, frozen=True, kw_only=True):
    """Where a real model's path would first have chosen another token than plain decoding."""

    request: int
    step: int  # among the new tokens, from 0
    margin: float
    context: str
    plain: str
    other: str


class Drafting(Struct, frozen=True, kw_only=True):
    """How a model did as its own draft. q is the draft's distribution, and p is the target's."""

    drafted: int
    accepted: int
    max_ratio_error: float
    acceptance_lost: float


class Lookup(Struct, frozen=True, kw_only=True):
    """How prompt lookup compares with plain decoding, at each of two n-gram lengths."""

    lengths: tuple[int, ...]
    aligned_sequences: tuple[int, ...]
    disagreeing_sequences: int  # in which the lengths leave plain decoding at different tokens


class Batched(Struct, frozen=True, kw_only=True):
    """One schedule of a real model's check. Both sizes are None if texts share their batches."""

    batch: int | None
    padding: int | None
    rows: int
    identical_rows: int
    max_abs: float
    fault: bool = False


class Decoding(Struct, frozen=True, kw_only=True):
    """How one path through a model compares with plain decoding."""

    rows: int
    identical_rows: int
    mean_kl: float
    max_kl: float
    flip_count: int
    tied_flips: int
    flips: tuple[Flip, ...]
    sequences: int
    aligned_sequences: int
    first_divergence: Divergence | None
    tokens_per_second: float
    drafting: Drafting | None = None
    lookup: Lookup | None = None
    nonfinite_rows: int = 0
    schedules: tuple[Batched, ...] = ()
