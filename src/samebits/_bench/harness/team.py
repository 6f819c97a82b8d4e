"""Sending requests to the ranks from the process that measures, and gathering the replies."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from typing import Any
from uuid import uuid4

import msgspec
import torch
import torch.distributed as dist

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import adopt_caveats
from samebits._bench.harness.rendezvous import (
    LAUNCHER,
    StoreAddress,
    StoreQueue,
    tell_agents,
    torchrun_store,
)
from samebits._bench.harness.supervisor import Worker, WorkerLost, next_message, unpacked
from samebits._bench.harness.worker import Message
from samebits._bench.ops.outputs import Outputs
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.errors import KernelError, RankLost, Unsupported, describe
from samebits._core.flags import current_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.ranks import AGENTS, RANKS, most_ranks
from samebits._core.records.record import Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.text import listing, plural

HANG_LIMIT = 300.0  # seconds, where the caller sets none; also the least allowed for loading
_AFTER_AN_ERROR = 15.0  # seconds for the other ranks to fail too, or for a death to be told
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class Team:
    """A team starts its ranks at first use, and again after losing one. The caller must stop it."""

    def __init__(self, hang_limit: float, cwd: str) -> None:
        self._hang_limit, self._cwd = HANG_LIMIT if hang_limit == inf else hang_limit, cwd
        self._held = ExitStack()
        self._requests: list[StoreQueue] = []  # a queue for each rank that is running
        self._loaded: tuple[TPMatmul, Kernel] | None = None
        self._serve_here: Callable[[], object] | None = None

    def join(
        self, store: "dist.Store", size: int, serve_here: Callable[[], object] | None = None
    ) -> None:
        """Use ranks that are running. If this process is the first, `serve_here` does its part."""
        self._requests = [StoreQueue(store, f"to/{rank}") for rank in range(size)]
        self._replies, self._serve_here = StoreQueue(store, "replies"), serve_here

    def stop(self) -> None:
        self._requests, self._loaded = [], None
        self._held.close()

    def outputs(self, op: TPMatmul, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        schedule = op.explicit(schedule)
        if reason := op.why_not(schedule.ranks):
            raise Unsupported(f"{schedule.ranks} ranks cannot be tried: {reason}")
        if schedule.rank >= schedule.ranks:
            raise Unsupported(f"a group of {schedule.ranks} has no rank {schedule.rank}")
        self._load(op, kernel)
        by_rank = self._ask(op, schedule.ranks, "outputs", inputs, schedule)
        return by_rank[schedule.rank].to(op.device)

    def timings(self, op: TPMatmul, kernel: Kernel, sweep: Sweep) -> tuple[Timing, ...]:
        """Time the kernel on several ranks. Throughput is that of all of them together."""
        self._load(op, kernel)
        ranks = _timed_ranks(op)
        return tuple(
            msgspec.structs.replace(timing, label=f"{timing.label}, {plural(ranks, 'rank')}")
            for timing in self._ask(op, ranks, "timings", ranks, sweep)[0]
        )

    def _load(self, op: TPMatmul, kernel: Kernel) -> None:
        if self._loaded != (op, kernel):
            source = None if self._serve_here else kernel.spec or _pickled(kernel)
            if not self._requests:
                self._start(op.device)
            self._ask(op, len(self._requests), "load", source, op.shape, op.dtype_name)
            self._loaded = op, kernel

    def _start(self, device: torch.device) -> None:
        size = max(ranks for ranks in RANKS if ranks <= most_ranks(device)[0])
        devices, variables = {0: str(device)}, {}
        if AGENTS in os.environ:
            address = replace(torchrun_store(), prefix=f"samebits/{uuid4()}")
            tell_agents((address, size, device.type, emulated_gpu()))
            self._held.callback(tell_agents, None)
        else:
            address, devices = self._local_store(), dict.fromkeys(range(size), "cpu")
            if device.type == "cuda":
                first, present = device.index or 0, torch.cuda.device_count()
                devices = {rank: f"cuda:{(first + rank) % present}" for rank in devices}
            variables = {f"{library}_SOCKET_IFNAME": _LOOPBACK for library in ("GLOO", "NCCL")}
        launcher = Worker(LAUNCHER, cwd=self._cwd, variables=variables)
        self._held.callback(launcher.stop)
        launcher.call("start", address, size, devices)
        self.join(address.connect(), size)

    def _local_store(self) -> StoreAddress:
        """Start a store on loopback. Left to itself, it would listen on every interface."""
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        options: Any = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        servers = [dist.TCPStore(host, port, is_master=True, **options)]
        self._held.callback(servers.clear)
        return StoreAddress(host, port, "samebits")

    def _ask(self, op: TPMatmul, ranks: int, method: str, *arguments: Any) -> dict[int, Any]:
        """Return what `method` returns on each of the first `ranks`, or raise the first error."""
        # The same at every size, so that `ranks` does not change the thread count too.
        flags = current_flags() | {"threads": max(1, torch.get_num_threads() // _timed_ranks(op))}
        for requests in self._requests[:ranks]:
            requests.put((flags, method, *arguments))
        if self._serve_here:
            self._serve_here()
        limit = max(HANG_LIMIT, self._hang_limit) if method == "load" else self._hang_limit
        values = {}
        try:
            replies = self._gather(ranks, limit)
            for rank, reply in replies.items():  # as they came, so a cause is before its effects
                values[rank], caveats = unpacked(reply, f"a call on rank {rank}")
                adopt_caveats(caveats)
        except WorkerLost as lost:
            self.stop()
            raise RankLost(f"during {lost.cause.stage}, {lost}") from lost
        except (KernelError, NotImplementedError) as error:
            if len(replies) == ranks and all(map(_declined, replies.values())):
                raise
            self._loaded = None  # the ranks are out of step, and need new groups
            if isinstance(error, KernelError):
                raise
            raise KernelError(
                f"on rank {rank}, the kernel declined a call that other ranks took: {error}"
            ) from None
        return values

    def _gather(self, ranks: int, limit: float) -> dict[int, Message]:
        """Wait for each rank's reply. Ranks that an error has left waiting are stopped."""
        replies: dict[int, Message] = {}
        while waiting := [str(rank) for rank in range(ranks) if rank not in replies]:
            errors = [reply for reply in replies.values() if reply[0] != "returned"]
            patience = limit if all(map(_declined, errors)) else min(limit, _AFTER_AN_ERROR)
            kind, content = message = next_message(self._replies.get, patience)
            if kind == "hung" and errors:
                self.stop()
                break
            if kind == "hung":
                stage = f"a call on rank{'s' * (len(waiting) > 1)} {listing(waiting)} of {ranks}"
                unpacked(message, stage)  # raises
            rank, replies[rank] = content
            if replies[rank][0] == "ended":  # which is the cause of any errors that came before
                return {rank: replies[rank]}
        return replies


def _declined(reply: Message) -> bool:
    return reply[0] == "raised" and isinstance(reply[1][0], NotImplementedError)


def _timed_ranks(op: TPMatmul) -> int:
    """Return the most ranks that have a GPU or a thread each, but at least two if possible."""
    room = max(2, torch.get_num_threads()) if op.device.type == "cpu" else inf
    return max(ranks for ranks in op.rank_counts if ranks <= room)


def _pickled(kernel: Kernel) -> bytes:
    """Copy a function that no other process can import, such as one in the user's script."""
    import cloudpickle

    try:
        return cloudpickle.dumps(kernel.function)
    except Exception as error:
        raise Unsupported(
            "the ranks need a copy of the kernel, so define it at the top level of a module: "
            f"{describe(error)}"
        ) from None
