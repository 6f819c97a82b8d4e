"""Wraps torch's own attention: eager, and SDPA with each back end in its fastest form."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core.errors import Unsupported
from samebits._core.records.environment import memory_limit

_NO_BACKEND = ("No available kernel", "No viable backend")
_BYTES_PER_SCORE = 16  # in all the copies that unfused attention holds at once


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, softcap: float | None = None) -> Tensor:
    """Attend with the scores and probabilities in q's dtype. Only the softmax is wider."""
    size, heads, length, dim = q.shape
    scores = q.reshape(size, k.shape[1], -1, dim) @ k.mT * dim**-0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.view(size, heads, length, -1).masked_fill(~mask, -torch.inf)
    wide = torch.promote_types(q.dtype, torch.float32)
    weights = torch.softmax(scores, -1, dtype=wide).to(q.dtype)
    return (weights.view(size, k.shape[1], -1, k.shape[2]) @ v).view(q.shape)


def _require_room_for_scores(q: Tensor, k: Tensor) -> None:
    size = _BYTES_PER_SCORE * q.shape[:3].numel() * k.shape[2]
    if size > 2**28 and size > memory_limit(q.device) // 2:  # asking empties a GPU's cache
        raise Unsupported("its matrix of scores would not fit in memory")


def _plan_eager(q: Tensor, k: Tensor, *_: Any) -> Function:
    _require_room_for_scores(q, k)
    return eager


def _plan_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, backend: SDPBackend | None = None
) -> Function:
    if backend == SDPBackend.MATH:
        _require_room_for_scores(q, k)
    elif q.is_cuda and any(map(_faults_when_fused, (q, k, v))):
        raise Unsupported("torch's fused attention needs rows that are aligned to 16 bytes")
    options = _mask_options(q, mask, backend)
    group = q.shape[1] // k.shape[1]
    # Where flash cannot serve on a GPU, enable_gqa can rule out the memory-efficient kernel too and
    # land in the math back end. Heads that share a key through a zero stride copy nothing.
    beyond_flash = q.dtype == torch.float32 or type(options.get("attn_mask")) is Tensor
    efficient = backend == SDPBackend.EFFICIENT_ATTENTION or (backend is None and beyond_flash)
    by_stride = q.is_cuda and group > 1 and efficient
    if by_stride and type(options.get("attn_mask")) is Tensor:
        options["attn_mask"] = options["attn_mask"].repeat_interleave(k.shape[1], 0)

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        if not by_stride:
            return scaled_dot_product_attention(q, k, v, enable_gqa=group > 1, **options)
        k, v = (x.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
        grouped = q.reshape(-1, group, *q.shape[2:])
        return scaled_dot_product_attention(grouped, k, v, **options).reshape(q.shape)

    if backend is not None:
        with warnings.catch_warnings(action="ignore"):  # torch warns once for each back end
            try:
                attend(q, k, v, mask)
            except RuntimeError as error:
                if not any(text in str(error) for text in _NO_BACKEND):
                    raise
                raise Unsupported("this back end does not take the mask, layout or shape") from None
    return attend


def _faults_when_fused(x: Tensor) -> bool:
    """Say whether SDPA would give `x` to a fused kernel whose misaligned load ends the process.

    SDPA does not test alignment. It does copy a head that is strided or of an odd size.
    """
    size = x.element_size()
    offsets = (x.data_ptr(), *(stride * size for stride in x.stride()[:-1]))
    fused = x.stride(-1) == 1 and x.shape[-1] * size % 16 == 0
    return fused and any(offset % 16 for offset in offsets)


def _mask_options(q: Tensor, mask: Tensor, backend: SDPBackend | None) -> dict[str, Any]:
    """Return SDPA's arguments for `mask`, with a flag in its place wherever one says the same."""
    length, keys = mask.shape[2:]
    if mask.all():
        return {}
    if (mask == torch.ones_like(mask[0, 0]).tril_(keys - length)).all():
        if length == keys:
            return {"is_causal": True}
        if q.is_cuda and backend not in (SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION):
            from torch.nn.attention.bias import causal_lower_right  # imports all of dynamo

            return {"attn_mask": causal_lower_right(length, keys)}
    # SDPA would otherwise make this additive mask again in every call.
    return {"attn_mask": torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)}


def _backend(name: str, backend: SDPBackend, **limits: Any) -> Kernel:
    plan = partial(_plan_sdpa, backend=backend)
    return Kernel("attention", name, plan=plan, settings=partial(sdpa_kernel, backend), **limits)


KERNELS = [
    Kernel("attention", "torch", plan=_plan_sdpa),
    Kernel("attention", "torch-eager", plan=_plan_eager),
    _backend("torch-math", SDPBackend.MATH),
    _backend("torch-flash", SDPBackend.FLASH_ATTENTION),
    _backend("torch-efficient", SDPBackend.EFFICIENT_ATTENTION, devices=("cuda",)),
    _backend("torch-cudnn", SDPBackend.CUDNN_ATTENTION, devices=("cuda",), dtypes=("fp16", "bf16")),
]
