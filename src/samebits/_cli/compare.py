"""samebits compare"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from samebits._base.errors import UsageError

if TYPE_CHECKING:
    from samebits._tracking.gate.comparison import Comparison

_STYLES = {"regression": "bold red", "digest": "bold yellow"}


def command(
    old: Annotated[Path, Argument(help="The baseline's records.")],
    new: Annotated[Path, Argument(help="The records to judge.")],
    fail_on_digest: Annotated[
        bool, Option("--fail-on-digest", help="Also fail when a kernel's output bits changed.")
    ] = False,
    markdown: Annotated[
        bool, Option("--markdown", help="Write Markdown, for a CI summary.")
    ] = False,
) -> None:
    """Compare the latest run in each file, and exit 1 on a regression.

    A regression is a check that went from same to differs, lost accuracy, a case that errors or
    vanished, logit drift that more than doubled, or a slow-down beyond the measured noise.
    """
    from samebits._cli.render.terminal import warn
    from samebits._records.files import latest_run, read_records
    from samebits._tracking.gate.comparison import baseline_for, compare
    from samebits._tracking.gate.summary import to_markdown

    earlier, later = list(read_records(old, warn)), list(read_records(new, warn))
    for path, records in ((old, earlier), (new, later)):
        if not records:
            raise UsageError(f"{path} holds no record")
    after = latest_run(later)
    comparison = compare(baseline_for(after, earlier), after, fail_on_digest)
    if (runs := len({record.run for record in later})) > 1:
        comparison.remarks.append(
            f"The new file holds {runs:,} runs, and only the latest was judged. "
            "Shards count as one run when they share a --run-id."
        )
    if markdown:
        sys.stdout.buffer.write(to_markdown(comparison).encode())
    else:
        _show(comparison)
    raise typer.Exit(1 if comparison.failures else 0)


def _show(comparison: "Comparison") -> None:
    from samebits._cli.render.terminal import say, say_command
    from samebits._records.wording import plural
    from samebits._tracking.gate.summary import describe_run, sections

    verdict, style = ("Failed", "bold red") if comparison.failures else ("Passed", "bold green")
    say(f"{verdict}: {comparison.headline}", style)
    say(f"old: {describe_run(comparison.old)}", indent=2)
    say(f"new: {describe_run(comparison.new)}", indent=2)
    say(f"environment: {'; '.join(comparison.environment) or 'unchanged'}", indent=2)
    for section in sections(comparison):
        say()
        say(f"{section.title}:", _STYLES.get(section.kind, "bold"))
        for entry in section.entries:
            if entry.cases > 1:
                say(f"{plural(entry.cases, 'case')}: {entry.changes[0].text}", indent=2)
                for name in entry.names:
                    say(name, indent=4)
                continue
            say(entry.names[0], indent=2)
            for change in entry.changes:
                say(change.text, indent=4)
                if change.command:
                    say_command(change.command, indent=6)
    advice = []
    if comparison.of_kind("digest") and not comparison.digests_fail:
        advice = ["To make changed output bits a failure, add --fail-on-digest."]
    if comparison.remarks or advice:
        say()
    for remark in comparison.remarks + advice:
        say(remark, "dim")
