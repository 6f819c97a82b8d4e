"""Tells whether two records can be compared, and which versions or settings differ."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from samebits._core.records.record import Record

_HARDWARE = ("device_name", "cpu", "cpu_capability", "threads")
_FIELDS = ("torch", "triton", "driver", "cuda", *_HARDWARE, "python", "samebits", "commit")
_NAMES = ("method", "kernel_version", *_FIELDS)
_values = attrgetter("method.bits", "kernel_version", *(f"env.{name}" for name in _FIELDS))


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
    # Cases of one run mostly share their environment, so the distinct pairs are few.
    distinct = dict.fromkeys(
        (_settings(old), _settings(new))
        for old, new in pairs
        if _values(old) != _values(new) or old.env.flags != new.env.flags
    )
    changes: dict[EnvChange, None] = {}
    for old, new in distinct:
        before, after = (
            dict(zip(_NAMES, values, strict=True), **dict(flags)) for values, flags in (old, new)
        )
        for name in before | after:
            if before.get(name) != after.get(name):
                changes[EnvChange(name, before.get(name), after.get(name))] = None
    return list(changes)


def _settings(record: Record) -> tuple[tuple[object, ...], tuple[tuple[str, str], ...]]:
    return _values(record), tuple(record.env.flags.items())
