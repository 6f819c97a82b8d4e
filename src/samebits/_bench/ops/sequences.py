"""The base class of the ops over tokens, and how a schedule feeds requests' tokens to calls."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits._bench.ops.base import DRAFTS, Op, Workload, batches
from samebits._bench.ops.outputs import rows_of
from samebits._bench.ops.reference import ReferencedOp
from samebits._bench.ops.series import BAND, Phase, Series, Tier, Trial, bands, changed, tuned_sizes
from samebits._core.drafts import ancestors, draft_tree
from samebits._core.groups import grouped
from samebits._core.suites.case import Sweep, default_lengths, ladder
from samebits._core.suites.schedule import Schedule

MAX_REQUESTS = 64  # the most distinct requests in a call; a larger batch repeats a few
WIDE_REQUESTS = 257
_PREFILL_REQUESTS = 17  # the most whole prompts in a call of the basic sweep
_SPARE_TOKENS = 640  # drawn past the context, for drafts that overrun it
_STRANGER = 1000  # added to a replaced neighbour's index
_MIXED_PREFILL = 64  # tokens that are timed beside decode steps
_DISTINCT = 3  # requests in a call whose requests repeat
_CALL_WORK, _REQUEST_WORK = 2**26, 2**24  # the harness's overhead, in operations


class Token(NamedTuple):
    """The key of an output row. In a tree, the tokens past `prefix` are its nodes in order."""

    request: int
    number: int
    prefix: int = 0
    tree: int = 0  # nodes, or 0 in a plain sequence
    of_state: bool = False  # it stands for the state after this token, and not for its output

    def __mod__(self, distinct: int) -> "Token":
        return Token(self.request % distinct, *self[1:])


@dataclass(frozen=True)
class Span:
    """A span is one request's share of one call. Its tokens count from 0 after the prefix."""

    request: int
    prefix: int
    past: Sequence[int]  # fed by earlier calls, after the prefix
    new: Sequence[int]
    compared: bool = True
    neighbour: str | None = None  # what replaces its values, as in `Schedule.neighbours`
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
        """Return the token that each new output row belongs to, or None if it is not compared."""
        if not self.compared or self.wrong:
            return [None] * len(self.new)
        place = (self.prefix, self.tree) if self.tree else ()
        return [
            Token(self.request + self.repeat, self.prefix + token, *place) for token in self.new
        ]


def batched_steps(schedule: Schedule) -> Iterator[list[tuple[Span, ...]]]:
    """Yield, for each batch of requests, the spans of each of its calls in turn."""
    for numbers, replaced, keys in batches(schedule):
        requests = []
        for place, number in enumerate(numbers):
            compared = keys[place] is not None
            index = number % (schedule.distinct or schedule.filled)
            repeat = number - index
            prefix, tokens, neighbour = schedule.prefix, schedule.tokens, None
            if schedule.ragged:
                prefix = prefix * (7 - 3 * index % 7) // 7
            if place in replaced:
                index, neighbour = index + _STRANGER, schedule.neighbours
                prefix, tokens = _neighbour_lengths(schedule, prefix)
            tree = tokens if schedule.tree or neighbour == "masked" else 0
            requests.append(
                [
                    Span(index, prefix, past, new, compared, neighbour, tree, wrong, repeat)
                    for past, new, wrong in _steps(schedule, tokens)
                ]
            )
        yield list(zip(*requests, strict=False))


def _neighbour_lengths(schedule: Schedule, prefix: int) -> tuple[int, int]:
    return (
        prefix if schedule.neighbour_prefix is None else schedule.neighbour_prefix,
        schedule.tokens if schedule.neighbour_tokens is None else schedule.neighbour_tokens,
    )


def _steps(schedule: Schedule, tokens: int) -> Iterator[tuple[Sequence[int], Sequence[int], int]]:
    """Yield each call's past tokens, its new ones, and how many of those will be rejected."""
    if not tokens:  # a request with no query is still in every call
        yield from [((), (), 0)] * schedule.tokens
    elif schedule.tree and schedule.step:
        # Depth first, so that a node's ancestors are the last tokens written at their positions.
        parents = draft_tree(tokens)
        for path in sorted([*ancestors(parents, node), node] for node in range(tokens)):
            yield path[:-1], path[-1:], 0
    else:
        if schedule.rejected:
            yield (), range(schedule.accepted + schedule.rejected), schedule.rejected
        step = schedule.step or tokens
        for start in range(schedule.accepted if schedule.rejected else 0, tokens, step):
            yield range(start), range(start, min(start + step, tokens)), 0


