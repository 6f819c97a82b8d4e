"""Wraps the paged attention of flash-attn and FlashInfer, where they are installed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core import cuda
from samebits._core.drafts import visibility
from samebits._core.errors import Unsupported, describe
from samebits._core.records.environment import installed_version
from samebits_kernels import PagedBatch

_FLASH_PAGE = 256
_WORKSPACE_BYTES = 256 * 2**20
_NO_TREE = {"tree": "flash-attn takes no tree mask"}


@dataclass(frozen=True)
class Library:
    """A package that a kernel comes from, and how to tell that the installed version will do."""

    distribution: str
    entry: str  # module:name of something that only a version that will do has
    install: str  # the command, as `samebits list` prints it
    keyword: str | None = None  # that `entry` must take, where versions differ only in that
    capability: tuple[int, int] = (8, 0)

    def missing(self) -> str | None:
        """Say why the library cannot be used here, and what to install."""
        if unfit := cuda.needs_capability(*self.capability):
            return unfit
        try:
            module, _, name = self.entry.partition(":")
            entry = getattr(import_module(module), name)
            if self.keyword:
                signature(entry).bind_partial(**{self.keyword: None})
        except Exception as error:  # a build for another torch or CUDA may raise anything
            if not (version := installed_version(self.distribution)):
                return f"{self.distribution} is not installed: {self.install}"
            return f"{self.distribution} {version} cannot be used: {describe(error)}"
        return None


_FLASH_2 = Library(
    "flash-attn", "flash_attn:flash_attn_varlen_func", "pip install flash-attn --no-build-isolation"
)
_FLASH_3 = Library(
    "flash-attn-3",
    "flash_attn_interface:flash_attn_with_kvcache",
    "build it from hopper/ in the flash-attention repository",
)
# flash-attn 2.8.3 holds an early `flash_attn.cute`, which cannot split the keys.
_FLASH_4 = Library(
    "flash-attn-4",
    "flash_attn.cute:flash_attn_varlen_func",
    "pip install --pre flash-attn-4",
    keyword="num_splits",
)
_FLASHINFER = Library(
    "flashinfer-python",
    "flashinfer:BatchPrefillWithPagedKVCacheWrapper",
    "pip install flashinfer-python",
)


def _require_aligned(*tensors: Tensor) -> None:
    """Decline tensors that are not aligned to 16 bytes, whose load would end the whole process."""
    for x in tensors:
        steps = [stride * x.element_size() for stride in x.stride()[:-1]]
        if x.stride(-1) != 1 or any(offset % 16 for offset in (x.data_ptr(), *steps)):
            raise Unsupported("needs contiguous heads that are aligned to 16 bytes")


def cumulative(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _flash_options(
    batch: PagedBatch, *, scale: float, window: int | None, softcap: float | None
) -> dict[str, Any]:
    if batch.parents is not None:
        raise Unsupported(_NO_TREE["tree"])
    options = {"softmax_scale": scale, "causal": True, "softcap": softcap or 0.0}
    return options | ({} if window is None else {"window_size": (window - 1, 0)})


def _plan_flash_attn_2(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **how: Any) -> Function:
    import flash_attn

    _require_aligned(q, k, v)
    if k.shape[1] % _FLASH_PAGE:
        raise Unsupported(f"flash-attn needs pages of a multiple of {_FLASH_PAGE} tokens")
    options = _flash_options(batch, **how) | {"block_table": batch.block_table}
    size, key_start = len(batch.kv_len), cumulative(batch.kv_len)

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


def _plan_flash_attn_3(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **how: Any) -> Function:
    attend = import_module("flash_attn_interface").flash_attn_with_kvcache
    _require_aligned(q, k, v)
    options = _flash_options(batch, **how) | _paging(batch) | {"cache_seqlens": batch.kv_len}
    return lambda q, k, v, _, **__: attend(q, k, v, **options)


def _plan_flash_attn_4(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **how: Any) -> Function:
    attend = import_module("flash_attn.cute").flash_attn_varlen_func
    _require_aligned(q, k, v)
    options = _flash_options(batch, **how) | _paging(batch)
    options |= {"seqused_k": batch.kv_len, "max_seqlen_k": batch.max_kv_len}
    # As engines do, and versions 2 and 3 by default, let it choose how to split a long context.
    options["num_splits"] = 0
    return lambda q, k, v, _, **__: attend(q, k, v, **options)[0]


def _paging(batch: PagedBatch) -> dict[str, Any]:
    return {
        "page_table": batch.block_table,
        "cu_seqlens_q": batch.query_start,
        "max_seqlen_q": batch.max_query_len,
    }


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
    **mode: bool,
) -> Function:
    import flashinfer

    _require_aligned(q, k, v)
    if k.stride() != v.stride():
        raise Unsupported("FlashInfer needs the same strides for K and V")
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
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(q.device), "NHD", **mode)
    wrapper.plan(
        batch.query_start,
        cumulative(pages),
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


def _plan_flashinfer_invariant(*args: Any, **how: Any) -> Function:
    try:
        attend = _plan_flashinfer(*args, **how, batch_invariant=True)
        attend(*args)  # some refusals come only with the tensors
    except import_module("flashinfer.batch_invariant").BatchInvariantUnsupportedError as error:
        raise Unsupported(describe(error)) from error
    return attend


def _kernel(name: str, plan: Callable[..., Function], library: Library, **limits: Any) -> Kernel:
    limits = {"dtypes": ("fp16", "bf16"), "devices": ("cuda",), "serving": True, **limits}
    limits |= {"missing": library.missing, "distribution": library.distribution}
    return Kernel("attention", name, plan=plan, **limits)


KERNELS = [
    _kernel("flash-attn", _plan_flash_attn_2, _FLASH_2, page_size=_FLASH_PAGE, skips=_NO_TREE),
    _kernel("flash-attn-3", _plan_flash_attn_3, _FLASH_3, skips=_NO_TREE),
    # Its pages load by TMA only if each holds a whole tile of keys.
    _kernel("flash-attn-4", _plan_flash_attn_4, _FLASH_4, page_size=128, skips=_NO_TREE),
    _kernel("flashinfer", _plan_flashinfer, _FLASHINFER),
    _kernel(
        "flashinfer-invariant",
        _plan_flashinfer_invariant,
        replace(_FLASHINFER, entry="flashinfer.batch_invariant:BatchInvariantUnsupportedError"),
        dtypes=("bf16",),
        # As its documentation promises. A tree's mask selects other arithmetic.
        claims=("rerun", "batch", "position", "neighbours", "cache", "chunk", "chain"),
    ),
]
