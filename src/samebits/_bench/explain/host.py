"""Holds the kernel in `explain`'s worker, and runs it at the sizes that the driver asks for."""

import numpy as np

from samebits._bench.adapters.registry import find_kernel
from samebits._bench.emulator import caveats
from samebits._bench.explain.findings import CaseInfo, Recovered, RowHashes, Why
from samebits._bench.explain.orders import OrderFinder, row_hashes
from samebits._bench.harness.case import why_refused
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._bench.ops.matmul import Matmul
from samebits._bench.ops.sequences import MAX_REQUESTS
from samebits._bench.ops.series import listed
from samebits._core import cuda
from samebits._core.bits import count_nonfinite
from samebits._core.errors import KernelError, UsageError, describe
from samebits._core.records.cause import Cause, Kind, cause_of
from samebits._core.records.environment import machine_name, memory_limit, pick_device
from samebits._core.suites.case import Case, Sweep, around_powers_of_two
from samebits._core.suites.schedule import INPUTS, Schedule
from samebits._core.suites.shapes import Shape

_EVERY_SIZE = 1024  # up to this
_LARGEST = 8192
_MEMORY = 2**31  # bytes that the largest size may add, since drawing that much takes long
_OUTPUTS = 256  # the fewest to compare at a size


class ExplainHost:
    def __init__(self, op: str, spec: str, dtype: str, shape: Shape, device: str | None) -> None:
        place, kernel = pick_device(device), find_kernel(op, spec, dtype)
        self._case = Case(op, kernel.name, dtype, shape, ("batch",), _up_to(1))
        if reason := why_refused(self._case, kernel, place):
            raise UsageError(f"cannot explain {self._case.id}: {reason}")
        self._subject = Subject(make_op(op, shape, dtype, place), kernel, Child())
        self._phases = [p for p in listed(self._subject.op.batch_phases(Sweep())) if p.sizes]
        self._finder = OrderFinder(self._subject) if type(self._subject.op) is Matmul else None

    def info(self) -> CaseInfo:
        op, kernel = self._subject.op, self._subject.kernel
        passes, limit = [list(range(1, MAX_REQUESTS + 1))], None
        if op.most_distinct:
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
                [n for n in sizes if n == 1 or op.memory(_up_to(n)) <= room] for sizes in passes
            ]
            if fitting != passes:
                passes, limit = fitting, Why.OUT_OF_MEMORY
        machine, claimed = machine_name(op.device), "batch" in kernel.claims
        has_order = self._finder is not None
        return CaseInfo(self._case.id, machine, op.batch_letter, claimed, has_order, passes, limit)

    def run_size(self, size: int, shift: int) -> RowHashes | Cause:
        """Return the outputs' hashes at one batch size, or the reason why there are none."""
        hashes, refusals = {}, []
        least = -(-_OUTPUTS // self._case.shape.sizes.get("n", _OUTPUTS))
        for phase in self._phases:
            schedule = phase.schedule(size)
            schedule = schedule.but(count=max(schedule.count, least), shift=shift)
            try:
                hashes[phase.label] = self._hashes(schedule)
            except NotImplementedError as error:
                hashes[phase.label] = b""
                refusals.append(cause_of(error))
            except FloatingPointError:
                return Cause(kind=Kind.NOT_FINITE)
            except KernelError as error:
                return self._survived(error)
        return hashes if any(hashes.values()) else refusals[0]

    def recover(self, sizes: list[int], positional: bool, seconds: float) -> Recovered:
        assert self._finder is not None
        try:
            return self._finder.recover(sizes, positional, seconds)
        except (NotImplementedError, KernelError) as error:
            return Recovered(obstacle=(Why.PROBES_FAILED, self._survived(error)))

    def finish(self) -> tuple[Cause, ...]:
        """Check that the weights are intact, and return the emulator's caveats."""
        self._subject.caller.check_weights()
        return caveats()

    def _hashes(self, schedule: Schedule) -> bytes:
        """Hash each row, so that a size's hashes are a prefix of a larger one's if they agree."""
        columns = []
        for inputs in INPUTS:
            outputs = self._subject.outputs(inputs, schedule)
            if count_nonfinite(outputs.values):
                raise FloatingPointError
            by_key = sorted(zip(outputs.keys, row_hashes(outputs.values), strict=True))
            columns.append([row_hash for _, row_hash in by_key])
        return np.array(columns, np.uint32).T.tobytes()

    def _survived(self, error: Exception) -> Cause:
        """Return the error's cause, or raise if it has spoilt what later calls need."""
        if self._subject.op.device.type == "cuda" and cuda.is_broken():
            raise RuntimeError(describe(error))  # which ends this worker, and another takes over
        self._subject.caller.check_weights()
        return cause_of(error)


def _up_to(size: int) -> Sweep:
    """Return a sweep by which to estimate the memory that `size` takes."""
    return Sweep(batch=(size,), sizes=(1,), timed_batch=(1,), timed_prefill=(1,))
