"""Running an object in a worker process, which may crash or hang without harm to this one."""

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

from samebits._bench.harness.worker import Message
from samebits._core.errors import KernelError, UsageError
from samebits._core.gpus import emulated_gpu
from samebits._core.pulse import beat
from samebits._core.records.cause import Cause, Kind

THREAD_NAME = "samebits-supervisor"
_TICK = 0.25  # seconds
_COMPILING = 10  # times the hang limit, while a program that the kernel started is at work
_LAST_LINES, _LINE = 150, 400
# Sent by a user, a job scheduler or the out-of-memory killer, and not by a fault in the code.
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGXCPU")


class WorkerLost(KernelError):
    """The worker died or hung. `output` is the last that it printed, which ends with its stack."""

    def __init__(self, how: str, cause: Cause) -> None:
        super().__init__(f"a worker was lost: it {how}")
        self.cause, self.output = cause, ""


class RemoteTraceback(Exception):
    """Carries the traceback of an exception in another process."""


class Worker:
    """A worker holds `host(*arguments)` in a Python process of its own. `host` is module:Class.

    A call starts a new process if none is running, and the caller must `stop` the last one. This is
    not multiprocessing, which would run the user's script again, and leaves orphans.
    """

    def __init__(
        self,
        host: str,
        *arguments: Any,
        hang_limit: float = inf,
        gpu: str | None = None,  # to emulate; by default, the one that this process emulates
        cwd: str | None = None,
        variables: Mapping[str, str] = {},
    ) -> None:
        self.hang_limit, self.cwd = hang_limit, cwd or os.getcwd()
        self._host, self._arguments, self._gpu, self._variables = host, arguments, gpu, variables
        self._keeper: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None
        self._printed: deque[str] = deque(maxlen=_LAST_LINES)

    def launch(self) -> None:
        """Start a process unless one is running, and do not wait for it."""
        if self._keeper and self._keeper.poll() is None:
            return
        self.stop()
        gpu = self._gpu or emulated_gpu()
        # The standard library goes first, since a kernel's folder may hold a types.py.
        path = [sysconfig.get_path("stdlib"), *map(os.path.abspath, sys.path)]
        environment = {**os.environ, **self._variables, "PYTHONPATH": os.pathsep.join(path)}
        keeper = [sys.executable, "-PS", str(Path(__file__).with_name("keeper.py"))]
        self._keeper = subprocess.Popen(
            [*keeper, str(os.getpid()), sys.executable, "-Pum", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.cwd,
            env=environment,
            # Ctrl-C is for this process to handle.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._messages: SimpleQueue[Message] = SimpleQueue()
        self._readers = [
            Thread(target=read, args=(pipe,), name=THREAD_NAME, daemon=True)
            for read, pipe in ((self._read, self._keeper.stdout), (self._echo, self._keeper.stderr))
        ]
        for reader in self._readers:
            reader.start()
        self._send(self._host, gpu, os.environ.get("PYTHONPATH", ""), *self._arguments)

    def start(self) -> None:
        """Launch, and wait until the host is ready. That has no limit, since torch loads slowly."""
        self.launch()
        if self._pid is not None:
            return
        try:
            self._pid = unpacked(next_message(self._messages.get, inf))
        except BaseException as error:
            self.stop()
            if isinstance(error, WorkerLost):
                raise UsageError(f"before any kernel ran, {error}") from None
            raise

    def call(
        self,
        method: str,
        *arguments: Any,
        deadline: float = inf,
        on_stage: Callable[[str], None] | None = None,
    ) -> Any:
        """Return what the method returns, or raise its error, WorkerLost or TimeoutError."""
        self.start()
        self._send(method, *arguments)
        try:
            message = next_message(
                self._messages.get, self.hang_limit, deadline, on_stage, self._seconds_in_programs
            )
            if message[0] == "hung" and self._signal_all("SIGUSR1"):  # it prints its stack
                self._wait(2)
            return unpacked(message)
        except WorkerLost as lost:
            self.stop()
            lost.output = re.sub(r"(?m)^Extension modules: .*", "", "".join(self._printed)).strip()
            raise
        except (TimeoutError, KeyboardInterrupt):
            self.stop()
            raise

    def stop(self, grace: float = 0) -> None:
        """End the process and all that it started. It has `grace` seconds for its exit handlers."""
        if not (self._keeper and self._keeper.stdin):
            return
        with suppress(OSError):
            self._keeper.stdin.close()
        try:
            self._wait(grace)
        finally:
            self._keeper.terminate()
            self._wait(60)  # a GPU's driver may be slow to let go
            self._signal_all("SIGKILL")  # in case the keeper was itself killed
            self._keeper = self._pid = None
        for reader in self._readers:
            reader.join(5)

    def _send(self, *request: Any) -> None:
        assert self._keeper and self._keeper.stdin
        self._printed.clear()
        with suppress(OSError):  # it has died, and the keeper's message will say how
            self._keeper.stdin.write(pickle.dumps(request))
            self._keeper.stdin.flush()

    def _seconds_in_programs(self) -> float:
        """Return the CPU time of the programs that the worker has started, such as a compiler."""
        with suppress(psutil.Error):
            worker = psutil.Process(self._pid)
            running = (sum(child.cpu_times()[:4]) for child in worker.children(recursive=True))
            return sum(running) + sum(worker.cpu_times()[2:4])  # the last are its ended children
        return inf

    def _wait(self, seconds: float) -> None:
        assert self._keeper
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)

    def _signal_all(self, name: str) -> bool:
        if self._keeper and sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._keeper.pid, signal.Signals[name])
                return True
        return False

    def _read(self, replies: IO[bytes]) -> None:
        messages = self._messages  # this process's, even if another has been started since
        with replies, suppress(Exception):  # its end, or a message that a death cut short
            while True:
                messages.put(pickle.load(replies))
        messages.put(("ended", None))

    def _echo(self, output: IO[bytes]) -> None:
        """Pass what a kernel prints to standard error, apart from the findings."""
        with io.TextIOWrapper(output, errors="backslashreplace") as text:
            while line := text.readline(_LINE):
                self._printed.append(line)
                with suppress(OSError, ValueError):
                    sys.stderr.write(line)


