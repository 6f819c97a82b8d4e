"""Which GPU a tensor is on, and the one way that kernels are launched there."""

from functools import cache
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


INTERPRETED = triton.knobs.runtime.interpret  # fixed once the kernels are defined


def device_of(tensor: torch.Tensor) -> Device:
    """Describes the tensor's device, or refuses one that these kernels are not written for."""
    return _interpreted_device() if INTERPRETED else _describe(tensor.device)


def _interpreted_device() -> Device:
    """The GPU whose paths the interpreter takes: the one that it emulates, or else an H100."""
    from triton.runtime.interpreter import interpreter_builder

    arch = interpreter_builder.options.arch or "sm90"
    return Device(f"interpreted {arch}", int(arch.removeprefix("sm")), processors=132)


@cache
def _describe(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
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
    """Runs `kernel` on the device of its first argument.

    Whether a multiply and an add are fused depends on the code around them, so two variants of a
    kernel could round differently. Fusion is therefore off, and kernels ask for `tl.fma` by name.
    """
    described = isinstance(args[0], TensorDescriptor)
    index = (args[0].base if described else args[0]).get_device()  # -1 in the interpreter
    with torch.cuda.device(index):
        if described and index >= 0:
            # Triton encodes descriptors before it makes sure that this thread has a CUDA context.
            # Any call to the runtime binds one, and this call is allowed during a graph capture.
            torch.cuda.is_current_stream_capturing()
        kernel.run(*args, grid=grid, warmup=False, enable_fp_fusion=False, **options)


# Triton's own versions of these two are also callable in kernels, which makes them slow to call.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
