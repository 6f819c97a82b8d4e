"""Speculative decoding: draft trees, the keys that a node sees, and the chance of a rejection."""

import heapq
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

_RANK_ODDS = (0.5, 0.25, 0.15, 0.09, 0.05)  # how often a draft head's n-th guess is right


@cache
def draft_tree(nodes: int) -> tuple[int, ...]:
    """Return each node's parent in a Medusa-style tree of the likeliest paths, level by level."""
    paths: list[tuple[int, ...]] = []
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while len(paths) < nodes:
        odds, path = heapq.heappop(frontier)
        paths.append(path)
        for rank, share in enumerate(_RANK_ODDS):
            heapq.heappush(frontier, (odds * share, (*path, rank)))
    paths.sort(key=lambda path: (len(path), path))
    return tuple(paths.index(path[:-1]) if path else -1 for path in paths)


def ancestors(parents: Sequence[int], node: int) -> list[int]:
    """Return the nodes from the root down to this node's parent."""
    path = []
    while (node := parents[node]) >= 0:
        path.append(node)
    return path[::-1]


def visibility(
    queries: int, keys: int, parents: Sequence[int] | None, window: int | None, device: torch.device
) -> Tensor:
    """Return mask[queries, keys] for one request whose queries are its last keys."""
    before = keys - queries
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(before)
    if parents is None:
        return mask if window is None else mask.triu_(before - window + 1)
    on_path = torch.eye(queries, dtype=torch.bool)
    for node in range(queries):
        on_path[node, ancestors(parents, node)] = True
    mask[:, before:] = on_path
    if window is not None:
        mask &= mask.sum(-1, keepdim=True) - mask.cumsum(-1) < window
    return mask


def draft_mismatch(p: Tensor, q: Tensor, drafted: Tensor) -> tuple[Tensor, Tensor]:
    """Return |p/q - 1| at each drafted token, and the chance of a rejection.

    `p` and `q` are the target's and the draft's logprobs [..., V], and `drafted` broadcasts to
    [...]. The chance is the total variation distance between the two.
    """
    ratio_error = (p - q).take_along_dim(drafted[..., None], -1)[..., 0].expm1().abs()
    return ratio_error, (p.exp() - q.exp()).abs().sum(-1) / 2