def next_message(
    get: Callable[..., Message],
    hang_limit: float,
    deadline: float = inf,
    on_stage: Callable[[str], None] | None = None,
    seconds_in_programs: Callable[[], float] = lambda: inf,
) -> Message:
    """Take messages from a queue's `get` until one is not a beat, or until progress stops."""
    # Time is counted in ticks, so that time spent suspended is not held against the kernel.
    silent, idle, worked = 0.0, 0.0, inf
    while idle <= hang_limit and silent <= _COMPILING * hang_limit:
        if time.monotonic() > deadline:
            raise TimeoutError
        beat()  # this process may be a worker too, and is not the one that hangs
        try:
            kind, content = get(timeout=_TICK)
        except Empty:
            silent, idle = silent + _TICK, idle + _TICK
            if hang_limit / 2 < idle:
                before, worked = worked, seconds_in_programs()
                if _TICK / 10 < worked - before < inf:
                    idle, worked = 0.0, inf
            continue
        if kind != "beat":
            return kind, content
        silent, idle, worked = 0.0, 0.0, inf
        if content and on_stage:
            on_stage(content)
    return "hung", hang_limit


def unpacked(message: Message, stage: str | None = None) -> Any:
    """Return the value in a call's last message, or raise the error or loss that it holds."""

    def lost(how: str, kind: Kind, **fields: Any) -> WorkerLost:
        return WorkerLost(how, Cause(kind=kind, stage=stage, **fields))

    match message:
        case "returned", value:
            return value
        case "raised", (error, traceback):
            raise error from (RemoteTraceback(traceback) if traceback else None)
        case "hung", limit:
            raise lost(f"hung for {limit:g} s", Kind.HUNG, limit=limit)
        case "failed", description:
            raise lost(f"was ended by {description}", Kind.CRASHED, detail=description)
        case "ended", int(status) if status >= 256:  # a fault on Windows
            raise lost(f"was ended by {status:#x}", Kind.CRASHED, detail=hex(status))
        case "ended", int(status) if status >= 0:
            raise lost(f"exited with status {status}", Kind.EXITED, amount=status)
        case "ended", int(status):
            name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
            kind = Kind.KILLED if name in _FROM_OUTSIDE else Kind.CRASHED
            raise lost(f"was killed by {name}", kind, detail=name)
    raise lost("was killed with its keeper", Kind.KILLED, detail="a signal")
