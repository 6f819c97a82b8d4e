"""Arranges a review for reading: by kernel and by what happened to it, worst first."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from samebits._core.groups import grouped
from samebits._core.records.files import time_of
from samebits._core.records.record import Record, agreed_sizes, shape_of
from samebits._core.text import listing, plural
from samebits._gate.cover import untried, without_bits
from samebits._gate.ledger import Shortfall
from samebits._gate.review import Review
from samebits._gate.rules import Change, Kind
from samebits._report.cover import gaps
from samebits._report.gate.changes import command, sentence, title
from samebits._report.record import case_name, kernel_name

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
    """The cases of one kernel whose worst change is the same."""

    kind: Kind
    kernel: str
    happened: str
    cases: list[list[Change]]  # each case's changes, worst first

    @property
    def title(self) -> str:
        return f"{self.kernel} {self.happened}"

    @property
    def where(self) -> str:
        first, *others = records = [changes[0].record for changes in self.cases]
        if others:
            return f"{plural(len(records), 'case')} of {some((r.op for r in records), 'op')}"
        return f"{first.op} {first.dtype}, {shape_of(first)}"


def some(names: Iterable[str], noun: str) -> str:
    """List the first few names, and count the rest."""
    every = list(dict.fromkeys(names))
    if len(every) <= _NAMED + 1:
        return listing(every)
    return listing([*every[:_NAMED], plural(len(every) - _NAMED, f"more {noun}")])


def _first_few(clauses: Sequence[str], noun: str) -> str:
    more = [f"and {plural(len(clauses) - _NAMED, f'more {noun}')}"] if clauses[_NAMED:] else []
    return "; ".join([*clauses[:_NAMED], *more])


def _case(change: Change) -> tuple[str, str]:
    return change.record.machine, case_name(change.record)


def worst_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (list(TITLES).index(change.kind), change.topic))


def findings(changes: Iterable[Change]) -> list[Finding]:
    cases = grouped(worst_first(changes), lambda change: (change.kind, _case(change))).values()
    alike = grouped(cases, lambda c: (c[0].kind, kernel_name(c[0].record), title(c[0])))
    return [Finding(*key, group) for key, group in alike.items()]


def count_cases(changes: Iterable[Change]) -> int:
    return len(set(map(_case, changes)))


def in_brief(findings: Sequence[Finding]) -> str:
    """Sum up, as in "a crashes in verify; b got slower". A long list names no ops."""
    happened: dict[str, list[str]] = {}
    for finding in findings:
        op, *others = {changes[0].record.op for changes in finding.cases}
        vague = others or len(findings) > _NAMED or op in ("server", "function")
        happened.setdefault(finding.kernel, []).append(finding.happened + f" in {op}" * (not vague))
    return _first_few([f"{kernel} {listing(what)}" for kernel, what in happened.items()], "kernel")


def headline(review: Review, quote: Callable[[str], str] = str) -> str:
    """Give the verdict in a sentence or two. `quote` is given the part that holds users' names."""
    total, regressions = plural(review.cases, "case"), review.of_kind("regression")
    uncompared = review.elsewhere + review.remeasured
    if regressions:
        text = f"{count_cases(regressions):,} of {total} regressed. "
        text += f"{quote(in_brief(findings(regressions)))}."
    elif review.compared:
        text = f"No regression in {plural(review.cases - uncompared, 'case')}."
    else:
        text = "Nothing to compare with yet."
    if rebitted := count_cases(review.of_kind("digest")):
        text += f" Output bits changed in {plural(rebitted, 'case')}."
    if still := count_cases([*regressions, *review.of_kind("failing")]) - count_cases(regressions):
        text += f" {plural(still, 'case')} still {'fails' if still == 1 else 'fail'}."
    if uncompared := uncompared + review.unjudged:
        text += f" {plural(uncompared, 'case')} could not be compared."
    return text


def remarks(review: Review) -> Iterator[str]:
    """Say what was and was not compared."""
    gated = "Only crashes, wrong answers and claims were gated there."
    yield from map(shortfall_text, review.shortfalls)
    if review.away:
        yield f"{some(review.away, 'machine')} took no part in this run, and was not judged."
    if review.elsewhere:
        yield f"{plural(review.elsewhere, 'case')} ran only on other hardware before. {gated}"
    if review.remeasured:
        cases = plural(review.remeasured, "case")
        yield f"samebits changed its method, so a new baseline starts in {cases}. {gated}"
    if review.speed_limit is not None and review.speed_limit < math.log(100):
        factor = math.exp(review.speed_limit)
        yield f"At these runs' noise, a typical case fails once it is {factor:.2f}× slower."
    elif review.speed_limit is not None:
        yield "These runs are too noisy to judge most cases' speed."
    timings = [timing for record in review.new for timing in record.timings]
    if busy := sum(timing.disturbed for timing in timings):
        share = f"{busy:,} of {plural(len(timings), 'timing')}"
        yield f"Other work disturbed {share}. Those have no ratio to torch, and were not judged."
    if review.untimed:
        cases = plural(review.untimed, "case")
        yield f"Speed was not compared in {cases}, as the hardware or samebits' timer differs."
    if any(record.server and record.timings for record in review.new):
        yield "A server's speed is not gated, since its load is not known."


