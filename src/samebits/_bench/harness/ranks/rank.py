"""One rank: it does what its team asks, on its own shard."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.emulator import caveats
from samebits._bench.harness.ranks.mail import BEATS, Reply, post, take
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.timing import time_workloads
from samebits._bench.ops.matmul import Matmul
from samebits._bench.ops.tp_matmul import Shard, TPMatmul
from samebits._core import pulse
from samebits._core.bits import as_integers
from samebits._core.errors import describe, root_traceback
from samebits._core.flags import with_flags
from samebits._core.ranks import RANKS, backend_for
from samebits._core.records.record import Timing
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape
from samebits._core.text import plural

_BEAT_EVERY = 0.1  # seconds


class Rank:
    """Every process of the default group makes one. A smaller group is its first ranks."""

    def __init__(
        self,
        store: "dist.Store",
        device: torch.device,
        timeout: timedelta,
        kernel: Kernel | None = None,  # otherwise the team says how to find it
    ) -> None:
        self._store, self._device, self._given = store, device, kernel
        self._number, self._timeout = dist.get_rank(), timeout
        self._groups: dict[int, dist.ProcessGroup] = {}  # by size, those that hold this rank
        self._subjects: dict[int, Subject] = {}
        self._last_beat = 0.0

    def close(self) -> None:
        self._subjects.clear()
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])

    def serve(self) -> bool:
        """Waits for one request, and replies. Returns false when there will be no more."""
        request = take(self._store, f"to/{self._number}")
        if request is None:
            return False
        method, flags, arguments = request
        caveats.forget_caveats()
        pulse.listeners.append(self._beat)
        try:
            with with_flags(**flags), torch.inference_mode(False), torch.no_grad():
                value = getattr(self, method)(*arguments)
            noted, launched = frozenset(caveats.noted), frozenset(caveats.launched)
            reply = Reply("returned", value, noted=noted, launched=launched)
        except NotImplementedError as refusal:
            reply = Reply("declined", describe(refusal), place=self._store.add("failures", 1))
        except Exception as error:
            reply = Reply(
                "raised", describe(error), root_traceback(error), self._store.add("failures", 1)
            )
        finally:
            pulse.listeners.remove(self._beat)
        post(self._store, f"from/{self._number}", reply)
        if reply.kind == "raised":
            self.close()  # ranks that wait for this one then fail too
        return True

    def load(self, source: str | bytes | None, shape: Shape, dtype: str) -> None:
        """Every rank is asked at once, since each has a say in making a group."""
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

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Any:
        with self._among(schedule.ranks) as subject:
            outputs = subject.outputs_here(inputs, schedule)
        subject.caller.check_weights()
        if schedule.rank != self._number:
            return None
        return outputs.keys, as_integers(outputs.values).cpu().numpy()

    def timings(self, ranks: int, sweep: Sweep) -> list[Timing]:
        """Throughput is that of all the ranks, so one device's ceilings say nothing of it."""
        label = f"{{}}, {plural(ranks, 'rank')}"
        with self._among(ranks) as subject:
            return [
                replace(timing, label=label.format(timing.label), of_bandwidth=None, of_matmul=None)
                for timing in time_workloads(subject, sweep)
            ]

    @contextmanager
    def _among(self, ranks: int) -> Iterator[Subject]:
        """Their group stands as the default, or a kernel that names none would wait for all."""
        world, dist.group.WORLD = dist.group.WORLD, self._groups[ranks]
        try:
            yield self._subjects[ranks]
        finally:
            dist.group.WORLD = world

    def _beat(self, _: str | None) -> None:
        if time.monotonic() - self._last_beat > _BEAT_EVERY:
            self._last_beat = time.monotonic()
            self._store.add(BEATS, 1)
