"""Matrix products: by a weight, and of two activations as in hand-written attention."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from samebits_kernels import portable
from samebits_kernels._validate import check_floats, require
from samebits_kernels.portable import _onednn
from samebits_kernels.portable._ordered import ordered_matmul

Transposed = dict[Tensor, tuple[Any, Tensor]]

_PLAIN = (Parameter, Tensor)  # a quantised or sharded weight is of some other class


def triton_kernels(x: Tensor) -> ModuleType | None:
    """The Triton kernels, if they run where `x` lies."""
    return None if x.is_cpu else _triton_on(x.device)


@cache
def _triton_on(device: torch.device) -> ModuleType | None:
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return import_module("samebits_kernels.triton")


class Products:
    """Products by a weight, during one call of a model."""

    def __init__(self, transposed: Transposed) -> None:
        self.transposed, self.settings = transposed, _onednn.settings()

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if type(weight) not in _PLAIN:
            raise ValueError(f"the weight is a {type(weight).__name__}")
        if input.dtype != weight.dtype and torch.is_autocast_enabled(input.device.type):
            input = input.to(weight.dtype)
        if weight.is_cpu:
            return _onednn.linear(input, weight, bias, self.settings)
        return linear_on_device(input, weight, bias)

    def by_matrix(self, x: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """x[..., K] @ b[K, N]. A weight stored this way, as in GPT-2, is transposed only once."""
        if not isinstance(b, Parameter):
            return self.linear(x, b.T, bias)
        state = b.data_ptr(), b.dtype, None if b.is_inference() else b._version
        if b not in self.transposed or self.transposed[b][0] != state:
            self.transposed[b] = state, b.T.contiguous()
        return self.linear(x, self.transposed[b][1], bias)


def linear_on_device(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = (triton_kernels(x) or portable).matmul(x.reshape(-1, x.shape[-1]), weight.T)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(weight))


def batched(a: Tensor, b: Tensor) -> Tensor:
    """a[..., M, K] @ b[..., K, N], as in attention written by hand. Zeros in `a` have no effect."""
    check_floats(a, b)
    require(a.shape[-1] == b.shape[-2], "the shapes do not match")
    if not a.numel() or not b.numel():
        return a @ b
    outer = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*outer, -1, -1), b.expand(*outer, -1, -1)
    return ordered_matmul(a, b, a != 0).to(a.dtype).contiguous()
