"""Launches paged attention. Whatever it decides from the batch affects speed, not bits."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits_kernels._batch import PagedBatch
from samebits_kernels.triton import _table
from samebits_kernels.triton._attention_kernels import TREE_LANES, attention_kernel, merge_kernel
from samebits_kernels.triton._configs import AttentionConfig, default_attention_config
from samebits_kernels.triton._device import Device, cdiv, device_of, launch, next_power_of_2
from samebits_kernels.triton._layout import fresh_copy, is_vectorisable
from samebits_kernels.triton._ops import custom_op
from samebits_kernels.triton._ragged import tree_paths

MAX_HEAD_DIM = 256
_MAX_POSITIONS = 2**30
# Two fp32 accumulators any wider do not fit the registers, so programs divide a wider V.
_MAX_BLOCK_V = 128
_LONGEST_VERIFY = 128
_MAX_WORKSPACE_BYTES = 2**28
_MOST_SPLITS = 2**15  # a grid's second axis ends at 65,535
_MAX_PATH_ENTRIES = 2**28
_MERGE_HEADS = 4
_TALL_TILE = 128
_FEW_ROWS = 16


class Sizes(NamedTuple):
    """Holds what a launch is planned from. A model's layers share it, so plans are cached."""

    tokens: int
    heads: int
    head_dim: int
    kv_heads: int
    requests: int
    longest_query: int
    longest_context: int
    is_tree: bool
    dtype: torch.dtype
    device: Device


