"""Queues in a torch.distributed store."""

import pickle
import time
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty
from typing import Any

import torch.distributed as dist

FOREVER = timedelta(days=20)  # about the most that torch's milliseconds hold
_PIECE = 2**22  # a TCPStore takes at most 8 MiB at a time


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str

    def connect(self) -> "dist.Store":
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.host, self.port))


class StoreQueue:
    """A queue to which any process may `put`. Only one object may `get` from it."""

    def __init__(self, store: "dist.Store", name: str) -> None:
        self._store, self._taken = dist.PrefixStore(name, store), 0

    def put(self, message: object) -> None:
        data, key = pickle.dumps(message), str(self._store.add("sent", 1))
        starts = range(0, len(data), _PIECE)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", data[start : start + _PIECE])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))

    def get(self, timeout: float | None = None) -> Any:
        key, start = str(self._taken + 1), time.monotonic()
        while timeout and not self._store.check([key]):  # the store's own timeout logs an error
            if (waited := time.monotonic() - start) > timeout:
                raise Empty
            time.sleep(max(waited / 4, 5e-4))
        self._store.wait([key], FOREVER)
        pieces = [f"{key}/{number}" for number in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, pieces))
        for name in (key, *pieces):
            self._store.delete_key(name)
        self._taken += 1
        return pickle.loads(data)
