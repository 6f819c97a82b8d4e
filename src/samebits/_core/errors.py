"""The exceptions that stop a command or a measurement, and their text."""

import traceback
from collections.abc import Collection
from difflib import get_close_matches

_FRAMES, _LINE = 30, 400  # of a traceback, and characters of each of its lines


class UsageError(ValueError):
    """Bad input. The command line prints the message and exits 2."""


class KernelError(Exception):
    """The kernel under test raised, or broke its op's contract."""


class Raised(KernelError):
    """The kernel raised an exception other than NotImplementedError."""


class RankLost(KernelError):
    """A rank died or hung. At whatever size, that ends the case."""


class Unsupported(NotImplementedError):
    """samebits itself knows that a kernel cannot serve a call."""


class NotEmulated(Unsupported):
    """The emulator lacks what a kernel needs, so the case is skipped and not blamed."""


def known(kind: str, name: str, choices: Collection[str]) -> str:
    """Return `name`, or raise an error that lists the choices."""
    if name in choices:
        return name
    name = name if len(name) <= 200 else f"{name[:200]}..."
    close = get_close_matches(name.lower(), list(choices), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise UsageError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    text = " ".join(str(error)[:10_000].split())[:400]
    text = text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate
    if isinstance(error, KernelError | UsageError | Unsupported):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def root_traceback(error: BaseException) -> str | None:
    """Return the traceback of the kernel's own exception. A broken contract has none."""
    while isinstance(error, KernelError) and error.__cause__:
        error = error.__cause__
    return None if isinstance(error, KernelError) else traceback_of(error)


def traceback_of(error: BaseException) -> str:
    """Return the innermost frames, short enough for a record."""
    lines = "".join(traceback.format_exception(error, limit=-_FRAMES)).splitlines()[-4 * _FRAMES :]
    return "\n".join(line[:_LINE] for line in lines).encode(errors="backslashreplace").decode()