def ending_at(length: int, tokens: int, **fields: object) -> Schedule:
    """Return a schedule that feeds the last `tokens` of `length`, after a prefix of the rest."""
    return Schedule(prefix=max(0, length - tokens), tokens=tokens).but(**fields)


def repeating(length: int, tokens: int, batch: int) -> Schedule:
    """Return calls of `batch` requests that are all compared, though only a few are distinct."""
    return ending_at(length, tokens, count=max(batch, _DISTINCT), batch=batch, distinct=_DISTINCT)


def whole_span(tokens: Sequence[Token]) -> Span:
    """Return a span of all the tokens that these attend to. They share a request and a tree."""
    request, _, prefix, tree, _ = tokens[0]
    count = tree or max(token.number for token in tokens) + 1
    return Span(request, prefix, (), range(count), tree=tree)


class SequenceOp(Op):
    """An op whose calls hold the next tokens of several requests.

    A flaw in tiling shows only where there are several tiles, so even the wide trials that are
    about the batch run at a context of hundreds of tokens.
    """

    batch_letter, most_distinct = "B", MAX_REQUESTS

    @abstractmethod
    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Return a call's FLOPs and bytes."""

    def compared(self, batch: int) -> int:
        """Return how many requests to compare when `batch` share a call."""
        return max(batch, 2)

    @property
    def context(self) -> int:
        return self.shape["context"]

    @property
    def drawn_tokens(self) -> int:
        return self.context + _SPARE_TOKENS

    def lengths(self, sweep: Sweep) -> list[int]:
        """Return the context lengths to sweep, up to the shape's own."""
        wanted = sweep.lengths or default_lengths(self.context)
        return sorted({self.context, *(length for length in wanted if 1 < length < self.context)})

    def long_lengths(self, sweep: Sweep) -> list[tuple[list[int], Tier]]:
        """Return the lengths past the shape's context: those listed, and the wide sweep's."""
        wanted = {Tier.LARGE: sweep.lengths or (), Tier.EDGES: ladder(1024, self.longest(sweep))}
        return [([n for n in wanted[tier] if n > self.context], tier) for tier in wanted]

    def longest(self, sweep: Sweep, limit: int = 2**30) -> int:
        """Return the longest context that the sweep may use, up to `limit`."""
        return min(limit, max(self.context, sweep.is_wide * (sweep.wide_context or 0)))

    def length_up_to(self, sweep: Sweep, limit: int) -> int:
        """Return the longest swept length that does not pass `limit`."""
        swept = (length for length in self.lengths(sweep) if length <= limit)
        return max(swept, default=min(limit, self.context))

    def short(self, sweep: Sweep) -> int:
        return self.length_up_to(sweep, 33)

    def signature(self) -> list[Schedule]:
        return [ending_at(self.context, 1), ending_at(self.context, 5), ending_at(8, 8)]

    def phases(self, sweep: Sweep) -> list[Phase]:
        short, long, longest = self.short(sweep), self.context, self.longest(sweep)
        return [
            Phase((short, long), lambda n: ending_at(n, 1, count=2, batch=2)),
            Phase((long,), lambda n: ending_at(n, DRAFTS + 1, count=2, batch=2)),
            Phase((short, long), lambda n: ending_at(n, n)),
            Phase((longest,), lambda n: repeating(n, 1, 3), Tier.EDGES),
            Phase((longest,), lambda n: repeating(n, DRAFTS + 1, 3), Tier.EDGES),
            Phase((WIDE_REQUESTS,), partial(repeating, self.longest(sweep, 300), 1), Tier.EDGES),
        ]

    def _listed_batches(self, sweep: Sweep, sizes: Sequence[int]) -> list[Phase]:
        def phase(batches: Iterable[int], length: int, tokens: int, label: str) -> Phase:
            def at(batch: int) -> Schedule:
                return ending_at(length, tokens, count=self.compared(batch), batch=batch)

            return Phase([min(batch, MAX_REQUESTS) for batch in batches], at, label=label)

        short, middle = self.short(sweep), self.length_up_to(sweep, 130)
        long, few = self.context, [size for size in sweep.sizes if size <= _PREFILL_REQUESTS]
        many = [size for size in sizes if size > MAX_REQUESTS]
        return [
            phase(sizes, middle, 1, f"decode at context {middle}"),
            phase(sizes, short, DRAFTS + 1, f"a chain at context {short}"),
            phase(few, short, short, f"prefill of {short} tokens"),
            # Split-KV kernels choose their splits by the batch, and only in a long context.
            phase(sweep.sizes if long > middle else (), long, 1, f"decode at context {long}"),
            Phase(many, partial(repeating, min(self.context, 129), 1), Tier.LARGE),
        ]

    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        def phase(sizes: Iterable[int], limit: int, tokens: int, tier: Tier = Tier.EDGES) -> Phase:
            length = self.longest(sweep, limit)
            return Phase(sizes, partial(repeating, length, min(tokens, length)), tier)

        longest, prompt = self.longest(sweep), self.longest(sweep, 130)
        prompts = [tokens // prompt for tokens in ladder(1024, sweep.largest_call)]
        return [
            *self._listed_batches(sweep, sweep.batch),
            phase(tuned_sizes(), 260, 1, Tier.ENGINE),
            phase(range(1, 513), 300, 1, Tier.SWITCHES),
            phase(range(1, 130), 2049, 1, Tier.SWITCHES),
            phase((65, 129, 256, WIDE_REQUESTS), 600, 1),
            phase((2, 8, 65), 2049, 1),
            phase((2, 3, 8, 17, 33), longest, 1),
            phase((2, 8), longest, DRAFTS + 1),
            phase([count + 1 for count in prompts], prompt, prompt),
            phase(bands(WIDE_REQUESTS + BAND), prompt, DRAFTS + 1, Tier.BANDS),
            # With 7 tokens each, the requests reach every band of 8 in the call's total of tokens.
            phase(range(2, 148), 80, BAND, Tier.REPEATS),
        ]

    def neighbour_phases(self, sweep: Sweep) -> list[Phase]:
        return self._listed_batches(sweep, sweep.sizes)

    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        # A chunk and then a decode step, since an autotuner's choice may affect only one of them.
        tokens = self.longest(sweep, 65)
        base = ending_at(self.longest(sweep, 600), tokens, step=tokens - 1, count=3)
        many = Schedule(batch=WIDE_REQUESTS, tokens=DRAFTS + 1)
        return base, [many, Schedule(tokens=self.longest(sweep, 1025))]

    def padded_phases(self, sweep: Sweep) -> list[Phase]:
        def sides(base: Schedule, amounts: Sequence[int], tier: Tier) -> list[Phase]:
            return [
                Phase(amounts, lambda n: base.but(pad_before=n), tier),
                Phase(amounts, lambda n: base.but(pad_after=n), tier),
            ]

        phases = []
        for phase in self.phases(sweep)[:3]:
            for length in phase.sizes:
                # The last amount crosses a power of two, wherever the length started.
                amounts = 1, 7, 64, min(length, 1024) + 3
                phases += sides(phase.schedule(length), amounts, Tier.LISTED)
        # As in a static cache, which is as long as the longest context.
        length = min(self.context, 300)
        decode = ending_at(length, DRAFTS + 1, step=1)
        for lengths, tier in self.long_lengths(sweep):
            phases += sides(decode, [total - length for total in lengths], tier)
        return phases

    def other_neighbours(self, sweep: Sweep) -> list[Series]:
        def context(length: int, tokens: int, step: int, other: int) -> Trial:
            base = ending_at(length, tokens, step=step, batch=2)
            return Trial(base, base.but(neighbour_prefix=other - 1))

        def prefill(before: int, length: int) -> Trial:
            base = ending_at(middle, 1, batch=2, neighbour_prefix=0, neighbour_tokens=before)
            return Trial(base, base.but(neighbour_tokens=length))

        def idle_first(phase: Phase, batch: int) -> Trial:
            base = phase.schedule(batch).but(shift=batch - 1)
            return Trial(base, base.but(neighbour_tokens=0))

        lengths, short, long = self.lengths(sweep), self.short(sweep), self.context
        middle, longer = self.length_up_to(sweep, 130), min(long, 600)
        beside_long, batched = partial(context, longer, DRAFTS + 1, 1), self.neighbour_phases(sweep)
        return [
            Series([n for n in lengths if n != middle], partial(context, middle, 1, 0)),
            Series([long - DRAFTS], partial(context, short, DRAFTS + 1, 0)),
            Series([short], partial(context, long, 1, 0)),
            Series(
                [length for length in lengths if length <= 1025],
                partial(prefill, 1),
                least=2,
                adjacent=lambda length: prefill(length - 1, length),
            ),
            *(
                Series([n - DRAFTS for n in sizes], beside_long, longer, tier)
                for sizes, tier in self.long_lengths(sweep)
            ),
            # Requests with no query: empty ones pad a CUDA graph, and one that waits may be first.
            *(changed(phase, 2, neighbour_tokens=0, neighbour_prefix=0) for phase in batched),
            *(Series(phase.sizes, partial(idle_first, phase), 2, phase.tier) for phase in batched),
        ]

    def describe(self, key: Token, column: int, schedule: Schedule) -> dict[str, Any]:
        output = "the state" if key.of_state else None
        return {"row": key.request, "token": key.number, "column": column, "output": output}

    def extents(self, schedule: Schedule) -> dict[str, int]:
        prefix, fed = _neighbour_lengths(schedule, schedule.prefix)
        odd = schedule.batch // 2
        context = max(schedule.prefix + schedule.tokens, prefix + fed)
        step = schedule.step or max(schedule.tokens, fed)
        tokens = (schedule.batch - odd) * min(step, schedule.tokens) + odd * min(step, fed)
        return {"B": schedule.batch, "context": context, "tokens": tokens}

    def call_work(self, schedule: Schedule, work: int) -> int:
        """Estimate the schedule's work, given the work of one call's tokens."""
        steps = -(-schedule.tokens // (schedule.step or schedule.tokens))
        calls = schedule.filled // schedule.batch * steps
        return calls * (_CALL_WORK + _REQUEST_WORK * schedule.batch + work)

    def timed_steps(self, sweep: Sweep, serving: bool) -> dict[str, Schedule]:
        """Return, by phase, the steps that are timed at each batch size."""
        return {"decode": ending_at(self.context, 1), "verify": ending_at(self.context, DRAFTS + 1)}

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        sizes = sorted({min(batch, MAX_REQUESTS) for batch in sweep.timed_batch})
        workloads = [
            self._workload(phase, batch, "B", schedule.but(batch=batch))
            for phase, schedule in self.timed_steps(sweep, serving).items()
            for batch in sizes
        ]
        for length in sorted({min(length, self.context) for length in sweep.timed_prefill}):
            workloads.append(self._workload("prefill", length, "L", ending_at(length, length)))
        chunk = min(_MIXED_PREFILL, self.context)
        mixed = ending_at(self.context, 1, batch=4, neighbour_prefix=0, neighbour_tokens=chunk)
        return [*workloads, self._workload("mixed", 4, "B", mixed)]

    def _workload(self, phase: str, size: int, letter: str, schedule: Schedule) -> Workload:
        spans = next(batched_steps(schedule))[0]
        tokens = sum(len(span.new) for span in spans)
        label = f"{phase} {letter}={size}"
        # A dense kernel pads a mixed batch to a rectangle, which would flatter any rival.
        return Workload(phase, size, label, schedule, *self.cost(spans), tokens, phase != "mixed")


class ReferencedSequenceOp(SequenceOp, ReferencedOp):
    @abstractmethod
    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        """Return the reference for tokens that share a request and a tree."""

    def reference(self, keys: Sequence[Token], precision: str) -> Tensor:
        groups = grouped(keys, lambda token: (token.request, token.prefix, token.tree))
        values = torch.cat([self.plain(tokens, precision) for tokens in groups.values()])
        row = {token: i for i, token in enumerate(t for group in groups.values() for t in group)}
        return rows_of(values.flatten(1), [row[token] for token in keys])
