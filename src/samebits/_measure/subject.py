"""A kernel at one shape and dtype, ready to run any schedule."""

from collections.abc import Hashable
from functools import lru_cache

import torch
from torch import Tensor

from samebits._base import cuda
from samebits._base.errors import KernelError
from samebits._base.flags import with_flags
from samebits._kernels.caller import Caller
from samebits._kernels.kernel import Kernel
from samebits._measure.child import Child
from samebits._ops.base import Op, Outputs
from samebits._suites.schedule import Inputs, Schedule


class Subject:
    def __init__(self, op: Op, kernel: Kernel, child: Child | None = None) -> None:
        self.op, self.kernel, self.child = op, kernel, child
        self.caller = Caller(kernel)
        self.bare_caller = Caller(kernel, guarded=False)
        # Many trials share their base side.
        self.baseline = lru_cache(maxsize=12)(self.outputs)

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        try:
            if schedule.process:
                assert self.child is not None
                return self.child.outputs(self.op, self.kernel, inputs, schedule.but(process=False))
            return self._outputs_here(inputs, schedule)
        except KernelError as error:
            raise KernelError(f"{error} [schedule {schedule.text()}]") from error

    def _outputs_here(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        threads = schedule.threads or torch.get_num_threads()
        caller = self.bare_caller if schedule.graph else self.caller
        trusted = "graph" in self.kernel.claims
        parts = []
        with torch.no_grad(), with_flags(threads=threads), self.kernel.configured():
            for call in self.op.calls(caller, inputs, schedule):
                out = cuda.replayed(call.run, trusted=trusted) if schedule.graph else call.run()
                parts.append(call.collect(out))
        if len(parts) == 1:
            return parts[0]
        keys = [key for part in parts for key in part.keys]
        return Outputs(keys, torch.cat([part.values for part in parts]))

    def close(self) -> None:
        """Free the outputs now: the cache and this object refer to each other."""
        self.baseline.cache_clear()
        del self.baseline


def shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    """The keys that both sides computed, and each side's rows for them."""
    if base.keys[: len(other.keys)] == other.keys:
        return other.keys, base.values[: len(other.keys)], other.values
    in_other = {key: row for row, key in enumerate(other.keys)}
    rows = [row for row, key in enumerate(base.keys) if key in in_other]
    keys = [base.keys[row] for row in rows]
    return keys, base.values[rows], other.values[[in_other[key] for key in keys]]
