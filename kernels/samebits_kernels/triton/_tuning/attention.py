"""Lists the configurations to try for one head shape, and makes the inputs to try them on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch
from samebits_kernels.triton import _table
from samebits_kernels.triton._attention import attend, default_config, should_split_kv, sizes_of
from samebits_kernels.triton._configs import AttentionConfig
from samebits_kernels.triton._device import cdiv, device_of
from samebits_kernels.triton._tuning.probes import cancelling_keys, gaussian

# For each query length, the (requests, context) pairs whose geometric mean is its time.
BATCHES: Mapping[int, Sequence[tuple[int, int]]] = {
    1: ((1, 1024), (1, 8192), (8, 4096), (64, 4096)),
    5: ((1, 1024), (1, 8192), (8, 4096), (64, 4096)),
    64: ((1, 4096), (8, 4096), (32, 4096)),
    512: ((1, 512), (4, 512), (1, 4096)),
    4096: ((1, 4096),),
}
ORDERS = ((256, 64), (512, 64), (512, 128), (1024, 128))  # split, block_n
# block_m, warps, stages. Two programs of 64 rows share a processor, and hide each other's softmax.
TILES = ((16, 4, 3), (32, 4, 3), (64, 4, 2), (64, 4, 3), (128, 8, 2), (128, 8, 3), (128, 8, 4))
_MODES = ((False, False), (True, False), (False, True))  # always_split_kv, tma
PROBE_QUERIES = 130  # every place in the tallest tile
PROBE_CONTEXT = 2100  # three of the longest splits, the last starting among the queries
_TREE_NODES = 64
_PAGE_SIZE = 128  # holds whole blocks, so that TMA is tried


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    batch: PagedBatch


def _call(q: Tensor, k: Tensor, v: Tensor, requests: int, parents: list[int] | None) -> _Call:
    """Page equally long requests, whose keys k[requests * context, Hkv, D] lie end to end."""
    queries, context = len(q) // requests, len(k) // requests
    pages = cdiv(context, _PAGE_SIZE)

    def paged(x: Tensor) -> Tensor:
        cache = x.new_zeros((requests, pages * _PAGE_SIZE, *x.shape[1:]))
        cache[:, :context] = x.unflatten(0, (requests, context))
        return cache.view(-1, _PAGE_SIZE, *x.shape[1:])

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    batch = PagedBatch(
        block_table=integers(range(requests * pages)).view(requests, pages),
        query_start=integers(range(0, len(q) + 1, queries)),
        kv_len=integers([context] * requests),
        max_query_len=queries,
        max_kv_len=context,
        parents=None if parents is None else integers(parents * requests),
    )
    return _Call(q, paged(k), paged(v), batch)


class AttentionProblem:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: str,
        batches: Mapping[int, Sequence[tuple[int, int]]] = BATCHES,
    ) -> None:
        self.key = _table.attention_key(head_dim, heads // kv_heads, dtype)
        self.sizes: Sequence[int] = sorted(batches)
        self._group = heads // kv_heads

        def draw(tokens: int, heads: int, seed: int) -> Tensor:
            return gaussian((tokens, heads, head_dim), dtype, device, seed=seed)

        def realistic(queries: int, requests: int, context: int) -> _Call:
            k, v = (draw(requests * context, kv_heads, seed) for seed in (2, 3))
            tree = [(node - 1) // 4 for node in range(queries)] if queries == _TREE_NODES else None
            return _call(draw(requests * queries, heads, 1), k, v, requests, tree)

        self._timed = {size: [realistic(size, *pair) for pair in batches[size]] for size in batches}
        self._sample = realistic(PROBE_QUERIES, 1, PROBE_CONTEXT)

        q = draw(PROBE_QUERIES, heads, 1) / 4
        k, v = cancelling_keys(PROBE_CONTEXT, kv_heads, head_dim, dtype, device)
        self._chain = _call(q, k, v, 1, None)
        self._last = self._chain._replace(
            q=q[-1:],
            batch=replace(
                self._chain.batch, query_start=self._chain.batch.query_start.clamp(max=1)
            ),
        )
        # The same chain as a branch of a tree: a childless first node moves it one entry along.
        prefix = PROBE_CONTEXT - PROBE_QUERIES
        k, v = (torch.cat([x[:prefix], x[:1], x[prefix:]]) for x in (k, v))
        self._tree = _call(torch.cat([q[:1], q]), k, v, 1, [-1, -1, *range(1, PROBE_QUERIES)])

    def default(self, size: int) -> AttentionConfig:
        q, k, _, batch = self._timed[size][-1]
        return default_config(sizes_of(q, k, batch))

    def candidates(self) -> dict[AttentionConfig, list[int]]:
        """Return each configuration, with the sizes at which it is worth timing."""
        candidates = {}
        for order, tile, mode in product(ORDERS, TILES, _MODES):
            config = AttentionConfig(*order, *tile, *mode)
            if sizes := [size for size in self.sizes if self._is_promising(config, size)]:
                candidates[config] = sizes
        return candidates

    def _is_promising(self, config: AttentionConfig, queries: int) -> bool:
        rows = queries * self._group
        # A tile takes a turn for each of its tree's nodes, which a short tile or split-KV cuts.
        fewest = 0 if queries == _TREE_NODES else min(rows, 128) // 2
        may_split = queries <= _TREE_NODES or not config.always_split_kv
        may_tma = queries > _TREE_NODES and device_of(self._sample.q).capability >= 90
        return (
            may_split and (may_tma or not config.tma) and fewest <= config.block_m <= max(rows, 64)
        )

    def probe(self, config: AttentionConfig) -> list[Tensor]:
        """Compute the same order-sensitive rows in each way that has to agree."""
        results = []
        for split_kv in (False, True):
            chain = attend(*self._chain, config, split_kv)
            decoded = torch.cat([chain[:-1], attend(*self._last, config, split_kv)])
            results += [chain, decoded, attend(*self._tree, config, split_kv)[1:]]
        return results

    def sample(self, config: AttentionConfig) -> Tensor:
        return attend(*self._sample, config, False)

    def workloads(self, config: AttentionConfig, size: int) -> list[Callable[[], object]]:
        return [
            partial(attend, q, k, v, batch, config, should_split_kv(sizes_of(q, k, batch), config))
            for q, k, v, batch in self._timed[size]
        ]
