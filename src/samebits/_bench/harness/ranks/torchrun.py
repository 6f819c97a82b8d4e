"""A command under torchrun: its first process measures, and each process starts one rank.

torchrun ends a whole job when one of its processes dies, so those never run a kernel themselves.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from samebits._bench.harness.ranks.store import StoreAddress, StoreQueue
from samebits._bench.harness.supervisor import Worker
from samebits._core.ranks import AGENTS

LAUNCHER = "samebits._bench.harness.rank:Launcher"
_DONE = "done"


def address() -> StoreAddress:
    return StoreAddress(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.environ[AGENTS]
    )


def tell_agents(message: object) -> None:
    """Have the other processes stop their ranks, and start new ones if the message says how."""
    store = address().connect()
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
        for message in iter(StoreQueue(address().connect(), f"agent/{number}").get, _DONE):
            running.close()
            store, size, device_type, gpu = message or (None, 0, None, None)
            if number < size:
                launcher = Worker(LAUNCHER, gpu=gpu)
                running.callback(launcher.stop)
                device = f"cuda:{os.environ['LOCAL_RANK']}" if device_type == "cuda" else "cpu"
                launcher.call("start", store, size, {number: device})
