"""Per-row fp8 quantisation, and the matmul that is built on it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels._validate import FP8, FP8_MAX
from samebits_kernels.triton._device import device_of, launch, next_power_of_2
from samebits_kernels.triton._layout import canonical_rows
from samebits_kernels.triton._matmul import choose_config, multiply_into
from samebits_kernels.triton._ops import custom_op, fake_product

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,  # the whole tensor's largest magnitude, or None for each row's own
    width: tl.int32,
    x_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Quantise one row. Its only reduction is a maximum, which no order can change.

    The scale and each quotient are rounded to fp32, and the quotient then to the nearest fp8.
    """
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_stride
    if amax_ptr is None:
        largest = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + columns, columns < width, other=0.0).to(tl.float32)
            largest = tl.maximum(largest, tl.abs(x))
        amax = tl.max(largest)
    else:
        amax = tl.load(amax_ptr).to(tl.float32)
    scale = tl.div_rn(amax, _FP8_MAX)
    scale = tl.where(scale == 0, 1.0, scale)
    tl.store(scale_ptr + row, scale)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < width, other=0.0).to(tl.float32)
        quantized = tl.div_rn(x, scale).to(tl.float8e4nv)
        tl.store(out_ptr + row * width + columns, quantized, columns < width)


@custom_op(lambda x: (x.new_empty(x.shape, dtype=FP8), x.new_empty(x.shape[0], dtype=torch.float)))
def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(x, None)


def quantize_fp8_per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise with one scale for all rows. That is not invariant, and serves torch's baseline."""
    values, scales = _quantize(x, torch.linalg.vector_norm(x, torch.inf))
    return values, scales[0]


def _quantize(x: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor]:
    device = device_of(x)
    if device.capability < 89:
        raise ValueError(f"fp8 needs sm_89 or later; {device.name} is sm_{device.capability}")
    rows, width = x.shape
    out = x.new_empty(x.shape, dtype=FP8)
    scale = x.new_empty(rows, dtype=torch.float32)
    if rows:
        x, stride = canonical_rows(x)
        block = min(max(next_power_of_2(width), 1024), 4096)
        tensors = (x, out, scale, amax)
        launch(_quantize_kernel, (rows,), *tensors, width, stride, BLOCK=block, num_warps=8)
    return out, scale


@custom_op(fake_product)
def matmul_fp8(a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    quantized, a_scale = quantize_fp8(a)
    out = a.new_empty((a.shape[0], b.shape[1]))
    return multiply_into(out, quantized, b, choose_config(a, b), (a_scale, b_scale.contiguous()))
