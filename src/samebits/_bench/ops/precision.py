"""Rounding operands as a kernel of a lower precision does, for plain torch to set its bound."""

import torch
from torch import Tensor

from samebits_kernels.portable import quantize_fp8


def as_operand(x: Tensor, precision: str) -> Tensor:
    """`x` in fp32, rounded to tf32, or to fp8 with a scale for each row."""
    if precision == "tf32":
        return (x.float().view(torch.int32) & -(2**13)).view(torch.float32)  # 10 fraction bits
    values, scale = quantize_fp8(x.flatten(0, -2))
    return (values.float() * scale[:, None]).view(x.shape)
