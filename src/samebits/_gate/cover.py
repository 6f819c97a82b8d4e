"""What a record's verdicts rest on: which checks it has, and which of them count as tried."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from samebits._core.records.record import CheckResult, Record, lost_most
from samebits._core.records.server import SERVER_CHECKS
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._core.suites.ops import checks_of
from samebits._core.text import plural
from samebits._report.cover import agreed_sizes, gaps

_NAMED_CHECKS = {"model": MODEL_CHECKS, "server": SERVER_CHECKS}


def meaning(record: Record, check: str) -> str:
    """What differs between the check's two sides, or nothing if the tables do not know it."""
    if record.op in _NAMED_CHECKS:
        return _NAMED_CHECKS[record.op].get(check, "")
    return CHECKS[check].change if check in CHECKS else ""


def oracle(record: Record) -> str:
    """What the record's error is measured against."""
    if record.op == "function":
        return "its reference"
    return "fp32" if record.op == "model" and record.dtype != "fp32" else "fp64"


def thin(name: str, result: CheckResult) -> bool:
    """A `same` that says little: most trials never ran, or most outputs were not finite."""
    doubtful = lost_most(name, result) or 2 * result.nonfinite > result.compared
    return result.verdict == "same" and doubtful


def without_bits(record: Record) -> bool:
    """A server that gives only text or tokens hides any drift that changes no token."""
    return record.server is not None and record.server.evidence != "logprobs"


def applies(record: Record, name: str) -> bool:
    result = record.checks.get(name)
    if result and result.verdict != "skipped":
        return True
    needs = CHECKS[name].needs if name in CHECKS else None
    elsewhere = needs in ("cpu", "cuda") and needs != record.env.device_type
    return not elsewhere and not (result and (result.reason or "").startswith("applies to"))


def applicable(record: Record) -> list[str]:
    """The checks that a `same` for the whole case has to rest on."""
    usual = _NAMED_CHECKS.get(record.op) or checks_of(record.op)
    return [name for name in dict.fromkeys([*usual, *record.checks]) if applies(record, name)]


def untried(record: Record) -> list[str]:
    """Those of them that were not chosen, were skipped, or are thin."""
    tried = [n for n, r in record.checks.items() if r.verdict != "skipped" and not thin(n, r)]
    return [name for name in applicable(record) if name not in tried]


def reach(records: Sequence[Record]) -> str:
    """How far the checks that agreed went, from the least case to the most: "M ≤ 257 to 8,193"."""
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
        f"{what} ≤ {min(own):,}" + f" to {max(own):,}" * (len(own) > 1)
        for what, own in sorted(largest.items(), key=lambda item: (item[0] != "M", item[0]))
        if own
    ]
    return ", ".join(ranges + [cover for cover in others if cover][:2])


def shortfalls(records: Sequence[Record]) -> Iterator[str]:
    """All that was not tried in these cases."""
    if skipped := [record for record in records if record.status == "skipped"]:
        [(reason, _)] = Counter(record.reason or "" for record in skipped).most_common(1)
        share = f"{len(skipped):,} of {plural(len(records), 'case')} skipped"
        yield share + (f" ({reason[:80]})" if reason else "")
    ran = [record for record in records if record.status == "ok"]
    if missed := sum(len(untried(record)) for record in ran):
        total = sum(len(applicable(record)) for record in ran)
        yield f"only {total - missed:,} of {plural(total, 'check')} tried"
    # Where a check differs, outputs that are not finite are its finding and no gap.
    results = [result for record in ran for result in record.checks.values()]
    if lost := gaps(replace(r, nonfinite=0) if r.verdict == "differs" else r for r in results):
        yield lost
    limits = [record.reason[:200] for record in ran if record.op == "function" and record.reason]
    yield from list(dict.fromkeys(limits))[:2]
    if any(map(without_bits, ran)):
        yield "the replies held no logprobs, so no bits were compared"


def narrowing(name: str, old: CheckResult, new: CheckResult) -> str | None:
    """How a `same` came to rest on much less than the earlier verdict did."""
    if new.verdict != "same":
        return None
    if thin(name, new) and not thin(name, old):
        lost = "trials no longer run" if lost_most(name, new) else "outputs are no longer finite"
        return f"most {lost}"
    # Version 0.1, which counted no trials, also listed other sizes for the same sweep.
    if not (old.sizes and new.sizes) or bool(old.trials) != bool(new.trials):
        return None
    if 2 * len(new.sizes) <= len(old.sizes):
        return f"its sizes went from {len(old.sizes):,} to {len(new.sizes):,}"
    if 2 * max(new.sizes) < max(old.sizes):
        return f"its largest size went from {max(old.sizes):,} to {max(new.sizes):,}"
    return None
