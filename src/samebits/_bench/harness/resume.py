"""Which run a command belongs to, and which of that run's records still hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from samebits._bench.harness.isolation import CUT
from samebits._core.errors import UsageError
from samebits._core.records.files import (
    RESULTS,
    Warn,
    latest_run,
    new_run_id,
    open_results,
    results_path,
    start_results,
)
from samebits._core.records.record import Record
from samebits._core.suites.case import Case


@dataclass(frozen=True)
class Destination:
    path: Path
    run: str
    earlier: Mapping[str, Record] = field(default_factory=dict)  # by case, when resuming


def plan_digest(cases: Sequence[Case]) -> str:
    return _digest(sorted(case.id for case in cases))


def fingerprint(case: Case, code: str | None, plan: str) -> str:
    """All that decides the case's record, and then the list of cases that its run was given."""
    return f"{_digest((case, code))}/{plan}"


def same_work(record: Record, wanted: str) -> bool:
    return (record.fingerprint or "").partition("/")[0] == wanted.partition("/")[0]


def was_cut(record: Record) -> bool:
    return (record.reason or "").startswith(CUT)


def newest_file(run: str | None) -> Path:
    files = RESULTS.glob(results_path(run).name if run else "*.jsonl")
    if newest := max(files, key=lambda path: path.stat().st_mtime, default=None):
        return newest
    raise UsageError(f"there is no run to resume in {RESULTS}/; name its file with --out")


def new_run(out: Path | None, run: str | None, warn: Warn) -> Destination:
    run = run or new_run_id()
    return Destination(start_results(out, run, warn), run)


def resumed_run(
    out: Path | None, run: str | None, cases: Sequence[Case], machine: str, warn: Warn
) -> Destination:
    """The run named, or else the file's last one, if that was left short of these very cases."""
    path = out or newest_file(run)
    last = latest_run(record for record in open_results(path, warn) if run in (None, record.run))
    here = {record.case: record for record in last if record.machine == machine}
    if run or not last:
        return Destination(path, run or new_run_id(), here)
    plan, name = plan_digest(cases), last[0].run
    if not any((record.fingerprint or "").endswith(f"/{plan}") for record in last):
        obstacle = "was not given these cases"
    elif not here:
        raise UsageError(
            f"the last run in {path} was on {last[0].machine}, and this is {machine}. "
            "Leave out --resume to start a new run."
        )
    elif all(case.id in here and not was_cut(here[case.id]) for case in cases):
        obstacle = "is finished"
    else:
        return Destination(path, name, here)
    warn(
        f"the last run in {path} {obstacle}, so this is a new run. "
        f"To measure only what that one lacks or what has changed, add --run-id {name}"
    )
    return new_run(out, None, warn)


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
