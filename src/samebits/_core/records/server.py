"""What a record of the op `server` holds beside the usual fields."""

from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct

# The checks of every probe, with what each compares.
SERVER_CHECKS = {
    "rerun": "the same request again",
    "batch": "alone against among others",
    "prefix": "a cold prompt against a cached one",
}
PROBE_CHECKS = SERVER_CHECKS | {"against": "this server against the other"}


class Caveat(StrEnum):
    """What limits a verdict. `_report.diagnose.probe` has the sentence for each."""

    # Why a trial does not count.
    FAILED = auto()
    OVERFLOWED = auto()
    EMPTY = auto()
    STORED_REPLY = auto()
    RETRIED = auto()
    NO_OVERLAP = auto()
    CACHE_MOVED = auto()
    CACHE_MISSED = auto()
    # Why a check has no verdict.
    UNFINISHED = auto()
    MOSTLY_LOST = auto()
    NO_RERUNS = auto()
    RERUNS_DIFFER = auto()
    # What a check's verdict leaves open.
    SERVER_CHANGED = auto()
    FEW_DIFFER = auto()
    NEVER_HIT = auto()
    HITS_UNREPORTED = auto()
    LENGTHS_MISSED = auto()
    COMPANY_MISSING = auto()
    OTHER_MODEL = auto()
    OTHER_TEMPLATE = auto()
    LOGPROBS_MISSING = auto()
    NOT_FINITE = auto()
    # What weakens every verdict.
    UNLISTED_MODEL = auto()
    OWN_PENALTY = auto()
    NO_LOGPROBS = auto()
    ROUNDED = auto()
    SHORT_REPLIES = auto()


class Note(Struct, frozen=True, omit_defaults=True):
    kind: Caveat
    count: int = 0
    total: int = 0
    detail: str | None = None  # a name, or an HTTP status: shown, never parsed


class Server(Struct, frozen=True, kw_only=True):
    url: str  # of the endpoint, without credentials, query or private path
    engine: str | None = None
    version: str | None = None
    evidence: Literal["logprobs", "tokens", "text"] = "logprobs"  # the most that replies held
    parameters: dict[str, Any] = {}  # that every compared request stated
    refused: tuple[str, ...] = ()  # parameters that the server would not take
    cache_switch: str | None = None  # the field that kept `rerun` and `batch` from the cache
    cache_block: int | None = None  # tokens in a block of the prefix cache, if hits were reported
    against: str | None = None  # the other server's URL, or the earlier probe's file
    requests: int = 0  # that were sent, retries included
    retries: int = 0
    differing: dict[str, int] = {}  # by check: trials
    outputs: dict[str, int] = {}  # by check: the most distinct texts that one prompt got
    notes: dict[str, tuple[Note, ...]] = {}  # by check, and under "all" for the whole probe
    traces: str | None = None  # their folder
