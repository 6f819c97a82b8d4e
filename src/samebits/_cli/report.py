"""The command `samebits report`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    results: Annotated[list[Path], Argument(help="Files of records, or folders of *.jsonl files.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the site.")] = Path(
        "samebits-results/report"
    ),
) -> None:
    """Build a dashboard that opens from disk, with no network."""
    from samebits._core.text import plural
    from samebits._gate.runs import read_runs
    from samebits._report.dashboard.history import read_history
    from samebits._report.dashboard.site import check_destination, write_site
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    check_destination(out)
    gc.disable()  # records hold no cycles, and collecting would scan a year of them many times
    try:
        history = read_history(read_runs(results, warn))
        index = write_site(history, out)
    finally:
        gc.freeze()  # or the first collection, at the latest on exit, would scan it all
        gc.enable()
    runs, machines = plural(history.runs, "run"), plural(len(history.machines), "machine")
    write_output(
        f"Wrote a dashboard of {runs} on {machines}. Open:\n    {index.resolve().as_uri()}\n"
    )
