"""What attention and verify share: requests, their tokens, and the steps that feed them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from samebits._bench.adapters.stock_attention import eager
from samebits._bench.ops.base import DRAFTS, NEIGHBOUR_GAINS, Op, Phase, Workload, batches, rows_of
from samebits._bench.ops.precision import as_operand
from samebits._core.pulse import beat
from samebits._core.suites.case import Sweep, default_lengths, ladder
from samebits._core.suites.schedule import Schedule
from samebits._core.trees import ancestors, draft_tree, visibility

MAX_REQUESTS = 64  # outside the wide sweep
WIDE_REQUESTS = 257
_SPARE_TOKENS = 640  # drawn past the context, for drafts that overrun it
_STRANGER = 1000  # added to a replaced neighbour's index
_REFERENCE_SCORES = 2**21  # held at a time
_MIXED_PREFILL = 64
_DISTINCT = 3
_REQUEST_WORK = 2**22  # what building a request costs, however short


class Token(NamedTuple):
    """Number `number` of a request. Past `prefix`, a tree's tokens are its nodes in order."""

    request: int
    number: int
    prefix: int = 0
    tree: int = 0  # nodes, or 0 in a plain sequence

    def __mod__(self, distinct: int) -> "Token":
        return self._replace(request=self.request % distinct)

    def __str__(self) -> str:
        what = f"tree node {self.number - self.prefix}" if self.tree else f"token {self.number}"
        return f"{what} of request {self.request}"


@dataclass(frozen=True)
class Span:
    """One request's share of one call. Tokens past the prefix are counted from 0."""

    request: int
    compared: bool
    gain: float
    prefix: int
    past: Sequence[int]  # already in the cache, after the prefix
    new: Sequence[int]
    tree: int = 0
    wrong: int = 0  # how many of the last new tokens are drafts that will be rejected
    repeat: int = 0  # added to `request` in the outputs' keys, where requests repeat

    @property
    def kv_len(self) -> int:
        return self.prefix + len(self.past) + len(self.new)

    @property
    def parents(self) -> tuple[int, ...] | None:
        return draft_tree(self.tree) if self.tree and len(self.new) > 1 else None

    def positions(self, tokens: Sequence[int]) -> list[int]:
        if self.tree:
            tokens = [len(ancestors(draft_tree(self.tree), node)) for node in tokens]
        return [self.prefix + token for token in tokens]

    def outputs(self) -> list[Token | None]:
        """The token that each new output row belongs to, or None where it is not compared."""
        if not self.compared or self.wrong:
            return [None] * len(self.new)
        place = (self.prefix, self.tree) if self.tree else ()
        return [
            Token(self.request + self.repeat, self.prefix + token, *place) for token in self.new
        ]


def batched_steps(schedule: Schedule) -> Iterator[list[tuple[Span, ...]]]:
    """For each batch of requests, the spans of each of its calls in turn."""
    for slots in batches(schedule):
        requests = []
        for number, replaced, compared in slots:
            index = number % (schedule.distinct or schedule.filled)
            repeat = number - index
            prefix, tokens, gain = schedule.prefix, schedule.tokens, 1.0
            if schedule.ragged:
                prefix = prefix * (7 - 3 * index % 7) // 7
            if replaced:
                index, gain = index + _STRANGER, NEIGHBOUR_GAINS[schedule.neighbours]
                prefix = prefix if schedule.neighbour_prefix is None else schedule.neighbour_prefix
                tokens = schedule.neighbour_tokens or tokens
            tree = tokens if schedule.tree else 0
            requests.append(
                [
                    Span(index, compared, gain, prefix, past, new, tree, wrong, repeat)
                    for past, new, wrong in _steps(schedule, tokens)
                ]
            )
        yield list(zip(*requests, strict=False))


