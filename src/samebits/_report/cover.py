"""What a verdict covers, in words. `wording.left_out` says what it does not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from samebits._core.records.record import (
    COMMON_SIZES,
    CheckResult,
    Record,
    agreed_sizes,
    with_verdict,
)
from samebits._core.text import figure, listing, plural
from samebits._report.wording import left_out


def cover_of(counted: Mapping[str, Collection[int]]) -> str:
    """Such as "M ≤ 8,193 (212 sizes)". The count is of the first, which is what was swept."""
    broad = [what for what in COMMON_SIZES if what in counted]
    own = [what for what in counted if what not in (*COMMON_SIZES, "tokens")]
    order = own + sorted(broad, key=lambda what: -len(counted[what]))
    if max(counted.get("tokens", [0])) > max(counted.get("B", [0])):
        order.append("tokens")
    parts = [
        f"{what} {'≤' if len(counted[what]) > 1 else '='} {max(counted[what]):,}" for what in order
    ]
    if order and len(counted[order[0]]) > 1:
        parts[0] += f" ({plural(len(counted[order[0]]), 'size')})"
    return ", ".join(parts)


def reach_of(largest: Mapping[str, int]) -> str:
    return ", ".join(f"{what} ≤ {largest[what]:,}" for what in COMMON_SIZES if what in largest)


def record_cover(record: Record) -> str | None:
    return cover_of(agreed_sizes(record)) or None


def gaps(results: Iterable[CheckResult]) -> str | None:
    """What did not count as agreement: lost trials, and outputs that were not finite."""
    results = list(results)
    return "; ".join(filter(None, (left_out(results), not_finite(results)))) or None


def not_finite(results: Iterable[CheckResult]) -> str | None:
    count = sum(result.nonfinite for result in results)
    return f"{plural(count, 'output')} not finite" if count else None


def tried_lines(record: Record) -> list[str]:
    """A line for each check, or for several that went equally far."""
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
    """Why a record is `same` and yet drifts, or `differs` and yet does not."""
    drift, differs = record.max_logit_drift, with_verdict(record, "differs")
    if record.op in ("model", "server") or drift is None:
        return None
    in_decoder = record.op in ("matmul", "rmsnorm", "attention")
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
