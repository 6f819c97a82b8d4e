"""Whether two records can be compared, and what changed around their kernels."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from samebits._core.records.record import Record

_HARDWARE = ("device_name", "cpu", "cpu_capability", "threads")
_FIELDS = ("torch", "triton", "driver", "cuda", *_HARDWARE, "python", "samebits", "commit")
_values = attrgetter(*_FIELDS)


class EnvChange(NamedTuple):
    name: str  # a field of `Env` or one of its flags, "method" or "kernel_version"
    before: object
    after: object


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


def env_changes(pairs: Iterable[tuple[Record, Record]]) -> list[EnvChange]:
    """Return each distinct change between the old and new records of these pairs."""
    values: dict[tuple[str, object, object], None] = {}
    for old, new in pairs:
        before, after = old.env.flags, new.env.flags
        values["method", old.method.bits, new.method.bits] = None
        values["kernel_version", old.kernel_version, new.kernel_version] = None
        values |= dict.fromkeys(zip(_FIELDS, _values(old.env), _values(new.env), strict=True))
        if before != after:
            values |= {(flag, before.get(flag), after.get(flag)): None for flag in before | after}
    return [EnvChange(name, before, after) for name, before, after in values if before != after]
