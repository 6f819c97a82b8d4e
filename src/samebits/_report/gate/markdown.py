"""A review as Markdown, for a CI summary."""

import re
from collections.abc import Iterator

from samebits._gate.review import Review
from samebits._report.gate import summary
from samebits._report.gate.summary import Finding

_SECTION_BYTES = 150_000  # GitHub drops a job summary of over 1 MiB


def to_markdown(review: Review, verdict: str) -> str:
    lines = [f"## {verdict}: {summary.headline(review, _prose)}", ""]
    lines += [f"- Old: {_code(summary.describe_runs(review.old))}"]
    lines += [f"- New: {_code(summary.describe_runs(review.new))}"]
    lines += [f"- Environment: {', '.join(map(_code, review.environment)) or 'unchanged'}"]
    for kind, title in summary.TITLES.items():
        if found := summary.findings(review.of_kind(kind)):
            lines += ["", f"### {title}", ""]
        shown = found[: _SECTION_BYTES // 1000]
        room = _SECTION_BYTES
        for place, finding in enumerate(shown):
            # Each gets its share, so that one kernel cannot push the others out.
            own = list(_finding_lines(finding, review, room // (len(shown) - place)))
            room -= sum(len(line.encode()) for line in own)
            lines += own
        lines += [f"- and {len(found) - len(shown):,} more"] * (len(found) > len(shown))
    if tried := summary.tried(review):
        lines += ["", f"### {summary.TRIED}", ""]
        lines += [f"- {_prose(kernel[-300:])}: {_prose(text)}" for kernel, text in tried]
    for remark in review.remarks:
        lines += ["", remark]
    return "\n".join(lines) + "\n"


def _finding_lines(finding: Finding, review: Review, room: int) -> Iterator[str]:
    yield f"- **{_prose(finding.title[-300:])}** in {_prose(finding.where)}"
    left = len(finding.cases)
    for names, changes in summary.entries(finding, review):
        lines = [f"  - {', '.join(map(_code, names))}"]
        for change in changes:
            lines.append(f"    - {_prose(change.text)}")
            lines += [f"      - {_code(change.command)}"] if change.command else []
        room -= sum(len(line.encode()) for line in lines)
        if room < 0:
            yield f"  - and {left:,} more"
            return
        left -= len(names)
        yield from lines


def _prose(text: str) -> str:
    """Plain words as they are. A user's text could be markup, a link or a mention: it is code."""
    plain = re.fullmatch(
        r"(?:[A-Za-z]|\d[\d,]* )(?:[A-Za-z0-9 ,;()=×≤→µ%'-]|[:.] |\.\d|\B_\B)*", text
    )
    return text if plain and "www." not in text.lower() and "__" not in text else _code(text)


def _code(text: str) -> str:
    """A code span, which is the one place in which Markdown interprets nothing."""
    line = "".join(c if c.isprintable() else " " for c in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " if "`" in line or not line.strip() else ""
    return f"{fence}{pad}{line}{pad}{fence}"
