"""Launches paged attention. Whatever it decides from the batch affects speed, not bits."""

import math

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch
from samebits_kernels.triton import _table
from samebits_kernels.triton._attention_kernels import TREE_LANES, attention_kernel, merge_kernel
from samebits_kernels.triton._configs import AttentionConfig, default_attention_config
from samebits_kernels.triton._device import cdiv, device_of, launch, next_power_of_2
from samebits_kernels.triton._layout import fresh_copy, is_vectorisable
from samebits_kernels.triton._ragged import tree_paths

MAX_HEAD_DIM = 256
_MAX_POSITIONS = 2**30
# Two fp32 accumulators any wider do not fit the registers, so programs divide a wider V.
_MAX_BLOCK_V = 128
_LONGEST_VERIFY = 128
_MAX_WORKSPACE_BYTES = 2**28
_MAX_SPREAD_SPLITS = 2**15  # a grid's second axis ends at 65,535
_MAX_PATH_ENTRIES = 2**28
_MERGE_HEADS = 4
_TALL_TILE = 128
_FEW_ROWS = 16


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    device_of(q)
    tokens, heads, head_dim = q.shape
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be between 1 and {MAX_HEAD_DIM}, not {head_dim}")
    if max(tokens * heads, _longest_context(k, batch)) > _MAX_POSITIONS:
        raise ValueError("tokens × heads, and each request's cache, may be at most 2^30 long")
    if q.numel() == 0:
        return q.new_empty(q.shape)
    if min(batch.max_query_len, batch.kv_len.shape[0], _longest_context(k, batch)) < 1:
        raise ValueError("there are queries, so the batch's maxima and block table cannot be empty")
    if batch.parents is not None and tokens * _longest_query(q, batch) > _MAX_PATH_ENTRIES:
        raise ValueError(
            "with parents, queries × max_query_len may be at most 2^28; "
            "send long prefills in a call of their own"
        )
    if softcap is None:
        config = _tuned_config(q, k, batch) or default_config(q, k, batch)
    else:  # a cap is compiled separately, and tuning has not compared those bits
        config = default_config(q, k, batch, capped=True)
    spread = should_spread(q, k, batch, config)
    return attend(q, k, v, batch, config, spread, scale=scale, window=window, softcap=softcap)


def _mean_query(q: Tensor, batch: PagedBatch) -> int:
    return cdiv(q.shape[0], batch.kv_len.shape[0])


