"""Starting ranks. They are a worker's children, so none outlives whoever asked for it."""

import multiprocessing
import os
import sys
from collections.abc import Mapping
from multiprocessing.connection import wait
from threading import Thread

import torch
import torch.distributed as dist

from samebits._bench.harness.ranks.mail import FOREVER, LOST, Reply, World, post
from samebits._bench.harness.ranks.rank import Rank
from samebits._bench.harness.supervisor import ending
from samebits._core import pulse
from samebits._core.ranks import backend_for


class RankLauncher:
    def __init__(self) -> None:
        # Forked ranks share this process's import of torch, which has started no thread or GPU.
        self._context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

    def start(self, world: World, gpus: Mapping[int, int]) -> None:
        """Starts each rank that `gpus` has a device for, and tells the team when one ends."""
        process = self._context.Process  # type: ignore[attr-defined]
        ranks = {n: process(target=_run, args=(world, n, gpu)) for n, gpu in gpus.items()}
        for rank in ranks.values():
            rank.start()
        numbers = {rank.sentinel: number for number, rank in ranks.items()}

        def watch() -> None:
            number = numbers[wait(list(numbers))[0]]
            ranks[number].join()
            post(world.address.connect(), LOST, f"rank {number} {ending(ranks[number].exitcode)}")

        Thread(target=watch, daemon=True).start()


def _run(world: World, number: int, gpu: int) -> None:
    pulse.listeners.clear()  # the launcher's
    device = torch.device("cuda", gpu) if world.device_type == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.update(RANK=str(number), WORLD_SIZE=str(world.size))
    store = world.address.connect()
    # It is the team that decides when a rank has hung.
    dist.init_process_group(
        backend_for(device.type), timeout=FOREVER, world_size=world.size, rank=number, store=store
    )
    rank = Rank(store, device, FOREVER)
    post(store, f"from/{number}", Reply("returned"))
    while rank.serve():
        pass
