"""Telling whether other work on the machine disturbed a timing."""

import time
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

from samebits._core.records.record import MAX_WAITED

_TICKS = 0.02  # seconds by which the system's counters, which move in ticks, may be off
_PAGE_IN = 1e-4  # the least seconds that a page takes to come back from disk


@dataclass(frozen=True)
class Counters:
    """These are running totals, in seconds."""

    clock: float
    own_cpu: float
    all_cpu: float  # of every process on the machine
    stolen: float  # by the host of this virtual machine
    paging: float  # that this process waited for memory that was on disk


class Watch:
    """A watch starts when it is made. `ranks` is the number of processes that are being timed."""

    def __init__(self, ranks: int = 1) -> None:
        self._ranks, self._waits, self._start = ranks, _cpu_waits(), _counters()

    def read(self) -> tuple[float | None, bool]:
        """Return the seconds that threads waited for each second, and whether it was disturbed."""
        now = _counters()
        spent = Counters(*(b - a for a, b in zip(astuple(self._start), astuple(now), strict=True)))
        waits = [total - self._waits.get(thread, 0) for thread, total in _cpu_waits().items()]
        waited = sum(waits) / 1e9 / spent.clock if waits else None
        cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
        return waited, is_disturbed(spent, waited or 0, self._ranks, cores)


def is_disturbed(spent: Counters, waited: float, ranks: int, cores: int) -> bool:
    """Return whether enough time was lost, or enough cores were shared, to move a median.

    Threads wait for a CPU because of other processes, a container's quota, or too many threads.
    Hyperthreads share a core, so other work that fills the physical cores also slows a thread that
    never waits. Outside Linux, only that second kind can be seen.
    """
    cores_used, ours = (spent.all_cpu - _TICKS) / spent.clock, ranks * spent.own_cpu / spent.clock
    crowded = cores_used - ours > MAX_WAITED * cores
    if ranks > 1 and ours > cores / 2 and not crowded:
        waited = 0  # ranks that fill the machine wait for one another, which is part of their cost
    stolen = max(0.0, spent.stolen - _TICKS) / max(spent.all_cpu, spent.clock)
    lost = waited + stolen + spent.paging / spent.clock
    return lost > MAX_WAITED or (crowded and cores_used > 0.9 * cores)


def _counters() -> Counters:
    system, stat = psutil.cpu_times(), Path("/proc/self/stat")
    major_faults = int(stat.read_bytes().rpartition(b")")[2].split()[9]) if stat.exists() else 0
    return Counters(
        clock=time.perf_counter(),
        own_cpu=time.process_time(),
        all_cpu=system.user + system.system + getattr(system, "nice", 0),
        stolen=getattr(system, "steal", 0),
        paging=major_faults * _PAGE_IN,
    )


def _cpu_waits() -> dict[str, int]:
    """Return the nanoseconds that each thread was ready to run and had no CPU. Only Linux says."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            waits[path.parent.name] = int(path.read_bytes().split()[1])
    return waits
