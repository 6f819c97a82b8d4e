"""Collects what the emulator cannot vouch for, which a verdict must say beside it."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from samebits._core.gpus import emulated_gpu
from samebits._core.records.cause import Cause, Kind


@dataclass
class _Log:
    causes: dict[Cause, None] = field(default_factory=dict)  # a set that keeps its order
    launched: bool = False


_log = _Log()


def caveats() -> tuple[Cause, ...]:
    """Return the caveats of all that ran since `forget_caveats`. Only emulation has any."""
    if not emulated_gpu():
        return ()
    return tuple(_log.causes) if _log.launched else (Cause(kind=Kind.NO_LAUNCH),)


def forget_caveats() -> None:
    _log.causes.clear()
    _log.launched = False


def adopt_caveats(causes: Iterable[Cause]) -> None:
    """Count what `caveats` returned in another process as if its kernels had run in this one."""
    adopted = dict.fromkeys(causes)
    if Cause(kind=Kind.NO_LAUNCH) not in adopted:
        _log.causes |= adopted
        note_launch()


def note_launch() -> None:
    _log.launched = True


def note(kind: Kind, detail: str, warning: str) -> None:
    """Add a caveat, and warn of it once, for those who launch kernels outside any check."""
    cause = Cause(kind=kind, detail=detail)
    if cause not in _log.causes:
        _log.causes[cause] = None
        warnings.warn(f"{warning} {detail}", stacklevel=1)
