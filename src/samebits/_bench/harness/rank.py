"""Running a team's requests on one rank, in a process of ours or in the user's own group."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.emulator import caveats, forget_caveats
from samebits._bench.harness.rendezvous import FOREVER, StoreAddress, StoreQueue
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.team import HANG_LIMIT, Team
from samebits._bench.harness.timing import time_here
from samebits._bench.harness.worker import answer
from samebits._bench.ops.matmul import Matmul
from samebits._bench.ops.outputs import Outputs
from samebits._bench.ops.tp_matmul import Shard, TPMatmul
from samebits._core import pulse
from samebits._core.errors import KernelError, describe
from samebits._core.flags import with_flags
from samebits._core.ranks import RANKS, backend_for
from samebits._core.records.record import Record, Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape

_calls = count()  # of `measure_together`, each of which needs its own keys in the store


class Rank:
    """A rank serves the team's requests. A group of N consists of the first N ranks."""

    def __init__(
        self,
        store: "dist.Store",
        device: torch.device,
        timeout: timedelta,
        kernel: Kernel | None = None,  # otherwise the team says how to find it
    ) -> None:
        self._device, self._given = device, kernel
        self._number, self._timeout = dist.get_rank(), timeout
        self.requests = StoreQueue(store, f"to/{self._number}")
        self._replies = StoreQueue(store, "replies")
        self._subjects: dict[int, Subject] = {}  # by size, for the groups that hold this rank
        self._groups: dict[int, dist.ProcessGroup] = {}

    def close(self) -> None:
        self._subjects.clear()
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])

    def serve(self) -> bool:
        """Wait for one request, and reply. Return false when there will be no more."""
        if (request := self.requests.get()) is None:
            return False
        kind, content = answer(partial(self._call, *request), self._replies.put)
        self._replies.put(("rank", (self._number, (kind, content))))
        if kind == "raised" and isinstance(content[0], KernelError):
            del content  # its traceback holds the group open
            self.close()  # ranks that wait for this one then fail too
        return True

    def _call(self, flags: dict[str, Any], method: str, *arguments: Any) -> Any:
        forget_caveats()
        try:
            with with_flags(**flags), torch.inference_mode(False), torch.no_grad():
                return getattr(self, method)(*arguments), caveats()
        except NotImplementedError:
            raise
        except Exception as error:
            raise KernelError(f"on rank {self._number}, {describe(error)}") from error

    def load(self, source: str | bytes | None, shape: Shape, dtype: str) -> None:
        """Make the groups and shards. Every rank is asked at once, as `new_group` requires."""
        self.close()
        backend = backend_for(self._device.type)
        for size in (size for size in RANKS if size <= dist.get_world_size()):
            group = dist.new_group(list(range(size)), self._timeout, backend)
            if self._number < size:
                self._groups[size] = group
        wanted = pickle.loads(source) if isinstance(source, bytes) else source
        kernel = self._given or find_kernel(TPMatmul.name, wanted, dtype)
        whole = Matmul(shape, dtype, self._device)
        self._subjects = {
            size: Subject(Shard(whole, group), kernel) for size, group in self._groups.items()
        }

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs | None:
        with self._among(schedule.ranks) as subject:
            outputs = subject.outputs_here(inputs, schedule)
        subject.caller.check_weights()
        return outputs.to(torch.device("cpu")) if schedule.rank == self._number else None

    def timings(self, ranks: int, sweep: Sweep) -> list[Timing]:
        with self._among(ranks) as subject:
            return [timing for _, timing in time_here(subject, sweep, ranks)]

    @contextmanager
    def _among(self, ranks: int) -> Iterator[Subject]:
        """Make the group of `ranks` the default, so that a kernel need not name it."""
        world, dist.group.WORLD = dist.group.WORLD, self._groups[ranks]
        try:
            yield self._subjects[ranks]
        finally:
            dist.group.WORLD = world


class Launcher:
    """A launcher starts ranks as a worker's children, so that they all end with that worker."""

    def start(self, address: StoreAddress, size: int, devices: Mapping[int, str]) -> None:
        """Start each rank that has a device here, and tell the team when one of them ends."""
        # Forked ranks share this process's import of torch, which has started no thread or GPU.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        ranks = {
            n: context.Process(target=_run, args=(address, size, n, devices[n])) for n in devices
        }
        for rank in ranks.values():
            rank.start()
        numbers = {rank.sentinel: number for number, rank in ranks.items()}

        def watch() -> None:
            number = numbers[wait(list(numbers))[0]]
            ranks[number].join()
            ended = "ended", ranks[number].exitcode
            StoreQueue(address.connect(), "replies").put(("rank", (number, ended)))

        Thread(target=watch, daemon=True).start()


def _run(address: StoreAddress, size: int, number: int, device_name: str) -> None:
    pulse.listeners.clear()  # the launcher's
    device, store = torch.device(device_name), address.connect()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.update(RANK=str(number), WORLD_SIZE=str(size))
    # It is the team that decides when a rank has hung.
    dist.init_process_group(
        backend_for(device.type), timeout=FOREVER, world_size=size, rank=number, store=store
    )
    rank = Rank(store, device, FOREVER)
    while rank.serve():
        pass


def measure_together(
    measure: Callable[[], Record], team: Team, kernel: Kernel, device: torch.device
) -> Record:
    """Measure on the user's own process group. Every rank calls this, and gets the record.

    Rank 0 calls `measure`, which uses `team`, and the other ranks serve it.
    """
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"samebits/{next(_calls)}", dist.group.WORLD.get_group_store())
    rank, size = Rank(store, device, timedelta(seconds=HANG_LIMIT), kernel), dist.get_world_size()
    record = None
    try:
        if dist.get_rank() == 0:
            team.join(store, size, rank.serve)
            record = measure()
        else:
            while rank.serve():
                pass
            record = rank.requests.get()
    finally:
        for other in range(1, size) if dist.get_rank() == 0 else ():
            for message in (None, record):
                StoreQueue(store, f"to/{other}").put(message)
        rank.close()
    if record is None:
        raise RuntimeError("rank 0 failed while it measured")
    return record