def _steps(schedule: Schedule, tokens: int) -> Iterator[tuple[Sequence[int], Sequence[int], int]]:
    if schedule.tree and schedule.step:
        # Depth first, so that a node's ancestors are the last tokens written at their positions.
        parents = draft_tree(tokens)
        for path in sorted([*ancestors(parents, node), node] for node in range(tokens)):
            yield path[:-1], path[-1:], 0
        return
    if schedule.rejected:
        yield (), range(schedule.accepted + schedule.rejected), schedule.rejected
    step = schedule.step or tokens
    for start in range(schedule.accepted if schedule.rejected else 0, tokens, step):
        yield range(start), range(start, min(start + step, tokens)), 0


def ending_at(length: int, tokens: int, **fields: object) -> Schedule:
    """The last `tokens` of `length`, after a prefix of the rest."""
    return Schedule(prefix=max(0, length - tokens), tokens=tokens).but(**fields)


def whole_span(tokens: Sequence[Token]) -> Span:
    """All that the tokens, which share a request and a tree, can see."""
    request, _, prefix, tree = tokens[0]
    count = tree or max(token.number for token in tokens) + 1
    return Span(request, True, 1.0, prefix, (), range(count), tree)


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
    """q[L, H, D], which are tokens `numbers` of the span, over all its k and v [S, Hkv, D].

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


class SequenceOp(Op):
    @abstractmethod
    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        """The reference for tokens that share a request and a tree."""

    @abstractmethod
    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        """FLOPs and bytes."""

    @property
    def drawn_tokens(self) -> int:
        return self.shape["context"] + _SPARE_TOKENS

    def reference(self, keys: Sequence[Token], precision: str) -> Tensor:
        groups: dict[tuple[int, int, int], list[Token]] = {}
        for token in keys:
            groups.setdefault((token.request, token.prefix, token.tree), []).append(token)
        values = torch.cat([self.plain(tokens, precision) for tokens in groups.values()])
        row = {token: i for i, token in enumerate(t for group in groups.values() for t in group)}
        return rows_of(values.flatten(1), [row[token] for token in keys])

    def lengths(self, sweep: Sweep) -> list[int]:
        """The context lengths to sweep, up to the shape's own."""
        context = self.shape["context"]
        wanted = sweep.lengths or default_lengths(context)
        return sorted({context, *(length for length in wanted if 1 < length < context)})

    def long_lengths(self, sweep: Sweep) -> list[int]:
        """Those past the shape's context: any that the sweep lists, and the wide sweep's."""
        longest = self.longest(sweep)
        wanted = (*(sweep.lengths or ()), *ladder(1024, longest))
        return sorted({length for length in wanted if length > self.shape["context"]})

    def longest(self, sweep: Sweep) -> int:
        return max(self.shape["context"], sweep.is_wide * (sweep.wide_context or 0))

    def repeating(self, length: int, tokens: int, batch: int, **fields: object) -> Schedule:
        """Calls of `batch` requests, all compared, though only a few are distinct."""
        sizes = {"count": max(batch, _DISTINCT), "batch": batch, "distinct": _DISTINCT}
        return ending_at(length, tokens, **sizes | fields)

    def length_up_to(self, sweep: Sweep, limit: int) -> int:
        return max((length for length in self.lengths(sweep) if length <= limit), default=limit)

    def short(self, sweep: Sweep) -> int:
        return min(self.length_up_to(sweep, 33), self.shape["context"])

    def phases(self, sweep: Sweep) -> list[Phase]:
        short, long = self.short(sweep), self.shape["context"]
        pair = {"count": 2, "batch": 2}
        return [
            Phase("decode at context {}", (short, long), lambda n: ending_at(n, 1, **pair)),
            Phase("a chain at context {}", (long,), lambda n: ending_at(n, DRAFTS + 1, **pair)),
            Phase("prefill of {} tokens", (short, long), lambda n: ending_at(n, n)),
        ]

    def wide_phases(self, sweep: Sweep) -> list[Phase]:
        long, some = self.longest(sweep), min(self.shape["context"], 300)
        many = partial(self.repeating, some, 1)
        return [
            Phase("decode at context {}", (long,), lambda n: self.repeating(n, 1, 3)),
            Phase("a chain at context {}", (long,), lambda n: self.repeating(n, DRAFTS + 1, 3)),
            Phase(f"decode at context {some}, B = {{}}", (WIDE_REQUESTS,), many),
        ]

    def extents(self, schedule: Schedule) -> dict[str, int]:
        own = schedule.step or schedule.tokens
        other = schedule.neighbour_tokens or own
        odd = schedule.batch // 2
        context = schedule.prefix + schedule.tokens
        if schedule.neighbour_prefix is not None:
            fed = schedule.neighbour_tokens or schedule.tokens
            context = max(context, schedule.neighbour_prefix + fed)
        tokens = (schedule.batch - odd) * own + odd * other
        return {"B": schedule.batch, "context": context, "tokens": tokens}

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        heads, kv_heads, dim = (self.shape[key] for key in ("heads", "kv_heads", "head_dim"))
        batch, context, tokens = self.extents(schedule).values()
        context += schedule.pad_before + schedule.pad_after
        calls = schedule.filled // batch * -(-schedule.tokens // (schedule.step or schedule.tokens))
        cache = 2 * batch * context * kv_heads * dim * self.dtype.itemsize
        work = 4 * tokens * context * heads * dim + 30 * cache + _REQUEST_WORK * batch
        return calls * work, 4 * cache + tokens * (8 * heads * dim + 3 * context)

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        context, nodes = self.shape["context"], max(sweep.trees)
        steps = {"decode": ending_at(context, 1)}
        if serving and self.name == "attention":
            steps["paged decode"] = ending_at(context, 1, shuffle_pages=True)
        steps["verify"] = ending_at(context, DRAFTS + 1)
        steps[f"tree of {nodes}"] = ending_at(context, nodes, tree=True)
        sizes = sorted({min(batch, MAX_REQUESTS) for batch in sweep.timed_batch})
        workloads = [
            self._workload(phase, batch, "B", schedule.but(batch=batch))
            for phase, schedule in steps.items()
            for batch in sizes
        ]
        for length in sorted({min(length, context) for length in sweep.timed_prefill}):
            workloads.append(self._workload("prefill", length, "L", ending_at(length, length)))
        chunk = min(_MIXED_PREFILL, context)
        mixed = ending_at(context, 1, batch=4, neighbour_prefix=0, neighbour_tokens=chunk)
        return [*workloads, self._workload("mixed", 4, "B", mixed)]

    def _workload(self, phase: str, size: int, letter: str, schedule: Schedule) -> Workload:
        spans = next(batched_steps(schedule))[0]
        tokens = sum(len(span.new) for span in spans)
        label = f"{phase} {letter}={size}"
        # A dense kernel pads a mixed batch to a rectangle, which would flatter any rival.
        return Workload(phase, size, label, schedule, *self.cost(spans), tokens, phase != "mixed")

    def attention_cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        heads, kv_heads, dim = (self.shape[key] for key in ("heads", "kv_heads", "head_dim"))
        window = self.shape.sizes.get("window", 2**62)
        pairs = sum(min(p + 1, window) for span in spans for p in span.positions(span.new))
        rows = sum(
            heads * len(span.new) + kv_heads * min(span.kv_len, window + len(span.new))
            for span in spans
        )
        return 4 * pairs * heads * dim, 2 * rows * dim * self.dtype.itemsize

    def attention_memory(self, sweep: Sweep) -> int:
        heads, kv_heads, dim = (self.shape[key] for key in ("heads", "kv_heads", "head_dim"))
        context = self.drawn_tokens
        requests = min(MAX_REQUESTS, max(*sweep.batch, *sweep.sizes, *sweep.timed_batch))
        # A batch's cache and the guard's copy; inputs and outputs; the fp64 keys; dense masks.
        caches = 5 * requests * context * kv_heads * dim * self.dtype.itemsize
        rows = 14 * context * heads * dim * self.dtype.itemsize + 40 * context * kv_heads * dim
        return caches + rows + context**2 * (3 + self.dtype.itemsize)
