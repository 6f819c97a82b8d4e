"""Running any schedule on a kernel, at one shape and dtype."""

import math
import time
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import Launch, watching_launches
from samebits._bench.harness.child import Child
from samebits._bench.ops.base import Op, Outputs, rows_of
from samebits._core import cuda
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, Raised, RankLost, Unsupported, describe
from samebits._core.flags import with_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.recent import Recent
from samebits._core.suites.schedule import Inputs, Schedule


class OutOfTime(Exception):
    """A schedule was stopped between two calls, because the subject's deadline had passed."""


class Subject:
    """A subject is a kernel with its op, ready to run schedules.

    Make it before the kernel's first call, or pass a `fresh_kernel` that was copied by then.
    """

    def __init__(
        self, op: Op, kernel: Kernel, child: Child | None = None, fresh_kernel: Kernel | None = None
    ) -> None:
        self.op, self.kernel, self.child = op, kernel, child
        self.team = child.team if child and op.on_ranks else None
        self.fresh_kernel = None if self.team else fresh_kernel or kernel.fresh()
        self.caller = Caller(kernel)
        self.bare_caller = Caller(kernel, guarded=False)
        self.deadline = math.inf
        self.baselines: Recent[Outputs] = Recent(2**26)

    def baseline(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Return the schedule's outputs and keep them, since many trials share their base side."""
        outputs = self.baselines.get((inputs, schedule))
        if outputs is None:
            outputs = self.outputs(inputs, schedule)
            self.baselines.put(
                (inputs, schedule), outputs, sum(x.values.nbytes for x in outputs.parts)
            )
        return outputs

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Run the schedule. NotImplementedError declines it, and a KernelError fails the case."""
        self._check_deadline()
        if schedule.first_batch:
            return self._afresh(inputs, schedule)
        try:
            if schedule.process:
                assert self.child is not None
                return self.child.outputs(self.op, self.kernel, inputs, schedule.but(process=False))
            if self.team:
                return self.team.outputs(self.op, self.kernel, inputs, schedule)  # type: ignore[arg-type]
            return self.outputs_here(inputs, schedule)
        except KernelError as error:
            # Launchers assert their strides and dtypes, so any exception may decline those.
            may_decline = isinstance(error, Raised) and (schedule.layout or self.op.lenient)
            if may_decline and not (self.op.device.type == "cuda" and cuda.is_broken()):
                raise Unsupported(describe(error)) from None
            kind = type(error) if isinstance(error, Raised | RankLost) else KernelError
            raise kind(f"{error} [schedule {self.op.explicit(schedule).text()}]") from error

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def _afresh(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Run the schedule on a fresh copy of the kernel, after the first call that it names."""
        copy = self.fresh_kernel and self.fresh_kernel.fresh()
        kernel = self.kernel if schedule.process else copy
        if kernel is None:
            raise Unsupported("the kernel cannot be copied, so it cannot start afresh")
        with self.child.another() if self.child else Child() as child:
            fresh = Subject(self.op, kernel, child, self.fresh_kernel)
            fresh.deadline = self.deadline
            fresh.outputs(inputs, schedule.first_call.but(process=schedule.process))
            return fresh.outputs(inputs, schedule.but(first_batch=0, first_tokens=1))

    def outputs_here(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        threads = schedule.threads or torch.get_num_threads()
        caller = self.bare_caller if schedule.graph else self.caller
        trusted = "graph" in self.kernel.claims
        if inputs == "sensitive" and schedule.sharp and self.op.sharp:
            inputs = "sharp"
        watching = watching_launches() if emulated_gpu() else nullcontext(list[Launch]())
        parts = []
        with (
            torch.no_grad(),
            with_flags(threads=threads),
            self.kernel.configured(),
            watching as seen,
        ):
            for call in self.op.calls(caller, inputs, schedule):
                self._check_deadline()
                out = cuda.replayed(call.run, trusted=trusted) if schedule.graph else call.run()
                parts.append(call.collect(out))
        fusable = frozenset((launch.kernel, launch.binary) for launch in seen if launch.may_fuse)
        return replace(_joined(parts, schedule.distinct), fusable=fusable)


def _joined(parts: list[Outputs], distinct: int) -> Outputs:
    keys = [key for part in parts for key in part.keys]
    values = parts[0].values if len(parts) == 1 else torch.cat([part.values for part in parts])
    states = [part.state for part in parts if part.state]
    return Outputs(keys, values, distinct, state=_joined(states, distinct) if states else None)


def shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    """Return the keys that both sides computed, and each side's rows for them.

    Where the outputs agree and the last states do not, it returns those of the states.
    """
    keys, a, b = _shared_rows(base, other)
    if base.state and other.state and same_bits(a, b):
        lasts, left, right = _shared_rows(base.state, other.state)
        # A cache whose size depends on its calls is compared only through later outputs.
        if (left.shape, left.dtype) == (right.shape, right.dtype) and not same_bits(left, right):
            return lasts, left, right
    return keys, a, b


def _shared_rows(base: Outputs, other: Outputs) -> tuple[list[Hashable], Tensor, Tensor]:
    if base.keys[: len(other.keys)] == other.keys:
        return other.keys, base.values[: len(other.keys)], other.values
    in_base = {key: row for row, key in enumerate(base.keys)}
    if base.distinct:
        rows = [in_base.get(key if key in in_base else key % base.distinct) for key in other.keys]
        pairs = [(left, right) for right, left in enumerate(rows) if left is not None]
    else:
        pairs = sorted((in_base[key], row) for row, key in enumerate(other.keys) if key in in_base)
    lefts, rights = [left for left, _ in pairs], [right for _, right in pairs]
    whole = rights == list(range(len(other.keys)))
    theirs = other.values if whole else rows_of(other.values, rights)
    return [other.keys[row] for row in rights], rows_of(base.values, lefts), theirs
