"""samebits compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from samebits._gate.review import Review

_VERDICTS = {0: ("Passed", "bold green"), 1: ("Failed", "bold red"), 3: ("Inconclusive", "bold")}
_STYLES = {"regression": "bold red", "failing": "bold red", "digest": "bold yellow"}


def command(
    old: Annotated[Path, Argument(help="Earlier records: a file or a folder, of any runs.")],
    new: Annotated[Path, Argument(help="The records to judge.")],
    fail_on_digest: Annotated[
        bool, Option("--fail-on-digest", help="Also fail when a kernel's output bits changed.")
    ] = False,
    partial: Annotated[
        bool, Option("--partial", help="NEW reruns only some cases or checks; miss no others.")
    ] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Write Markdown, for a CI summary.")
    ] = False,
) -> None:
    """Compare the latest run in NEW with OLD, and exit 1 on a regression.

    Each case is judged against its last record on like hardware. A regression is a check that went
    from same to differs or now tries much less, lost accuracy, a case that errors or vanished,
    logit drift that more than doubled, or a slow-down beyond the measured noise.
    """
    from samebits._gate.review import compare
    from samebits._gate.runs import read_runs
    from samebits._report.gate.markdown import to_markdown
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    *ignored, latest = read_runs([new], warn)
    review = compare(read_runs([old], warn), latest, whole=not partial)
    failures = review.of_kind("regression") or (fail_on_digest and review.of_kind("digest"))
    status = 1 if failures else 0 if review.old else 3
    if not review.old:
        review.remarks.append("OLD holds no comparable record from before this run.")
    if ignored:
        review.remarks.append(
            f"The new file holds {len(ignored) + 1:,} runs, and only the latest was judged. "
            "Shards count as one run when they share a --run-id."
        )
    if any(change.topic == "vanished" for change in review.changes):
        review.remarks.append("If this run was meant to measure only some cases, add --partial.")
    if markdown:
        write_output(to_markdown(review, _VERDICTS[status][0]))
    else:
        if review.of_kind("digest") and not fail_on_digest:
            review.remarks.append("To make changed output bits a failure, add --fail-on-digest.")
        _show(review, *_VERDICTS[status])
    raise typer.Exit(status)


def _show(review: "Review", verdict: str, style: str) -> None:
    from samebits._report.gate import summary
    from samebits._report.terminal import say, say_command

    say(f"{verdict}: {summary.headline(review)}", style)
    say(f"old: {summary.describe_runs(review.old)}", indent=2)
    say(f"new: {summary.describe_runs(review.new)}", indent=2)
    say(f"environment: {'; '.join(review.environment) or 'unchanged'}", indent=2)
    for kind, title in summary.TITLES.items():
        if found := summary.findings(review.of_kind(kind)):
            say()
            say(f"{title}:", _STYLES.get(kind, "bold"))
        for finding in found:
            say(f"{finding.title} in {finding.where}", "bold", indent=2)
            for names, changes in summary.entries(finding, review):
                for name in names:
                    say(name, indent=4)
                for change in changes:
                    say(change.text, indent=6)
                    if change.command:
                        say_command(change.command, indent=8)
    if tried := summary.tried(review):
        say()
        say(f"{summary.TRIED}:", "bold")
    for kernel, text in tried:
        say(f"{kernel}: {text}", indent=2)
    if review.remarks:
        say()
    for remark in review.remarks:
        say(remark, "dim")
