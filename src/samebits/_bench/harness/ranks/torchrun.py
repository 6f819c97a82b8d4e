"""A command under torchrun: its first process measures, and each process starts one rank.

torchrun ends a whole job when one of its processes dies, so those never run a kernel themselves.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch.distributed as dist

from samebits._bench.harness.ranks.mail import StoreAddress, post, take
from samebits._bench.harness.supervisor import Worker
from samebits._core.ranks import AGENTS

LAUNCHER = f"{__package__}.launch:RankLauncher"
_DONE = "done"


def address() -> StoreAddress:
    return StoreAddress(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.environ[AGENTS]
    )


def tell_agents(message: object) -> None:
    """A world to start a rank of, with the GPU to emulate. Any message ends the rank before."""
    store = address().connect()
    turn = store.add("turns", 1)
    for agent in range(1, int(os.environ["WORLD_SIZE"])):
        post(store, f"agent/{agent}/{turn}", message)


@contextmanager
def leading() -> Iterator[bool]:
    """Whether this process is the one to measure. The others get here once it has finished."""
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
    store = address().connect()
    messages: Iterator[Any] = (take(store, f"agent/{number}/{turn}") for turn in count(1))
    message = next(messages)
    while message != _DONE:
        world, gpu = message or (None, None)
        worker = Worker(LAUNCHER, gpu=gpu) if world and number < world.size else None
        try:
            if worker:
                worker.send("start", world, {number: int(os.environ["LOCAL_RANK"])})
            message = next(messages)
        finally:
            if worker:
                worker.stop()
