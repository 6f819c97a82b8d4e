"""Which worker measures which case, and the record of a case that its worker did not survive."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.errors import UsageError
from samebits._core.records.record import Record
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.suite import Selection, Suite

CUT = "cut "  # how the reason begins, in the record of a case that ran out of time
EXIT_GRACE = 3  # seconds
_OVERRUN = 1.5  # a case cuts its own trials to fit its limit; at this many times that, it is killed
_BUILTIN = ""


def source_of(case: Case) -> str:
    """What has to be imported for the case's kernel."""
    return _BUILTIN if is_builtin(case.kernel) else case.kernel.rpartition(":")[0] or case.kernel


def _code_of(case: Case) -> set[str]:
    """Built-in kernels share a worker, and so their inputs. A user's kernel shares with none."""
    return {_BUILTIN} if is_builtin(case.kernel) else {source_of(case), case.kernel}


class Isolation:
    """One worker at a time. `close` it."""

    def __init__(self, device: str | None, folder: Path, gpu: str | None, hang_limit: float):
        self.hang_limit = hang_limit
        self.code: dict[str, str] = {}  # by source: the digest of its code, as last loaded
        self._unloadable: dict[str, WorkerLost] = {}
        host = f"{__package__}.host:CaseHost"
        self._start = partial(Worker, host, device, folder, hang_limit, gpu=gpu)
        self._worker: Worker | None = None
        self._has_run: set[str] = set()  # the sources and kernels that the worker has run

    def close(self, grace: float = 0) -> None:
        worker, self._worker, self._has_run = self._worker, None, set()
        if worker:
            worker.stop(grace)

    def plan(self, suite: Suite, chosen: Selection) -> tuple[list[Case], str]:
        """The cases, and the machine's name."""
        return self._ask(set(), "plan", suite, chosen)

    def check_kernels(self, cases: Sequence[Case], seconds: float) -> None:
        """Every kernel is found now, so that a mistyped name costs no measuring."""
        refusals: dict[str, str | None] = {}
        # Finding built-in kernels spoils no worker, and the last one here can stay to measure.
        sources = list(dict.fromkeys(map(source_of, cases)))[::-1]
        for source in sorted(sources, key=lambda source: source != _BUILTIN):
            own = [case for case in cases if source_of(case) == source]
            self._ask({source}, "blank", own[0], "")  # starting a worker is not timed
            try:
                reasons = self._load(own, time.monotonic() + seconds)
                refusals |= zip((case.id for case in own), reasons, strict=True)
            except (WorkerLost, TimeoutError):  # each of its records will say so
                self.close()
        if all(refusals.get(case.id) for case in cases):
            raise UsageError(f"cannot measure {cases[0].id}: {refusals[cases[0].id]}")

    def measure(
        self, case: Case, run: str, seconds: float, deadline: float, on_stage: Callable[[str], None]
    ) -> Record:
        """A record, whatever the kernel does. Raises TimeoutError at the run's `deadline`."""
        stage = "import"

        def note(name: str) -> None:
            nonlocal stage
            stage = name
            on_stage(name)

        record = self._ask(_code_of(case), "blank", case, run, deadline=deadline)
        if lost := self._unloadable.get(source_of(case)):
            return _failed(record, lost, stage)
        cut = min(deadline, time.monotonic() + _OVERRUN * seconds)
        try:
            self._load([case], cut)
            self._has_run |= _code_of(case)
            record = self._call(cut, "blank", case, run)  # now with the kernel's claims
            record, spoilt = self._call(cut, "measure", case, run, seconds, on_stage=note)
        except WorkerLost as lost:
            self.close()
            return _failed(record, lost, stage)
        except TimeoutError:
            self.close()
            if cut == deadline:
                raise
            reason = f"{CUT}off during {stage}, well past its limit of {seconds:.3g} s"
            return _ended(record, status="skipped", reason=reason)
        if spoilt:
            self.close(EXIT_GRACE)
        return record

    def _load(self, cases: Sequence[Case], deadline: float) -> list[str | None]:
        source = source_of(cases[0])
        self._has_run |= {source} - {_BUILTIN}
        try:
            self.code[source], refusals = self._call(deadline, "load", cases)
        except WorkerLost as lost:
            if source != _BUILTIN and source not in self.code:  # no need to see that again
                self._unloadable[source] = lost
            raise
        except UsageError as error:
            if source in self.code:  # it was edited during the run
                raise WorkerLost(f"could no longer load {error}") from None
            raise
        return refusals

    def _ask(self, allowed: set[str], method: str, *arguments: Any, deadline: float = inf) -> Any:
        """A call that runs no kernel, to a live worker that has run no code but `allowed`."""
        if self._worker and self._has_run <= allowed:
            with suppress(WorkerLost):  # a thread that a kernel left may have ended it since
                return self._call(deadline, method, *arguments)
        self.close(EXIT_GRACE)
        self._worker = self._start()
        try:
            return self._worker.call(method, *arguments, deadline=deadline)
        except WorkerLost as lost:
            raise UsageError(f"a worker {lost} before it ran any kernel") from None

    def _call(self, deadline: float, method: str, *arguments: Any, **more: Any) -> Any:
        assert self._worker is not None
        limits = {"hang_limit": self.hang_limit, "deadline": deadline}
        return self._worker.call(method, *arguments, **limits | more)


def _failed(blank: Record, lost: WorkerLost, stage: str) -> Record:
    reason = f"the worker {lost} [during {stage}]"
    return _ended(blank, status="error", reason=reason, traceback=lost.output or None)


def _ended(blank: Record, **fields: Any) -> Record:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return replace(blank, env=replace(blank.env, time=now), **fields)
