"""Messages between a team and its ranks. They go by a store, which works when a group is stuck."""

import pickle
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

FOREVER = timedelta(days=20)  # about the most that torch's milliseconds hold
LOST = "lost"  # the mailbox in which a rank's death is told
BEATS = "beats"  # counts signs of progress
_PIECE = 2**22  # a TCPStore takes at most 8 MiB at a time


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str

    def connect(self) -> "dist.Store":
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.host, self.port))


@dataclass(frozen=True)
class World:
    address: StoreAddress
    size: int
    device_type: str


@dataclass(frozen=True)
class Reply:
    kind: Literal["returned", "declined", "raised"]
    value: Any = None  # or why there is none
    traceback: str | None = None
    place: int = 0  # among the failures: the first is the cause of the others
    noted: frozenset[str] = frozenset()  # as in `emulation.caveats`
    launched: frozenset[str] = frozenset()


def post(store: "dist.Store", box: str, message: object) -> None:
    data = pickle.dumps(message)
    starts = range(0, len(data), _PIECE)
    for number, start in enumerate(starts):
        store.set(f"{box}/{number}", data[start : start + _PIECE])  # type: ignore[arg-type]
    store.set(box, str(len(starts)))


def take(store: "dist.Store", box: str) -> Any:
    """Waits for a message, and empties the box."""
    store.wait([box], FOREVER)
    pieces = [f"{box}/{number}" for number in range(int(store.get(box)))]
    data = b"".join(map(store.get, pieces))
    for key in (box, *pieces):
        store.delete_key(key)
    return pickle.loads(data)
