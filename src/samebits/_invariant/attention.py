"""Attention under any mask, for transformers' attention interface and for torch's own function."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits._invariant.gradients import with_gradient
from samebits_kernels import _dispatch
from samebits_kernels._validate import require

PLAIN = {torch.nn.Parameter, Tensor}  # a quantised or sharded tensor is of some other class
# An additive mask hides a key with -inf, the dtype's lowest value, -1e9 or -1e4 (-9984 in bf16).
_HIDDEN = -9000.0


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
    if not q.dtype == k.dtype == v.dtype:  # autocast would have settled this
        q, k = q.to(v.dtype), k.to(v.dtype)
    visible = bias = None
    if mask is not None:
        require(type(mask) in PLAIN, f"the mask is a {type(mask).__name__}")
        mask = mask[(None,) * (4 - mask.ndim)][..., : k.shape[2]]
        if mask.shape[1] > 1 and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        # Not `>`: a NaN in the mask must reach the output, as it does in torch.
        visible = mask if mask.dtype == torch.bool else ~(mask <= _HIDDEN)
        learnt = mask.requires_grad and torch.is_grad_enabled()
        if mask.shape[1] > 1 or learnt or (mask is not visible and (mask.ne(0) & visible).any()):
            bias = mask.masked_fill(~visible, -torch.inf)
        visible = visible.any(1, keepdim=True) if mask.shape[1] > 1 else visible
    options = {"causal": causal and mask is None, "scale": scale, "softcap": softcap}
    return with_gradient(_dispatch.attention, _stock, q, k, v, visible, bias, **options)


def _stock(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    bias: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    """The same in torch, to be differentiated."""
    q, k, v, mask = q.float(), k.float(), v.float(), visible if bias is None else bias.float()
    if softcap:  # as a bias that turns each score into its capped self
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        scores = q @ keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)
        capped = softcap * (scores / softcap).tanh() + (0 if bias is None else bias)
        mask = capped if visible is None else capped.masked_fill(~visible, -torch.inf)
        if causal:
            mask = mask + torch.full_like(scores[0, 0], -torch.inf).triu_(1)
        q, causal = torch.zeros_like(q), False
    # On a GPU, the fused back ends add their gradients in an order that changes from run to run.
    with nullcontext() if q.is_cpu else sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
        )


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
