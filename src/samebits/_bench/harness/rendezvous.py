"""How ranks reach the process that measures: by queues in a torch.distributed store.

A store reaches other hosts, and still works when a process group is stuck.

Under torchrun, the first process measures, and each of the others is an agent that starts one rank.
An agent never runs a kernel itself, since torchrun ends the whole job if one of its processes dies.
"""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty
from typing import Any

import torch.distributed as dist

from samebits._bench.harness.supervisor import Worker
from samebits._core.ranks import AGENTS

LAUNCHER = f"{__package__}.rank:Launcher"
_DONE = "done"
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


def torchrun_store() -> StoreAddress:
    return StoreAddress(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.environ[AGENTS]
    )


def tell_agents(message: object) -> None:
    """Have the other processes stop their ranks, and start new ones if the message says how."""
    store = torchrun_store().connect()
    for agent in range(1, int(os.environ["WORLD_SIZE"])):
        StoreQueue(store, f"agent/{agent}").put(message)


@contextmanager
def leading() -> Iterator[bool]:
    """Yield whether this process is the one to measure. The others wait until it has finished."""
    store, number, _ = next(dist.rendezvous("env://"))
    # A job may run several commands, and torchrun may restart it. Its store outlasts both.
    job = f"samebits/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    os.environ[AGENTS] = f"{job}/{store.add(f'{job}/commands/{number}', 1)}"
    try:
        if number:
            _be_an_agent(number)
        yield not number
    finally:
        if not number:
            tell_agents(_DONE)
        del os.environ[AGENTS]


def _be_an_agent(number: int) -> None:
    with ExitStack() as running:
        for message in iter(StoreQueue(torchrun_store().connect(), f"agent/{number}").get, _DONE):
            running.close()
            store, size, device_type, gpu = message or (None, 0, None, None)
            if number < size:
                launcher = Worker(LAUNCHER, gpu=gpu)
                running.callback(launcher.stop)
                device = f"cuda:{os.environ['LOCAL_RANK']}" if device_type == "cuda" else "cpu"
                launcher.call("start", store, size, {number: device})
