"""What changed around the kernels."""

from collections.abc import Iterable

from samebits._core.records.record import Env, Record

_FIELDS = {
    "torch": "torch",
    "triton": "Triton",
    "driver": "driver",
    "cuda": "CUDA",
    "device_name": "device",
    "cpu": "CPU",
    "cpu_capability": "CPU instructions",
    "threads": "threads",
    "python": "Python",
    "samebits": "samebits",
    "commit": "commit",
}


def hardware(record: Record) -> tuple[object, ...]:
    """Equal for two records whose bits ought to be. A server's hardware is not known."""
    env = record.env
    if env.device_type == "server":
        return ("server",)
    if record.emulated:
        return ("emulated", record.emulated)
    on_cpu = (env.cpu_capability, env.threads) if env.device_type == "cpu" else ()
    return env.device_type, env.device_name, *on_cpu


def timed_alike(old: Record, new: Record) -> bool:
    """Whether times can be compared. The host's CPU counts on a GPU too: it does the launching."""
    timer = "cpu_time" if new.env.device_type == "cpu" else "gpu_time"
    same_timer = getattr(old.method, timer) == getattr(new.method, timer)
    return same_timer and hardware(old) == hardware(new) and old.env.cpu == new.env.cpu


def other_method(old: Record, new: Record) -> bool:
    """Whether samebits itself changed its inputs or checks between the two."""
    return old.method.bits != new.method.bits


def env_changes(pairs: Iterable[tuple[Env, Env]]) -> list[str]:
    """Each distinct change, such as "torch 2.11.0 → 2.13.0"."""
    changes: dict[str, None] = {}
    for old, new in pairs:
        values = [(word, getattr(old, key), getattr(new, key)) for key, word in _FIELDS.items()]
        values += [
            (flag, old.flags.get(flag), new.flags.get(flag)) for flag in old.flags | new.flags
        ]
        for word, before, after in values:
            if before != after:
                changes[f"{word} {before or 'none'} → {after or 'none'}"] = None
    return list(changes)
