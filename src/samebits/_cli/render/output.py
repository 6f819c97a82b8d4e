"""Writing a whole document to standard output, or failing with a message."""

import os
import sys

from samebits._base.errors import UsageError


def write_output(text: str) -> None:
    """As bytes, so that neither the locale nor the platform's line ends alter it."""
    if sys.stdout is None:
        raise UsageError("cannot write to standard output: it is closed")
    rest = memoryview(text.encode())
    try:
        sys.stdout.flush()
        while rest:  # unbuffered, as under `python -u`, a write may take only a part
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Or Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise UsageError(f"cannot write to standard output: {error.strerror}") from None
