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
    logit drift that more than doubled, or a slow-down beyond the measured noise. The exit is 3 if
    a case's only baseline is from other hardware or another method, or if a shard is missing.
    """
    from samebits._gate.review import compare
    from samebits._gate.rules import Topic
    from samebits._gate.runs import read_runs
    from samebits._report.gate.markdown import to_markdown
    from samebits._report.output import write_output
    from samebits._report.terminal import warn

    *ignored, latest = read_runs([new], warn)
    review = compare(read_runs([old], warn), latest, partial)
    rebitted = review.of_kind("digest")
    failures = review.of_kind("regression") or (fail_on_digest and rebitted)
    status = 1 if failures else 3 if review.inconclusive else 0
    advice = []
    if ignored:
        advice.append(
            f"The new file holds {len(ignored) + 1:,} runs, and only the latest was judged. "
            "Shards count as one run when they share a --run-id."
        )
    if review.shortfalls or any(change.topic is Topic.VANISHED for change in review.changes):
        advice.append("If this run was meant to measure only some cases, add --partial.")
    if markdown:
        write_output(to_markdown(review, _VERDICTS[status][0], advice))
    else:
        if rebitted and not fail_on_digest:
            advice.append("To make changed output bits a failure, add --fail-on-digest.")
        _show(review, *_VERDICTS[status], advice)
    raise typer.Exit(status)


def _show(review: "Review", verdict: str, style: str, advice: list[str]) -> None:
    from samebits._report.gate import summary
    from samebits._report.gate.changes import env_text
    from samebits._report.terminal import say, say_command

    say(f"{verdict}: {summary.headline(review)}", style)
    say(f"old: {summary.describe_runs(review.old)}", indent=2)
    say(f"new: {summary.describe_runs(review.new)}", indent=2)
    say(f"environment: {'; '.join(map(env_text, review.environment)) or 'unchanged'}", indent=2)
    for kind, title in summary.TITLES.items():
        if findings := summary.findings(review.of_kind(kind)):
            say()
            say(f"{title}:", _STYLES.get(kind, "bold"))
        for finding in findings:
            say(f"{finding.title} in {finding.where}", "bold", indent=2)
            for sentences, names in summary.entries(finding, review).items():
                for name in names:
                    say(name, indent=4)
                for sentence, replay in sentences:
                    say(sentence, indent=6)
                    if replay:
                        say_command(replay, indent=8)
    if tried := summary.tried(review):
        say()
        say(f"{summary.TRIED}:", "bold")
    for kernel, text in tried:
        say(f"{kernel}: {text}", indent=2)
    if remarks := [*summary.remarks(review), *advice]:
        say()
    for remark in remarks:
        say(remark, "dim")
