"""Measuring cases in a worker, within limits of time, with a record whatever the kernel does."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.errors import UsageError, describe
from samebits._core.groups import grouped
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import Record, was_cut
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.suite import Selection, Suite

EXIT_GRACE = 3  # seconds
_SHARE = 1 / 3  # of a run's time limit, for a case while others wait
_OVERRUN = 1.5  # a case cuts its own trials to fit its limit; at this many times that, it is killed
_BUILTIN = ""


@dataclass(frozen=True)
class TimeBox:
    """The time limits of a run and of each of its cases, in seconds."""

    limit: float = inf
    case_limit: float | None = None
    start: float = field(default_factory=time.monotonic)

    def for_case(self, last_try: bool = False) -> float:
        return self.case_limit or (inf if last_try else _SHARE * self.limit)


class Runner:
    """Runs cases in a worker. Built-in kernels share one, and each user's kernel gets a new one."""

    def __init__(self, device: str | None, folder: Path, gpu: str | None, hang_limit: float):
        host = f"{__package__}.host:CaseHost"
        self.worker = Worker(host, device, folder, hang_limit, hang_limit=hang_limit, gpu=gpu)
        self.blanks: dict[str, Record] = {}  # by case: its record, before anything is measured
        self._unloadable: dict[str, WorkerLost] = {}  # by source
        self._has_run: set[str] = set()  # the sources and kernels that the worker has run

    def plan(self, suite: Suite, chosen: Selection) -> list[Case]:
        try:
            planned = self.worker.call("plan", suite, chosen)
        except WorkerLost as lost:
            raise UsageError(f"before any kernel ran, {lost}") from None
        self.blanks = {case.id: blank for case, blank in planned}
        return [case for case, _ in planned]

    def find_kernels(self, cases: Sequence[Case], seconds: float) -> None:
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
        box: TimeBox,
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
            seconds, deadline = box.for_case(last_try), box.start + box.limit
            record = self._measure(case, run, seconds, deadline, partial(on_progress, case))
            yield record
            if was_cut(record) and not (last_try or box.case_limit):
                waiting.append((case, True))

    def _measure(
        self, case: Case, run: str, seconds: float, deadline: float, on_stage: Callable[[str], None]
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

        if time.monotonic() > deadline:
            raise TimeoutError
        try:
            if source in self._unloadable:
                raise self._unloadable[source]
            self._prepare_for({source, source and case.kernel})
            cut = min(deadline, time.monotonic() + _OVERRUN * seconds)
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
            if cut == deadline:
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