def shortfall_text(shortfall: Shortfall) -> str:
    selected = shortfall.selected
    text = f"The run holds only {shortfall.held:,} of the {selected.cases:,} cases that it selected"
    shards = [f"{index}/{selected.shard[1]}" for index in shortfall.lost_shards]
    return text + (f": no record came from shard {some(shards, 'shard')}." if shards else ".")


def reach(records: Sequence[Record]) -> str:
    """Give the largest sizes that agreed. "M ≤ 9 to 257" means that the cases differ in that."""
    largest: dict[str, set[int]] = {}
    others: dict[str | None, None] = {}
    for record in records:
        batch = record.checks.get("batch")
        if batch and batch.verdict == "differs":  # its other checks' few sizes would mislead
            continue
        for what, sizes in (counted := agreed_sizes(record)).items():
            largest.setdefault(what, set()).update([max(sizes)] if sizes else [])
        if not counted and batch and batch.verdict == "same":
            others[batch.cover] = None
    ranges = [
        f"{what} ≤ {min(sizes):,}" + f" to {max(sizes):,}" * (len(sizes) > 1)
        for what, sizes in sorted(largest.items(), key=lambda item: (item[0] != "M", item[0]))
        if sizes
    ]
    return ", ".join(ranges + [cover for cover in others if cover][:2])


def omissions(records: Sequence[Record]) -> Iterator[str]:
    """Say all that was not tried in these cases."""
    if skipped := [record for record in records if record.status == "skipped"]:
        [(reason, _)] = Counter(record.reason or "" for record in skipped).most_common(1)
        share = f"{len(skipped):,} of {plural(len(records), 'case')} skipped"
        yield share + (f" ({reason[:80]})" if reason else "")
    ran = [record for record in records if record.status == "ok"]
    if missed := [name for record in ran for name in untried(record)]:
        yield f"{some(missed, 'check')} not tried, or barely"
    # Where a check differs, outputs that are not finite are its finding and no gap.
    results = [result for record in ran for result in record.checks.values()]
    if lost := gaps(replace(r, nonfinite=0) if r.verdict == "differs" else r for r in results):
        yield lost
    limits = [record.reason[:200] for record in ran if record.reason]
    yield from list(dict.fromkeys(limits))[:2]
    if any(map(without_bits, ran)):
        yield "the replies held no logprobs, so no bits were compared"


def tried(review: Review) -> list[tuple[str, str]]:
    """Say for each kernel how far its `same`s reach and what they leave out. Gaps come first."""
    rows = []
    for kernel, records in grouped(review.new, kernel_name).items():
        lost, cover = list(omissions(records)), reach(records)
        if lost or cover:
            rows.append((not lost, kernel, [f"agreement reaches {cover}"] * bool(cover) + lost))
    lines = [(kernel, "; ".join(parts)) for _, kernel, parts in sorted(rows)]
    if rest := lines[_MOST_TRIED:]:
        return [*lines[:_MOST_TRIED], (plural(len(rest), "more kernel"), "see samebits show")]
    return lines


def when(record: Record) -> str:
    return f"{time_of(record):%Y-%m-%d %H:%M}"


def day(record: Record) -> str:
    return f"{time_of(record):%Y-%m-%d}"


def describe_runs(records: Sequence[Record]) -> str:
    """Name the runs that these records are from, the largest first."""
    runs = sorted(grouped(records, lambda record: record.run).values(), key=len, reverse=True)
    lines = [
        f"{run[0].run} on {some(sorted(record.machine for record in run), 'machine')}, "
        f"{when(min(run, key=time_of))} UTC" + f" ({plural(len(run), 'case')})" * (len(runs) > 1)
        for run in runs
    ]
    return _first_few(lines, "run") or "none"


def entries(
    finding: Finding, review: Review
) -> dict[tuple[tuple[str, str | None], ...], list[str]]:
    """Group a finding's cases by their (sentence, replay command) pairs, to print each once."""
    several = any(len({r.machine for r in run}) > 1 for run in (review.old, review.new))
    alike = grouped(finding.cases, lambda case: tuple((sentence(c), command(c)) for c in case))
    return {
        lines: [case_name(c.record) + f" on {c.record.machine}" * several for c, *_ in cases]
        for lines, cases in alike.items()
    }