def sizes_of(q: Tensor, k: Tensor, batch: PagedBatch) -> Sizes:
    (tokens, heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k.shape
    requests, pages = batch.block_table.shape
    longest = min(batch.max_query_len, tokens), min(batch.max_kv_len, pages * page_size)
    rest = *longest, batch.parents is not None, q.dtype, device_of(q)
    return Sizes(tokens, heads, head_dim, kv_heads, requests, *rest)


@custom_op(lambda q, *_: q.new_empty(q.shape))
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: list[Tensor],  # an op's schema has no place for a PagedBatch
    parents: Tensor | None,
    bounds: list[int],
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    (table, query_start, kv_len), (max_query_len, max_kv_len, window) = tables, bounds
    batch = PagedBatch(
        block_table=table,
        query_start=query_start,
        kv_len=kv_len,
        max_query_len=max_query_len,
        max_kv_len=max_kv_len,
        parents=parents,
    )
    sizes = sizes_of(q, k, batch)
    if not (plan := choose(sizes, softcap is not None)):
        return q.new_empty(q.shape)
    return attend(q, k, v, batch, *plan, scale=scale, window=window, softcap=softcap, sizes=sizes)


@lru_cache(maxsize=1024)
def choose(sizes: Sizes, capped: bool) -> tuple[AttentionConfig, bool] | None:
    """Return the configuration and whether to use split-KV, or None if there are no queries."""
    if not 0 < sizes.head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be between 1 and {MAX_HEAD_DIM}, not {sizes.head_dim}")
    if max(sizes.tokens * sizes.heads, sizes.longest_context) > _MAX_POSITIONS:
        raise ValueError("tokens × heads, and each request's cache, may be at most 2^30 long")
    if sizes.tokens * sizes.heads == 0:
        return None
    if min(sizes.longest_query, sizes.requests, sizes.longest_context) < 1:
        raise ValueError("there are queries, so the batch's maxima and block table cannot be empty")
    if sizes.is_tree and sizes.tokens * sizes.longest_query > _MAX_PATH_ENTRIES:
        raise ValueError(
            "with parents, queries × max_query_len may be at most 2^28; "
            "send long prefills in a call of their own"
        )
    key = _table.attention_key(sizes.head_dim, sizes.heads // sizes.kv_heads, sizes.dtype)
    tuned = _table.tuned_config(sizes.device.name, key, cdiv(sizes.tokens, sizes.requests))
    # A cap is compiled separately, and tuning has not compared those bits.
    config = tuned if tuned and not capped else default_config(sizes, capped=capped)
    return config, should_split_kv(sizes, config)


def default_config(sizes: Sizes, *, capped: bool = False) -> AttentionConfig:
    group = sizes.heads // sizes.kv_heads
    # In a tree, the whole tile takes a turn for each of its nodes, so height has a price.
    tall = (
        not sizes.is_tree
        and cdiv(sizes.tokens, sizes.requests) * group >= _TALL_TILE
        and sizes.tokens * sizes.heads >= _TALL_TILE * sizes.device.processors
    )
    rows = _TALL_TILE if tall else min(sizes.longest_query * group, _TALL_TILE // 2)
    return default_attention_config(sizes.head_dim, sizes.dtype, sizes.device, rows, capped)


def should_split_kv(sizes: Sizes, config: AttentionConfig) -> bool:
    """Say whether a decode or verify step has too few tiles to fill the GPU without split-KV."""
    rows = cdiv(sizes.tokens * sizes.heads, sizes.requests * sizes.kv_heads)
    tiles = sizes.requests * sizes.kv_heads * cdiv(rows, config.block_m)
    # Partial results cost traffic in proportion to the rows. With few rows they are nearly free,
    # and also even out requests of different lengths.
    enough = sizes.device.processors * (2 if rows <= _FEW_ROWS else 0.75)
    splits = cdiv(sizes.longest_context, config.split)
    return (
        sizes.longest_query <= min(_LONGEST_VERIFY, config.split)
        and (splits > 1 or sizes.is_tree)
        and (tiles < enough or config.always_split_kv)
        and splits <= _MOST_SPLITS
        and sizes.tokens * sizes.heads * sizes.head_dim * splits * 4 <= _MAX_WORKSPACE_BYTES
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    config: AttentionConfig,
    split_kv: bool,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sizes: Sizes | None = None,
) -> Tensor:
    """Launch attention. With `split_kv`, each split has a program, and a second kernel merges."""
    sizes = sizes or sizes_of(q, k, batch)
    tokens, heads, head_dim, kv_heads, requests, longest_query, longest_context = sizes[:7]
    scale = head_dim**-0.5 if scale is None else scale
    if scale < 0:  # the kernel takes the maximum of the scores before it scales them
        q, scale = -q, -scale
    # Strides are passed in vectors, so the kernel knows their alignment without specialising.
    vector = math.gcd(head_dim, 16 // sizes.dtype.itemsize)
    if not is_vectorisable(q, vector):
        q = fresh_copy(q)
    if k.stride() != v.stride() or not is_vectorisable(k, vector) or v.data_ptr() % 16:
        k, v = fresh_copy(k), fresh_copy(v)
    strides = [stride // vector for stride in q.stride()[:2] + k.stride()[:3]]
    if max(strides[2:4]) >= 2**31:
        raise ValueError("the cache's pages, and the slots in a page, lie too far apart")
    table, page_size = batch.block_table, k.shape[1]
    if table.stride(1) != 1:
        table = table.contiguous()
    query_start, kv_len = batch.query_start.contiguous(), batch.kv_len.contiguous()

    programs_per_tile = splits = cdiv(longest_context, config.split) if split_kv else 1
    paths = None
    if batch.parents is not None:
        paths = tree_paths(batch.parents, query_start, longest_query)
        if split_kv:
            splits_with_nodes = min(cdiv(longest_query - 1, config.split) + 1, splits)
            programs_per_tile += splits_with_nodes * (TREE_LANES.value - 1)
    window = min(window or _MAX_POSITIONS, _MAX_POSITIONS)
    batch_arguments = (query_start, kv_len, paths, requests, window, 1 + longest_query, splits)

    out = target = q.new_empty(tokens, heads, head_dim)
    stats = None
    if split_kv:
        target = q.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        stats = target.new_empty(tokens, heads, splits, 2)
    group, block_d = heads // kv_heads, max(next_power_of_2(head_dim), 16)
    block_v = min(block_d, _MAX_BLOCK_V)
    descriptors = [None, None]
    whole_blocks = page_size % config.block_n == 0 and block_v == block_d and head_dim % 8 == 0
    if config.tma and whole_blocks and min(k.stride()) and not split_kv and paths is None:
        block = [1, 1, config.block_n, block_d]
        descriptors = [TensorDescriptor.from_tensor(x.transpose(1, 2), block) for x in (k, v)]
    tiles = (tokens * group // config.block_m + requests) * kv_heads  # as `first_tile` counts them
    launch(
        attention_kernel,
        (tiles, programs_per_tile, block_d // block_v),
        *(q, k, v, *descriptors, target, stats, table, *batch_arguments),
        *(kv_heads, page_size, *division_constants(page_size), table.stride(0), *strides),
        *_score_scales(scale, softcap),
        SPLIT_KV=split_kv,
        TREE=paths is not None,
        CAP=softcap is not None,
        GROUP=group,
        HEAD_DIM=head_dim,
        VECTOR=vector,
        SPLIT=config.split,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=block_d,
        BLOCK_V=block_v,
        num_stages=config.stages,
        num_warps=config.warps,
    )
    if split_kv:
        launch(
            merge_kernel,
            (tokens, cdiv(heads, _MERGE_HEADS)),
            *(target, stats, out, *batch_arguments, heads),
            HEAD_DIM=head_dim,
            SPLIT=config.split,
            BLOCK_H=_MERGE_HEADS,
            BLOCK_D=block_d,
        )
    return out


def _score_scales(scale: float, softcap: float | None) -> tuple[float, float]:
    """Return the factors before and after the tanh. The second also converts to base 2."""
    # The limits keep that one positive and finite in fp32, and change no score below 2^80.
    outer = max(scale, 2.0**-120) if softcap is None else min(softcap, 2.0**100)
    return scale / outer, outer * math.log2(math.e)


def division_constants(divisor: int) -> tuple[int, int]:
    """Find a 32-bit multiplier and a shift so that n // divisor is n * multiplier >> 31 + shift.

    That holds for every n below 2^31, and spares the kernel a slow division for each key.
    """
    shift = (divisor - 1).bit_length()
    return cdiv(2 ** (31 + shift), divisor), shift
