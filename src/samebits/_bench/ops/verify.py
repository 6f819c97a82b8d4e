"""verify: requests and their drafts through the built-in decoder, to logits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops import decoder, op_class
from samebits._bench.ops.attention_inputs import KEY_PERIOD, SMALL, value_pattern, with_pattern
from samebits._bench.ops.base import DRAFTS, Call, Target
from samebits._bench.ops.kv_cache import KVCache, KVOp, plain_attention
from samebits._bench.ops.matmul import plain_matmul
from samebits._bench.ops.outputs import select
from samebits._bench.ops.rmsnorm import EPS, draw_tied_rows, plain_rmsnorm
from samebits._bench.ops.sequences import MAX_REQUESTS, Span, Token, batched_steps, whole_span
from samebits._bench.ops.series import Tier
from samebits._bench.ops.variations import as_neighbour
from samebits._core import draws
from samebits._core.bits import as_integers, count_nonfinite
from samebits._core.drafts import draft_mismatch
from samebits._core.errors import NotEmulated
from samebits._core.records.model import Flip
from samebits._core.records.record import Speculation
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.suites.shapes import resolve_shape

_TIED_ROWS = 509  # distinct embeddings in sensitive inputs
_HUGE = 2.0**13  # fits fp16, and leaves a sum about as many bits as bf16 has
_REQUESTS, _STEPS = 4, 3 * (DRAFTS + 1)  # the size of the test of speculative decoding


class Verify(KVOp):
    """The decoder as an op. Both sides of a trial get the same tokens, so every position counts.

    Order-sensitive inputs keep the weights. Their embeddings are rounding ties for the first
    RMSNorm, their keys and values come from `attention_inputs`, and each matmul gets huge
    activations that cancel through the weights' twin columns.
    """

    name = "verify"
    unit = "tokens/s"
    tiers = (Tier.LISTED, Tier.LARGE)  # its parts take the rest of the wide sweep one by one
    as_logits = staticmethod(torch.Tensor.double)

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        """Yield the set's parts, each as its own op. Nothing else checks the sampler's kernels."""
        sizes = self.shape.sizes
        shapes = {
            "matmul": {"k": sizes["intermediate"], "n": sizes["hidden"]},
            "rmsnorm": {"width": sizes["hidden"]},
            "attention": {key: sizes[key] for key in ("heads", "kv_heads", "head_dim", "context")},
        }
        # To a part that takes rows, drafts and chunks are only a larger batch.
        rows = dict.fromkeys(("cache", "chunk"), self.lengths(sweep))
        rows |= {"chain": [drafts + 1 for drafts in sweep.drafts], "tree": list(sweep.trees)}
        for name, part in kernel.parts.items():
            sampler, given = OPS[name].decoder == "sampler", f"+{name}=" in f"+{kernel.name}"
            # A built-in set's parts have cases of their own, which a narrow sweep leaves them to.
            if not ((given and sampler) or (sweep.is_wide and (given or part.name == kernel.name))):
                continue
            shape = resolve_shape(name, shapes.get(name, {"width": sizes["vocab"]}))
            op = op_class(name)(shape, "fp32" if sampler else self.dtype_name, self.device)
            # A sampler is given fp32, but need be no more exact than the logits were.
            tiers = tuple(Tier)[0 if sampler else 1 :]
            yield Target(op, part, sweep, op.id, tiers, batches=rows, exactness=self.dtype)
            for further in op.further_targets(part, sweep):
                yield replace(further, exactness=self.dtype)

    def findings(self, caller: Caller, sweep: Sweep) -> dict[str, Any]:
        try:
            return {"speculation": _speculate(caller, self, self.short(sweep))}
        except NotEmulated:
            raise
        except NotImplementedError:
            return {}

    @cached_property
    def dims(self) -> decoder.Dims:
        sizes: dict[str, Any] = {key: size for key, size in self.shape.items if key != "context"}
        return decoder.Dims(self.name, **sizes)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return decoder.decoder_weights(self.dims, self.dtype, self.device)

    @cached_property
    def _rotations(self) -> Tensor:
        return decoder.rotations(self.drawn_tokens, self.dims.head_dim).to(self.device)

    @cached_property
    def _filler(self) -> Tensor:
        """Keys and values for the prefixes of requests that are not compared."""
        shape = (self.drawn_tokens, self.dims.kv_heads, self.dims.head_dim)
        return self.place(draws.normal("filler", *shape))

    @cached_property
    def _tied_embedding(self) -> Tensor:
        return self.place(draw_tied_rows("embedding", _TIED_ROWS, self.dims.hidden, self.dtype))

    @cached_property
    def _value_pattern(self) -> Tensor:
        pattern = value_pattern(self.drawn_tokens, self._filler[0].numel(), self.dtype)
        return self.place(pattern.view(self._filler.shape))

    @cached_property
    def _cancelling(self) -> dict[int, tuple[Tensor, Tensor]]:
        """The twin columns for each K, and huge values of opposite signs to put there."""
        by_k = {}
        for k, _ in self.dims.matrices.values():
            left, right = decoder.twin_columns(k)
            huge = _HUGE * draws.spread("twin sizes", 1, len(left))
            by_k[k] = (
                torch.cat([left, right]).to(self.device),
                self.place(torch.cat([huge, -huge])),
            )
        return by_k

    @cached_property
    def _plain_states(self) -> dict[tuple[Token, str], Tensor]:
        return {}

    def token_ids(self, span: Span) -> list[int]:
        stream = draws.integers(f"tokens {span.request}", self.dims.vocab, self.drawn_tokens)
        ids = stream[[(span.prefix + token) % len(stream) for token in span.new]]
        ids[len(ids) - span.wrong :] += 1
        return (ids % self.dims.vocab).tolist()

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        for steps in batched_steps(schedule):
            # Rejected drafts go in the spare slots, so both sides of `rollback` get the same cache.
            length = max(
                span.kv_len - min(span.wrong, schedule.spare) for spans in steps for span in spans
            )
            caches = self.open_caches(caller, inputs, schedule, steps[0], length)
            for spans in steps:
                ids = [token for span in spans for token in self.token_ids(span)]
                keys = [key for span in spans for key in span.outputs()]
                yield Call(self.step(caller, inputs, caches, spans, ids), partial(select, keys))

    def open_caches(
        self, caller: Caller, inputs: Inputs, schedule: Schedule, spans: Sequence[Span], length: int
    ) -> list[KVCache]:
        """Return a cache for each layer, holding every request's prefix."""
        attention = caller.kernel.parts["attention"]
        caches = [
            KVCache(attention, inputs, schedule, len(spans), length, self._filler)
            for _ in range(self.dims.layers)
        ]
        for place, span in enumerate(spans):
            if not span.prefix:
                continue
            if span.compared:
                entries = self._prefilled(caller, inputs, span)
            else:
                filler = self._filler[torch.arange(span.prefix) % self.drawn_tokens]
                filler = as_neighbour(filler, span.neighbour)
                entries = [(filler, filler.roll(span.request, -1))] * len(caches)
            for cache, (k, v) in zip(caches, entries, strict=True):
                cache.fill(place, k, v)
        return caches

    def _prefilled(self, caller: Caller, inputs: Inputs, span: Span) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys and values for the span's prefix, from one pass by itself."""

        def prefill() -> list[tuple[Tensor, Tensor]]:
            prompt = Span(span.request, 0, (), range(span.prefix))
            caches = self.open_caches(caller, inputs, Schedule(), [prompt], span.prefix)
            self.step(caller, inputs, caches, [prompt], self.token_ids(prompt), head=False)()
            pages, offsets = caches[0].slots(0, 0, span.prefix)
            return [(cache.k[pages, offsets], cache.v[pages, offsets]) for cache in caches]

        key = (inputs, span.request, span.prefix, torch.get_num_threads())
        return caller.remember(key, prefill)

    def step(
        self,
        caller: Caller,
        inputs: Inputs,
        caches: Sequence[KVCache],
        spans: Sequence[Span],
        ids: Sequence[int],
        *,
        head: bool = True,
    ) -> Callable[[], Tensor]:
        """Return a function that writes the new tokens to the caches and returns their logits.

        It reads nothing back from the device. Rolling back needs no work: a later step with a
        shorter `past` writes over what was rejected, and until then no query may see it.
        """
        table = self.weights["embedding"] if inputs == "realistic" else self._tied_embedding
        tokens = torch.tensor(ids, device=self.device) % len(table)
        places = [position for span in spans for position in span.positions(span.new)]
        positions = torch.tensor(places, device=self.device) % self.drawn_tokens
        written = ((span.kv_len - len(span.new), span.kv_len) for span in spans)
        slots = torch.cat([caches[0].slots(b, *ends) for b, ends in enumerate(written)], 1)
        forms = [cache.form(spans) for cache in caches]
        # A rejected draft's key is large, so that it shows if anything reads it later.
        gains = [g for s in spans for g in [0.5] * (len(s.new) - s.wrong) + [5.0] * s.wrong]
        key_gains = self.place(torch.tensor(gains))[:, None, None]
        attend = caller.site("attention")
        caller.protect(*self.weights.values())

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if inputs == "sensitive":
                k = self._filler[positions % KEY_PERIOD] * key_gains
                v = with_pattern(v, self._value_pattern[positions])
            caches[layer].write(slots, k, v)
            form = forms[layer]
            out = form.unpack(attend(*form.arguments(q), **form.options))
            # A huge value that is not yet cancelled would drown the channels that show the order.
            return out.clamp(-SMALL, SMALL) / SMALL if inputs == "sensitive" else out

        def matmul(x: Tensor, name: str) -> Tensor:
            if inputs == "sensitive":
                columns, huge = self._cancelling[x.shape[1]]
                x = x.index_copy(1, columns, huge.expand(len(x), -1))
            return caller.site("matmul", name)(x, self.weights[name].T)

        kernels = decoder.Kernels(
            matmul,
            lambda x, name: caller.site("rmsnorm", name)(x, self.weights[name], EPS),
            attention,
        )

        def run() -> Tensor:
            x = decoder.hidden_states(self.dims, kernels, table[tokens], self._rotations[positions])
            return decoder.logits(kernels, x) if head else x

        return run

    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        span = whole_span(tokens)
        kernels = decoder.Kernels(
            lambda x, name: plain_matmul(x, self.weights[name], precision),
            lambda x, name: plain_rmsnorm(x, self.weights[name], precision),
            lambda _, q, k, v: plain_attention(q, k, v, range(len(q)), span, precision),
        )
        key = (tokens[0]._replace(number=0), precision)
        if len(self._plain_states.get(key, ())) < span.kv_len:
            if not span.tree:  # one pass then serves every length that a sweep asks for
                longest = max(span.kv_len, self.context)
                span = whole_span([Token(span.request, longest - 1)])
            everything = Span(span.request, 0, (), range(span.kv_len))
            x = self.weights["embedding"][self.token_ids(everything)]
            positions = [*range(span.prefix), *span.positions(span.new)]
            x = x.double() if precision == "fp64" else x
            rotation = self._rotations[[position % self.drawn_tokens for position in positions]]
            self._plain_states[key] = decoder.hidden_states(self.dims, kernels, x, rotation)
        return decoder.logits(kernels, self._plain_states[key][[token.number for token in tokens]])

    def sample(self, inputs: Inputs) -> list[Tensor]:
        if inputs == "sensitive":
            return [self._tied_embedding[:16], self._value_pattern[:64]]
        return [weight[:16] for weight in self.weights.values()]

    def compared(self, batch: int) -> int:
        return 2  # each costs a prefill, so the other requests only fill the batch

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        flops, moved = super().cost(spans)
        tokens, dims = sum(len(span.new) for span in spans), self.dims
        weights = (dims.parameters + tokens * dims.vocab) * self.dtype.itemsize
        return 2 * tokens * dims.parameters + dims.layers * flops, weights + dims.layers * moved

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        work, held = super().demands(schedule)
        # Each compared request's prefix takes a pass of its own.
        tokens = schedule.filled * schedule.tokens + schedule.count * schedule.prefix
        prefill = super().demands(Schedule(tokens=schedule.prefix + 1))
        dims, size = self.dims, self.dtype.itemsize
        return (
            dims.layers * (work + prefill[0]) + 2 * tokens * dims.parameters,
            dims.layers * held
            + prefill[1]
            + tokens * (48 * dims.intermediate + 4 * dims.vocab * size),
        )

    def memory(self, sweep: Sweep) -> int:
        dims, size = self.dims, self.dtype.itemsize
        requests = min(MAX_REQUESTS, max(sweep.timed_batch))
        tokens = max(self.drawn_tokens, requests * max(sweep.trees))
        weights = (2 * dims.parameters + 2 * dims.vocab * dims.hidden) * size
        activations = tokens * (48 * dims.intermediate + 32 * dims.hidden + 8 * dims.vocab * size)
        return weights + activations + dims.layers * super().memory(sweep)


