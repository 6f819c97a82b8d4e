"""Starts a worker, and kills it with all that it started once it, or its parent, has ended.

Run as a script: `keeper.py PARENT_PID COMMAND...`. It has to be a process of its own, since a
parent that is killed cleans nothing up, and nothing runs in a worker that hangs holding the GIL.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000


def main() -> None:
    parent = psutil.Process(int(sys.argv[1]))
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    _adopt_descendants()
    worker = subprocess.Popen(sys.argv[2:], stdin=sys.stdin, stdout=sys.stdout, stderr=sys.stderr)
    with suppress(psutil.Error):
        while worker.poll() is None and not stops and _is_alive(parent):
            time.sleep(0.1)
    _kill_descendants()
    with suppress(OSError):
        sys.stdout.buffer.write(pickle.dumps(("ended", worker.returncode)))
        sys.stdout.buffer.flush()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # outside Linux, orphans are found only by their group


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _adopt_descendants() -> None:
    if sys.platform == "win32":
        # Descendants join this job, and Windows kills them when its one handle closes with us.
        system = ctypes.windll.kernel32
        job, limits = system.CreateJobObjectW(None, None), (ctypes.c_uint32 * 36)()
        limits[4] = _KILL_ON_JOB_CLOSE
        system.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        system.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # -1 is this process
        return
    signal.signal(signal.SIGUSR1, lambda *_: None)  # sent to the group, and meant for the worker
    if sys.platform == "linux":  # even a daemon that leaves the session stays our descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants() -> None:
    while sys.platform != "win32" and (left := psutil.Process().children(recursive=True)):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()


if __name__ == "__main__":
    main()
