"""A review arranged for reading: by kernel and by what happened to it, worst first."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from samebits._core.groups import grouped
from samebits._core.records.record import Record, shape_of
from samebits._core.text import listing, plural
from samebits._gate.cover import reach, shortfalls
from samebits._gate.review import Review
from samebits._gate.rules import TOPICS, Change, Kind, Topic
from samebits._gate.runs import time_of

TITLES: dict[Kind, str] = {
    "regression": "Regressions",
    "failing": "Still failing",
    "digest": "Output bits that changed",
    "note": "Shown, but not gated",
    "improvement": "Improvements and new cases",
}
TRIED = "What was tried"
_MOST_TRIED = 20
_NAMED = 3  # kernels in a headline, and ops or runs in a line


@dataclass(frozen=True)
class Finding:
    """The cases of one kernel in which the same thing is the worst that happened."""

    kind: Kind
    kernel: str
    topic: Topic
    cases: list[list[Change]]  # each case's changes, worst first

    @property
    def title(self) -> str:
        return f"{self.kernel} {'still ' * (self.kind == 'failing')}{self.topic}"

    @property
    def where(self) -> str:
        records = [changes[0].record for changes in self.cases]
        if len(records) == 1 and records[0].server:
            return f"serving {shape_of(records[0]).partition(',')[0]}"
        if len(records) == 1:
            return f"{records[0].op} {records[0].dtype}"
        return f"{plural(len(records), 'case')} of {some((r.op for r in records), 'op')}"


def some(names: Iterable[str], noun: str) -> str:
    """The first few, and how many more."""
    every = list(dict.fromkeys(names))
    if len(every) <= _NAMED + 1:
        return listing(every)
    return listing([*every[:_NAMED], plural(len(every) - _NAMED, f"more {noun}")])


def emulation(record: Record) -> str:
    return f" (emulated {record.emulated})" if record.emulated else ""


def kernel_name(record: Record) -> str:
    return record.kernel + emulation(record)


def findings(changes: Iterable[Change]) -> list[Finding]:
    kinds = list(TITLES)
    ordered = sorted(changes, key=lambda c: (kinds.index(c.kind), TOPICS.index(c.topic)))
    cases: dict[tuple[Kind, int], list[Change]] = {}
    for change in ordered:
        cases.setdefault((change.kind, id(change.record)), []).append(change)
    found: dict[tuple[Kind, str, Topic], list[list[Change]]] = {}
    for own in cases.values():
        found.setdefault((own[0].kind, kernel_name(own[0].record), own[0].topic), []).append(own)
    return [Finding(*key, own) for key, own in found.items()]


def count_cases(changes: Iterable[Change]) -> int:
    return len({id(change.record) for change in changes})


def in_brief(found: Sequence[Finding]) -> str:
    """Such as "a crashes in verify; b began to differ in matmul". Of many, the ops are left out."""
    topics: dict[str, list[str]] = {}
    for finding in found:
        op, *others = {changes[0].record.op for changes in finding.cases}
        where = "" if others or len(found) > _NAMED or op in ("server", "function") else f" in {op}"
        topics.setdefault(finding.kernel, []).append(finding.topic + where)
    clauses = [f"{kernel} {listing(own)}" for kernel, own in topics.items()]
    more = len(clauses) - _NAMED
    return "; ".join(clauses[:_NAMED] + [f"and {plural(more, 'more kernel')}"] * (more > 0))


def headline(review: Review, quote: Callable[[str], str] = str) -> str:
    """`quote` is given the part that holds users' names."""
    total, regressions = plural(review.cases, "case"), review.of_kind("regression")
    if regressions:
        text = f"{count_cases(regressions):,} of {total} regressed. "
        text += f"{quote(in_brief(findings(regressions)))}."
    else:
        text = f"No regression in {total}." if review.old else "Nothing to compare with yet."
    if rebitted := count_cases(review.of_kind("digest")):
        text += f" Output bits changed in {plural(rebitted, 'case')}."
    if still := count_cases([*regressions, *review.of_kind("failing")]) - count_cases(regressions):
        text += f" {plural(still, 'case')} still {'fails' if still == 1 else 'fail'}."
    if review.elsewhere:
        text += (
            f" {plural(review.elsewhere, 'case')} ran only on other hardware before, so only "
            "crashes, wrong answers and claims were gated there."
        )
    if review.remeasured:
        text += (
            f" samebits changed its inputs or method in {plural(review.remeasured, 'case')}, so "
            "what that could explain is shown but not gated."
        )
    return text


def tried(review: Review) -> list[tuple[str, str]]:
    """For each kernel, how far its `same`s reach and what they leave out. Gaps come first."""
    rows = []
    for kernel, own in grouped(review.new, kernel_name).items():
        lost, cover = list(shortfalls(own)), reach(own)
        if lost or cover:
            rows.append((not lost, kernel, [f"agreement reaches {cover}"] * bool(cover) + lost))
    lines = [(kernel, "; ".join(parts)) for _, kernel, parts in sorted(rows)]
    if rest := lines[_MOST_TRIED:]:
        return [*lines[:_MOST_TRIED], (plural(len(rest), "more kernel"), "see samebits show")]
    return lines


def when(record: Record) -> str:
    return f"{time_of(record):%Y-%m-%d %H:%M}"


def describe_runs(records: Sequence[Record]) -> str:
    """The runs that these records are from, the largest first."""
    runs = sorted(grouped(records, lambda record: record.run).values(), key=len, reverse=True)
    lines = [
        f"{own[0].run} on {some(sorted(record.machine for record in own), 'machine')}, "
        f"{when(min(own, key=time_of))} UTC" + f" ({plural(len(own), 'case')})" * (len(runs) > 1)
        for own in runs
    ]
    more = len(lines) - _NAMED
    return "; ".join(lines[:_NAMED] + [f"and {plural(more, 'more run')}"] * (more > 0)) or "none"


def entries(finding: Finding, review: Review) -> list[tuple[list[str], list[Change]]]:
    """The finding's cases by name. Those with the very same changes share an entry."""
    several = any(len({r.machine for r in run}) > 1 for run in (review.old, review.new))
    alike: dict[object, tuple[list[str], list[Change]]] = {}
    for changes in finding.cases:
        record, key = changes[0].record, tuple((c.text, c.command) for c in changes)
        name = record.case + emulation(record) + f" on {record.machine}" * several
        alike.setdefault(key, ([], changes))[0].append(name)
    return list(alike.values())
