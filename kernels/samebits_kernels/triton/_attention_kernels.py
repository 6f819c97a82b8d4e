"""The paged attention kernel that serves every phase, and the merge that follows split-KV.

A key's *position* is its index in the list that a query sees before any window is applied; its
*entry* is its index in the request's cache. The two differ only for the nodes of a tree.
"""

import triton
import triton.language as tl

from samebits_kernels.triton._online_softmax import (
    EMPTY_MAX,
    absorb,
    block_scores,
    empty_state,
    merge,
    normalise,
)
from samebits_kernels.triton._ragged import BY_TOKEN, find_request, first_tile

# Nodes take turns at the blocks that hold their paths. With SPLIT_KV, so many programs share them.
TREE_LANES = tl.constexpr(8)
_MERGE_BATCH = tl.constexpr(8)

# Nothing about a batch may select another compilation, since that could lay a sum out differently.
_BATCH_ARGUMENTS = ["start_ptr", "kv_len_ptr", "requests", "window", "paths_stride", "splits"]
_TABLE_ARGUMENTS = ["table_ptr", "table_stride", "page_size", "page_magic", "page_shift"]
_STRIDES = ["q_token_stride", "q_head_stride", "page_stride", "slot_stride", "kv_head_stride"]


@triton.jit
def _locate(positions: tl.tensor, turn: tl.tensor, paging: tl.tuple, tree: tl.tuple) -> tl.tuple:
    """Return the page and slot of a block's positions, on the path of the node whose turn it is."""
    begin, end, table_ptr, page_size, page_magic, page_shift = paging
    # Clamping costs fewer registers than masking. The repeated keys get no weight.
    entries = tl.minimum(tl.maximum(positions, begin), end - 1)
    if tree is not None:
        prefix, end_common, path_ptr, paths_stride = tree
        on_path = (entries >= prefix) & (positions >= end_common)
        path = tl.load(path_ptr + (turn * paths_stride - prefix + entries), on_path)
        entries = tl.where(on_path, prefix + path, entries)
    page_numbers = (tl.umulhi(2 * entries.to(tl.uint32), page_magic) >> page_shift).to(tl.int32)
    return tl.load(table_ptr + page_numbers), entries - page_numbers * page_size


