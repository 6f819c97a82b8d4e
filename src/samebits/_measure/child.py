"""The second process that the `process` check compares with. `worker` is its other end."""

import os
import pickle
import random
import subprocess
import sys
from contextlib import suppress
from typing import Self

import torch

from samebits._base.errors import KernelError, Unsupported
from samebits._base.flags import current_flags
from samebits._kernels.kernel import Kernel
from samebits._ops.base import Op, Outputs
from samebits._suites.schedule import Inputs, Schedule


class Child:
    """Started at first use. Not multiprocessing, which would run the user's script again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
            self._process = None

    def outputs(self, op: Op, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        case = (op.name, op.shape, op.dtype_name, str(op.device))
        try:
            pickle.dump((case, kernel.spec, current_flags(), inputs, schedule), process.stdin)
            process.stdin.flush()
            outcome, reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise KernelError(f"a fresh process died with status {process.returncode}") from None
        if outcome == "unsupported":
            raise Unsupported(reply)
        if outcome == "error":
            self.stop()  # its CUDA context or its inputs may be spoilt
            raise KernelError(f"in a fresh process, {reply}")
        keys, bits = reply
        return Outputs(keys, torch.from_numpy(bits).view(op.dtype).to(op.device))


def _start() -> subprocess.Popen[bytes]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        # A pinned seed would hide a kernel whose order follows that of a set.
        "PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32)),
    }
    return subprocess.Popen(
        [sys.executable, "-m", "samebits._measure.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C is the parent's to handle; the child ends with its input
    )
