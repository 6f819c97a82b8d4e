"""Brings operands to a layout for which Triton compiles the same code as for a fresh tensor.

Triton specialises a kernel on whether each pointer and integer is a multiple of 16, and lays out
its reductions accordingly. Left alone, a view's offset or stride would decide the order of a sum.
"""

import math

import torch
from torch import Tensor


def fresh_copy(x: Tensor) -> Tensor:
    """Copy a tensor densely. `contiguous()` would leave a dense but misaligned one in place."""
    return x.clone(memory_format=torch.contiguous_format)


def canonical_rows(x: Tensor) -> tuple[Tensor, int]:
    """Return x[M, W] or a copy, and a row stride that is specialised just as W is."""
    width = x.shape[1]
    if x.data_ptr() % 16 == 0:
        if x.is_contiguous():
            return x, width
        row_stride, column_stride = x.stride()
        if column_stride == 1 and width % 16 == 0 and row_stride % 16 == 0:
            return x, row_stride
    return fresh_copy(x), width


def aligned_rows(x: Tensor) -> tuple[Tensor, int]:
    """Append zeros to make the width a multiple of 16, and then apply `canonical_rows`."""
    rows, width = x.shape
    if width % 16:
        padded = x.new_zeros((rows, width + -width % 16))
        padded[:, :width] = x
        x = padded
    return canonical_rows(x)


def is_vectorisable(x: Tensor, vector: int) -> bool:
    """Say whether every run along the last axis is dense and starts at a multiple of `vector`."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and math.gcd(*outer) % vector == 0
