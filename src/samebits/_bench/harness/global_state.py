"""Detecting that a kernel changed the state of its process, which could affect the next case."""

import builtins
import math
import os
import sys
import threading
from typing import Any

import torch
from torch.nn import functional

from samebits._bench.harness.supervisor import THREAD_NAME
from samebits._core.flags import current_flags

_NAMESPACES = (torch, torch.Tensor, functional, torch.linalg, torch.special, builtins, math)


def snapshot(device: torch.device) -> dict[str, Any]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    sdpa = ("flash", "mem_efficient", "math", "cudnn")
    return {
        "the working folder": os.getcwd(),
        "the environment": dict(os.environ),
        "the default dtype": torch.get_default_dtype(),
        "torch's flags": (
            current_flags(),
            (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.is_anomaly_enabled()),
            [getattr(cuda, f"{name}_sdp_enabled")() for name in sdpa],
        ),
        "torch's modes": (
            (torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)),
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        ),
        "torch's operators": {key for key in torch.library._impls if key.startswith("aten/")},
        "the CUDA stream": torch.cuda.current_stream() if device.type == "cuda" else None,
        "the CPU's rounding": _rounded(1.0, 2.0**-60, 5e-324),
        "the threads": {thread for thread in threading.enumerate() if thread.name != THREAD_NAME},
        "Python's hooks": (sys.gettrace(), sys.getprofile()),
    } | {
        f"the functions of {space.__name__}": {
            name: id(value) for name, value in vars(space).items() if callable(value)
        }
        for space in _NAMESPACES
    }


def has_changed(before: dict[str, Any], device: torch.device) -> bool:
    try:
        return snapshot(device) != before
    except Exception:  # as when the working folder was deleted
        return True


def _rounded(one: float, tiny: float, subnormal: float) -> list[str]:
    """Return results that show the rounding mode, and whether subnormals are flushed."""
    return [x.hex() for x in (one + tiny, one - tiny, subnormal * one)]
