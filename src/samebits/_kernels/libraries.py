"""Paged attention from flash-attn and FlashInfer, where they are installed."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import Unsupported, describe
from samebits._base.trees import visibility
from samebits._kernels.kernel import Function, Kernel
from samebits_kernels import PagedBatch

_FLASH_PAGE = 256
_WORKSPACE_BYTES = 256 * 2**20


def _needs(module: str, package: str) -> str | None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        return f"{package} is not installed" if error.name == module else describe(error)
    except (ImportError, OSError, RuntimeError) as error:  # built for another torch or CUDA
        return f"{package} cannot be imported: {describe(error)}"
    return None


def _require_aligned(*tensors: Tensor) -> None:
    """Both libraries load 16 bytes at a time. A misaligned load would end the whole process."""
    for x in tensors:
        steps = [stride * x.element_size() for stride in x.stride()[:-1]]
        if x.stride(-1) != 1 or any(offset % 16 for offset in (x.data_ptr(), *steps)):
            raise Unsupported("needs contiguous heads that are aligned to 16 bytes")


def _cumulative(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _plan_flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Function:
    import flash_attn

    _require_aligned(q, k, v)
    if batch.parents is not None:
        raise Unsupported("flash-attn takes no tree mask")
    if k.shape[1] % _FLASH_PAGE:
        raise Unsupported(f"flash-attn needs pages of a multiple of {_FLASH_PAGE} tokens")
    options = {
        "softmax_scale": scale,
        "causal": True,
        "window_size": (-1, -1) if window is None else (window - 1, 0),
        "softcap": softcap or 0.0,
        "block_table": batch.block_table,
    }
    size, key_start = len(batch.kv_len), _cumulative(batch.kv_len)

    def uniform(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **_: Any) -> Tensor:
        queries = q.unflatten(0, (size, -1))
        out = flash_attn.flash_attn_with_kvcache(
            queries, k, v, cache_seqlens=batch.kv_len, **options
        )
        return out.flatten(0, 1)

    def ragged(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **_: Any) -> Tensor:
        return flash_attn.flash_attn_varlen_func(
            q, k, v, batch.query_start, key_start, batch.max_query_len, batch.max_kv_len, **options
        )

    # Only the first of the two splits long contexts across blocks, which decoding needs for speed.
    return uniform if len(q) == size * batch.max_query_len else ragged


@cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _plan_flashinfer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Function:
    import flashinfer

    _require_aligned(q, k, v)
    if q.shape[2] not in (64, 128, 256):
        raise Unsupported("FlashInfer takes heads of 64, 128 or 256 channels")
    page_size = k.shape[1]
    pages = (batch.kv_len + page_size - 1) // page_size
    used = torch.arange(batch.block_table.shape[1], device=q.device) < pages[:, None]
    tree_mask = None
    if batch.parents is not None:
        trees = batch.parents.split(batch.query_start.diff().tolist())
        masks = [
            visibility(len(tree), keys, tree.tolist(), window, q.device).flatten()
            for tree, keys in zip(trees, batch.kv_len.tolist(), strict=True)
        ]
        tree_mask, window = torch.cat(masks), None
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(q.device), "NHD")
    wrapper.plan(
        batch.query_start,
        _cumulative(pages),
        batch.block_table[used],
        batch.kv_len - (pages - 1) * page_size,
        q.shape[1],
        k.shape[2],
        q.shape[2],
        page_size,
        custom_mask=tree_mask,
        causal=tree_mask is None,
        sm_scale=scale,
        window_left=-1 if window is None else window - 1,
        logits_soft_cap=softcap,
        q_data_type=q.dtype,
    )
    return lambda q, k, v, _, **__: wrapper.run(q, (k, v))


KERNELS = [
    Kernel(
        "attention",
        name,
        plan=plan,
        devices=("cuda",),
        dtypes=("fp16", "bf16"),
        serving=True,
        page_size=page_size,
        missing=partial(_needs, name.replace("-", "_"), name),
    )
    for name, plan, page_size in (
        ("flash-attn", _plan_flash_attn, _FLASH_PAGE),
        ("flashinfer", _plan_flashinfer, 16),
    )
]
