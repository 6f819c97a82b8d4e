"""Finding one's place in a packed batch: which request, and which path through its tree."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import launch

_BLOCK = tl.constexpr(128)


@triton.jit
def request_of_token(start_ptr: tl.tensor, requests: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Returns `requests` for a token past the last request's."""
    # Counting takes one round trip to memory per block, where bisection takes one per bit.
    finished = 0
    for first in range(0, requests, _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        end = tl.load(start_ptr + request + 1, request < requests, other=0)
        finished += tl.sum(((request < requests) & (end <= token)).to(tl.int32))
    return finished


@triton.jit
def first_tile(
    request: tl.tensor, start: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Numbers the tiles without a prefix sum, by leaving one spare tile to each request."""
    return start * GROUP // BLOCK_M + request


@triton.jit
def request_of_tile(
    start_ptr: tl.tensor,
    requests: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    begun = 0
    for first in range(0, requests, _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        start = tl.load(start_ptr + request, request < requests, other=0)
        reached = first_tile(request, start, GROUP, BLOCK_M) <= tile
        begun += tl.sum(((request < requests) & reached).to(tl.int32))
    return tl.maximum(begun - 1, 0)


@triton.jit
def _parent(parents_ptr: tl.tensor, node: tl.tensor) -> tl.tensor:
    """A parent that does not precede its child counts as none, so that every walk ends."""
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
    request = request_of_token(start_ptr, requests, token)
    if request == requests:
        return
    start = tl.load(start_ptr + request)
    parents_ptr += start
    paths_ptr += token.to(tl.int64) * (longest + 1)
    own_node = token - start

    depth = 0
    node = _parent(parents_ptr, own_node)
    while (node >= 0) & (depth < longest - 1):
        depth += 1
        node = _parent(parents_ptr, node)
    tl.store(paths_ptr, depth)

    node = own_node
    for climbed in range(depth + 1):
        tl.store(paths_ptr + 1 + depth - climbed, node)
        node = _parent(parents_ptr, node)
    for first in range(depth + 1, longest, _BLOCK):
        levels = first + tl.arange(0, _BLOCK)
        tl.store(paths_ptr + 1 + levels, own_node, levels < longest)


def tree_paths(parents: Tensor, query_start: Tensor, longest: int) -> Tensor:
    """Returns [T, 1 + longest]: each query's depth, then its path from the root down.

    A path is padded with the query itself, so that every element names a slot that is safe to load.
    """
    tokens, requests = parents.shape[0], query_start.shape[0] - 1
    paths = parents.new_empty((tokens, 1 + longest), dtype=torch.int32)
    tensors = (parents.contiguous(), query_start, paths)
    launch(_paths_kernel, (tokens,), *tensors, requests, longest, num_warps=1)
    return paths
