"""Attention under any mask, for transformers' attention interface and for torch's own function."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from samebits._invariant.gradients import wanted, with_gradient
from samebits._invariant.state import running
from samebits_kernels import _dispatch
from samebits_kernels._dense import Mask
from samebits_kernels._validate import require

PLAIN = {torch.nn.Parameter, Tensor}  # a quantised or sharded tensor is of some other class
# An additive mask hides a key with -inf, the dtype's lowest value, -1e9 or -1e4 (-9984 in bf16).
_HIDDEN = -9000.0
_MASKS_KEPT = 8  # a model may make a new one in every layer


class LazyMask(Tensor):
    """A mask [B, 1, L, S] that attention reads a few queries at a time. Other ops get all of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rows: Callable[[int, int], Tensor]

    def __new__(cls, rows: Callable[[int, int], Tensor], length: int) -> "LazyMask":
        first = rows(0, 1)
        shape = *first.shape[:2], length, first.shape[3]
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        mask.rows = rows
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        require(not op._schema.is_mutable, "samebits.invariant cannot write to a long mask")
        args, kwargs = tree_map_only(cls, lambda x: x.rows(0, x.shape[2]), (args, kwargs or {}))
        return op(*args, **kwargs)


def _visible(mask: Tensor) -> Tensor:
    # Not `>`: a NaN in the mask must reach the output, as it does in torch.
    return mask if mask.dtype == torch.bool else ~(mask <= _HIDDEN)


def _analyse(mask: Tensor | None, causal: bool, keys: int) -> tuple[Mask, Tensor | None]:
    """Split a mask into the keys that each query sees, and what is added to their scores."""
    if mask is None:
        return Mask(causal=causal), None
    if isinstance(mask, LazyMask):
        rows = mask.rows
        return Mask(lambda start, stop: _visible(rows(start, stop))[..., :keys]), None
    mask = mask[(None,) * (4 - mask.ndim)][..., :keys]
    if mask.shape[1] > 1 and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    visible, bias = _visible(mask), None
    if mask.shape[1] > 1 or wanted(mask) or (mask is not visible and (mask.ne(0) & visible).any()):
        bias = mask.masked_fill(~visible, -torch.inf)
    return Mask.of(visible.any(1, keepdim=True) if mask.shape[1] > 1 else visible), bias


def forget_mask(x: object) -> None:
    """`x` is about to be written to."""
    if type(x) in PLAIN and x.layout == torch.strided:  # type: ignore[attr-defined]
        running.masks.pop(x.untyped_storage()._cdata, None)  # type: ignore[attr-defined]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None = None,
    window: int | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attend with q[B, H, L, D] over k and v [B, Hkv, S, D]. `causal` aligns at the top left."""
    require(q.ndim == k.ndim == v.ndim == 4, "attention needs [batch, heads, tokens, width]")
    require(
        mask is None or type(mask) in (*PLAIN, LazyMask), f"the mask is a {type(mask).__name__}"
    )
    if not q.dtype == k.dtype == v.dtype:  # a cache may be in another dtype
        q, k = q.to(v.dtype), k.to(v.dtype)
    # The layers of one forward pass share their masks, and so each is analysed and planned once.
    storage, view = None, None
    if mask is not None:
        storage = mask.untyped_storage()._cdata
        view = mask.storage_offset(), mask.shape, mask.stride(), wanted(mask)
    key = view, causal, k.shape[2], window, q.device
    masks = {} if running.masks is None else running.masks
    if len(masks) > _MASKS_KEPT:
        masks.clear()
    analysed = masks.setdefault(storage, {})
    if (entry := analysed.get(key)) is None:
        seen, bias = _analyse(mask, causal, k.shape[2])
        if mask is not None and window and positions is not None:
            seen = replace(seen, window=window, positions=positions)
        entry = seen, bias, mask  # holding the mask keeps its address from being used again
        if bias is None:  # a bias is large, and each layer may have its own
            analysed[key] = entry
    return with_gradient(
        _dispatch.attention, _stock, q, k, v, *entry[:2], scale=scale, softcap=softcap
    )


def _stock(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    bias: Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    """Compute the same in torch, to be differentiated."""
    q, k, v, causal = q.float(), k.float(), v.float(), mask.causal and not softcap
    visible = None
    if mask.rows is not None or softcap:
        visible = mask.dense(0, q.shape[2], k.shape[2], q.device)
    added = visible if bias is None else bias.float()
    if softcap and visible is not None:  # as a bias that turns each score into its capped self
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        scores = q @ keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)
        capped = softcap * (scores / softcap).tanh() + (0 if bias is None else bias)
        q, added = torch.zeros_like(q), capped.masked_fill(~visible, -torch.inf)
    # On a GPU, the fused back ends add their gradients in an order that changes from run to run.
    with nullcontext() if q.is_cpu else sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            q, k, v, added, is_causal=causal, scale=scale, enable_gqa=True
        )


def scaled_dot_product_attention(
    q: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(not dropout_p, "its dropout is random; call model.eval()")
    if q.ndim == 3 or q.ndim == 2:
        missing = 4 - q.ndim
        q, key, value = (x[(None,) * (4 - x.ndim)] for x in (q, key, value))
        out = scaled_dot_product_attention(q, key, value, attn_mask, 0, is_causal, scale=scale)
        return out[(0,) * missing]
    if is_causal and attn_mask is not None:
        future = ~Mask(causal=True).dense(0, q.shape[2], key.shape[2], q.device)
        attn_mask = torch.where(future, attn_mask.dtype != torch.bool and -math.inf, attn_mask)
    return attend(q, key, value, attn_mask, is_causal and attn_mask is None, scale)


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
    sliding_window: int | None = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' `eager` and `sdpa`, which then give the same bits."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # transformers leaves out a plain causal mask for SDPA, but never for eager attention.
    causal = backend == "sdpa" and is_causal and query.shape[2] > 1 and attention_mask is None
    if not is_causal or position_ids is None or position_ids.shape[1:] != query.shape[2:3]:
        position_ids = None
    options = scaling, None if softcap == math.inf else softcap, sliding_window, position_ids
    out = (running.attend or attend)(query, key, value, attention_mask, causal, *options)
    return out.transpose(1, 2).contiguous()


_BOOKKEEPING = """attention_mask position_ids cache_position logits_to_keep labels shift_labels
    num_items_in_batch cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx token_type_ids
""".split()  # noqa: SIM905


def fits_interface(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return False if the call has more to it, such as sinks. Its own code then runs, op by op."""
    if len(args) + ("attention_mask" in kwargs) != 5 or kwargs.get("dropout"):
        return False
    return all(name in _BOOKKEEPING or not isinstance(x, Tensor) for name, x in kwargs.items())
