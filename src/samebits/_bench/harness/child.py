"""The second process that the `process` check compares with."""

import os
import random
from functools import lru_cache
from math import inf
from typing import Any, Self

import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.harness.ranks.team import Team
from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._bench.ops import make_op
from samebits._bench.ops.base import Op, Outputs
from samebits._core.bits import as_integers
from samebits._core.errors import KernelError, Unsupported, UsageError, describe
from samebits._core.flags import current_flags, with_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.records.environment import pick_device
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import Shape


class Child:
    """Started at first use, in the folder that was current before any kernel ran."""

    def __init__(self, hang_limit: float = inf) -> None:
        self._hang_limit, self._cwd = hang_limit, os.getcwd()
        self._worker: Worker | None = None
        self.team = Team(hang_limit, self._cwd)  # the ranks of tp_matmul

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def another(self) -> "Child":
        other = Child(self._hang_limit)
        other._cwd = self._cwd
        return other

    def stop(self) -> None:
        self.team.stop()
        if self._worker is not None:
            self._worker.stop()
            self._worker = None

    def outputs(self, op: Op, kernel: Kernel, inputs: Inputs, schedule: Schedule) -> Outputs:
        self._worker = self._worker or Worker(
            f"{__name__}:ChildHost",
            gpu=emulated_gpu(),
            cwd=self._cwd,
            # A pinned seed would hide a kernel whose order follows that of a set.
            variables={"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))},
        )
        case = (kernel.spec, op.name, op.shape, op.dtype_name, str(op.device))
        try:
            keys, bits = self._worker.call(
                "outputs", case, current_flags(), inputs, schedule, hang_limit=self._hang_limit
            )
        except (KernelError, UsageError) as error:
            self.stop()  # its CUDA context or its inputs may be spoilt
            where = "a fresh process" if isinstance(error, WorkerLost) else "in a fresh process,"
            raise KernelError(f"{where} {error}") from None
        return Outputs(keys, torch.from_numpy(bits).view(op.dtype).to(op.device))


class ChildHost:
    """What runs in that process."""

    def outputs(self, case: Any, flags: Any, inputs: Inputs, schedule: Schedule) -> Any:
        try:
            subject = _subject(*case)
            with with_flags(**flags):
                outputs = subject.outputs(inputs, schedule)
        except (NotImplementedError, UsageError) as error:
            raise Unsupported(describe(error)) from None
        return outputs.keys, as_integers(outputs.values).cpu().numpy()


@lru_cache(maxsize=1)
def _subject(spec: str, op: str, shape: Shape, dtype: str, device: str) -> Any:
    from samebits._bench.harness.subject import Subject  # which imports this module

    return Subject(make_op(op, shape, dtype, pick_device(device)), find_kernel(op, spec, dtype))
