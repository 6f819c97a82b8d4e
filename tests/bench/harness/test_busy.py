"""A timing that a busy machine disturbed is taken again, and then has no ratio."""

import os
import subprocess
import sys
import time
from itertools import chain, repeat

import pytest

from samebits._bench.harness import timing
from samebits._core import busy
from small import measured

READ = busy.Watch.read  # before the tests' fixture makes every machine look idle


@pytest.mark.parametrize(
    ("spent", "waited", "ranks", "cores", "disturbed"),
    [
        ({}, 0.03, 1, 2, False),
        ({}, 0.9, 1, 2, True),
        ({"stolen": 0.8}, 0, 1, 2, True),
        ({"paging": 0.5}, 0, 1, 2, True),
        ({"all_cpu": 4}, 0, 1, 2, True),  # on the hyperthreads beside ours
        ({"all_cpu": 4}, 0, 2, 4, False),  # that is the other rank
        ({"own_cpu": 0.8}, 0.6, 2, 2, False),  # two ranks and their threads, on two cores
        ({"own_cpu": 0.6}, 0.6, 2, 2, True),
        ({"own_cpu": 0.3, "all_cpu": 0.6}, 0.6, 2, 2, True),  # they are held to a quota
        ({"all_cpu": 30}, 0, 1, 64, False),  # a large host, with cores to spare
        ({"clock": 0.005, "own_cpu": 0.01, "all_cpu": 0.02, "stolen": 0.01}, 0, 1, 2, False),
    ],
)
def test_each_way_of_being_busy(spent, waited, ranks, cores, disturbed):
    idle = {"clock": 1, "own_cpu": 2, "all_cpu": 2, "stolen": 0, "paging": 0}
    assert busy.is_disturbed(busy.Counters(**idle | spent), waited, ranks, cores) == disturbed


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux counts waits")
def test_a_real_rival_for_our_cpu_is_seen():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})  # the rival inherits it
    command = [sys.executable, "-Suc", "print()\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            watch, end = busy.Watch(), time.thread_time() + 0.1
            while time.thread_time() < end:
                pass
            waited, disturbed = READ(watch)
        finally:
            rival.kill()
            os.sched_setaffinity(0, allowed)
    assert disturbed and waited > 0.2


@pytest.mark.parametrize(
    ("busy_at_first", "gpu_in_use", "disturbed"),
    [(0, False, False), (5, False, False), (99, False, True), (0, True, True)],
)
def test_a_disturbed_timing_is_taken_again(monkeypatch, busy_at_first, gpu_in_use, disturbed):
    readings = chain([(1.5, True)] * busy_at_first, repeat((0.0, False)))
    monkeypatch.setattr(busy.Watch, "read", lambda _: next(readings))
    monkeypatch.setattr(timing.cuda, "used_by_others", lambda _: gpu_in_use)
    monkeypatch.setitem(timing._CEILING_SIZES, "cpu", (64, 8))
    timing.ceilings.cache_clear()
    record = measured("matmul", "portable", ["rerun"], timed_seconds=1e-9, timed_batch=(2,))
    timing.ceilings.cache_clear()
    assert len(record.timings) == 3
    for taken in record.timings:
        assert taken.disturbed == (taken.vs_torch is None) == (taken.of_matmul is None) == disturbed
