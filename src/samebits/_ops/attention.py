"""attention: prefill, decode, and verifying a chain or a tree, dense or paged."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from samebits._base import draws
from samebits._kernels.caller import Caller
from samebits._ops.base import FP16_SAFE, Call, Outputs, select
from samebits._ops.inputs.sensitive_kv import (
    KEY_PERIOD,
    cancel_in_scores,
    value_pattern,
    with_pattern,
)
from samebits._ops.kv_cache import Form, KVCache
from samebits._ops.sequences import (
    SequenceOp,
    Span,
    Token,
    batched_steps,
    plain_attention,
    whole_span,
)
from samebits._suites.case import Sweep
from samebits._suites.schedule import Inputs, Schedule


class Attention(SequenceOp):
    name = "attention"
    unit = "TFLOP/s"
    operands = ("q", "k", "v")

    @cached_property
    def _pools(self) -> dict[Inputs, tuple[Tensor, ...]]:
        """q, k and v by token. Requests read them with their channels rotated."""
        count, dim = self.drawn_tokens, self.shape["head_dim"]
        q = 1.5 * draws.normal("q", count, self.shape["heads"], dim)
        k, v = (draws.normal(name, count, self.shape["kv_heads"], dim) for name in "kv")
        sharp_q, sharp_k = q / 2, k[:KEY_PERIOD].clone()
        cancel_in_scores(sharp_q, sharp_k)
        pattern = value_pattern(count, v[0].numel(), self.dtype).view(v.shape)
        return {
            "realistic": tuple(map(self.place, (q, k, v))),
            "sensitive": tuple(map(self.place, (sharp_q, sharp_k, pattern))),
        }

    def _queries(self, inputs: Inputs, request: int, numbers: Sequence[int]) -> Tensor:
        pool = self._pools[inputs][0]
        return pool[[(number + 7 * request) % len(pool) for number in numbers]].roll(request, -1)

    def _keys_and_values(self, inputs: Inputs, span: Span) -> tuple[Tensor, Tensor]:
        def after_prefix(tail: Sequence[int]) -> Tensor:
            indices = torch.cat([torch.arange(span.prefix), torch.tensor(tail)])
            return (indices % self.drawn_tokens).to(self.device)

        tokens = [*span.past, *span.new]
        numbers = after_prefix([span.prefix + token for token in tokens])
        _, k, v = self._pools["realistic"]
        if inputs == "realistic":
            k, v = k.index_select(0, numbers), v.index_select(0, numbers)
        else:
            _, keys, pattern = self._pools["sensitive"]
            positions = after_prefix(span.positions(tokens))
            k = keys.index_select(0, positions % KEY_PERIOD)
            v = with_pattern(v.index_select(0, numbers), pattern.index_select(0, positions))
        if span.request:
            k, v = k.roll(span.request, -1), v.flatten(1).roll(span.request, 1).view(v.shape)
        if span.gain != 1:
            k, v = ((x * span.gain).clamp_(-FP16_SAFE, FP16_SAFE) for x in (k, v))
        return k, v

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        sizes, like = self.shape.sizes, self._pools[inputs][1]
        for steps in batched_steps(schedule):
            for spans in steps:
                length = max(span.kv_len for span in spans)
                cache = KVCache(caller.kernel, inputs, schedule, len(spans), length, like)
                queries = []
                for place, span in enumerate(spans):
                    slots = cache.slots(place, 0, span.kv_len)
                    cache.write(slots, *self._keys_and_values(inputs, span))
                    numbers = [span.prefix + token for token in span.new]
                    queries.append(self._queries(inputs, span.request, numbers) * span.gain)
                form = cache.form(spans, sizes.get("window"), sizes.get("softcap"))
                run = partial(caller.site(), *form.arguments(torch.cat(queries)), **form.options)
                yield Call(run, partial(_collect, spans, form))

    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        span, numbers = whole_span(tokens), [token.number for token in tokens]
        q = self._queries("realistic", span.request, numbers)
        k, v = self._keys_and_values("realistic", span)
        if precision == "fp64":
            q, k, v = q.double(), k.double(), v.double()
        sizes = self.shape.sizes
        return plain_attention(q, k, v, numbers, span, sizes.get("window"), sizes.get("softcap"))

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [pool[:64] for pool in self._pools[inputs]]

    def compared(self, batch: int) -> int:
        return max(batch, 2)

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        return self.attention_cost(spans)

    def memory(self, sweep: Sweep) -> int:
        return self.attention_memory(sweep)


def _collect(spans: Sequence[Span], form: Form, out: Tensor) -> Outputs:
    return select([key for span in spans for key in span.outputs()], form.unpack(out))
