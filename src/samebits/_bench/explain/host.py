"""The worker's side of `explain`: it holds the kernel, and runs it at the sizes asked for."""

import numpy as np

from samebits._bench.adapters.registry import find_kernel
from samebits._bench.checks.batching import _uses
from samebits._bench.emulator import caveat
from samebits._bench.explain.findings import Brief, Recovered, Sighting
from samebits._bench.explain.orders import OrderFinder, row_prints
from samebits._bench.harness.case import why_refused
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._bench.ops.sequences import MAX_REQUESTS, SequenceOp
from samebits._core import cuda
from samebits._core.bits import count_nonfinite
from samebits._core.errors import KernelError, UsageError, describe
from samebits._core.records.environment import machine_name, memory_limit, pick_device
from samebits._core.suites.case import Case, Sweep, around_powers_of_two
from samebits._core.suites.schedule import INPUTS, Schedule
from samebits._core.suites.shapes import Shape

_EVERY_SIZE = 1024  # up to this
_LARGEST = 8192
_MEMORY = 2**31  # bytes that the largest size may add, since drawing that much takes long
_OUTPUTS = 256  # the fewest to compare at a size


class ExplainHost:
    def __init__(self, op: str, kernel: str, dtype: str, shape: Shape, device: str | None) -> None:
        place, found = pick_device(device), find_kernel(op, kernel, dtype)
        self._case = Case(op, found.name, dtype, shape, ("batch",), _up_to(1))
        if reason := why_refused(self._case, found, place):
            raise UsageError(f"cannot explain {self._case.id}: {reason}")
        self._subject = Subject(make_op(op, shape, dtype, place), found, Child())
        self._uses = _uses(self._subject.op, Sweep(), [1])
        self._finder = OrderFinder(self._subject) if op == "matmul" else None

    def brief(self) -> Brief:
        op, kernel = self._subject.op, self._subject.kernel
        passes, limit = [list(range(1, MAX_REQUESTS + 1))], None
        if isinstance(op, SequenceOp):
            passes.insert(0, [n for n in around_powers_of_two(1, MAX_REQUESTS) if n in passes[0]])
        else:
            passes = [
                list(around_powers_of_two(1, 512)),
                *passes,
                list(around_powers_of_two(1024, _LARGEST)),
                list(range(1, _EVERY_SIZE + 1)),
                list(range(_EVERY_SIZE, _LARGEST, 128)),
            ]
            room = min(op.memory(_up_to(1)) + _MEMORY, memory_limit(op.device) // 2)
            fitting = [
                [n for n in each if n == 1 or op.memory(_up_to(n)) <= room] for each in passes
            ]
            if fitting != passes:
                passes, limit = fitting, "larger ones take too much memory at this shape"
        claimed = "batch" in kernel.claims
        return Brief(
            self._case.id, machine_name(op.device), self._uses[0].letter, claimed, passes, limit
        )

    def look(self, size: int, shift: int) -> Sighting:
        prints, refusal = {}, ""
        least = -(-_OUTPUTS // self._case.shape.sizes.get("n", _OUTPUTS))
        for use in self._uses:
            schedule = use.at(self._subject.op, size)
            schedule = schedule.but(count=max(schedule.count, least), shift=shift)
            try:
                prints[use.context] = self._prints(schedule)
            except NotImplementedError as error:
                prints[use.context], refusal = b"", describe(error)
            except FloatingPointError:
                return Sighting(cause="not finite", reason="the outputs hold NaN or infinity")
            except KernelError as error:
                return Sighting(cause="failed", reason=self._survived(error))
        if not any(prints.values()):
            return Sighting(cause="declined", reason=refusal)
        return Sighting(prints)

    def recover(self, sizes: list[int], positional: bool, seconds: float) -> Recovered:
        assert self._finder is not None
        try:
            return self._finder.recover(sizes, positional, seconds)
        except NotImplementedError as refusal:
            return Recovered(reason=f"the kernel declines the probes: {describe(refusal)}")
        except KernelError as error:
            return Recovered(reason=f"on the probes, {self._survived(error)}")

    def finish(self, suspect: bool) -> str | None:
        """What must be said beside the findings."""
        self._subject.caller.check_weights()
        return caveat(suspect)

    def _prints(self, schedule: Schedule) -> bytes:
        """Row by row, so that a smaller size's are the start of a larger one's if they agree."""
        columns = []
        for inputs in INPUTS:
            outputs = self._subject.outputs(inputs, schedule)
            if count_nonfinite(outputs.values):
                raise FloatingPointError
            by_key = sorted(zip(outputs.keys, row_prints(outputs.values), strict=True))
            columns.append([mark for _, mark in by_key])
        return np.array(columns, np.uint32).T.tobytes()

    def _survived(self, error: KernelError) -> str:
        """The error in words. It is raised again if it has spoilt what later calls need."""
        if self._subject.op.device.type == "cuda" and cuda.is_broken():
            raise RuntimeError(describe(error))  # which ends this worker, and another takes over
        self._subject.caller.check_weights()
        return describe(error)


def _up_to(size: int) -> Sweep:
    """By which to estimate memory."""
    return Sweep(batch=(size,), sizes=(1,), timed_batch=(1,), timed_prefill=(1,))
