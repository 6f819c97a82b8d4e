"""What `samebits run` does inside its worker. All that needs torch, or a user's code, is here."""

import os
from collections.abc import Sequence
from contextlib import chdir
from math import inf
from pathlib import Path
from typing import Any

import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel, user_modules
from samebits._bench.harness import fingerprint, global_state
from samebits._bench.harness.case import Run, measure, record_of, why_refused
from samebits._bench.harness.child import Child
from samebits._bench.harness.plan import chosen_cases
from samebits._core import cuda
from samebits._core.pulse import beat
from samebits._core.records.environment import describe_env, machine_name, pick_device
from samebits._core.records.record import Record
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.suite import Selection, Suite


class CaseHost:
    """Measures built-in kernels, or else one kernel of a user's."""

    def __init__(self, device: str | None, folder: Path, hang_limit: float) -> None:
        self._device, self._folder, self._cwd = pick_device(device), folder, os.getcwd()
        self._child = Child(hang_limit)
        self._code = fingerprint.of_harness(describe_env(self._device))
        self._state: dict[str, Any] | None = None  # as a user's module left it on import

    def plan(self, suite: Suite, chosen: Selection) -> tuple[list[Case], str]:
        return chosen_cases(suite, chosen, self._device), machine_name(self._device)

    def load(self, cases: Sequence[Case]) -> tuple[str, list[str | None]]:
        """Finds the kernels. Returns the digest of their code, and why each case is refused."""
        refusals = [why_refused(case, self._kernel(case), self._device) for case in cases]
        if self._state is None and not is_builtin(cases[0].kernel):
            with chdir(self._cwd):
                modules = user_modules(cases[0].kernel, self._folder)
            self._code = fingerprint.of_modules(modules, self._code)
            self._state = global_state.snapshot(self._device)
        return self._code, refusals

    def blank(self, case: Case, run: str) -> Record:
        """The record for the parent to fill in, should this process not live to send another."""
        loaded = self._state or is_builtin(case.kernel)
        kernel = self._kernel(case) if loaded else Kernel(case.op, case.kernel)
        return record_of(case, kernel, self._device, run, status="error")

    def measure(self, case: Case, run: str, seconds: float) -> tuple[Record, bool]:
        """The record, and whether the case has spoilt this process for the next."""
        limit = seconds if seconds < inf else None
        record = measure(case, self._kernel(case), Run(self._device, self._child, run, beat, limit))
        if record.status == "error" or (self._device.type == "cuda" and cuda.is_broken()):
            return record, True
        return record, global_state.has_changed(self._state, self._device) if self._state else False

    def _kernel(self, case: Case) -> Kernel:
        beat()
        threads = torch.get_num_threads()
        with chdir(self._cwd):
            kernel = find_kernel(case.op, case.kernel, case.dtype, self._folder)
        if torch.get_num_threads() != threads:  # they are part of the machine's name
            torch.set_num_threads(threads)
        return kernel
