"""verify: requests and their drafts through the built-in decoder, to logits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property, partial

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.ops import decoder
from samebits._bench.ops.base import Call, select
from samebits._bench.ops.inputs.sensitive_kv import KEY_PERIOD, SMALL, value_pattern, with_pattern
from samebits._bench.ops.kv_cache import KVCache
from samebits._bench.ops.matmul import plain_matmul
from samebits._bench.ops.rmsnorm import EPS, draw_tied_rows, plain_rmsnorm
from samebits._bench.ops.sequences import (
    MAX_REQUESTS,
    SequenceOp,
    Span,
    Token,
    batched_steps,
    plain_attention,
    whole_span,
)
from samebits._core import draws
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule

_TIED_ROWS = 509  # distinct embeddings in sensitive inputs
_HUGE = 2.0**13  # fits fp16, and leaves a sum about as many bits as bf16 has


class Verify(SequenceOp):
    """Both sides of a check are fed the same tokens, so that every position counts.

    Sensitive inputs keep the weights. They use embeddings that are rounding ties for the first
    RMSNorm, the keys and values of `sensitive_kv`, and, in each matmul, huge activations that
    cancel through the weights' twin columns.
    """

    name = "verify"
    unit = "tokens/s"

    @cached_property
    def dims(self) -> decoder.Dims:
        return decoder.Dims(*(self.shape[field.name] for field in fields(decoder.Dims)))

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
        """By a weight's K: the twin columns, and huge values of opposite signs to put there."""
        found = {}
        for _, k in self.dims.matrices.values():
            left, right = decoder.twin_columns(k)
            huge = _HUGE * draws.spread("twin sizes", 1, len(left))
            found[k] = (
                torch.cat([left, right]).to(self.device),
                self.place(torch.cat([huge, -huge])),
            )
        return found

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
        """One cache for each layer, holding every request's prefix."""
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
                filler = self._filler[torch.arange(span.prefix) % self.drawn_tokens] * span.gain
                entries = [(filler, filler.roll(span.request, -1))] * len(caches)
            for cache, (k, v) in zip(caches, entries, strict=True):
                cache.fill(place, k, v)
        return caches

    def _prefilled(self, caller: Caller, inputs: Inputs, span: Span) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for the span's prefix, from one pass by itself."""

        def prefill() -> list[tuple[Tensor, Tensor]]:
            prompt = Span(span.request, True, 1.0, 0, (), range(span.prefix))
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
        """A function that writes the new tokens to the caches and returns their logits.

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
            # A huge value that is not yet cancelled would drown the channels that tell.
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
                longest = max(span.kv_len, self.shape["context"])
                span = whole_span([Token(span.request, longest - 1)])
            everything = Span(span.request, True, 1.0, 0, (), range(span.kv_len))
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
        return 2  # each needs a prefill of its own; the rest of a batch only keeps them company

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        flops, moved = self.attention_cost(spans)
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
        return weights + activations + dims.layers * self.attention_memory(sweep)
