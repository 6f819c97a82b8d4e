"""The command `samebits compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def command(
    old: Annotated[Path, Argument(help="Earlier records: a file or a folder, of any runs.")],
    new: Annotated[Path, Argument(help="The records to judge.")],
    fail_on_digest: Annotated[
        bool, Option("--fail-on-digest", help="Also fail when a kernel's output bits changed.")
    ] = False,
    partial: Annotated[
        bool, Option("--partial", help="Excuse the cases and checks that NEW leaves out.")
    ] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Write Markdown, for a CI summary.")
    ] = False,
) -> None:
    """Compare the latest run in NEW with OLD, and exit 1 on a regression.

    Each case is judged against its last record on like hardware. A regression is a check that went
    from same to differs or now tries much less, lost accuracy, a case that errors or vanished,
    logit drift that more than doubled, or a slow-down beyond the measured noise. The exit is 3 if
    a case's only baseline is from other hardware or another method, or if a shard is missing.
    """
    from samebits._gate.review import compare
    from samebits._gate.runs import read_runs
    from samebits._report.gate.compare import show_review, to_markdown
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    runs = list(read_runs([new], warn))
    review = compare(read_runs([old], warn), runs[-1], partial)
    failures = review.of_kind("regression") or (fail_on_digest and review.of_kind("digest"))
    status = 1 if failures else 3 if review.inconclusive else 0
    if markdown:
        write_output(to_markdown(review, status, len(runs)))
    else:
        show_review(review, status, len(runs), fail_on_digest)
    raise typer.Exit(status)
