"""The command `samebits export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits._core.errors import UsageError, known


def command(
    results: Annotated[Path, Argument(help="A file of records.")],
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="FORMAT",
            help="csv for every run; github-action-benchmark or bencher for the latest.",
        ),
    ] = "csv",
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write here. Only an earlier export is replaced."),
    ] = None,
) -> None:
    """Write records in another tool's format."""
    from samebits._core.files import check_replaceable, write_files
    from samebits._core.records.files import last_of_each_case, latest_run, read_records
    from samebits._core.records.record import failed
    from samebits._core.text import plural
    from samebits._report.export import FORMATS
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    name = known("format", format.lower(), FORMATS)
    if out:
        check_replaceable(out, "an export", "|".join(mark for _, mark in FORMATS.values()))
    records = (last_of_each_case if name == "csv" else latest_run)(read_records(results, warn))
    if not records:
        raise UsageError(f"{results} holds no record")
    kept = [record for record in records if record.status == "ok" and not failed(record)]
    if len(kept) < len(records):
        failures = sum(map(failed, records))
        skipped = len(records) - len(kept) - failures
        warn(f"left out {plural(failures, 'failed case')} and {plural(skipped, 'skipped case')}")
    if busy := sum(timing.disturbed for record in kept for timing in record.timings):
        outcome = "have no ratio to torch" if name == "csv" else "are left out"
        warn(f"other work disturbed {plural(busy, 'timing')}, and such timings {outcome}")
    text = FORMATS[name][0](kept)
    if out:
        write_files([(out, text.encode())])
    else:
        write_output(text)
