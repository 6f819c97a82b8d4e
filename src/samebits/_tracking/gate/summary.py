"""A comparison arranged for reading, and as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from samebits._records.files import latest_run
from samebits._records.record import Record
from samebits._records.wording import listing, plural
from samebits._tracking.gate.comparison import Comparison
from samebits._tracking.gate.rules import Change, Kind

_TITLES: dict[Kind, str] = {
    "regression": "Regressions",
    "digest": "Output bits that changed",
    "note": "Shown, but not gated",
    "improvement": "Improvements and new cases",
}
_ALIKE = 4  # this many cases with the very same finding share one entry
_MARKDOWN_BYTES = 200_000  # to a section; GitHub drops a job summary of over 1 MiB


@dataclass(frozen=True)
class Entry:
    names: list[str]  # one case, or many with the same single finding
    changes: list[Change]

    @property
    def cases(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Section:
    kind: Kind
    title: str
    entries: list[Entry]


def sections(comparison: Comparison) -> list[Section]:
    several = any(len({r.machine for r in run}) > 1 for run in (comparison.old, comparison.new))
    return [
        Section(kind, title, entries)
        for kind, title in _TITLES.items()
        if (entries := _entries(comparison.of_kind(kind), several))
    ]


def _entries(changes: Sequence[Change], name_machines: bool) -> list[Entry]:
    by_case: dict[str, list[Change]] = {}
    for change in changes:
        machine = f" on {change.record.machine}" if name_machines else ""
        by_case.setdefault(change.record.case + machine, []).append(change)
    alike: dict[str, list[str]] = {}
    for name, own in by_case.items():
        if len(own) == 1 and not own[0].command:
            alike.setdefault(own[0].text, []).append(name)
    crowds = [Entry(names, by_case[names[0]]) for names in alike.values() if len(names) >= _ALIKE]
    taken = {name for crowd in crowds for name in crowd.names}
    return [Entry([name], own) for name, own in by_case.items() if name not in taken] + crowds


def when(time: str) -> str:
    """An ISO time in UTC, to the minute."""
    return time[:16].replace("T", " ")


def describe_run(records: Sequence[Record]) -> str:
    run = latest_run(records)
    started = min(record.env.time for record in run)
    return f"{run[0].run} on {listing(record.machine for record in run)}, {when(started)} UTC"


def to_markdown(comparison: Comparison) -> str:
    verdict = "Failed" if comparison.failures else "Passed"
    lines = [f"## {verdict}: {comparison.headline}", ""]
    lines += [f"- Old: {_code(describe_run(comparison.old))}"]
    lines += [f"- New: {_code(describe_run(comparison.new))}"]
    lines += [f"- Environment: {', '.join(map(_code, comparison.environment)) or 'unchanged'}"]
    for section in sections(comparison):
        lines += ["", f"### {section.title}", ""]
        room = _MARKDOWN_BYTES
        for shown, entry in enumerate(section.entries):
            text = "\n".join(_entry_lines(entry))
            room -= len(text.encode())
            if room < 0:
                lines.append(f"- and {len(section.entries) - shown:,} more")
                break
            lines.append(text)
    for remark in comparison.remarks:
        lines += ["", remark]
    return "\n".join(lines) + "\n"


def _entry_lines(entry: Entry) -> list[str]:
    if entry.cases > 1:
        head = f"- {plural(entry.cases, 'case')}: {_prose(entry.changes[0].text)}"
        return [head, *(f"  - {_code(name)}" for name in entry.names)]
    lines = [f"- {_code(entry.names[0])}"]
    for change in entry.changes:
        lines.append(f"  - {_prose(change.text)}")
        lines += [f"    - {_code(change.command)}"] if change.command else []
    return lines


def _prose(text: str) -> str:
    """Plain words as they are. A user's text could be markup, a link or a mention: it is code."""
    plain = re.fullmatch(r"[a-z](?:[A-Za-z0-9 ,;()=×→µ%'-]|[:.] |\.\d)*", text)
    return text if plain and "www." not in text.lower() else _code(text)


def _code(text: str) -> str:
    """A code span, which is the one place in which Markdown interprets nothing."""
    line = "".join(c if c.isprintable() else " " for c in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " if "`" in line or not line.strip() else ""
    return f"{fence}{pad}{line}{pad}{fence}"
