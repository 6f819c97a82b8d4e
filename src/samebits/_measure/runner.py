"""Measuring a list of cases into a results file, in a way that can stop and go on."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from samebits._base import cuda
from samebits._base.errors import UsageError
from samebits._measure.case import Run, measure, new_run_id
from samebits._measure.child import Child
from samebits._measure.plan import Planned, answers
from samebits._records.environment import machine_name
from samebits._records.files import Warn, append_record, latest_run, open_results
from samebits._records.record import Record

RESULTS = Path("samebits-results")


@dataclass(frozen=True)
class Destination:
    path: Path
    run: str
    done: dict[str, Record]  # by case, when resuming


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)
    stopped: Literal["interrupt", "time", "cuda"] | None = None


class _OutOfTime(BaseException):
    """Not an Exception, which would be recorded as the kernel's."""


def open_destination(
    out: Path | None, run: str | None, resume: bool, device: torch.device, warn: Warn
) -> Destination:
    if run is not None and not run.strip():
        raise UsageError("--run-id is empty")
    if resume and out is None:
        files = RESULTS.glob(f"{_file_stem(run) if run else '*'}.jsonl")
        out = max(files, key=lambda path: path.stat().st_mtime, default=None)
        if out is None:
            raise UsageError(f"there is no run to resume in {RESULTS}/; name its file with --out")
    fresh = run or new_run_id()
    path = out or RESULTS / f"{_file_stem(fresh)}.jsonl"
    earlier = open_results(path, warn)
    if not resume:
        if earlier:
            warn(f"{path} already holds records; this run's are added after them")
        return Destination(path, fresh, {})
    same_run = latest_run(record for record in earlier if run in (None, record.run))
    here = [record for record in same_run if record.machine == machine_name(device)]
    if same_run and not here and run is None:
        raise UsageError(
            f"the last run in {path} was on {same_run[0].machine}, and this is "
            f"{machine_name(device)}. Leave out --resume to start a new run."
        )
    return Destination(path, here[0].run if here else fresh, {r.case: r for r in here})


def _file_stem(run: str) -> str:
    return "".join(c if c.isalnum() or c in "-_." else "_" for c in run)[:200]


def run_cases(
    planned: Sequence[Planned],
    device: torch.device,
    destination: Destination,
    time_limit: float | None,
    on_progress: Callable[[str, str | None], None],
) -> Outcome:
    """`on_progress` is told of each case, and then of each stage within it."""
    deadline = time.monotonic() + (time_limit or float("inf"))
    outcome, label = Outcome(), ""

    def on_stage(stage: str) -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime
        on_progress(label, stage)

    try:
        # What a kernel prints is kept apart from the findings.
        with Child() as child, redirect_stdout(sys.stderr):
            run = Run(device, child, destination.run, on_stage)
            for number, (case, kernel) in enumerate(planned, start=1):
                record = destination.done.get(case.id)
                if record is not None and answers(record, case):
                    outcome.records.append(record)
                    continue
                label = f"[{number}/{len(planned)}] {case.id}"
                on_progress(label, None)
                record = measure(case, kernel, run)
                append_record(destination.path, record)
                outcome.records.append(record)
                if record.status == "error" and device.type == "cuda" and cuda.is_broken():
                    outcome.stopped = "cuda"
                    break
    except KeyboardInterrupt:
        outcome.stopped = "interrupt"
    except _OutOfTime:
        outcome.stopped = "time"
    return outcome
