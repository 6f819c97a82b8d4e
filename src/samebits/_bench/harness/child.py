"""The other processes that a case may need: a fresh one for the `process` check, and ranks."""

import random
from math import inf
from typing import Self

import torch
from msgspec.structs import replace

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.ranks.team import Team
from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._bench.ops.base import Op, Outputs
from samebits._core.errors import KernelError, Unsupported, UsageError, describe
from samebits._core.flags import current_flags
from samebits._core.suites.schedule import Inputs, Schedule


class Child:
    """Starts each process at first use, in the folder that was current before any kernel ran."""

    def __init__(self, hang_limit: float = inf, cwd: str | None = None) -> None:
        # A pinned seed would hide a kernel whose order follows that of a set.
        seed = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))}
        host = f"{__package__}.host:ChildHost"
        self._worker = Worker(host, hang_limit=hang_limit, cwd=cwd, variables=seed)
        self.team = Team(hang_limit, self._worker.cwd)
        self._spare: Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def launch(self, *, spare: bool) -> None:
        """Start the fresh process early. With `spare`, also start the one that `another` gives."""
        self._worker.launch()
        if spare:
            self._spare = self.another()
            self._spare.launch(spare=False)

    def another(self) -> "Child":
        """Return a child whose process has run nothing. The caller must stop it."""
        spare, self._spare = self._spare, None
        return spare or Child(self._worker.hang_limit, self._worker.cwd)

    def stop(self) -> None:
        if self._spare:
            self.another().stop()
        self.team.stop()
        self._worker.stop()

    def outputs(self, op: Op, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        case = (kernel.spec, op.name, op.shape, op.dtype_name, str(op.device))
        self._worker.start()
        try:
            parts = self._worker.call("outputs", case, current_flags(), inputs, schedule)
        except UsageError as error:  # the kernel cannot be found from there
            raise Unsupported(describe(error)) from None
        except KernelError as error:
            self._worker.stop()  # its CUDA context or its inputs may be spoilt
            if isinstance(error, WorkerLost):
                error.cause = replace(error.cause, stage="a call in a fresh process")
            raise KernelError(f"in a fresh process, {error}") from error
        outputs, *state = (
            Outputs(keys, torch.from_numpy(bits).view(dtype).to(op.device))
            for keys, bits, dtype in parts
        )
        return Outputs(outputs.keys, outputs.values, state=state[0] if state else None)
