"""Which run `--resume` continues, and which of that run's records still hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.records import files
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import Record

Records = Mapping[str, Record]  # by case


@dataclass(frozen=True)
class Destination:
    """The file and the run id under which new records are stored."""

    path: Path
    run: str
    earlier: Records = field(default_factory=dict)  # this machine's records in a resumed run

    def unchanged(self, blanks: Records) -> dict[str, Record]:
        """Return the earlier records whose code, settings and environment are today's."""
        return {
            case: record
            for case, record in self.earlier.items()
            if case in blanks and record.fingerprint == blanks[case].fingerprint
        }


def is_final(record: Record, hang_limit: float) -> bool:
    """Whether measuring again would only repeat the record. A kernel's own crash would recur."""
    hung = find_cause(record.causes, Kind.HUNG)
    stopped = find_cause(record.causes, Kind.TIME_LIMIT, Kind.SAFETY_LIMIT, Kind.KILLED)
    return not stopped and (hung is None or hung.limit == hang_limit)


def newest_file(run: str | None) -> Path:
    paths = files.RESULTS.glob(files.results_path(run).name if run else "*.jsonl")
    if newest := max(paths, key=lambda path: path.stat().st_mtime, default=None):
        return newest
    raise UsageError(f"there is no run to resume in {files.RESULTS}/; name its file with --out")


def new_run(out: Path | None, run: str | None, warn: files.Warn) -> Destination:
    run = run or files.new_run_id()
    return Destination(files.start_results(out, run, warn), run)


def resumed_run(
    out: Path | None, run: str | None, blanks: Records, hang_limit: float, warn: files.Warn
) -> Destination:
    """Continue the run named, or else the file's last if it selected the same and is unfinished.

    `blanks` holds a record for each case that is to be measured, with all that is known before.
    """
    path = out or newest_file(run)
    last = files.latest_run(r for r in files.open_results(path, warn) if run in (None, r.run))
    machines = {blank.machine for blank in blanks.values()}
    here = {record.case: record for record in last if record.machine in machines}
    if run or not last:
        return Destination(path, run or files.new_run_id(), here)
    if {blank.selected for blank in blanks.values()}.isdisjoint(r.selected for r in last):
        obstacle = "was not given these cases and checks"
    elif not here:
        raise UsageError(
            f"the last run in {path} was on {last[0].machine}, and this is {min(machines)}. "
            "Leave out --resume to start a new run."
        )
    elif all(case in here and is_final(here[case], hang_limit) for case in blanks):
        obstacle = "is finished"
    else:
        return Destination(path, last[0].run, here)
    warn(
        f"the last run in {path} {obstacle}, so this is a new run. "
        f"To measure only what that one lacks or what has changed, add --run-id {last[0].run}"
    )
    return new_run(out, None, warn)
