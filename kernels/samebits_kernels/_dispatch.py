"""What a whole model needs, built on the kernels of whichever device a tensor is on."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import cpu, portable
from samebits_kernels._dense import paged_from_mask
from samebits_kernels._validate import FLOAT_DTYPES, check_floats, require
from samebits_kernels.cpu import _compiled
from samebits_kernels.portable._exact import sum_fractions

_TRITON_HEAD_DIM = 256


def triton_kernels(x: Tensor) -> Any:
    """The Triton kernels, if they run where `x` lies."""
    return None if x.is_cpu else _triton_on(x.device)


@cache
def _triton_on(device: torch.device) -> Any:
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return import_module("samebits_kernels.triton")


def _kernels(x: Tensor) -> Any:
    return triton_kernels(x) or (cpu if x.is_cpu else portable)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x[..., K] @ weight[N, K].T + bias[N]"""
    if _kernels(x) is cpu:
        return _compiled("_matmul").linear(x, weight, bias)
    out = _kernels(x).matmul(x.reshape(-1, x.shape[-1]), weight.T)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(weight))


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """a[..., M, K] @ b[..., K, N], as in attention written by hand. Zeros in `a` have no effect."""
    check_floats(a, b)
    require(a.shape[-1] == b.shape[-2], "the shapes do not match")
    if not a.numel() or not b.numel():
        return a @ b
    if a.shape[-1] == 1:  # rotary angles
        return a * b
    outer = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (x.cpu().expand(*outer, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))
    out = _compiled("_matmul").sequential_product(left, right)
    return out.view(*outer, *out.shape[1:]).to(a.device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """As `cpu._attention.dense`. On a GPU, what Triton does not take goes through the CPU."""
    triton = triton_kernels(q)
    if triton and bias is None and v.shape[3] <= q.shape[3] <= _TRITON_HEAD_DIM:
        (size, heads, length, dim), width = q.shape, v.shape[3]
        if mask is None:
            mask = torch.ones(length, k.shape[2], dtype=torch.bool, device=q.device)
            mask = mask.tril_() if causal else mask
        v = v if width == dim else torch.nn.functional.pad(v, (0, dim - width))
        *call, rows = paged_from_mask(q, k, v, mask)
        out = q.new_zeros(size * length, heads, dim)
        out[rows] = triton.attention(*call, scale=scale, softcap=softcap)
        return out.view(size, length, heads, dim)[..., :width].transpose(1, 2)
    dense = _compiled("_attention").dense
    if q.is_cpu:
        return dense(q, k, v, mask, bias, causal=causal, scale=scale, softcap=softcap)
    operands = (x if x is None else x.cpu() for x in (q, k, v, mask, bias))
    return dense(*operands, causal=causal, scale=scale, softcap=softcap).to(q.device)


def activation(x: Tensor, name: str) -> Tensor:
    """For CPU tensors. On a GPU, torch's own do not depend on an element's place."""
    return _compiled("_activations").activation(x, name)


def softmax(x: Tensor, logarithm: bool = False) -> Tensor:
    """Of the last axis. Not by Triton, whose sum has an order: masked entries may lie anywhere."""
    kernels = cpu if x.is_cpu else portable
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return (kernels.log_softmax if logarithm else kernels.softmax)(rows).view(x.shape)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    fitting = weight.shape == (x.shape[-1],) and weight.dtype == x.dtype in FLOAT_DTYPES
    if fitting and _kernels(x) is cpu:
        return _compiled("_rows").rmsnorm(x, weight, eps)  # with no views, which cost as much
    return _kernels(x).rmsnorm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)


# The rest take x[..., n] in fp32, and reduce it to [..., 1].


def row_sum(x: Tensor) -> Tensor:
    """Exact in units of 2^-40 of the row's largest term, so that zeros may lie anywhere."""
    top = x.abs().amax(-1, keepdim=True).clamp_min_(torch.finfo(x.dtype).tiny)
    return torch.where(top.isfinite(), sum_fractions(x / top) * top, x.sum(-1, keepdim=True))


def row_mean(x: Tensor) -> Tensor:
    return linear(x, x.new_ones(1, x.shape[-1])) / x.shape[-1]


def row_variance(x: Tensor, correction: float) -> Tensor:
    return row_mean((x - row_mean(x)).square_()) * x.shape[-1] / (x.shape[-1] - correction)


def row_logsumexp(x: Tensor) -> Tensor:
    top = x.amax(-1, keepdim=True)
    return torch.where(top.isinf(), top, top - softmax(x, True).amax(-1, keepdim=True))


def root(x: Tensor) -> Tensor:
    """torch's square root on a CPU is MKL's, which is not always the nearest."""
    return activation(x, "sqrt") if x.is_cpu else x.sqrt()