def _tuned_config(q: Tensor, k: Tensor, batch: PagedBatch) -> AttentionConfig | None:
    key = _table.attention_key(q.shape[2], q.shape[1] // k.shape[2], q.dtype)
    return _table.tuned_config(device_of(q).name, key, _mean_query(q, batch))


def default_config(
    q: Tensor, k: Tensor, batch: PagedBatch, *, capped: bool = False
) -> AttentionConfig:
    device, (tokens, heads, head_dim) = device_of(q), q.shape
    # In a tree, the whole tile takes a turn for each of its nodes, so height has a price.
    tall = (
        batch.parents is None
        and _mean_query(q, batch) * (heads // k.shape[2]) >= _TALL_TILE
        and tokens * heads >= _TALL_TILE * device.processors
    )
    return default_attention_config(head_dim, q.dtype, device, tall=tall, capped=capped)


def _longest_query(q: Tensor, batch: PagedBatch) -> int:
    return min(batch.max_query_len, q.shape[0])


def _longest_context(k: Tensor, batch: PagedBatch) -> int:
    return min(batch.max_kv_len, batch.block_table.shape[1] * k.shape[1])


def _tiles(q: Tensor, k: Tensor, batch: PagedBatch, config: AttentionConfig) -> int:
    """Programs that cover every query once, numbered as by `_ragged.first_tile`."""
    kv_heads = k.shape[2]
    rows = q.shape[0] * (q.shape[1] // kv_heads)
    return (rows // config.block_m + batch.kv_len.shape[0]) * kv_heads


def should_spread(q: Tensor, k: Tensor, batch: PagedBatch, config: AttentionConfig) -> bool:
    """Whether a decode or verify step has too few tiles to fill the GPU without split-KV."""
    requests, kv_heads = batch.kv_len.shape[0], k.shape[2]
    rows = cdiv(q.shape[0] * q.shape[1], requests * kv_heads)
    tiles = requests * kv_heads * cdiv(rows, config.block_m)
    # Partial results cost traffic in proportion to the rows. With few rows they are nearly free,
    # and also even out requests of different lengths.
    enough = device_of(q).processors * (2 if rows <= _FEW_ROWS else 0.75)
    splits = cdiv(_longest_context(k, batch), config.split)
    return (
        _longest_query(q, batch) <= min(_LONGEST_VERIFY, config.split)
        and (splits > 1 or batch.parents is not None)
        and tiles < enough
        and splits <= _MAX_SPREAD_SPLITS
        and q.numel() * splits * 4 <= _MAX_WORKSPACE_BYTES
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    config: AttentionConfig,
    spread: bool,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """With `spread`, each split gets its own program and a second kernel merges them."""
    tokens, heads, head_dim = q.shape
    _, page_size, kv_heads, _ = k.shape
    # Strides are passed in vectors, so the kernel knows their alignment without specialising.
    vector = math.gcd(head_dim, 16 // q.element_size())
    if not is_vectorisable(q, vector):
        q = fresh_copy(q)
    if k.stride() != v.stride() or not (is_vectorisable(k, vector) and is_vectorisable(v, vector)):
        k, v = fresh_copy(k), fresh_copy(v)
    if max(k.stride()[:2]) // vector >= 2**31:
        raise ValueError("the cache's pages, and the slots in a page, lie too far apart")
    table = batch.block_table
    if table.stride(1) != 1:
        table = table.contiguous()
    query_start, kv_len = batch.query_start.contiguous(), batch.kv_len.contiguous()

    longest_query = _longest_query(q, batch)
    splits = cdiv(_longest_context(k, batch), config.split) if spread else 1
    programs_per_tile = splits
    paths = None
    if batch.parents is not None:
        paths = tree_paths(batch.parents, query_start, longest_query)
        if spread:
            splits_with_nodes = min(cdiv(longest_query - 1, config.split) + 1, splits)
            programs_per_tile += splits_with_nodes * (TREE_LANES.value - 1)
    window = min(window or _MAX_POSITIONS, _MAX_POSITIONS)
    batch_arguments = (query_start, kv_len, paths, kv_len.shape[0], window, 1 + longest_query)

    out = target = q.new_empty(q.shape)
    stats = None
    if spread:
        target = q.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        stats = q.new_empty((tokens, heads, splits, 2), dtype=torch.float32)
    block_d = max(next_power_of_2(head_dim), 16)
    block_v = min(block_d, _MAX_BLOCK_V)
    launch(
        attention_kernel,
        (_tiles(q, k, batch, config), programs_per_tile, block_d // block_v),
        *(q, k, v, target, stats, table, *batch_arguments, splits),
        *(kv_heads, page_size, *division_constants(page_size), table.stride(0)),
        *(stride // vector for stride in q.stride()[:2] + k.stride()[:3]),
        *_score_scales(head_dim**-0.5 if scale is None else scale, softcap),
        SPREAD=spread,
        TREE=paths is not None,
        CAP=softcap is not None,
        GROUP=heads // kv_heads,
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
    if spread:
        launch(
            merge_kernel,
            (tokens, cdiv(heads, _MERGE_HEADS)),
            *(target, stats, out, *batch_arguments, splits, heads),
            HEAD_DIM=head_dim,
            SPLIT=config.split,
            BLOCK_H=_MERGE_HEADS,
            BLOCK_D=block_d,
        )
    return out


def _score_scales(scale: float, softcap: float | None) -> tuple[float, float]:
    """The factors before and after the tanh, which together also convert to base 2."""
    log2_e = math.log2(math.e)
    return (scale * log2_e, 1.0) if softcap is None else (scale / softcap, softcap * log2_e)


def division_constants(divisor: int) -> tuple[int, int]:
    """A 32-bit multiplier and a shift with which n // divisor is n * multiplier >> 31 + shift.

    That holds for every n below 2^31, and spares the kernel a slow division for each key.
    """
    shift = (divisor - 1).bit_length()
    return cdiv(2 ** (31 + shift), divisor), shift
