"""Finds the request that a token or tile of a packed batch belongs to, and each tree's paths."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import launch

_BLOCK = tl.constexpr(128)
BY_TOKEN = tl.constexpr((1, 1, 0))  # the tiling in which each token is a tile


@triton.jit
def first_tile(request: tl.tensor, start: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Number the tiles without a prefix sum. TILING is (rows per token, per tile, spare tiles)."""
    return start * TILING[0] // TILING[1] + request * TILING[2]


@triton.jit
def find_request(
    start_ptr: tl.tensor, requests: tl.tensor, tile: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Return the request that owns a tile, or `requests` if the tile lies past the last one."""
    # Counting takes one round trip to memory per block, where bisection takes one per bit.
    finished = 0
    for first in range(1, requests + 1, _BLOCK):
        following = first + tl.arange(0, _BLOCK)
        start = tl.load(start_ptr + following, following <= requests, other=0)
        reached = first_tile(following, start, TILING) <= tile
        finished += tl.sum(((following <= requests) & reached).to(tl.int32))
    return finished


@triton.jit
def _parent(parents_ptr: tl.tensor, node: tl.tensor) -> tl.tensor:
    """Load a node's parent. One that does not precede it counts as none, so that walks end."""
    parent = tl.load(parents_ptr + node)
    return tl.where(parent < node, parent, -1)


@triton.jit(do_not_specialize=["parents_ptr", "start_ptr", "requests", "longest"])
def _paths_kernel(
    parents_ptr: tl.tensor,
    start_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    requests: tl.int32,
    longest: tl.int32,
) -> None:
    token = tl.program_id(0)
    request = find_request(start_ptr, requests, token, BY_TOKEN)
    if request == requests:
        return
    start = tl.load(start_ptr + request)
    parents_ptr += start
    paths_ptr += token.to(tl.int64) * (longest + 1)
    leaf = token - start

    depth = 0
    node = _parent(parents_ptr, leaf)
    while (node >= 0) & (depth < longest - 1):
        depth += 1
        node = _parent(parents_ptr, node)
    tl.store(paths_ptr, depth)

    node = leaf
    for climbed in range(depth + 1):
        tl.store(paths_ptr + 1 + depth - climbed, node)
        node = _parent(parents_ptr, node)
    for first in range(depth + 1, longest, _BLOCK):
        levels = first + tl.arange(0, _BLOCK)
        tl.store(paths_ptr + 1 + levels, leaf, levels < longest)


def tree_paths(parents: Tensor, query_start: Tensor, longest: int) -> Tensor:
    """Return [T, 1 + longest]: each query's depth, then its path from the root down.

    A path is padded with the query itself, so that every element names a slot that is safe to load.
    """
    tokens, requests = parents.shape[0], query_start.shape[0] - 1
    paths = parents.new_empty((tokens, 1 + longest), dtype=torch.int32)
    tensors = (parents.contiguous(), query_start, paths)
    launch(_paths_kernel, (tokens,), *tensors, requests, longest, num_warps=1)
    return paths
