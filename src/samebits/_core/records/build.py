"""Making records and timings, so that every command fills their fields alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from samebits._core.records.record import FORMAT, METHOD, Env, Record, Timing

if TYPE_CHECKING:
    import torch


def new_record(device: "torch.device", env: Env | None = None, **fields: Any) -> Record:
    from samebits._core.records.environment import describe_env, machine_name  # imports torch

    env = env or describe_env(device)
    return Record(format=FORMAT, method=METHOD, machine=machine_name(device), env=env, **fields)


def timing_of(samples: Sequence[float], work: float, **fields: Any) -> Timing:
    """Summarise `samples`, the seconds that `work` took each time, by median and quartiles."""
    low, median, high = np.percentile(samples, (25, 50, 75)).tolist()
    return Timing(
        seconds=median,
        spread=(high - low) / median,
        samples=len(samples),
        throughput=work / median,
        **fields,
    )
