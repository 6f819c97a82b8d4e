"""What a record of the op `server` holds beside the usual fields."""

from msgspec import Struct


class Server(Struct, frozen=True, kw_only=True):
    engine: str | None = None
