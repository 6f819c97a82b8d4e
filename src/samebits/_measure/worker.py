"""Runs schedules for `child.Child`, as `python -m samebits._measure.worker`."""

import os
import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from samebits._base.bits import as_integers
from samebits._base.errors import UsageError, describe
from samebits._base.flags import with_flags
from samebits._kernels.registry import find_kernel
from samebits._measure.subject import Subject
from samebits._ops import make_op
from samebits._records.environment import pick_device
from samebits._suites.shapes import Shape


@lru_cache(maxsize=1)
def _subject(spec: str, op: str, shape: Shape, dtype: str, device: str) -> Subject:
    return Subject(make_op(op, shape, dtype, pick_device(device)), find_kernel(op, spec, dtype))


def _answer(case: Any, spec: str, flags: Any, inputs: Any, schedule: Any) -> tuple[str, Any]:
    try:
        with with_flags(**flags):
            outputs = _subject(spec, *case).outputs(inputs, schedule)
        return "ok", (outputs.keys, as_integers(outputs.values).cpu().numpy())
    except (NotImplementedError, UsageError) as error:
        return "unsupported", describe(error)
    except Exception as error:
        return "error", describe(error)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel that prints must not write into the replies
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    main()
