"""A worker's own end: it holds one object, and calls its methods for `supervisor.Worker`."""

import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pkgutil import resolve_name
from typing import Any, BinaryIO

from samebits._core import pulse
from samebits._core.errors import KernelError, Unsupported, UsageError, describe

_BEAT_EVERY = 0.1  # seconds


def _private_pipes() -> tuple[BinaryIO, BinaryIO]:
    """A kernel that prints, or reads its input, must not touch the messages."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _serve(requests: BinaryIO, replies: BinaryIO, held: ExitStack) -> None:
    last_sent = 0.0

    def send(kind: str, content: Any = None) -> None:
        nonlocal last_sent
        last_sent = time.monotonic()
        replies.write(pickle.dumps((kind, content)))
        replies.flush()

    def on_beat(stage: str | None) -> None:
        if stage or time.monotonic() - last_sent > _BEAT_EVERY:
            send("beat", stage)

    pulse.listeners.append(on_beat)
    host = None
    while True:
        method, arguments = pickle.load(requests)
        try:
            if host is None:
                host, value = _make_host(held, method, *arguments), os.getpid()
            else:
                value = getattr(host, method)(*arguments)
            send("returned", value)
        except (UsageError, KernelError, Unsupported) as error:
            send("raised", error)
        except BaseException as error:  # such as a kernel's sys.exit()
            traceback.print_exc()
            send("failed", describe(error))


def _make_host(held: ExitStack, name: str, gpu: str | None, path: str, *arguments: Any) -> object:
    os.environ["PYTHONPATH"] = path  # the user's again, since a kernel may start another Python
    if gpu:
        from samebits._bench.emulator import emulate

        held.enter_context(emulate(gpu))
    return resolve_name(name)(*arguments)


def main() -> None:
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, chain=True)  # say where it hangs, and end
    with suppress(EOFError, BrokenPipeError), ExitStack() as held:
        _serve(*_private_pipes(), held)


if __name__ == "__main__":
    main()
