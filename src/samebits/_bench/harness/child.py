"""The other processes that a case may need: fresh ones for the `process` check, and ranks."""

import os
import random
from math import inf
from typing import Self

from msgspec.structs import replace

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._bench.harness.team import Team
from samebits._bench.ops.base import Op
from samebits._bench.ops.outputs import Outputs
from samebits._core.errors import KernelError, Unsupported, UsageError, describe
from samebits._core.flags import current_flags
from samebits._core.suites.schedule import Inputs, Schedule


class Child:
    """Each process starts at first use, in the folder that was current before any kernel ran."""

    def __init__(self, hang_limit: float = inf) -> None:
        self._hang_limit, self._cwd = hang_limit, os.getcwd()
        self._worker = self._new_worker()
        self._unused = self._new_worker()  # for a schedule that names the kernel's first call
        self.team = Team(hang_limit, self._cwd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def launch(self, *, wide: bool) -> None:
        """Start the fresh processes early. Only a wide sweep needs the second."""
        self._worker.launch()
        if wide:
            self._unused.launch()

    def stop(self) -> None:
        for process in (self._unused, self.team, self._worker):
            process.stop()

    def outputs(self, op: Op, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Run the schedule in a fresh process."""
        case = kernel.spec, op.name, op.shape, op.dtype_name, str(op.device)
        worker = self._unused if schedule.first_batch else self._worker
        worker.start()
        try:
            return worker.call("outputs", case, current_flags(), inputs, schedule).to(op.device)
        except UsageError as error:  # the kernel cannot be found from there
            raise Unsupported(describe(error)) from None
        except KernelError as error:
            worker.stop()  # its CUDA context or its inputs may be spoilt
            if isinstance(error, WorkerLost):
                error.cause = replace(error.cause, stage="a call in a fresh process")
            raise KernelError(f"in a fresh process, {error}") from error
        finally:
            if worker is self._unused:
                worker.stop()
                self._unused = self._new_worker()

    def _new_worker(self) -> Worker:
        # A pinned seed would hide a kernel whose order follows that of a set.
        seed = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))}
        host = f"{__package__}.host:ChildHost"
        return Worker(host, hang_limit=self._hang_limit, cwd=self._cwd, variables=seed)
