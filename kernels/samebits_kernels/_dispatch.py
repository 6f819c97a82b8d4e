"""What a whole model needs, built on the kernels of whichever device a tensor is on."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import cpu, portable
from samebits_kernels._dense import Mask, paged, query_blocks
from samebits_kernels._validate import FLOAT_DTYPES, MAX_TERMS, check_floats, require
from samebits_kernels.cpu import _compiled
from samebits_kernels.portable._exact import sum_fractions

_TRITON_HEAD_DIM = 256
_TERMS_AT_ONCE = 2**25  # of a product that is summed term by term
_WIDE_ROW = 2**15  # beyond this, a chain of fp32 additions loses accuracy


def triton_kernels(x: Tensor) -> Any:
    """Return the Triton kernels, or None if they do not run where `x` lies."""
    return None if x.is_cpu else _triton_on(x.device)


@cache
def _triton_on(device: torch.device) -> Any:
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return import_module("samebits_kernels.triton")


def runs_on_cpu(x: Tensor) -> bool:
    return _kernels(x) is cpu


def _kernels(x: Tensor) -> Any:
    return triton_kernels(x) or (cpu if x.is_cpu else portable)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x[..., K] @ weight[N, K].T + bias[N]."""
    if (kernels := _kernels(x)) is cpu:
        return _compiled("_matmul").linear(x, weight, bias)
    out = kernels.matmul(x.reshape(-1, x.shape[-1]), weight.T)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], len(weight))


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a[..., M, K] @ b[..., K, N]. Zero terms, such as masked keys, may lie anywhere."""
    check_floats(a, b)
    require(a.shape[-1] == b.shape[-2], "the shapes do not match")
    if not a.numel() or not b.numel():
        return a @ b
    if a.shape[-1] == 1:  # rotary angles. Adding 0 clears the sign of a zero, as a sum does.
        return a * b + 0.0
    outer = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (x.expand(*outer, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))
    if a.is_cpu:
        out = _compiled("_matmul").sequential_product(left, right)
    else:
        columns = right.float().mT[:, None]
        parts = left.split(max(1, _TERMS_AT_ONCE // right.numel()), 1)
        out = torch.cat([row_sum(part[:, :, None] * columns)[..., 0] for part in parts], 1)
    return out.to(a.dtype).view(*outer, *out.shape[1:])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend as `cpu._attention.dense` does, on the device where `q` lies."""
    if not isinstance(mask, Mask):
        mask = Mask(causal=causal) if mask is None else Mask.of(mask)
    (size, heads, length, dim), (_, _, keys, width) = q.shape, v.shape
    triton = triton_kernels(q)
    if triton and bias is None and width <= dim <= _TRITON_HEAD_DIM:
        v = v if width == dim else torch.nn.functional.pad(v, (0, dim - width))
        *operands, (batch, kept, window) = paged(q, k, v, mask)
        out = triton.attention(*operands, batch, scale=scale, window=window, softcap=softcap)
        if kept is not None:
            out = out.new_zeros(size * length, heads, dim).index_copy_(0, kept, out)
        return out.view(size, length, heads, dim)[..., :width].transpose(1, 2)
    dense: Any = _compiled("_attention").dense if q.is_cpu else _attention_by_products
    if q.is_cpu and mask.rows is None:
        return dense(q, k, v, None, bias, causal=mask.causal, scale=scale, softcap=softcap)
    parts = []
    for start, stop in query_blocks(size, length, keys):
        visible = mask.dense(start, stop, keys, q.device)
        added = bias if bias is None or bias.shape[-2] == 1 else bias[..., start:stop, :]
        parts.append(dense(q[:, :, start:stop], k, v, visible, added, scale=scale, softcap=softcap))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _attention_by_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    bias: Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    """The slow way, for what the Triton kernel does not take."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = batched_product(q.float(), k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = (scores if bias is None else scores + bias).masked_fill(~visible, -torch.inf)
    return batched_product(softmax(scores).masked_fill(~visible, 0), v).to(q.dtype)


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the recurrence that `cpu.linear_attention` states."""
    kernels = _kernels(q) if q.is_cpu or q.shape[3] <= _TRITON_HEAD_DIM else portable
    return kernels.linear_attention(q, k, v, g, beta, state)


def activation(x: Tensor, name: str) -> Tensor:
    """Apply a function to a CPU tensor. On a GPU, torch's own ignore an element's place."""
    return _compiled("_activations").activation(x, name)


def softmax(x: Tensor, logarithm: bool = False) -> Tensor:
    """Normalise the last axis. Masked entries may lie anywhere, so Triton's ordered sum is out."""
    kernels = cpu if x.is_cpu else portable
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return (kernels.log_softmax if logarithm else kernels.softmax)(rows).view(x.shape)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    fitting = weight.shape == (x.shape[-1],) and weight.dtype == x.dtype in FLOAT_DTYPES
    if fitting and runs_on_cpu(x):
        return _compiled("_rows").rmsnorm(x, weight, eps)  # with no views, which cost as much
    return _kernels(x).rmsnorm(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)


# The row functions take x[..., n] in fp32 or fp64, and reduce it to [..., 1].


def row_sum(x: Tensor) -> Tensor:
    """Add exactly, in units of 2^-40 of the row's largest term, so that zeros may lie anywhere."""
    require(x.shape[-1] <= MAX_TERMS, "a sum of more than 2^22 terms")
    top = x.abs().amax(-1, keepdim=True).clamp_min_(torch.finfo(x.dtype).tiny)
    total = sum_fractions(fractions := x / top)
    if x.dtype == torch.float64:  # it needs 40 bits more
        total += sum_fractions((fractions * 2.0**40).frac_()) / 2.0**40
    return torch.where(top.isfinite(), total * top, x.sum(-1, keepdim=True))


def row_mean(x: Tensor) -> Tensor:
    width = x.shape[-1]
    exact = width > _WIDE_ROW or x.dtype == torch.float64
    return (row_sum(x) if exact else linear(x, x.new_ones(1, width))) / width


def row_variance(x: Tensor, correction: float) -> Tensor:
    return row_mean((x - row_mean(x)).square_()) * x.shape[-1] / (x.shape[-1] - correction)


def root(x: Tensor) -> Tensor:
    """Take a square root. torch's own on a CPU is MKL's, which is not always the nearest."""
    return activation(x, "sqrt") if x.is_cpu else x.sqrt()
