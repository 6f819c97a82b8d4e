"""What a record of the op `server` holds beside the usual fields."""

from typing import Any, Literal

from msgspec import Struct

# name: what is compared
SERVER_CHECKS = {
    "rerun": "the same request again",
    "batch": "alone against among others",
    "prefix": "a cold prompt against a cached one",
}


class Server(Struct, frozen=True, kw_only=True):
    url: str  # of the endpoint, without credentials or query
    engine: str | None = None
    version: str | None = None
    evidence: Literal["logprobs", "tokens", "text"] = "logprobs"  # the most that replies held
    parameters: dict[str, Any] = {}  # that every request stated
    refused: tuple[str, ...] = ()  # parameters that the server would not take
    cache_switch: str | None = None  # the field that kept `rerun` and `batch` from the cache
    requests: int = 0  # that were sent, retries included
    retries: int = 0
    differing: dict[str, int] = {}  # by check: trials
    outputs: dict[str, int] = {}  # by check: the most distinct texts that one prompt got
    traces: str | None = None  # their folder
