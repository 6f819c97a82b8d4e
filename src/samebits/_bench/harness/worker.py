"""The program that a worker process runs: it holds one object, and calls its methods on request."""

import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

from samebits._core import errors, pulse

# ("beat", stage), ("returned", value), ("raised", (error, traceback)) or ("failed", description).
# Whoever watches the process adds ("ended", exit status) and ("hung", seconds).
Message = tuple[str, Any]

_BEAT_EVERY = 0.1  # seconds


def answer(call: Callable[[], Any], send: Callable[[Message], None]) -> Message:
    """Make the call and return its outcome as a message. Signs of progress go to `send`."""
    last_sent = 0.0

    def on_beat(stage: str | None) -> None:
        nonlocal last_sent
        if stage or time.monotonic() - last_sent > _BEAT_EVERY:
            last_sent = time.monotonic()
            send(("beat", stage))

    pulse.listeners.append(on_beat)
    try:
        return "returned", call()
    except (errors.UsageError, errors.KernelError) as error:
        return "raised", (error, errors.root_traceback(error))
    except errors.Unsupported as refusal:
        return "raised", (refusal, None)
    except NotImplementedError as refusal:  # of a class that the other process may not have
        return "raised", (NotImplementedError(str(refusal)), None)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return "failed", errors.describe(error)
    finally:
        pulse.listeners.remove(on_beat)


def main() -> None:
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, chain=True)  # say where it hangs, and end
    # A kernel that prints, or reads its input, must not touch the messages.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    host, held = None, ExitStack()

    def send(message: Message) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    def start(name: str, gpu: str | None, path: str, *arguments: Any) -> int:
        nonlocal host
        os.environ["PYTHONPATH"] = path  # the user's again, since a kernel may start another Python
        if gpu:
            from samebits._bench.emulator import emulate

            held.enter_context(emulate(gpu))
        host = resolve_name(name)(*arguments)
        return os.getpid()

    with suppress(EOFError, BrokenPipeError), held:
        send(answer(partial(start, *pickle.load(requests)), send))
        while True:
            method, *arguments = pickle.load(requests)
            try:
                send(answer(partial(getattr(host, method), *arguments), send))
            except KeyboardInterrupt:  # a kernel raised it, since Ctrl-C does not reach a worker
                traceback.print_exc()
                send(("failed", "KeyboardInterrupt"))


if __name__ == "__main__":
    main()
