"""Says which records are comparable, and keeps what a case's next record is judged against."""

from typing import NamedTuple

from msgspec.structs import replace

from samebits._core.records.record import Record
from samebits._gate.cover import narrowing


class Baseline(NamedTuple):
    last: Record
    # The last record with status ok, holding each check's last verdict and last undisturbed timing.
    measured: Record | None


def hardware(record: Record) -> tuple[object, ...]:
    """Return a key that is equal for two records whose bits ought to be."""
    env = record.env
    if env.device_type == "server":  # its hardware is not known
        return ("server",)
    if record.emulated:
        return ("emulated", record.emulated)
    on_cpu = (env.cpu_capability, env.threads) if env.device_type == "cpu" else ()
    return env.device_type, env.device_name, *on_cpu


def bits_comparable(old: Record, new: Record) -> bool:
    return old.method.bits == new.method.bits and hardware(old) == hardware(new)


def times_comparable(old: Record, new: Record) -> bool:
    """Whether the timer and hardware are the same. On a GPU, that includes the host's CPU."""
    timer = "cpu_time" if new.env.device_type == "cpu" else "gpu_time"
    same_timer = getattr(old.method, timer) == getattr(new.method, timer)
    return same_timer and hardware(old) == hardware(new) and old.env.cpu == new.env.cpu


def next_baseline(old: Baseline | None, new: Record) -> Baseline:
    """Carry over what `new` lacks, so that a crash, skip or busy night hides no later change."""
    measured = old.measured if old else None
    if new.status != "ok":
        return Baseline(new, measured)
    earlier = measured if measured and bits_comparable(measured, new) else None
    if old and earlier and old.last.checks == new.checks:  # as on most nights
        checks = earlier.checks
    else:
        verdicts = {name: r for name, r in new.checks.items() if r.verdict != "skipped"}
        checks = earlier.checks | verdicts if earlier else verdicts
    timings = [timing for timing in new.timings if not timing.disturbed]
    labels = {timing.label for timing in timings}
    untimed = (
        [timing for timing in earlier.timings if timing.label not in labels] if earlier else []
    )
    if earlier and untimed and earlier.input_digest == new.input_digest:
        timings += untimed if times_comparable(earlier, new) else []
    return Baseline(new, replace(new, checks=checks, timings=tuple(timings)))


def with_earlier_verdicts(rerun: Record, old: Record, keep_wider: bool) -> Record:
    """Add the old verdicts of the checks that a rerun left out.

    With `keep_wider`, an old verdict also stands where the rerun's sweep tried far fewer sizes.
    """
    keep_wider &= rerun.sweep != old.sweep
    kept = {
        name: result
        for name, result in old.checks.items()
        if name not in rerun.checks or (keep_wider and narrowing(name, result, rerun.checks[name]))
    }
    if not kept or rerun.status != "ok" or not bits_comparable(old, rerun):
        return rerun
    drifts = [side.max_logit_drift for side in (old, rerun) if side.max_logit_drift is not None]
    checks = old.checks | rerun.checks | kept
    return replace(rerun, checks=checks, max_logit_drift=max(drifts, default=None))
