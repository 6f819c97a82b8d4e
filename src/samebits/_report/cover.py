"""Says which sizes a verdict covers, and which trials it leaves out."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from samebits._core.records.record import COMMON_SIZES, CheckResult, Record, agreed_sizes
from samebits._core.text import listing, plural
from samebits._report.witness import target_name


def record_cover(record: Record) -> str | None:
    """Give the sizes at which the record's checks agreed."""
    return _sizes_text(agreed_sizes(record)) or None


def check_cover(result: CheckResult) -> str:
    """Give the sizes that a check ran, at the case's own shape and then at any further ones."""

    def reach(largest: Mapping[str, int]) -> str:
        return ", ".join(f"{what} ≤ {largest[what]:,}" for what in COMMON_SIZES if what in largest)

    further = [
        f"{target_name(name)} ({reach(largest)})" for name, largest in result.further.items()
    ]
    parts = [_sizes_text(result.counted), listing(further) if further else ""]
    return ", and for ".join(filter(None, parts))


def _sizes_text(counted: Mapping[str, Collection[int]]) -> str:
    """Return text such as "M ≤ 8,193 (212 sizes)". The size that was swept comes first."""
    broad = [what for what in COMMON_SIZES if what in counted]
    particular = [what for what in counted if what not in (*COMMON_SIZES, "tokens")]
    order = particular + sorted(broad, key=lambda what: -len(counted[what]))
    if max(counted.get("tokens", [0])) > max(counted.get("B", [0])):
        order.append("tokens")
    parts = [
        f"{what} {'≤' if len(counted[what]) > 1 else '='} {max(counted[what]):,}" for what in order
    ]
    if order and len(counted[order[0]]) > 1:
        parts[0] += f" ({plural(len(counted[order[0]]), 'size')})"
    return ", ".join(parts)


def left_out(results: Iterable[CheckResult]) -> str | None:
    """Count the trials that did not run, as in "144 of 146 trials declined"."""
    results = list(results)
    lost = {
        "declined": sum(result.declined for result in results),
        "cut for time": sum(result.cut - result.cut_for_memory for result in results),
        "cut for memory": sum(result.cut_for_memory for result in results),
    }
    if not any(lost.values()):
        return None
    (cause, count), *rest = (item for item in lost.items() if item[1])
    first = f"{count:,} of {sum(result.trials for result in results):,} trials {cause}"
    return listing([first, *(f"{count:,} {cause}" for cause, count in rest)])


def gaps(results: Iterable[CheckResult]) -> str | None:
    """Say what did not count as agreement: lost trials, and outputs that were not finite."""
    results = list(results)
    return "; ".join(filter(None, (left_out(results), not_finite(results)))) or None


def not_finite(results: Iterable[CheckResult]) -> str | None:
    count = sum(result.nonfinite for result in results)
    return f"{plural(count, 'output')} not finite" if count else None


def tried_lines(record: Record) -> list[str]:
    """Return a line for each check that agreed or was skipped. Equal lines are merged."""
    lines: defaultdict[str, list[str]] = defaultdict(list)
    for name, result in record.checks.items():
        if result.verdict == "same":
            cover = f"same for {result.cover}" if result.cover else "same"
            notes = [cover, result.reason or left_out([result]), not_finite([result])]
            lines["; ".join(filter(None, notes))].append(name)
        elif result.verdict == "skipped":
            lines[f"skipped: {result.reason}"].append(name)
    return [f"{listing(names)}: {text}" for text, names in lines.items()]
