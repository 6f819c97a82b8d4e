"""A batch's keys and values, held and handed over in the form that the kernel takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.layouts import arrange
from samebits._bench.ops.sequences import Span
from samebits._core import draws
from samebits._core.errors import Unsupported
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.trees import visibility
from samebits_kernels import PagedBatch
from samebits_kernels._dense import paged_from_mask

# The larger one gets past a mask of -1e4. It is kept from accuracy, since fp16 scores overflow.
_GARBAGE_GAINS = {"realistic": 30.0, "sensitive": 8000.0, "sharp": 8000.0}


@dataclass(frozen=True)
class Form:
    """How to call the kernel for one step. Queries and results are packed as [T, H, D]."""

    arguments: Callable[[Tensor], tuple[Any, ...]]
    options: dict[str, Any]
    unpack: Callable[[Tensor], Tensor]


class KVCache:
    """`k` and `v` are [pages, page_size, Hkv, D]. A dense cache has one page for each request."""

    def __init__(
        self,
        kernel: Kernel,
        inputs: Inputs,
        schedule: Schedule,
        requests: int,
        length: int,
        like: Tensor,  # [..., Hkv, D]
    ) -> None:
        self.serving, self.schedule, self.device = kernel.serving, schedule, like.device
        # The serving form has no padding, so a padded call is built dense and then converted.
        self.paged = kernel.serving and not (schedule.pad_before or schedule.pad_after)
        kv_heads, self.dim = like.shape[-2:]
        length += schedule.spare
        if self.paged:
            self.page_size = schedule.page_size or kernel.page_size
            used = requests * -(-length // self.page_size)
            pages = torch.arange(used + 1)
            if schedule.shuffle_pages:
                pages = draws.permutation("pages", used + 1)
            shape = (used + 1, self.page_size, kv_heads, self.dim)
            self.k, self.v = (self._unseen(name, inputs, shape, like) for name in "kv")
        else:
            self.page_size = schedule.pad_before + length + schedule.pad_after
            pages, used = torch.arange(requests), requests
            shape = (requests, kv_heads, self.page_size, self.dim)
            self.k, self.v = (self._unseen(x, inputs, shape, like).transpose(1, 2) for x in "kv")
        self.table = pages[:used].view(requests, -1)

    def _unseen(self, name: str, inputs: Inputs, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if self.schedule.unseen != "garbage":
            return like.new_full(shape, torch.nan if self.schedule.unseen else 0.0)
        garbage = (draws.normal(f"garbage {name}", 4099) * _GARBAGE_GAINS[inputs]).to(like)
        return garbage.repeat(prod(shape) // len(garbage) + 1)[: prod(shape)].view(shape)

    def slots(self, request: int, start: int, stop: int) -> Tensor:
        """[2, stop - start]: the page and offset of each of these entries."""
        entries = torch.arange(start, stop) + self.schedule.pad_before
        pages = self.table[request, entries // self.page_size]
        return torch.stack([pages, entries % self.page_size]).to(self.device)

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.k[slots[0], slots[1]] = k
        self.v[slots[0], slots[1]] = v

    def fill(self, request: int, k: Tensor, v: Tensor) -> None:
        """Write a request's first entries. Where they lie in one run, that is a plain copy."""
        if self.paged and self.schedule.shuffle_pages:
            self.write(self.slots(request, 0, len(k)), k, v)
            return
        pages, start = self.table.shape[1], self.schedule.pad_before
        for cache, entries in ((self.k, k), (self.v, v)):
            own = cache[request * pages : (request + 1) * pages].flatten(0, 1)
            own[start : start + len(entries)] = entries

    def form(
        self, spans: Sequence[Span], window: int | None = None, softcap: int | None = None
    ) -> Form:
        if not self.serving:
            if softcap is not None:
                raise Unsupported("the dense form has no softcap")
            return self._dense(spans, window)
        cap = None if softcap is None else float(softcap)
        options = {"scale": self.dim**-0.5, "window": window, "softcap": cap}
        if self.paged:
            batch = self._batch(spans)
            return Form(lambda q: (*self._arranged(q, self.k, self.v), batch), options, lambda x: x)
        dense = self._dense(spans, None)

        def unpack(out: Tensor) -> Tensor:
            return dense.unpack(out.unflatten(0, (len(spans), -1)).transpose(1, 2))

        return Form(lambda q: paged_from_mask(*dense.arguments(q))[:4], options, unpack)

    def _arranged(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        layout = self.schedule.layout
        return arrange(q, "q", layout), arrange(k, "k", layout), arrange(v, "v", layout)

    def _batch(self, spans: Sequence[Span]) -> PagedBatch:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        parents = None
        if any(span.parents for span in spans):
            parents = indices([p for s in spans for p in s.parents or range(-1, len(s.new) - 1)])
        return PagedBatch(
            block_table=self.table.to(self.device, torch.int32),
            query_start=indices([0, *accumulate(len(span.new) for span in spans)]),
            kv_len=indices([span.kv_len for span in spans]),
            max_query_len=max(len(span.new) for span in spans),
            max_kv_len=max(span.kv_len for span in spans),
            parents=parents,
        )

    def _dense(self, spans: Sequence[Span], window: int | None) -> Form:
        before, size = self.schedule.pad_before, len(spans)
        length = max(len(span.new) for span in spans)
        keys = before + max(span.kv_len for span in spans) + self.schedule.pad_after
        if self.schedule.spare:  # a static cache: the kernel is handed all of it
            keys = self.page_size
        mask = torch.zeros(size, 1, length, keys, dtype=torch.bool, device=self.device)
        for own, span in zip(mask[:, 0], spans, strict=True):
            queries = len(span.new)
            seen = visibility(queries, span.kv_len, span.parents, window, self.device)
            own[:queries, before : before + span.kv_len] = seen
            own[queries:, before] = True  # a padding query sees one key, so that it gives no NaN
        real = [b * length + i for b, span in enumerate(spans) for i in range(len(span.new))]
        rows = None if len(real) == size * length else torch.tensor(real, device=self.device)

        def arguments(q: Tensor) -> tuple[Tensor, ...]:
            if rows is not None:
                q = q.new_zeros(size * length, *q.shape[1:]).index_copy_(0, rows, q)
            operands = (q.unflatten(0, (size, length)), self.k[:, :keys], self.v[:, :keys])
            return *self._arranged(*(x.transpose(1, 2).contiguous() for x in operands)), mask

        def unpack(out: Tensor) -> Tensor:
            packed = out.transpose(1, 2).flatten(0, 1)
            return packed if rows is None else packed[rows]

        return Form(arguments, {}, unpack)
