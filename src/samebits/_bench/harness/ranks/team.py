"""The ranks, as the process that measures sees them."""

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import caveats
from samebits._bench.harness.ranks import torchrun
from samebits._bench.harness.ranks.mail import BEATS, LOST, Reply, StoreAddress, World, post, take
from samebits._bench.harness.supervisor import Worker, WorkerLost, hang_cause
from samebits._bench.ops.base import Outputs
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.errors import KernelError, RankLost, Unsupported, describe
from samebits._core.flags import current_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.pulse import beat
from samebits._core.ranks import AGENTS, RANKS, most_ranks
from samebits._core.records.record import Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.text import listing

HANG_LIMIT = 300.0  # seconds, where the caller sets none; also the least allowed for starting
_AFTER_AN_ERROR = 15.0  # seconds for the other ranks to fail too, or for a death to be told
_LONGEST_PAUSE = 0.05
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class RankTraceback(Exception):
    """Carries a rank's traceback into the record."""


class Team:
    """Starts its ranks at first use, and again after it has lost one. `stop` it."""

    def __init__(self, hang_limit: float, cwd: str) -> None:
        self._hang_limit, self._cwd = HANG_LIMIT if hang_limit == inf else hang_limit, cwd
        self._held = ExitStack()
        self._store: dist.Store | None = None
        self._size = 0
        self._loaded: tuple[TPMatmul, Kernel] | None = None
        self._serve_own: Callable[[], object] | None = None

    def join(self, store: "dist.Store", serve_own: Callable[[], object]) -> None:
        """Use ranks that are already running, of which this process is the first."""
        self._store, self._size, self._serve_own = store, dist.get_world_size(), serve_own

    def stop(self) -> None:
        self._store = self._loaded = None
        self._held.close()

    def outputs(self, op: TPMatmul, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        schedule = op.explicit(schedule)
        if reason := op.why_not(schedule.ranks):
            raise Unsupported(f"{schedule.ranks} ranks cannot be tried: {reason}")
        if schedule.rank >= schedule.ranks:
            raise Unsupported(f"a group of {schedule.ranks} has no rank {schedule.rank}")
        self._load(op, kernel)
        keys, bits = self._ask(op, schedule.ranks, "outputs", inputs, schedule)[schedule.rank]
        return Outputs(keys, torch.from_numpy(bits).view(op.dtype).to(op.device), schedule.distinct)

    def timings(self, op: TPMatmul, kernel: Kernel, sweep: Sweep) -> tuple[Timing, ...]:
        self._load(op, kernel)
        ranks = _timed_ranks(op)
        return tuple(self._ask(op, ranks, "timings", ranks, sweep)[0])

    def _load(self, op: TPMatmul, kernel: Kernel) -> None:
        if self._loaded != (op, kernel):
            source = None if self._serve_own else kernel.spec or _pickled(kernel)
            if self._store is None:
                self._start(op.device)
            self._ask(op, self._size, "load", source, op.shape, op.dtype_name)
            self._loaded = op, kernel

    def _start(self, device: torch.device) -> None:
        size = self._size = max(ranks for ranks in RANKS if ranks <= most_ranks(device)[0])
        if AGENTS in os.environ:
            address = replace(torchrun.address(), prefix=f"samebits/{uuid4()}")
            world, gpus, variables = World(address, size, device.type), {0: device.index}, {}
            torchrun.tell_agents((world, emulated_gpu()))
            self._held.callback(torchrun.tell_agents, None)
        else:
            world = World(self._local_store(), size, device.type)
            present = torch.cuda.device_count() if device.type == "cuda" else 1
            gpus = {rank: ((device.index or 0) + rank) % present for rank in range(size)}
            variables = {f"{library}_SOCKET_IFNAME": _LOOPBACK for library in ("GLOO", "NCCL")}
        worker = Worker(torchrun.LAUNCHER, gpu=emulated_gpu(), cwd=self._cwd, variables=variables)
        self._held.callback(worker.stop)
        self._store = world.address.connect()
        try:
            worker.call("start", world, gpus)
        except WorkerLost as lost:
            raise self._lost(f"the process that starts the ranks {lost}") from None
        self._gather(size, max(HANG_LIMIT, self._hang_limit))

    def _local_store(self) -> StoreAddress:
        """Left to itself, a store would listen on every interface."""
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        servers = [
            dist.TCPStore(
                host,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        ]
        self._held.callback(servers.clear)
        return StoreAddress(host, port, "samebits")

    def _ask(self, op: TPMatmul, ranks: int, method: str, *arguments: Any) -> list[Any]:
        """What `method` returns on each of the first `ranks`."""
        assert self._store is not None
        # The same at every size, so that `ranks` does not change the thread count too.
        flags = current_flags() | {"threads": max(1, torch.get_num_threads() // _timed_ranks(op))}
        for rank in range(ranks):
            post(self._store, f"to/{rank}", (method, flags, arguments))
        if self._serve_own:
            self._serve_own()
        replies = self._gather(ranks, self._hang_limit)
        if all(reply.kind == "declined" for reply in replies.values()):
            raise Unsupported(replies[0].value)
        if fault := _first_fault(replies):
            self._loaded = None  # the ranks are out of step, and need new groups
            raise KernelError(fault[0]) from fault[1]
        for reply in replies.values():
            caveats.noted.update(reply.noted)
            caveats.launched.update(reply.launched)
        return [replies[rank].value for rank in range(ranks)]

    def _gather(self, ranks: int, limit: float) -> dict[int, Reply]:
        store, replies = self._store, dict[int, Reply]()
        assert store is not None
        # Silence is counted in pauses, so that time spent suspended is not held against the kernel.
        waited, silent, beats = 0.0, 0.0, -1
        while True:
            for rank in range(ranks):
                if rank not in replies and store.check([f"from/{rank}"]):
                    replies[rank], silent = take(store, f"from/{rank}"), 0.0
            if not (waiting := [str(rank) for rank in range(ranks) if rank not in replies]):
                return replies
            if store.check([LOST]):
                raise self._lost(take(store, LOST))
            raised = any(reply.kind == "raised" for reply in replies.values())
            if silent > (min(limit, _AFTER_AN_ERROR) if raised else limit):
                which = f"rank{'s' * (len(waiting) > 1)} {listing(waiting)} of {ranks}"
                if fault := _first_fault(replies):
                    raise self._lost(f"{fault[0]}, and left {which} waiting") from fault[1]
                raise self._lost(f"{which} {hang_cause(limit)}")
            pause = min(_LONGEST_PAUSE, max(waited / 4, 5e-4))
            time.sleep(pause)
            beat()
            before, beats = beats, store.add(BEATS, 0)
            waited, silent = waited + pause, silent + pause if beats == before else 0.0

    def _lost(self, cause: str) -> RankLost:
        self.stop()
        return RankLost(cause)


def _first_fault(replies: dict[int, Reply]) -> tuple[str, Exception | None] | None:
    for rank, reply in sorted(replies.items(), key=lambda item: item[1].place):
        if reply.kind != "returned":
            what = "the kernel declined a call that other ranks took: " * (reply.kind == "declined")
            cause = (
                RankTraceback(f"on rank {rank}:\n{reply.traceback}") if reply.traceback else None
            )
            return f"on rank {rank}, {what}{reply.value}", cause
    return None


def _timed_ranks(op: TPMatmul) -> int:
    """The most that have a GPU or a thread each, but two if possible, or nothing is exchanged."""
    room = max(2, torch.get_num_threads()) if op.device.type == "cpu" else inf
    return max(ranks for ranks in op.rank_counts if ranks <= room)


def _pickled(kernel: Kernel) -> bytes:
    """For a function that no other process can import, such as one in the user's script."""
    import cloudpickle

    try:
        return cloudpickle.dumps(kernel.function)
    except Exception as error:
        raise Unsupported(
            "the ranks need a copy of the kernel, so define it at the top level of a module: "
            f"{describe(error)}"
        ) from None
