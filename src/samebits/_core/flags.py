"""torch's global settings that can change a kernel's bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_cublas = torch.backends.cuda.matmul
_FLAGS: dict[str, tuple[Any, str]] = {
    "cuda_fp32": (_cublas, "fp32_precision"),
    "cpu_fp32": (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    "fp16_reduced_reduction": (_cublas, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduced_reduction": (_cublas, "allow_bf16_reduced_precision_reduction"),
    "fp16_accumulation": (_cublas, "allow_fp16_accumulation"),
    "onednn": (torch.backends.mkldnn, "enabled"),
}

FULL_PRECISION = {
    "cuda_fp32": "ieee",
    "cpu_fp32": "ieee",
    "fp16_reduced_reduction": False,
    "bf16_reduced_reduction": False,
    "fp16_accumulation": False,
}


def current_flags() -> dict[str, Any]:
    flags = {name: getattr(owner, attribute) for name, (owner, attribute) in _FLAGS.items()}
    for name in ("fp16_reduced_reduction", "bf16_reduced_reduction"):
        # Setting one of these to a plain bool also switches split-K back on.
        if not getattr(_cublas, f"{_FLAGS[name][1]}_split_k"):
            flags[name] = (flags[name], False)
    return flags | {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
    }


@contextmanager
def with_flags(**flags: Any) -> Iterator[None]:
    """Set `flags`, then put every flag back, whoever changed it."""
    before = current_flags()
    try:
        _set(flags, before)
        yield
    finally:
        _set(before, current_flags())


def _set(wanted: dict[str, Any], present: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if value == present[name]:
            continue
        if name == "threads":
            torch.set_num_threads(value)
        elif name == "deterministic":
            torch.use_deterministic_algorithms(value)
        else:
            setattr(*_FLAGS[name], value)
