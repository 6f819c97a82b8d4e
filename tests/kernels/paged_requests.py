"""Builds attention calls out of one pool of tokens, so that many schedules share their values."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from samebits_kernels import PagedBatch
from samebits_kernels.triton._tuning.probes import cancelling_keys
from triton_testing import DEVICE, gaussian


@dataclass(frozen=True)
class Pool:
    q: torch.Tensor  # [tokens, H, D]
    k: torch.Tensor  # [tokens, Hkv, D]
    v: torch.Tensor


@dataclass(frozen=True)
class Request:
    tokens: list[int]  # indices into the pool, in cache order
    queries: int  # how many of the last tokens are queries
    parents: list[int] | None = None

    def tree(self):
        return self.parents or list(range(-1, self.queries - 1))

    def visible_entries(self, window=None):
        """For each query, the cache entries that it sees, in order."""
        prefix = list(range(len(self.tokens) - self.queries))
        paths = []
        for node, parent in enumerate(self.tree()):
            paths.append([*(paths[parent] if parent >= 0 else prefix), len(prefix) + node])
        return [path[-int(window) :] if window else path for path in paths]

    def seen_entries(self, window):
        """The cache entries that any query sees."""
        if self.queries and not window:
            return list(range(len(self.tokens)))
        return sorted(set().union(*self.visible_entries(window)))

    def as_decodes(self):
        return [Request([self.tokens[i] for i in seen], 1) for seen in self.visible_entries()]


def span(end, queries, parents=None):
    """A request over the pool's first `end` tokens."""
    return Request(list(range(end)), queries, parents)


def make_pool(tokens, heads, kv_heads, head_dim, dtype, *, cancelling):
    q = gaussian(tokens, heads, head_dim, dtype=dtype)
    if cancelling:
        return Pool(q / 4, *cancelling_keys(tokens, kv_heads, head_dim, dtype, DEVICE))
    return Pool(q, *(gaussian(tokens, kv_heads, head_dim, dtype=dtype, seed=s) for s in (1, 2)))


def pack(pool, requests, *, page_size=16, window=None, filler=float("nan"), seed=0):
    """Returns q, both caches and the batch, with shuffled pages.

    Every slot that no query sees holds `filler`, and every unused table entry is far out of range.
    """
    page_counts = [-(-len(request.tokens) // page_size) for request in requests]
    free = torch.randperm(sum(page_counts) + 2, generator=torch.Generator().manual_seed(seed))
    k, v = (pool.k.new_full((len(free), page_size, *pool.k.shape[1:]), filler) for _ in "kv")
    table = torch.full((len(requests), max(page_counts) + 1), 2**31 - 1, dtype=torch.int32)
    query_tokens = []
    for row, (request, count) in enumerate(zip(requests, page_counts, strict=True)):
        pages, free = free[:count], free[count:]
        table[row, :count] = pages
        seen = torch.tensor(request.seen_entries(window), dtype=torch.long)
        tokens = torch.tensor(request.tokens, dtype=torch.long)[seen]
        slots = (pages[seen // page_size], seen % page_size)
        k[slots], v[slots] = pool.k[tokens], pool.v[tokens]
        query_tokens += request.tokens[len(request.tokens) - request.queries :]

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    has_trees = any(request.parents for request in requests)
    batch = PagedBatch(
        block_table=table.to(DEVICE),
        query_start=integers([0, *accumulate(request.queries for request in requests)]),
        kv_len=integers([len(request.tokens) for request in requests]),
        max_query_len=max(request.queries for request in requests),
        max_kv_len=max(len(request.tokens) for request in requests),
        parents=integers([p for r in requests for p in r.tree()]) if has_trees else None,
    )
    return pool.q[query_tokens], k, v, batch


def reference(pool, requests, dtype, *, scale=None, window=None, softcap=None):
    """Plain torch attention, computed in `dtype`."""
    group = pool.q.shape[1] // pool.k.shape[1]
    scale = pool.q.shape[2] ** -0.5 if scale is None else scale
    outputs = []
    for request in requests:
        mask = torch.zeros(request.queries, len(request.tokens), dtype=torch.bool)
        for row, seen in enumerate(request.visible_entries(window)):
            mask[row, seen] = True
        q = pool.q[request.tokens[len(request.tokens) - request.queries :]].to(dtype)
        k, v = (x[request.tokens].to(dtype).repeat_interleave(group, 1) for x in (pool.k, pool.v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = scores.masked_fill(~mask.to(DEVICE), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)
