"""samebits export"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits._base.errors import UsageError, known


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
) -> None:
    """Write records to standard output in another tool's format."""
    from samebits._cli.render.terminal import warn
    from samebits._records.files import latest_run, read_records
    from samebits._records.record import failed
    from samebits._records.wording import plural
    from samebits._tracking.export import FORMATS

    name = known("format", format.lower(), FORMATS)
    every = read_records(results, warn)
    if name == "csv":
        records = list({(r.run, r.machine, r.case): r for r in every}.values())
    else:
        records = latest_run(every)
    if not records:
        raise UsageError(f"{results} holds no record")
    kept = [record for record in records if record.status == "ok" and not failed(record)]
    if len(kept) < len(records):
        failures = sum(map(failed, records))
        skipped = len(records) - len(kept) - failures
        warn(f"left out {plural(failures, 'failed case')} and {plural(skipped, 'skipped case')}")
    # As bytes, so that neither the locale nor the platform's line ends alter the file.
    sys.stdout.buffer.write(FORMATS[name](kept).encode())
