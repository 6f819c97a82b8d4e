"""Measuring a list of cases into a results file, in a way that can stop and go on."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Literal

from msgspec.structs import replace

from samebits._bench.harness.isolation import Isolation, source_of
from samebits._bench.harness.resume import Destination, fingerprint, plan_digest, same_work, was_cut
from samebits._bench.harness.supervisor import HUNG, hang_cause
from samebits._core.records.files import append_record
from samebits._core.records.record import Record
from samebits._core.suites.case import Case

_SHARE = 1 / 3  # of a run's time limit, for a case while others wait


@dataclass(frozen=True)
class TimeBox:
    limit: float = inf
    case_limit: float | None = None
    start: float = field(default_factory=time.monotonic)

    def for_case(self, last_try: bool = False) -> float:
        return self.case_limit or (inf if last_try else _SHARE * self.limit)


@dataclass(frozen=True)
class RunResult:
    records: list[Record]  # in the order of the cases
    stopped: Literal["interrupt", "time"] | None


def run_cases(
    cases: Sequence[Case],
    isolation: Isolation,
    destination: Destination,
    box: TimeBox,
    on_progress: Callable[[str, str | None], None],
    finish: Callable[[Record], Record],
) -> RunResult:
    """`on_progress` is told of each case, and then of each stage within it."""
    plan = plan_digest(cases)

    def stamp(case: Case) -> str:
        return fingerprint(case, isolation.code.get(source_of(case)), plan)

    records = {
        case.id: record
        for case in cases
        if (record := destination.earlier.get(case.id))
        and same_work(record, stamp(case))
        and not _hung_at_another_limit(record, isolation.hang_limit)
    }
    numbered = list(enumerate(cases, start=1))
    waiting = deque(pair for pair in numbered if pair[1].id not in records)
    waiting += (pair for pair in numbered if pair[1].id in records and was_cut(records[pair[1].id]))
    stopped: Literal["interrupt", "time"] | None = None
    try:
        while waiting:
            number, case = waiting.popleft()
            last_try = case.id in records or not waiting
            on_stage = partial(on_progress, f"[{number}/{len(cases)}] {case.id}")
            on_stage(None)
            seconds, deadline = box.for_case(last_try), box.start + box.limit
            record = isolation.measure(case, destination.run, seconds, deadline, on_stage)
            record = replace(finish(record), fingerprint=stamp(case))
            append_record(destination.path, record)
            records[case.id] = record
            if was_cut(record) and not (last_try or box.case_limit):
                waiting.append((number, case))
    except KeyboardInterrupt:
        stopped = "interrupt"
    except TimeoutError:
        stopped = "time"
    return RunResult([records[case.id] for case in cases if case.id in records], stopped)


def _hung_at_another_limit(record: Record, limit: float) -> bool:
    """Any other crash is kept, or it would only recur."""
    return HUNG in (record.reason or "") and hang_cause(limit) not in (record.reason or "")
