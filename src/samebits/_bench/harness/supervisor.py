"""An object in another process, which may crash or hang without harm to this one."""

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any

import psutil

from samebits._core.errors import KernelError
from samebits._core.pulse import beat

HUNG = "hung: no progress within --hang-limit"
THREAD_NAME = "samebits-supervisor"
_TICK = 0.25  # seconds
_COMPILING = 10  # times the hang limit, while a program that the kernel started is at work
_LAST_LINES, _LINE = 150, 400


class WorkerLost(KernelError):
    """The worker died or hung. `output` is the last that it printed, which ends with its stack."""

    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


def hang_cause(limit: float) -> str:
    return f"{HUNG} {limit:g} s"


class Worker:
    """Holds `host(*arguments)`, named as module:Class, in a fresh Python process.

    Not multiprocessing, which would run the user's script again, and leaves orphans.
    Whoever makes one must `stop` it.
    """

    def __init__(
        self,
        host: str,
        *arguments: Any,
        gpu: str | None = None,  # to emulate
        cwd: str | None = None,
        variables: Mapping[str, str] = {},
    ) -> None:
        self._pid: int | None = None
        # The standard library goes first, since a kernel's folder may hold a types.py.
        path = [sysconfig.get_path("stdlib"), *map(os.path.abspath, sys.path)]
        environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(path)}
        keeper = [sys.executable, "-PS", str(Path(__file__).with_name("keeper.py"))]
        self._keeper = subprocess.Popen(
            [*keeper, str(os.getpid()), sys.executable, "-Pum", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=environment | ({"TRITON_INTERPRET": "1"} if gpu else {}),
            # Ctrl-C is for this process to handle.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._messages: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._printed: deque[str] = deque(maxlen=_LAST_LINES)
        self._readers = [
            Thread(target=read, args=(pipe,), name=THREAD_NAME, daemon=True)
            for read, pipe in ((self._read, self._keeper.stdout), (self._echo, self._keeper.stderr))
        ]
        for reader in self._readers:
            reader.start()
        self.send(host, gpu, os.environ.get("PYTHONPATH", ""), *arguments)

    def call(self, method: str, *arguments: Any, **limits: Any) -> Any:
        self.send(method, *arguments)
        return self.receive(**limits)

    def send(self, method: str, *arguments: Any) -> None:
        assert self._keeper.stdin is not None
        self._printed.clear()
        with suppress(OSError):  # it has died, and `receive` will say how
            self._keeper.stdin.write(pickle.dumps((method, arguments)))
            self._keeper.stdin.flush()

    def receive(
        self,
        hang_limit: float = inf,
        deadline: float = inf,
        on_stage: Callable[[str], None] = lambda _: None,
    ) -> Any:
        """What the method returned. Raises its error, WorkerLost, or TimeoutError at `deadline`."""
        if self._pid is None:  # importing torch is slow, and is no hang
            self._pid = self._reply(inf, deadline, on_stage)
        return self._reply(hang_limit, deadline, on_stage)

    def stop(self, grace: float = 0) -> None:
        """End the worker and all that it started. It has `grace` seconds for its exit handlers."""
        if not self._readers:
            return
        assert self._keeper.stdin is not None
        with suppress(OSError):
            self._keeper.stdin.close()
        try:
            self._wait(grace)
        finally:
            self._keeper.terminate()
            self._wait(60)  # a GPU's driver may be slow to let go
            self._signal_all("SIGKILL")  # in case the keeper was itself killed
        while self._readers:
            self._readers.pop().join(5)

    def _reply(self, hang_limit: float, deadline: float, on_stage: Callable[[str], None]) -> Any:
        while True:
            match self._next_message(hang_limit, deadline):
                case "returned", value:
                    return value
                case "raised", error:
                    raise error
                case "beat", str(stage):
                    on_stage(stage)
                case "failed", cause:
                    raise self._lost(f"was ended by {cause}")
                case "ended", status:
                    raise self._lost(ending(status))

    def _next_message(self, hang_limit: float, deadline: float) -> tuple[str, Any]:
        # Counted in ticks, so that time spent suspended is not held against the kernel.
        silent, idle, worked = 0.0, 0.0, inf
        while idle <= hang_limit and silent <= _COMPILING * hang_limit:
            if time.monotonic() > deadline:
                raise TimeoutError
            beat()  # this process may be a worker too, and is not the one that hangs
            with suppress(Empty):
                return self._messages.get(timeout=_TICK)
            silent, idle = silent + _TICK, idle + _TICK
            if hang_limit / 2 < idle:
                before, worked = worked, self._seconds_in_programs()
                if _TICK / 10 < worked - before < inf:
                    idle, worked = 0.0, inf
        if self._signal_all("SIGUSR1"):
            self._wait(2)
        raise self._lost(hang_cause(hang_limit))

    def _seconds_in_programs(self) -> float:
        """The CPU time of what the worker has started, such as a compiler."""
        with suppress(psutil.Error):
            worker = psutil.Process(self._pid)
            running = (sum(each.cpu_times()[:4]) for each in worker.children(recursive=True))
            return sum(running) + sum(worker.cpu_times()[2:4])  # the last are its ended children
        return inf

    def _lost(self, cause: str) -> WorkerLost:
        self.stop()
        output = re.sub(r"(?m)^Extension modules: .*", "", "".join(self._printed))
        return WorkerLost(cause, output.strip())

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)

    def _signal_all(self, name: str) -> bool:
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._keeper.pid, signal.Signals[name])
                return True
        return False

    def _read(self, replies: IO[bytes]) -> None:
        with replies, suppress(Exception):  # its end, or a message that a death cut short
            while True:
                self._messages.put(pickle.load(replies))
        self._messages.put(("ended", None))

    def _echo(self, output: IO[bytes]) -> None:
        """What a kernel prints is kept apart from the findings."""
        with io.TextIOWrapper(output, errors="backslashreplace") as text:
            while line := text.readline(_LINE):
                self._printed.append(line)
                with suppress(OSError, ValueError):
                    sys.stderr.write(line)


def ending(status: int | None) -> str:
    if status is None:
        return "died"
    if status >= 0:
        return f"exited with status {status if status < 256 else hex(status)}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
