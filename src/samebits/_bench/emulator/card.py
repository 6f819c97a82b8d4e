"""Answers what a launcher asks about its GPU, such as how many processors it has."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits._core.gpus import GPUS

_PROCESSORS = {"a100": 108, "ada": 128, "h100": 132, "b200": 148}  # Ada's are an RTX 4090's


class _NoDeviceGuard(nullcontext[Any]):
    """A class, because torch passes `torch.cuda.device` to isinstance."""


def answers(gpu: str) -> list[tuple[object, dict[str, Any]]]:
    """Each owner, with the attributes to replace. CUDA itself stays unavailable."""
    major, minor = divmod(GPUS[gpu], 10)
    properties = SimpleNamespace(
        name=f"emulated {gpu.upper()}",
        major=major,
        minor=minor,
        multi_processor_count=_PROCESSORS[gpu],
    )
    in_torch = {
        "get_device_properties": lambda device=None: properties,
        "current_device": lambda: 0,
        "synchronize": lambda device=None: None,
        "device": _NoDeviceGuard,
    }
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", GPUS[gpu], 32),
        get_active_torch_device=lambda: torch.device("cpu"),
        get_current_device=lambda: 0,
    )
    return [(torch.cuda, in_torch), (triton.runtime.driver, {"_active": driver})]
