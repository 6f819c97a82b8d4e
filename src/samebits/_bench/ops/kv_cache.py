"""The base class of the ops that attend to a KV cache, and that cache, dense or paged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.stock_attention import eager
from samebits._bench.ops.reference import as_operand
from samebits._bench.ops.sequences import MAX_REQUESTS, ReferencedSequenceOp, Span, ending_at
from samebits._bench.ops.variations import arrange
from samebits._core import draws
from samebits._core.drafts import visibility
from samebits._core.errors import Unsupported
from samebits._core.pulse import beat
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits_kernels import PagedBatch
from samebits_kernels._dense import paged_from_mask

# The larger gain gets past a mask of -1e4. Realistic inputs avoid it, since fp16 scores overflow.
_GARBAGE_GAINS = {"realistic": 30.0, "sensitive": 8000.0, "sharp": 8000.0}
_REFERENCE_SCORES = 2**21  # the most scores that the reference holds at a time
_TOKEN_WORK = 2**19  # the harness's overhead, in operations


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    numbers: Sequence[int],
    span: Span,
    precision: str,
    window: int | None = None,
    softcap: int | None = None,
) -> Tensor:
    """Return attention of q[L, H, D] over k and v [S, Hkv, D]. q holds the span's tokens `numbers`.

    Queries go a few at a time, so that memory grows with the context and not with its square.
    """
    dtype = torch.float64 if precision == "fp64" else q.dtype
    if precision in ("tf32", "fp8"):
        q, k, v = (as_operand(x, precision) for x in (q, k, v))
    # Eager attention in 16 bits already rounds its scores and probabilities to them.
    work = torch.bfloat16 if precision == "reduced" and dtype == torch.float32 else dtype
    q, k, v = (x.to(work) for x in (q, k, v))
    k, v = (x.transpose(0, 1).contiguous()[None] for x in (k, v))
    step = max(16, _REFERENCE_SCORES // (q.shape[1] * span.kv_len))
    if span.tree:
        nodes = visibility(span.tree, span.kv_len, span.parents, window, q.device)
    results = []
    for start in range(0, len(q), step):
        beat()
        part = numbers[start : start + step]
        keys = max(part) + 1
        rows = torch.tensor(part, device=q.device)
        distance = rows[:, None] - torch.arange(keys, device=q.device)
        mask = (distance >= 0) & (distance < (window or keys))
        if span.tree:
            in_tree = rows >= span.prefix
            mask[in_tree] = nodes[rows[in_tree] - span.prefix, :keys]
        queries = q[start : start + step].transpose(0, 1)[None]
        out = eager(queries, k[:, :, :keys], v[:, :, :keys], mask, softcap)
        results.append(out[0].transpose(0, 1))
    return torch.cat(results).to(dtype)


class KVOp(ReferencedSequenceOp):
    """An op whose state is a KV cache."""

    @property
    def _heads(self) -> tuple[int, int, int]:
        return self.shape["heads"], self.shape["kv_heads"], self.shape["head_dim"]

    def timed_steps(self, sweep: Sweep, serving: bool) -> dict[str, Schedule]:
        nodes = max(sweep.trees)
        tree = ending_at(self.context, nodes, tree=True)
        return super().timed_steps(sweep, serving) | {f"tree of {nodes}": tree}

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        heads, kv_heads, dim = self._heads
        window = self.shape.sizes.get("window", 2**62)
        pairs = sum(min(p + 1, window) for span in spans for p in span.positions(span.new))
        rows = sum(
            heads * len(span.new) + kv_heads * min(span.kv_len, window + len(span.new))
            for span in spans
        )
        return 4 * pairs * heads * dim, 2 * rows * dim * self.dtype.itemsize

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        heads, kv_heads, dim = self._heads
        batch, context, tokens = self.extents(schedule).values()
        context += schedule.pad_before + schedule.pad_after
        cache = 2 * batch * context * kv_heads * dim * self.dtype.itemsize
        work = tokens * (4 * context * heads * dim + _TOKEN_WORK) + 100 * cache
        return self.call_work(schedule, work), 4 * cache + tokens * (8 * heads * dim + 3 * context)

    def memory(self, sweep: Sweep) -> int:
        heads, kv_heads, dim = self._heads
        context = self.drawn_tokens
        requests = min(MAX_REQUESTS, max(*sweep.batch, *sweep.sizes, *sweep.timed_batch))
        # A batch's cache and the guard's copy; inputs and outputs; the fp64 keys; dense masks.
        caches = 5 * requests * context * kv_heads * dim * self.dtype.itemsize
        rows = 14 * context * heads * dim * self.dtype.itemsize + 40 * context * kv_heads * dim
        return caches + rows + context**2 * (3 + self.dtype.itemsize)


@dataclass(frozen=True)
class Form:
    """A form converts packed queries [T, H, D] to a kernel's arguments, and its result back."""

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
        # Each request's slots as [requests, slots, Hkv, D], provided that pages are not shuffled.
        self._runs = [x[:used].unflatten(0, (requests, -1)).flatten(1, 2) for x in (self.k, self.v)]

    def _unseen(self, name: str, inputs: Inputs, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if self.schedule.unseen != "garbage":
            return like.new_full(shape, torch.nan if self.schedule.unseen else 0.0)
        garbage = (draws.normal(f"garbage {name}", 4099) * _GARBAGE_GAINS[inputs]).to(like)
        return garbage.repeat(prod(shape) // len(garbage) + 1)[: prod(shape)].view(shape)

    def slots(self, request: int, start: int, stop: int) -> Tensor:
        """Return the page and offset of each of these entries, as [2, stop - start]."""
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
        slots = slice(self.schedule.pad_before, self.schedule.pad_before + k.shape[0])
        self._runs[0][request, slots], self._runs[1][request, slots] = k, v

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
        bound = max(self.schedule.max_kv_len, *(span.kv_len for span in spans))
        table = pad(self.table, (0, max(0, -(-bound // self.page_size) - self.table.shape[1])))
        if shared := min(self.schedule.shared, *(span.prefix for span in spans)) // self.page_size:
            # Requests that repeat hold the same tokens, so they can read the first one's pages.
            requests = [span.request for span in spans]
            table[:, :shared] = table[[requests.index(request) for request in requests], :shared]
        return PagedBatch(
            block_table=table.to(self.device, torch.int32),
            query_start=indices([0, *accumulate(len(span.new) for span in spans)]),
            kv_len=indices([span.kv_len for span in spans]),
            max_query_len=max(len(span.new) for span in spans),
            max_kv_len=bound,
            parents=parents,
        )

    def _dense(self, spans: Sequence[Span], window: int | None) -> Form:
        before, size = self.schedule.pad_before, len(spans)
        length = max(len(span.new) for span in spans)
        keys = before + max(span.kv_len for span in spans) + self.schedule.pad_after
        if self.schedule.spare:  # a static cache: the kernel is handed all of it
            keys = self.page_size
        mask = torch.zeros(size, 1, length, keys, dtype=torch.bool, device=self.device)
        for visible, span in zip(mask[:, 0], spans, strict=True):
            if not (queries := len(span.new)):
                continue  # a request with no query sees nothing
            seen = visibility(queries, span.kv_len, span.parents, window, self.device)
            if span.neighbour == "masked":  # as by left padding, and by evicted entries
                seen[:, : span.prefix // 3] = seen[:, : span.prefix : 3] = False
            visible[:queries, before : before + span.kv_len] = seen
            visible[queries:, before] = True  # a padding query sees one key, and so gives no NaN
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
