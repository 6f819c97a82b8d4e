"""Attention under any mask, for transformers' attention interface and for torch's own function."""

from typing import Any

import torch
from torch import Tensor

from samebits._invariant.products import triton_kernels
from samebits_kernels._dense import paged_from_mask
from samebits_kernels._validate import check_floats, require
from samebits_kernels.portable._ordered import dense_attention

# An additive mask hides a key with -inf, the dtype's lowest value, -1e9 or -1e4 (-9984 in bf16).
_HIDDEN = -9000.0
_TRITON_HEAD_DIM = 256


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None = None,
) -> Tensor:
    """q[B, H, L, D] over k and v [B, Hkv, S, D]. As in torch, `causal` aligns at the top left."""
    require(q.ndim == k.ndim == v.ndim == 4, "attention needs [batch, heads, tokens, width]")
    check_floats(q, k, v)
    (size, _, length, dim), keys = q.shape, k.shape[2]
    visible = bias = None
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)][..., :keys]
        if mask.shape[1] > 1 and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        visible = mask if mask.dtype == torch.bool else mask > _HIDDEN
        if mask.shape[1] > 1 or (mask is not visible and (mask.ne(0) & visible).any()):
            bias = mask.masked_fill(~visible, -torch.inf).expand(size, -1, length, keys)
        visible = (visible.any(1) if mask.shape[1] > 1 else visible[:, 0]).expand(-1, length, keys)
    elif causal:
        visible = torch.ones(1, length, keys, dtype=torch.bool, device=q.device).tril_()

    triton = triton_kernels(q)
    if triton is None or bias is not None or v.shape != k.shape or dim > _TRITON_HEAD_DIM:
        return dense_attention(q, k, v, visible, scale, softcap, bias)
    if visible is None:
        visible = torch.ones(1, length, keys, dtype=torch.bool, device=q.device)
    *call, rows = paged_from_mask(q, k, v, visible[:, None])
    out = q.new_zeros(size * length, q.shape[1], dim)
    out[rows] = triton.attention(*call, scale=scale, softcap=softcap)
    return out.view(size, length, -1, dim).transpose(1, 2)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(not dropout_p, "dropout is on; call model.eval()")
    return attend(query, key, value, attn_mask, is_causal, scale)


def interface(
    backend: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stands in for transformers' `eager` and `sdpa`, which then give the same bits."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # transformers leaves out a plain causal mask for SDPA, but never for eager attention.
    causal = backend == "sdpa" and is_causal and query.shape[2] > 1
    if not query.dtype == key.dtype == value.dtype:  # autocast would have settled this
        query, key = query.to(value.dtype), key.to(value.dtype)
    out = attend(query, key, value, attention_mask, bool(causal), scaling, softcap)
    return out.transpose(1, 2).contiguous(), None


_BOOKKEEPING = ("attention_mask", "position_ids", "cache_position", "logits_to_keep", "labels")


def fits_interface(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """False if the call has more to it, such as sinks. Its own code then runs, op by op."""
    if len(args) + ("attention_mask" in kwargs) != 5:
        return False
    if kwargs.get("dropout") or kwargs.get("output_attentions"):
        return False
    return all(name in _BOOKKEEPING or not isinstance(x, Tensor) for name, x in kwargs.items())
