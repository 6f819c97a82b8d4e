"""Running any schedule on a kernel, at one shape and dtype."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace

import torch

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import Launch, watching_launches
from samebits._bench.harness.child import Child
from samebits._bench.ops.base import Op
from samebits._bench.ops.outputs import Outputs, joined
from samebits._core import cuda
from samebits._core.errors import KernelError, Raised, RankLost, Unsupported, describe
from samebits._core.flags import with_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.recent import Recent
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Inputs, Schedule


class OutOfTime(Exception):
    """A schedule was stopped between two calls, because the subject's deadline had passed."""


class Subject:
    """A subject is the kernel under test, together with the op that makes its inputs.

    Make it before the kernel's first call, or pass a `fresh_kernel` that was copied by then.
    """

    def __init__(
        self, op: Op, kernel: Kernel, child: Child | None = None, fresh_kernel: Kernel | None = None
    ) -> None:
        self.op, self.kernel, self.child = op, kernel, child
        self.team = child.team if child and OPS[op.name].on_ranks else None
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
            size = sum(part.values.nbytes for part in outputs.parts)
            self.baselines.put((inputs, schedule), outputs, size)
        return outputs

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Run the schedule. NotImplementedError declines it, and a KernelError fails the case."""
        self._check_deadline()
        if schedule.first_batch and not schedule.process:
            return self._fresh_copy().after_first_call(inputs, schedule)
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

    def _fresh_copy(self) -> "Subject":
        kernel = self.fresh_kernel and self.fresh_kernel.fresh()
        if kernel is None:
            raise Unsupported("the kernel cannot be copied, so it cannot start afresh")
        subject = Subject(self.op, kernel, fresh_kernel=self.fresh_kernel)
        subject.deadline = self.deadline
        return subject

    def after_first_call(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        """Make the first call that the schedule names, if any, and then run the schedule."""
        if schedule.first_batch:
            self.outputs(inputs, schedule.first_call)
        return self.outputs(inputs, schedule.but(first_batch=0, first_tokens=1))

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
        return replace(joined(parts, schedule.distinct), fusable=fusable)
