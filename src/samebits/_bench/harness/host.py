"""What `samebits run` does inside its workers: all that needs torch or a user's code."""

import os
import sys
from contextlib import chdir
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel, kernel_names, user_modules
from samebits._bench.harness import fingerprint, global_state
from samebits._bench.harness.case import Run, measure, record_of, why_refused
from samebits._bench.harness.child import Child
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import make_op
from samebits._bench.ops.outputs import Outputs
from samebits._core import cuda
from samebits._core.flags import with_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.pulse import beat
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.environment import describe_env, pick_device
from samebits._core.records.record import Record
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.selection import Selection
from samebits._core.suites.shapes import Shape
from samebits._core.suites.suite import Suite, check_matched, list_cases


class CaseHost:
    """A host measures either the built-in kernels or one kernel of a user's.

    The parent keeps a blank record of each case, to fill in should this process not survive it.
    """

    def __init__(self, device: str | None, folder: Path, hang_limit: float) -> None:
        self._device, self._folder, self._cwd = pick_device(device), folder, os.getcwd()
        self._child = Child(hang_limit)
        self._code = fingerprint.of_harness(describe_env(self._device))
        self._state: dict[str, Any] | None = None  # as a user's module left it on import

    def plan(self, suite: Suite, chosen: Selection) -> list[tuple[Case, Record]]:
        """Return each case with a blank record. This imports no user's module."""
        on_gpu = self._device.type == "cuda" or bool(emulated_gpu())
        cases = list_cases(suite, chosen, on_gpu, kernel_names)
        check_matched(suite, chosen, cases)
        if self._device.type == "cuda" and (lack := cuda.why_triton_cannot_launch()):
            print(f"samebits: warning: {lack}", file=sys.stderr)
        return [(case, self._blank(case, Kernel(case.op, case.kernel))) for case in cases]

    def load(self, case: Case) -> Record:
        """Find the kernel. The blank record now has its claims, and the cause of any refusal."""
        kernel = self._kernel(case)
        if reason := why_refused(case, kernel, self._device):
            return self._blank(case, kernel, Cause(kind=Kind.UNAVAILABLE, detail=reason))
        return self._blank(case, kernel)

    def measure(self, case: Case, run: str, seconds: float) -> tuple[Record, bool]:
        """Return the record, and whether this process is now unfit to measure the next case."""
        blank, limit = self.load(case), seconds if seconds < inf else None
        record = measure(case, self._kernel(case), Run(self._device, self._child, run, beat, limit))
        record = replace(record, fingerprint=blank.fingerprint)
        if record.status == "error" or (self._device.type == "cuda" and cuda.is_broken()):
            return record, True
        return record, global_state.has_changed(self._state, self._device) if self._state else False

    def _blank(self, case: Case, kernel: Kernel, *refusal: Cause) -> Record:
        digest = fingerprint.digest([], case, self._code, bool(refusal))
        return record_of(
            case, kernel, self._device, "", status="error", causes=refusal, fingerprint=digest
        )

    def _kernel(self, case: Case) -> Kernel:
        beat()
        threads = torch.get_num_threads()
        with chdir(self._cwd):
            kernel = find_kernel(case.op, case.kernel, case.dtype, self._folder)
        if torch.get_num_threads() != threads:  # they are part of the machine's name
            torch.set_num_threads(threads)
        if self._state is None and not is_builtin(case.kernel):
            with chdir(self._cwd):
                modules = user_modules(case.kernel, self._folder)
            self._code = fingerprint.of_modules(modules, self._code)
            self._state = global_state.snapshot(self._device)
        return kernel


class ChildHost:
    """This host runs schedules in the fresh process of the `process` check."""

    def outputs(self, case: Any, flags: Any, inputs: Inputs, schedule: Schedule) -> Outputs:
        subject = _subject(*case)
        with with_flags(**flags):
            return subject.after_first_call(inputs, schedule).to(torch.device("cpu"))


@lru_cache(maxsize=1)
def _subject(spec: str, op: str, shape: Shape, dtype: str, device: str) -> Subject:
    return Subject(make_op(op, shape, dtype, pick_device(device)), find_kernel(op, spec, dtype))
