"""Turns attention under any mask into a call that a paged kernel can serve."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch

MASK_BLOCK = 2**22  # entries of a mask that are held at once


class Plan(NamedTuple):
    batch: PagedBatch
    kept: Tensor | None  # the queries that see a key, as indices into B × L. None means all.
    window: int | None = None


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees. Layers that share a mask share its plan.

    `rows(start, stop)` gives those queries' booleans, broadcastable to [B, 1, stop - start, S].
    Without it, a query sees every key, or with `causal` those up to its own index.

    A paged kernel counts its blocks from a request's first key, even if a sliding window has left
    that key behind. So a `window` comes with the queries' `positions` [B or 1, L].
    """

    rows: Callable[[int, int], Tensor] | None = None
    causal: bool = False
    window: int | None = None
    positions: Tensor | None = None
    plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)

    @staticmethod
    def of(visible: Tensor, window: int | None = None, positions: Tensor | None = None) -> "Mask":
        def rows(start: int, stop: int) -> Tensor:
            return visible[..., start:stop, :] if visible.shape[-2] > 1 else visible

        return Mask(rows, False, window, positions)

    def dense(self, start: int, stop: int, keys: int, device: torch.device) -> Tensor:
        if self.rows is not None:
            return self.rows(start, stop)
        visible = torch.ones(1, 1, stop - start, keys, dtype=torch.bool, device=device)
        return visible.tril_(start) if self.causal else visible


def query_blocks(size: int, length: int, keys: int) -> Iterator[tuple[int, int]]:
    """Cut the queries into ranges whose mask is small, so that memory is linear in the context."""
    return pairwise([*range(0, length, max(1, MASK_BLOCK // (size * keys))), length])


def paged(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor, Plan]:
    """Return q[B, H, L, D] as packed queries, k and v [B, Hkv, S, D] as caches, and the plan.

    The caches are views with one key in each page, so that a table can list any keys in order.
    """
    (size, heads, length, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    request, head, token, channel = k.stride()
    if k.stride() != v.stride() or channel != 1 or token < dim or request % token:
        k, v = (x.clone(memory_format=torch.contiguous_format) for x in (k, v))
        request, head, token, _ = k.stride()
    spacing = request // token if size > 1 else 0  # pages from one row's first key to the next's
    shape = (size - 1) * spacing + keys, 1, kv_heads, dim
    k, v = (x.as_strided(shape, (token, token, head, 1)) for x in (k, v))
    if (sizes := (size, length, keys, spacing)) not in mask.plans:
        plain = mask.rows is None and (length <= keys if mask.causal else length == 1)
        mask.plans[sizes] = (_plain_plan if plain else _plan)(mask, *sizes, q.device)
    plan, packed = mask.plans[sizes], q.transpose(1, 2).reshape(-1, heads, dim)
    return packed if plan.kept is None else packed[plan.kept], k, v, plan


def paged_from_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, PagedBatch, Tensor]:
    """As `paged`, for one call with a boolean mask[B, 1, L, S], and with dense caches."""
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    packed, k, v, (batch, kept, _) = paged(q, k, v, Mask.of(mask))
    kept = torch.arange(len(packed), device=q.device) if kept is None else kept
    return packed, k, v, batch, kept


def _plain_plan(
    mask: Mask, size: int, length: int, keys: int, spacing: int, device: torch.device
) -> Plan:
    """Each row is one request. This does not wait for the device."""
    keys = length if mask.causal else keys
    rows = torch.arange(size + 1, dtype=torch.int32, device=device)
    batch = PagedBatch(
        block_table=rows[:-1, None] * spacing + torch.arange(keys, dtype=rows.dtype, device=device),
        query_start=rows * length,
        kv_len=rows.new_full((size,), keys),
        max_query_len=length,
        max_kv_len=keys,
    )
    return Plan(batch, None)


def _plan(
    mask: Mask, size: int, length: int, keys: int, spacing: int, device: torch.device
) -> Plan:
    """Queries form one request while each sees what the last saw, and one newer key.

    Under a window, the oldest key may drop out as well. This reads the device once.
    """
    blocks, window = list(query_blocks(size, length, keys)), mask.window or keys + 1

    def rows(start: int, stop: int) -> Tensor:
        return mask.dense(start, stop, keys, device).expand(size, 1, stop - start, keys)[:, 0]

    facts = torch.zeros(4, size, length, dtype=torch.long, device=device)
    counts, newest, skipped, continues = facts
    for start, stop in blocks:
        start = max(0, start - 1)  # to compare the first query with the one before it
        visible = rows(start, stop)
        counts[:, start:stop] = count = visible.sum(-1)
        newest[:, start:stop] = last = keys - 1 - visible.flip(-1).byte().argmax(-1)
        oldest = visible.byte().argmax(-1, keepdim=True)
        passed_on = visible.scatter(2, oldest, ((count > 0) & (count != window))[..., None])
        inherited = visible.scatter(2, last[..., None], False)
        continues[:, start + 1 : stop] = (inherited[:, 1:] == passed_on[:, :-1]).all(-1)
    if mask.window and mask.positions is not None:
        skipped.copy_((mask.positions + 1 - window).clamp_min(0) * (counts == window))
    counts, newest, skipped, continues = facts.flatten(1).cpu()
    if counts.max() > window:  # the mask does not apply the window, and the mask is what counts
        return _plan(Mask(mask.rows), size, length, keys, spacing, device)
    depths = counts + skipped
    continues[1:] &= (depths[1:] == depths[:-1] + 1) & (counts[:-1] > 0)
    kept = counts.nonzero()[:, 0]
    opens = continues[kept] == 0
    firsts, request = kept[opens], opens.cumsum(0) - 1
    queries = torch.bincount(request).tolist()
    kv_len = depths[firsts] + torch.tensor(queries, dtype=torch.long) - 1

    # A request lists the keys that its first query sees, and then each later query's newest.
    table = torch.empty(
        len(firsts), max(kv_len.tolist(), default=1), dtype=torch.int32, device=device
    )
    columns = torch.arange(table.shape[1], device=device)
    for start, stop in blocks:
        chosen = ((firsts % length >= start) & (firsts % length < stop)).nonzero()[:, 0]
        if len(chosen):
            first = firsts[chosen]
            at = torch.stack([chosen, first // length, first % length - start, skipped[first]])
            chosen, row, query, skip = at.to(device)
            order = (~rows(start, stop)[row, query]).byte().argsort(dim=-1, stable=True)
            slots = order.gather(1, (columns - skip[:, None]).clamp(0, keys - 1))
            table[chosen] = (slots + row[:, None] * spacing).int()
    at = torch.stack([kept, request, depths[kept] - 1, newest[kept] + kept // length * spacing])
    kept, request, column, page = at.to(device)
    table[request, column] = page.int()
    batch = PagedBatch(
        block_table=table,
        query_start=torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device),
        kv_len=kv_len.to(device, torch.int32),
        max_query_len=max(queries, default=1),
        max_kv_len=table.shape[1],
    )
    return Plan(batch, None if len(kept) == size * length else kept, mask.window)
