"""All that `locate` found. docs/reference/api.md describes the fields."""

from dataclasses import dataclass
from typing import Literal

from samebits._core.records.record import Env
from samebits._diagnose.model.locate.blame import BlamedOp
from samebits._hf.tracing import Culprit
from samebits._report.model.location import location_text


@dataclass(frozen=True)
class PairedToken:
    place: tuple[int, int]  # a sequence and a position in it
    id: int | None  # None if it came as a vector
    text: str | None


@dataclass(frozen=True)
class LayerDrift:
    layer: str  # its number, or "output"
    tokens: int
    differing: int
    max_abs: float  # over the values that are finite in both runs
    relative: float  # the median of `by_token`, over the tokens that differ
    # The norm of the difference over that of the first run's row, for each of Location.tokens.
    by_token: tuple[float | Literal["nonfinite"] | None, ...]


@dataclass(frozen=True)
class OutputDrift:
    rows: int
    identical_rows: int
    nonfinite_rows: int
    max_abs: float
    mean_kl: float | None  # None unless the model reads token ids


@dataclass(frozen=True, kw_only=True, repr=False)
class Location:
    """Where two runs of the same tokens first differ. `str()` gives the command's text."""

    verdict: Literal["same", "differs", "nonfinite", "inconclusive"]
    model: str
    dtype: str
    runs: tuple[str, str]
    culprit: Culprit | None
    nonfinite: Culprit | None  # where the first NaN or infinity appears
    nonfinite_runs: tuple[str, ...]
    ops: tuple[BlamedOp, ...] = ()
    commands: tuple[str, ...] = ()
    notes: tuple[str, ...]
    not_compared: tuple[str, ...]
    tokens: tuple[PairedToken, ...]
    layers: tuple[LayerDrift, ...]
    # By what is left on stock kernels: "all", one op family, or "none".
    families: dict[str, OutputDrift]
    remaining: Culprit | None = None  # with every family invariant
    uncovered: tuple[str, ...] = ()
    error: str | None = None  # of a further run, made to blame ops
    env: Env

    def __str__(self) -> str:
        return location_text(self)

    __repr__ = __str__  # so that a notebook, or a failed assert, shows the finding
