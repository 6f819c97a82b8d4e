"""samebits export"""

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
        Option(metavar="FILE", help="Write here. If that fails, the old file stays whole."),
    ] = None,
) -> None:
    """Write records in another tool's format."""
    from samebits._core.files import write_files
    from samebits._core.records.files import latest_run, read_records
    from samebits._core.records.record import failed
    from samebits._core.text import plural
    from samebits._report.export import FORMATS
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    name = known("format", format.lower(), FORMATS)
    if out and out.exists() and results.exists() and out.samefile(results):
        raise UsageError(f"{out} holds the records; choose another --out")
    every = read_records(results, warn)
    if name == "csv":
        records = list({(r.run, r.machine, r.case, r.emulated): r for r in every}.values())
    else:
        records = latest_run(every)
    if not records:
        raise UsageError(f"{results} holds no record")
    kept = [record for record in records if record.status == "ok" and not failed(record)]
    if len(kept) < len(records):
        failures = sum(map(failed, records))
        skipped = len(records) - len(kept) - failures
        warn(f"left out {plural(failures, 'failed case')} and {plural(skipped, 'skipped case')}")
    text = FORMATS[name](kept)
    if out:
        write_files([(out, text.encode())])
    else:
        write_output(text)
