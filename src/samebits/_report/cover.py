"""Saying in words what a verdict covers. `wording.left_out` says what it does not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from samebits._core.records.record import (
    COMMON_SIZES,
    CheckResult,
    Record,
    agreed_sizes,
    with_verdict,
)
from samebits._core.suites.ops import OPS
from samebits._core.text import figure, listing, plural
from samebits._report.witness import target_name
from samebits._report.wording import left_out


def cover_of(counted: Mapping[str, Collection[int]]) -> str:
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


def check_cover(result: CheckResult) -> str:
    """Say how far a check went, at the case's own shape and then at any further ones."""

    def reach(largest: Mapping[str, int]) -> str:
        return ", ".join(f"{what} ≤ {largest[what]:,}" for what in COMMON_SIZES if what in largest)

    further = [
        f"{target_name(name)} ({reach(largest)})" for name, largest in result.further.items()
    ]
    parts = [cover_of(result.counted), listing(further) if further else ""]
    return ", and for ".join(filter(None, parts))


def record_cover(record: Record) -> str | None:
    return cover_of(agreed_sizes(record)) or None


def gaps(results: Iterable[CheckResult]) -> str | None:
    """Say what did not count as agreement: lost trials, and outputs that were not finite."""
    results = list(results)
    return "; ".join(filter(None, (left_out(results), not_finite(results)))) or None


def not_finite(results: Iterable[CheckResult]) -> str | None:
    count = sum(result.nonfinite for result in results)
    return f"{plural(count, 'output')} not finite" if count else None


def tried_lines(record: Record) -> list[str]:
    """Return a line for each check, or for several that went equally far."""
    lines: defaultdict[str, list[str]] = defaultdict(list)
    for name, result in record.checks.items():
        if result.verdict == "same":
            cover = f"same for {result.cover}" if result.cover else "same"
            notes = [cover, result.reason or left_out([result]), not_finite([result])]
            lines["; ".join(filter(None, notes))].append(name)
        elif result.verdict == "skipped":
            lines[f"skipped: {result.reason}"].append(name)
    return [f"{listing(names)}: {text}" for text, names in lines.items()]


def drift_note(record: Record) -> str | None:
    """Explain why a record is `same` and yet drifts, or `differs` and yet does not."""
    drift, differs = record.max_logit_drift, with_verdict(record, "differs")
    if record.op not in OPS or drift is None:
        return None
    in_decoder = OPS[record.op].decoder == "layer"
    if drift and not differs and in_decoder:
        return (
            f"No check differed, yet logits move by {figure(drift)}, so the kernel does vary. "
            "Drift is measured in the built-in decoder, which also calls it at shapes and on "
            "schedules that these checks did not try. For a witness, measure it in verify."
        )
    if differs and not drift:
        where = ", in a few short schedules of the built-in decoder," * in_decoder
        return (
            f"A drift of 0 does not clear it. Drift is measured on realistic inputs{where} and "
            "there the difference was rounded away or never arose. The checks' order-sensitive "
            "inputs show it, and other values can."
        )
    return None
