"""samebits report"""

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
    from samebits._cli.render.terminal import say, warn
    from samebits._records.wording import plural
    from samebits._tracking.dashboard.history import read_machines
    from samebits._tracking.dashboard.site import check_destination, write_site

    check_destination(out)
    machines = read_machines(results, warn)
    index = write_site(machines, out)
    runs = len({run for machine in machines for run in machine.ended})
    say(f"Wrote a dashboard of {plural(runs, 'run')} on {plural(len(machines), 'machine')}. Open:")
    print(f"    {index.resolve().as_uri()}")
