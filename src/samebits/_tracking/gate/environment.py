"""What changed around the kernels."""

from collections.abc import Iterable

from samebits._records.record import Env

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
}


def same_hardware(old: Env, new: Env) -> bool:
    """Whether times can be compared. The host's CPU counts on a GPU too: it does the launching."""
    fields = ["device_type", "device_name", "cpu"]
    fields += ["cpu_capability", "threads"] if new.device_type == "cpu" else []
    return all(getattr(old, field) == getattr(new, field) for field in fields)


def env_changes(pairs: Iterable[tuple[Env, Env]], *, commit: bool = True) -> list[str]:
    """Each distinct change, such as "torch 2.11.0 → 2.13.0"."""
    fields = _FIELDS | ({"commit": "commit"} if commit else {})
    changes: dict[str, None] = {}
    for old, new in pairs:
        values = [(word, getattr(old, key), getattr(new, key)) for key, word in fields.items()]
        values += [
            (flag, old.flags.get(flag), new.flags.get(flag)) for flag in old.flags | new.flags
        ]
        for word, before, after in values:
            if before != after:
                changes[f"{word} {before or 'none'} → {after or 'none'}"] = None
    return list(changes)