@triton.jit
def _wide_product(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Multiply into 64 bits. Unsigned, that is one instruction, and signed it is five."""
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit(do_not_specialize=[*_BATCH_ARGUMENTS, *_TABLE_ARGUMENTS, *_STRIDES, "kv_heads"])
def attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_blocks: tl.tensor,  # a TMA descriptor of [pages, Hkv, page_size, D], or None
    v_blocks: tl.tensor,
    out_ptr: tl.tensor,  # [T, H, D], or with SPLIT_KV [T, H, splits, D] in fp32
    stats_ptr: tl.tensor,  # with SPLIT_KV [T, H, splits, 2]
    table_ptr: tl.tensor,
    start_ptr: tl.tensor,
    kv_len_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    requests: tl.int32,
    window: tl.int32,
    paths_stride: tl.int32,
    splits: tl.int32,
    kv_heads: tl.int32,
    page_size: tl.int32,
    page_magic: tl.int64,
    page_shift: tl.int32,
    table_stride: tl.int64,
    q_token_stride: tl.int64,  # this stride and the next four count vectors, not elements
    q_head_stride: tl.int64,
    page_stride: tl.int32,
    slot_stride: tl.int32,
    kv_head_stride: tl.int64,
    cap_scale: tl.float32,
    scale: tl.float32,
    SPLIT_KV: tl.constexpr,
    TREE: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Attend for one tile: BLOCK_M (token, head) rows of one request that share a key head.

    Order: positions are cut into splits of SPLIT and blocks of BLOCK_N, counted from 0. Each split
    is an online softmax over its blocks, from an empty state; the splits are merged left to right.
    That happens here, or with SPLIT_KV, where a program takes one split, in `merge_kernel`.
    Rounding: the weights to the input dtype before they meet V, and the result when it is stored.
    """
    # Last tile first: later queries see more keys, and the longest programs should start early.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // kv_heads
    kv_head = tl.program_id(0) % kv_heads
    TILING: tl.constexpr = (GROUP, BLOCK_M, 1)
    request = tl.minimum(find_request(start_ptr, requests, tile, TILING), requests - 1)
    start = tl.load(start_ptr + request)
    query_len = tl.load(start_ptr + request + 1) - start
    prefix = tl.load(kv_len_ptr + request) - query_len
    first_row = (tile - first_tile(request, start, TILING)) * BLOCK_M
    first_node = first_row // GROUP
    end_node = tl.minimum(tl.cdiv(first_row + BLOCK_M, GROUP), query_len)

    split = tl.program_id(1)
    if SPLIT_KV and TREE:
        past_prefix = split - prefix // SPLIT
        if past_prefix >= 0:
            split = prefix // SPLIT + past_prefix // TREE_LANES
            share = tl.cdiv(end_node - first_node, TREE_LANES)
            first_node += past_prefix % TREE_LANES * share
            end_node = tl.minimum(first_node + share, end_node)
    if (first_node >= end_node) | (first_row < 0) | (split >= splits):
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    nodes = rows // GROUP
    live = (nodes >= first_node) & (nodes < end_node)
    tokens = (start + nodes).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    if TREE:
        depths = tl.load(paths_ptr + tokens * paths_stride, live, other=0)
        row_positions = prefix + depths
        lowest = prefix + tl.min(tl.where(live, depths, query_len))
        highest = prefix + tl.max(depths)
    else:
        row_positions = prefix + nodes
        lowest = prefix + first_node
        highest = prefix + end_node - 1

    # Some query sees each position in [begin, end). Nothing else is loaded, as 0 * NaN is NaN.
    begin = tl.maximum(lowest - window + 1, 0)
    end = highest + 1
    if SPLIT_KV:
        begin = tl.maximum(begin, split * SPLIT)
        end = tl.minimum(end, (split + 1) * SPLIT)
    if begin >= end:
        return
    block = begin // BLOCK_N
    end_block = tl.cdiv(end, BLOCK_N)
    steps = end_block - block
    tree = None
    if TREE:
        # First come the blocks that all rows have in common. Those that reach past the prefix
        # differ from node to node, unless every node's depth is its index, which makes the tree a
        # chain so far. Each is then taken once for each node, along that node's path.
        is_chain = tl.max(tl.where(live, nodes - depths, 0)) == 0
        end_prefix = tl.minimum(tl.maximum(prefix // BLOCK_N, block), end_block)
        end_common = tl.where(is_chain, end_block, end_prefix)
        turns = end_node - first_node
        steps += (end_block - end_common) * (turns - 1)
        path_ptr = paths_ptr + (start + first_node).to(tl.int64) * paths_stride + 1
        tree = (prefix, end_common * BLOCK_N, path_ptr, paths_stride)

    dims = tl.arange(0, BLOCK_D)
    v_dims = tl.arange(0, BLOCK_V)
    if BLOCK_V < BLOCK_D:
        v_dims += tl.program_id(2) * BLOCK_V
    q_offsets = (tokens * q_token_stride + heads.to(tl.int64) * q_head_stride) * VECTOR
    q_mask = live[:, None] & (dims[None, :] < HEAD_DIM)
    q = tl.load(q_ptr + q_offsets[:, None] + dims[None, :], q_mask, other=0.0)
    k_ptr += kv_head.to(tl.int64) * kv_head_stride * VECTOR
    v_ptr += kv_head.to(tl.int64) * kv_head_stride * VECTOR
    table_ptr += request.to(tl.int64) * table_stride

    runs = (steps,)  # type: tuple
    if k_blocks is not None:
        # TMA would also fetch unseen slots, so it serves a middle run of blocks that all rows see.
        first_inner = tl.minimum(tl.cdiv(tl.maximum(highest - window + 1, 0), BLOCK_N), end_block)
        end_inner = tl.maximum(lowest // BLOCK_N, first_inner)
        runs = (first_inner - block, end_inner - first_inner, end_block - end_inner)
    state, total = empty_state(BLOCK_M, BLOCK_V), empty_state(BLOCK_M, BLOCK_V)
    paging = (begin, end, table_ptr, page_size, page_magic.to(tl.uint32), page_shift.to(tl.uint32))
    turn = 0
    for run in tl.static_range(len(runs)):
        places = 0 if run == 1 else tl.arange(0, BLOCK_N)
        pages, slots = _locate(block * BLOCK_N + places, turn, paging, tree)
        # One flat loop, so that loads stay in flight across the splits' edges.
        for _ in range(runs[run]):
            # Merging at the end of a step would read a product that, on Hopper, is still in flight:
            # Triton does not wait for it there.
            if not SPLIT_KV:  # noqa: SIM102 (this test is made at compile time, the next at run time)
                if (block % (SPLIT // BLOCK_N) == 0) & (turn == 0):
                    total, state = merge(total, state), empty_state(BLOCK_M, BLOCK_V)
            if run == 1:
                k = k_blocks.load([pages, kv_head, slots, 0]).reshape(BLOCK_N, BLOCK_D)
                v = v_blocks.load([pages, kv_head, slots, 0]).reshape(BLOCK_N, BLOCK_D)
                scores = block_scores(q, k, cap_scale, CAP)
            else:
                vectors = _wide_product(pages, page_stride) + _wide_product(slots, slot_stride)
                offsets = vectors[:, None] * VECTOR
                k = tl.load(k_ptr + offsets + dims[None, :], dims[None, :] < HEAD_DIM, 0.0)
                v = tl.load(v_ptr + offsets + v_dims[None, :], v_dims[None, :] < HEAD_DIM, 0.0)
                scores = block_scores(q, k, cap_scale, CAP)
                is_edge = ((block + 1) * BLOCK_N > lowest) | (block * BLOCK_N <= highest - window)
                if TREE:
                    is_edge |= block >= end_common
                if is_edge:
                    viewpoints = row_positions
                    if TREE:
                        waits = (block >= end_common) & (nodes != first_node + turn)
                        viewpoints = tl.where(waits, -1, row_positions)
                    # A key ahead of its query wraps round to a huge age, so one test does for both.
                    ages = (viewpoints[:, None] - (block * BLOCK_N + places)[None, :]).to(tl.uint32)
                    scores = tl.where(ages < window.to(tl.uint32), scores, float("-inf"))
            state = absorb(state, scores, scale, v)

            if TREE:
                turn = tl.where((block < end_common) | (turn + 1 == turns), 0, turn + 1)
            block += tl.cast(turn == 0, tl.int32)
            # Pages are looked up a step ahead, so that the loads above need not wait for them.
            pages, slots = _locate(block * BLOCK_N + places, turn, paging, tree)

    # Worked out afresh, from another origin, so that no register holds them through the loop.
    packed = start * GROUP + first_row + tl.arange(0, BLOCK_M)
    live = (packed >= (start + first_node) * GROUP) & (packed < (start + end_node) * GROUP)
    out_rows = ((packed // GROUP * kv_heads + kv_head) * GROUP + packed % GROUP).to(tl.int64)
    if SPLIT_KV:
        out_rows = out_rows * splits + split
        tl.store(stats_ptr + 2 * out_rows, state[0], live & (tl.program_id(2) == 0))
        tl.store(stats_ptr + 2 * out_rows + 1, state[1], live & (tl.program_id(2) == 0))
    out = state[2] if SPLIT_KV else normalise(merge(total, state))
    out_mask = live[:, None] & (v_dims[None, :] < HEAD_DIM)
    tl.store(out_ptr + out_rows[:, None] * HEAD_DIM + v_dims[None, :], out, out_mask)


@triton.jit(do_not_specialize=[*_BATCH_ARGUMENTS, "heads"])
def merge_kernel(
    partial_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    start_ptr: tl.tensor,
    kv_len_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    requests: tl.int32,
    window: tl.int32,
    paths_stride: tl.int32,
    splits: tl.int32,
    heads: tl.int32,
    HEAD_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merge, left to right, the splits that one token sees. No others have been written."""
    token = tl.program_id(0)
    request = find_request(start_ptr, requests, token, BY_TOKEN)
    if request == requests:
        return
    position = tl.load(kv_len_ptr + request) - tl.load(start_ptr + request + 1)
    if paths_ptr is None:
        position += token
    else:
        depth = tl.load(paths_ptr + token.to(tl.int64) * paths_stride)
        position += tl.load(start_ptr + request) + depth
    first_split = tl.maximum(position - window + 1, 0) // SPLIT
    end_split = tl.minimum(position // SPLIT + 1, splits)

    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    rows = token.to(tl.int64) * heads + head
    dims = tl.arange(0, BLOCK_D)[None, :]
    total = empty_state(BLOCK_H, BLOCK_D)
    for first in range(first_split, end_split, _MERGE_BATCH):
        states = ()  # type: tuple
        for i in tl.static_range(_MERGE_BATCH):
            present = (head < heads) & (first + i < end_split)
            index = rows * splits + first + i
            m_next = tl.load(stats_ptr + 2 * index, present, other=EMPTY_MAX)
            l_next = tl.load(stats_ptr + 2 * index + 1, present, other=0.0)
            acc_ptrs = partial_ptr + index[:, None] * HEAD_DIM + dims
            acc_next = tl.load(acc_ptrs, present[:, None] & (dims < HEAD_DIM), other=0.0)
            states += ((m_next, l_next, acc_next),)
        # Keeps the loads in flight together. To save registers, ptxas would put each by its use.
        tl.debug_barrier()
        for i in tl.static_range(_MERGE_BATCH):
            total = merge(total, states[i])
    out_mask = (head < heads)[:, None] & (dims < HEAD_DIM)
    tl.store(out_ptr + rows[:, None] * HEAD_DIM + dims, normalise(total), out_mask)
