"""Measuring cases in a worker, within limits of time, with a record whatever the kernel does."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.errors import UsageError, describe
from samebits._core.groups import grouped
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import Record, was_cut
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.selection import Selection
from samebits._core.suites.suite import Suite

EXIT_GRACE = 3  # seconds
_SHARE = 1 / 3  # of a run's time limit, for a case while others wait
_OVERRUN = 1.5  # a case cuts its own trials to fit its limit; at this many times that, it is killed
_BUILTIN = ""


class Limits(NamedTuple):
    """The seconds that a run, a case and one call of a kernel may take."""

    run: float
    case: float | None
    hang: float


class Runner:
    """Built-in kernels are measured in one worker, and each user's kernel in a new one."""

    def __init__(self, device: str | None, folder: Path, gpu: str | None, limits: Limits) -> None:
        host, self._limits = f"{__package__}.host:CaseHost", limits
        self.worker = Worker(host, device, folder, limits.hang, hang_limit=limits.hang, gpu=gpu)
        self._deadline = inf
        self.blanks: dict[str, Record] = {}  # by case: its record, before anything is measured
        self._unloadable: dict[str, WorkerLost] = {}  # by source
        self._has_run: set[str] = set()  # the sources and kernels that the worker has run

    def plan(self, suite: Suite, chosen: Selection) -> list[Case]:
        """Return the chosen cases, with their kernels found. The run's clock starts here."""
        try:
            planned = self.worker.call("plan", suite, chosen)
        except WorkerLost as lost:
            raise UsageError(f"before any kernel ran, {lost}") from None
        self.blanks = {case.id: blank for case, blank in planned}
        self._deadline = time.monotonic() + self._limits.run
        cases = [case for case, _ in planned]
        self._find_kernels(cases, min(self._case_seconds(last_try=False), self._limits.run))
        return cases

    def _case_seconds(self, *, last_try: bool) -> float:
        return self._limits.case or (inf if last_try else _SHARE * self._limits.run)

    def _find_kernels(self, cases: Sequence[Case], seconds: float) -> None:
        """Find every kernel now, so that a mistyped name costs no measuring."""
        by_source = grouped(cases, _source_of)
        # Built-in kernels go first, since they leave the worker clean. The rest go in reverse, so
        # that the last worker can stay to measure the first of them.
        for source in sorted(by_source, key=lambda source: source == _BUILTIN)[::-1]:
            self._prepare_for({source} - {_BUILTIN})
            deadline = time.monotonic() + seconds
            try:
                with suppress(TimeoutError):  # each of its records will say so
                    for case in by_source[source]:
                        self.blanks[case.id] = self.worker.call("load", case, deadline=deadline)
            except WorkerLost as lost:
                if source != _BUILTIN:  # there is no need to see that again
                    self._unloadable[source] = lost

    def measure_all(
        self,
        cases: Sequence[Case],
        tried: Collection[str],
        run: str,
        on_progress: Callable[[Case, str | None], None],
    ) -> Iterator[Record]:
        """Yield a record for each case, and raise TimeoutError at the run's limit.

        A case that was `tried` before, or is cut now, goes last and then has all the time left.
        """
        waiting = deque((case, case.id in tried) for case in cases if case.id not in tried)
        waiting += ((case, True) for case in cases if case.id in tried)
        while waiting:
            case, again = waiting.popleft()
            on_progress(case, None)
            last_try = again or not waiting
            seconds = self._case_seconds(last_try=last_try)
            record = self._measure(case, run, seconds, partial(on_progress, case))
            yield record
            if was_cut(record) and not (last_try or self._limits.case):
                waiting.append((case, True))

    def _measure(
        self, case: Case, run: str, seconds: float, on_stage: Callable[[str], None]
    ) -> Record:
        source, stages = _source_of(case), ["import"]

        def note(stage: str) -> None:
            stages.append(stage)
            on_stage(stage)

        def ended(cause: Cause, **fields: Any) -> Record:
            blank, now = self.blanks[case.id], datetime.now(UTC).isoformat(timespec="milliseconds")
            causes = (replace(cause, stage=stages[-1]),)
            return replace(
                blank, run=run, causes=causes, env=replace(blank.env, time=now), **fields
            )

        if time.monotonic() > self._deadline:
            raise TimeoutError
        try:
            if source in self._unloadable:
                raise self._unloadable[source]
            self._prepare_for({source, source and case.kernel})
            cut = min(self._deadline, time.monotonic() + _OVERRUN * seconds)
            record, spoilt = self.worker.call(
                "measure", case, run, seconds, deadline=cut, on_stage=note
            )
        except WorkerLost as lost:
            return ended(lost.cause, traceback=lost.output or None)
        except UsageError as error:  # the kernel's module was edited during the run
            if source == _BUILTIN:
                raise
            record, spoilt = ended(Cause(kind=Kind.RAISED, detail=describe(error))), True
        except TimeoutError:
            if cut == self._deadline:
                raise
            return ended(Cause(kind=Kind.TIME_LIMIT, limit=seconds), status="skipped")
        if spoilt:
            self.worker.stop(EXIT_GRACE)
        return record

    def _prepare_for(self, code: set[str]) -> None:
        """Make sure that a worker is running, and that it has run nothing outside `code`."""
        if not self._has_run <= code:
            self.worker.stop(EXIT_GRACE)
        self._has_run = code
        self.worker.start()


def _source_of(case: Case) -> str:
    """Return what has to be imported for the case's kernel."""
    return _BUILTIN if is_builtin(case.kernel) else case.kernel.rpartition(":")[0] or case.kernel
