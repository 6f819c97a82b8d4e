"""The command `samebits show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits._core.errors import UsageError
from samebits._core.groups import grouped
from samebits._core.records.files import latest_run, read_records


def command(
    results: Annotated[Path, Argument(help="A file of records. Its latest run is shown.")],
    case: Annotated[
        str, Option(metavar="TEXT", help="Only cases whose id holds this, such as matmul/torch.")
    ] = "",
) -> None:
    """Show every check, witness and timing of a run."""
    from samebits._report.record import heading, worded
    from samebits._report.show import show_record
    from samebits._report.terminal import say, warn

    records = [r for r in latest_run(read_records(results, warn)) if case in r.case]
    if not records:
        raise UsageError(f"{results} holds no record" + (f" of a case like {case!r}" * bool(case)))
    for cases in grouped(records, lambda record: record.machine).values():
        say(f"Run {cases[0].run} on {heading(cases[0])}", "bold")
        for record in cases:
            say()
            show_record(worded(record))
