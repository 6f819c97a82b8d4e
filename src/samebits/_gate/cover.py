"""What a record's verdicts rest on: which checks it has, and which of them count as tried."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache

from samebits._core.records.record import CheckResult, Record, applies, lost_most
from samebits._core.records.server import SERVER_CHECKS
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._core.suites.ops import checks_of

NAMED_CHECKS: dict[str, Mapping[str, object]] = {"model": MODEL_CHECKS, "server": SERVER_CHECKS}
_checks_of = cache(checks_of)


class Narrowing(Enum):
    """How a `same` came to rest on much less than the earlier verdict did."""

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
    tried = {n for n, r in record.checks.items() if r.verdict != "skipped" and not thin(n, r)}
    usual = NAMED_CHECKS.get(record.op) or _checks_of(record.op)
    names = dict.fromkeys([*usual, *record.checks])
    return [name for name in names if name not in tried and applies(record, name)]


def narrowing(name: str, old: CheckResult, new: CheckResult) -> Narrowing | None:
    if new.verdict != "same":
        return None
    if thin(name, new) and not thin(name, old):
        return Narrowing.TRIALS_LOST if lost_most(name, new) else Narrowing.NOT_FINITE
    if not (old.sizes and new.sizes) or old.sizes == new.sizes:
        return None
    if 2 * len(new.sizes) <= len(old.sizes):
        return Narrowing.FEWER_SIZES
    return Narrowing.SMALLER_SIZES if 2 * max(new.sizes) < max(old.sizes) else None
