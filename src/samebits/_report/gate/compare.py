"""Prints what `samebits compare` found: for a terminal, or as Markdown for a CI summary."""

import re
from collections.abc import Iterator

from samebits._gate.review import Review
from samebits._gate.rules import Topic
from samebits._report.gate import summary
from samebits._report.gate.changes import env_text
from samebits._report.gate.public import Publisher
from samebits._report.gate.summary import Finding
from samebits._report.terminal import say, say_command

_SECTION_BYTES = 150_000  # GitHub drops a job summary of over 1 MiB
_VERDICTS = {0: ("Passed", "bold green"), 1: ("Failed", "bold red"), 3: ("Inconclusive", "bold")}
_STYLES = {"regression": "bold red", "failing": "bold red", "digest": "bold yellow"}


def show_review(review: Review, status: int, runs: int, fail_on_digest: bool) -> None:
    """Print the review. `status` is the exit status, and `runs` is how many the new file holds."""
    verdict, style = _VERDICTS[status]
    say(f"{verdict}: {summary.headline(review)}", style)
    say(f"old: {summary.describe_runs(review.old)}", indent=2)
    say(f"new: {summary.describe_runs(review.new)}", indent=2)
    say(f"environment: {'; '.join(map(env_text, review.environment)) or 'unchanged'}", indent=2)
    for kind, title in summary.TITLES.items():
        if findings := summary.findings(review.of_kind(kind)):
            say()
            say(f"{title}:", _STYLES.get(kind, "bold"))
        for finding in findings:
            _show_finding(finding, review)
    if tried := summary.tried(review):
        say()
        say(f"{summary.TRIED}:", "bold")
    for kernel, text in tried:
        say(f"{kernel}: {text}", indent=2)
    remarks = [*summary.remarks(review), *_advice(review, runs)]
    if review.of_kind("digest") and not fail_on_digest:
        remarks.append("To make changed output bits a failure, add --fail-on-digest.")
    if remarks:
        say()
    for remark in remarks:
        say(remark, "dim")


def _show_finding(finding: Finding, review: Review) -> None:
    say(f"{finding.title} in {finding.where}", "bold", indent=2)
    for sentences, names in summary.entries(finding, review).items():
        for name in names:
            say(name, indent=4)
        for sentence, replay in sentences:
            say(sentence, indent=6)
            if replay:
                say_command(replay, indent=8)


def _advice(review: Review, runs: int) -> Iterator[str]:
    if runs > 1:
        yield (
            f"The new file holds {runs:,} runs, and only the latest was judged. "
            "Shards count as one run when they share a --run-id."
        )
    if review.shortfalls or any(change.topic is Topic.VANISHED for change in review.changes):
        yield "If this run was meant to measure only some cases, add --partial."


def to_markdown(review: Review, status: int, runs: int) -> str:
    review = Publisher().review(review)
    environment = ", ".join(_code(env_text(change)) for change in review.environment)
    lines = [f"## {_VERDICTS[status][0]}: {summary.headline(review, _prose)}", ""]
    lines += [f"- Old: {_code(summary.describe_runs(review.old))}"]
    lines += [f"- New: {_code(summary.describe_runs(review.new))}"]
    lines += [f"- Environment: {environment or 'unchanged'}"]
    for kind, title in summary.TITLES.items():
        if findings := summary.findings(review.of_kind(kind)):
            lines += ["", f"### {title}", ""]
        shown = findings[: _SECTION_BYTES // 1000]
        room = _SECTION_BYTES
        for place, finding in enumerate(shown):
            # Each gets its share, so that one kernel cannot push the others out.
            share = list(_finding_lines(finding, review, room // (len(shown) - place)))
            room -= sum(len(line.encode()) for line in share)
            lines += share
        lines += [f"- and {len(findings) - len(shown):,} more"] * (len(findings) > len(shown))
    if tried := summary.tried(review):
        lines += ["", f"### {summary.TRIED}", ""]
        lines += [f"- {_prose(kernel[-300:])}: {_prose(text)}" for kernel, text in tried]
    for remark in summary.remarks(review):
        lines += ["", _prose(remark)]
    for remark in _advice(review, runs):
        lines += ["", remark]
    return "\n".join(lines) + "\n"


def _finding_lines(finding: Finding, review: Review, room: int) -> Iterator[str]:
    yield f"- **{_prose(finding.title[-300:])}** in {_prose(finding.where)}"
    left = len(finding.cases)
    for sentences, names in summary.entries(finding, review).items():
        lines = [f"  - {', '.join(map(_code, names))}"]
        for sentence, command in sentences:
            lines.append(f"    - {_prose(sentence)}")
            lines += [f"      - {_code(command)}"] if command else []
        room -= sum(len(line.encode()) for line in lines)
        if room < 0:
            yield f"  - and {left:,} more"
            return
        left -= len(names)
        yield from lines


def _prose(text: str) -> str:
    """Leave plain words as they are, and make code of what could be markup, a link or a mention."""
    plain = re.fullmatch(
        r"(?:[A-Za-z]|\d[\d,]* )(?:[A-Za-z0-9 ,;()=×≤→µ%'/-]|[:.](?: |$)|\.\d|\B_\B)*", text
    )
    return text if plain and "www." not in text.lower() and "__" not in text else _code(text)


def _code(text: str) -> str:
    """Return a code span, which is the one place in which Markdown interprets nothing."""
    line = "".join(c if c.isprintable() else " " for c in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " if "`" in line or not line.strip() else ""
    return f"{fence}{pad}{line}{pad}{fence}"
