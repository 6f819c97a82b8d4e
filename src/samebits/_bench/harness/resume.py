"""Which run `--resume` continues, and which of that run's records still hold."""

from collections.abc import Mapping
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.records import files
from samebits._core.records.cause import Kind, find_cause
from samebits._core.records.record import Record

Records = Mapping[str, Record]  # by case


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


def open_run(
    out: Path | None,
    run: str | None,
    resumed: Path | None,
    blanks: Records,
    hang_limit: float,
    warn: files.Warn,
) -> tuple[Path, str, dict[str, Record], int]:
    """Continue a run in the file `resumed` if possible, or else start a new one.

    `blanks` holds a record for each case that is to be measured, with all that is known before.
    Returns the file, the run's id, its records that still hold, and how many no longer do.
    """
    continued = resumed and _run_to_continue(resumed, run, blanks, hang_limit, warn)
    if not (resumed and continued):
        run = run or files.new_run_id()
        return files.start_results(out, run, warn), run, {}, 0
    run, earlier = continued
    cases = [case for case in earlier if case in blanks]
    kept = {x: earlier[x] for x in cases if earlier[x].fingerprint == blanks[x].fingerprint}
    return resumed, run, kept, len(cases) - len(kept)


def _run_to_continue(
    path: Path, run: str | None, blanks: Records, hang_limit: float, warn: files.Warn
) -> tuple[str, Records] | None:
    """Return the run's id and this machine's records in it, or None if a new run is needed.

    It is the run named, or else the file's last if that selected the same and is unfinished.
    """
    last = files.latest_run(r for r in files.open_results(path, warn) if run in (None, r.run))
    machines = {blank.machine for blank in blanks.values()}
    here = {record.case: record for record in last if record.machine in machines}
    if run or not last:
        return run or files.new_run_id(), here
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
        return last[0].run, here
    warn(
        f"the last run in {path} {obstacle}, so this is a new run. "
        f"To measure only what that one lacks or what has changed, add --run-id {last[0].run}"
    )
    return None
