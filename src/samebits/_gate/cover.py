"""Tells which of a record's checks count as tried, and whether one tries less than before."""

from enum import Enum, auto

from samebits._core.records.record import CheckResult, Record, applies, known_checks, lost_most


class Narrowing(Enum):
    """The ways in which a check that is `same` can have tried much less than before."""

    TRIALS_LOST = auto()
    NOT_FINITE = auto()
    FEWER_SIZES = auto()
    SMALLER_SIZES = auto()


def thin(name: str, result: CheckResult) -> bool:
    """Whether a `same` says little, as most trials never ran or most outputs were not finite."""
    if result.verdict != "same" or not (result.nonfinite or result.declined or result.cut):
        return False
    return 2 * result.nonfinite > result.compared or lost_most(name, result)


def without_bits(record: Record) -> bool:
    """Whether a server gave only text or tokens, which hide any drift that changes no token."""
    return record.server is not None and record.server.evidence != "logprobs"


def untried(record: Record) -> list[str]:
    """Return the checks that apply to the case, but were not chosen, were skipped or are thin."""
    missed = [name for name in known_checks(record.op) if name not in record.checks]
    for name, result in record.checks.items():
        if result.verdict == "skipped" or thin(name, result):
            missed.append(name)
    return [name for name in missed if applies(record, name)]


def tried_as_much(new: Record, old: Record) -> bool:
    """Whether `new` would show whatever `old` did. After a crash, that takes the same sweep."""
    if new.status != "ok" or old.status == "error":
        return new.status != "skipped" and new.sweep == old.sweep
    return all(
        name in new.checks
        and new.checks[name].verdict != "skipped"
        and not narrowing(name, result, new.checks[name])
        for name, result in old.checks.items()
        if result.verdict != "skipped"
    )


def narrowing(name: str, old: CheckResult, new: CheckResult) -> Narrowing | None:
    """If the new verdict is `same` but tried much less than the old one, return how."""
    if new.verdict != "same":
        return None
    if thin(name, new) and not thin(name, old):
        return Narrowing.TRIALS_LOST if lost_most(name, new) else Narrowing.NOT_FINITE
    if not (old.sizes and new.sizes) or old.sizes == new.sizes:
        return None
    if 2 * len(new.sizes) <= len(old.sizes):
        return Narrowing.FEWER_SIZES
    return Narrowing.SMALLER_SIZES if 2 * max(new.sizes) < max(old.sizes) else None
