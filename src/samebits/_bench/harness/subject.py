"""A kernel at one shape and dtype, ready to run any schedule."""

import math
import time
from collections.abc import Hashable

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.clone import with_own_state
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.harness.child import Child
from samebits._bench.ops.base import Op, Outputs, rows_of
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core import cuda
from samebits._core.errors import KernelError, RankLost, Unsupported
from samebits._core.flags import with_flags
from samebits._core.recent import Recent
from samebits._core.suites.schedule import Inputs, Schedule


class OutOfTime(Exception):
    """A schedule was stopped between two calls, because the subject's deadline had passed."""


class Subject:
    def __init__(
        self, op: Op, kernel: Kernel, child: Child | None = None, unused: Kernel | None = None
    ) -> None:
        self.op, self.kernel, self.child = op, kernel, child
        self.team = child.team if child and isinstance(op, TPMatmul) else None
        # As it was before its first call.
        self.unused = None if self.team else unused or with_own_state(kernel)
        self.caller = Caller(kernel)
        self.bare_caller = Caller(kernel, guarded=False)
        self.deadline = math.inf
        self.baselines: Recent[Outputs] = Recent(2**27)

    def baseline(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """As `outputs`, but kept for a while: many trials share their base side."""
        outputs = self.baselines.get((inputs, schedule))
        if outputs is None:
            outputs = self.outputs(inputs, schedule)
            self.baselines.put((inputs, schedule), outputs, outputs.values.nbytes)
        return outputs

    def has_baseline(self, inputs: Inputs, schedule: Schedule) -> bool:
        return self.baselines.get((inputs, schedule)) is not None

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        try:
            if schedule.first_batch:
                return self._afresh(inputs, schedule)
            if schedule.process:
                assert self.child is not None
                return self.child.outputs(self.op, self.kernel, inputs, schedule.but(process=False))
            if self.team and isinstance(self.op, TPMatmul):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                return self.team.outputs(self.op, self.kernel, inputs, schedule)
            return self.outputs_here(inputs, schedule)
        except KernelError as error:
            kind = RankLost if isinstance(error, RankLost) else KernelError
            raise kind(f"{error} [schedule {self.op.explicit(schedule).text()}]") from error

    def _afresh(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        kernel = self.kernel if schedule.process else self.unused and with_own_state(self.unused)
        if kernel is None:
            raise Unsupported("the kernel cannot be copied, so it cannot start afresh")
        with self.child.another() if self.child else Child() as child:
            fresh = Subject(self.op, kernel, child, self.unused)
            fresh.deadline = self.deadline
            fresh.outputs(inputs, schedule.first_call.but(process=schedule.process))
            return fresh.outputs(inputs, schedule.but(first_batch=0, first_tokens=1))

    def outputs_here(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        threads = schedule.threads or torch.get_num_threads()
        caller = self.bare_caller if schedule.graph else self.caller
        trusted = "graph" in self.kernel.claims
        if inputs == "sensitive" and schedule.sharp and self.op.sharp:
            inputs = "sharp"
        parts = []
        with torch.no_grad(), with_flags(threads=threads), self.kernel.configured():
            for call in self.op.calls(caller, inputs, schedule):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                out = cuda.replayed(call.run, trusted=trusted) if schedule.graph else call.run()
                parts.append(call.collect(out))
        keys = [key for part in parts for key in part.keys]
        values = parts[0].values if len(parts) == 1 else torch.cat([part.values for part in parts])
        return Outputs(keys, values, schedule.distinct)


def shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    """The keys that both sides computed, and each side's rows for them."""
    if base.keys[: len(other.keys)] == other.keys:
        return other.keys, base.values[: len(other.keys)], other.values
    in_base = {key: row for row, key in enumerate(base.keys)}
    if base.distinct:
        rows = [in_base.get(key if key in in_base else key % base.distinct) for key in other.keys]
        pairs = [(row, own) for own, row in enumerate(rows) if row is not None]
    else:
        pairs = sorted((in_base[key], own) for own, key in enumerate(other.keys) if key in in_base)
    left, right = [row for row, _ in pairs], [own for _, own in pairs]
    whole = right == list(range(len(other.keys)))
    theirs = other.values if whole else rows_of(other.values, right)
    return [other.keys[own] for own in right], rows_of(base.values, left), theirs