@dataclass
class _Decoding:
    """One request's tokens and logits so far. Logits row i chooses token i + 1."""

    tokens: list[int]
    logits: list[Tensor] = field(default_factory=list)
    log_probabilities: list[Tensor] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0

    def keep(self, fed: range, logits: Tensor, log_probabilities: Tensor) -> None:
        """Accept drafts up to the first that is not the argmax. The rest are rolled back."""
        best = logits.argmax(1).tolist()
        kept = 1
        while kept < len(fed) and self.tokens[fed[kept]] == best[kept - 1]:
            kept += 1
        self.drafted += len(fed) - 1
        self.accepted += kept - 1
        self.logits += logits[:kept]
        self.log_probabilities += log_probabilities[:kept]
        if len(self.tokens) == len(self.logits):
            self.tokens.append(best[kept - 1])


def _speculate(caller: Caller, op: Verify, prompt: int) -> Speculation | None:
    """Decode greedily, then verify those tokens as drafts. Return None on a NaN.

    After a rejection, verification goes on from the plain token, so that both sides keep the same
    text and every position counts.
    """
    starts = [Span(request, prompt, (), (0,)) for request in range(_REQUESTS)]
    plain = [_Decoding(op.token_ids(span)) for span in starts]
    with torch.no_grad(), caller.kernel.configured():
        _decode(caller, op, starts, plain, 0)
        verified = [_Decoding(request.tokens) for request in plain]
        _decode(caller, op, starts, verified, DRAFTS)
    a, b = (
        torch.stack([x for request in side for x in request.logits]) for side in (plain, verified)
    )
    q, p = (
        torch.stack([x for request in side for x in request.log_probabilities])
        for side in (plain, verified)
    )
    chosen = a.argmax(1)
    ratios, lost = draft_mismatch(p, q, chosen[:, None])
    lost = lost.mean(0)
    if any(map(count_nonfinite, (a, b, ratios, lost))):
        return None
    top = a.double().topk(2).values
    margins = (top[:, 0] - top[:, 1]).tolist()
    return Speculation(
        rows=len(a),
        identical_rows=int((as_integers(a) == as_integers(b)).all(1).sum()),
        max_logit_drift=float((a.double() - b.double()).abs().max()),
        flips=tuple(
            Flip(request=row // _STEPS, position=prompt + row % _STEPS, margin=margins[row])
            for row in (chosen != b.argmax(1)).nonzero()[:, 0].tolist()
        ),
        ties=margins.count(0.0),
        drafted=sum(request.drafted for request in verified),
        accepted=sum(request.accepted for request in verified),
        max_ratio_error=float(ratios.max()),
        acceptance_lost=float(lost.max()),
    )


def _decode(
    caller: Caller, op: Verify, starts: list[Span], requests: list[_Decoding], drafts: int
) -> None:
    prompt = starts[0].prefix
    caches = op.open_caches(caller, "realistic", Schedule(), starts, prompt + _STEPS)
    while any(len(request.logits) < _STEPS for request in requests):
        # A request that has finished is fed its last token again, and the result is dropped.
        firsts = [min(len(request.logits), _STEPS - 1) for request in requests]
        feeds = [range(first, min(first + drafts + 1, _STEPS)) for first in firsts]
        spans = [Span(b, prompt, range(fed[0]), fed) for b, fed in enumerate(feeds)]
        ids = [
            request.tokens[at] for request, fed in zip(requests, feeds, strict=True) for at in fed
        ]
        logits = op.step(caller, "realistic", caches, spans, ids)()
        # Samplers widen the logits, then take either of these. The worse of the two is reported.
        wide = logits.float()
        ways = (
            caller.site("softmax")(wide).double().log(),
            caller.site("log_softmax")(wide).double(),
        )
        sizes = [len(fed) for fed in feeds]
        results = logits.split(sizes), torch.stack(ways, 1).split(sizes)
        for request, fed, *result in zip(requests, feeds, *results, strict=True):
            if len(request.logits) < _STEPS:
                request.keep(fed, *result)
