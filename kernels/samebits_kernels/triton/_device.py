"""Finds which GPU a tensor is on, and launches every kernel there in the same way."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor


class Device(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    processors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_short_mma(self) -> bool:
        """Say whether tiles of any height use `mma.sync`. Other GPUs' own MMAs need 64 rows."""
        return self.capability // 10 in (8, 12)


def device_of(tensor: torch.Tensor) -> Device:
    """Describe the tensor's device, or refuse one that these kernels are not written for."""
    # An emulator is a Triton driver that launches on CPU tensors, and answers for its GPU.
    driver = None if tensor.is_cuda else triton.runtime.driver._active
    emulated = driver and driver.get_active_torch_device() == tensor.device
    return _describe(tensor.device, driver if emulated else None)


@lru_cache(64)
def _describe(device: torch.device, emulator: object) -> Device:
    if not emulator and (device.type != "cuda" or torch.version.hip):
        raise ValueError(
            f"the Triton kernels need tensors on an NVIDIA GPU, not on {device}; "
            "samebits_kernels.portable runs anywhere"
        )
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    if capability < 80:
        raise ValueError(f"the Triton kernels need sm_80 or later; {gpu.name} is sm_{capability}")
    return Device(gpu.name, capability, gpu.multi_processor_count)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument.

    Whether a multiply and an add are fused depends on the code around them, so two variants of a
    kernel could round differently. Fusion is therefore off, and kernels ask for `tl.fma` by name.
    """
    first = args[0].base if isinstance(args[0], TensorDescriptor) else args[0]
    index = first.get_device()  # -1 under emulation
    with torch.cuda.device(index):
        if index >= 0 and TensorDescriptor in map(type, args):
            # Triton encodes descriptors before it makes sure that this thread has a CUDA context.
            # Any call to the runtime binds one, and this call is allowed during a graph capture.
            torch.cuda.is_current_stream_capturing()
        kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=False, **options)


# Triton's own versions of these two are also callable in kernels, which makes them slow to call.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
