"""attention: prefill, decode, and verifying a chain or a tree, dense or paged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.attention_inputs import (
    KEY_PERIOD,
    cancel_in_scores,
    sharp_queries_and_keys,
    sharp_values,
    value_pattern,
    with_pattern,
)
from samebits._bench.ops.base import DRAFTS, Call, Target
from samebits._bench.ops.kv_cache import Form, KVCache, KVOp, plain_attention
from samebits._bench.ops.outputs import Outputs, rows_of, select
from samebits._bench.ops.sequences import Span, Token, batched_steps, whole_span
from samebits._bench.ops.series import Tier
from samebits._bench.ops.variations import as_neighbour, layouts_of
from samebits._core import draws
from samebits._core.recent import Recent
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule

_SIBLING_CHANNELS = 16  # in sharp inputs, every 16th value channel tells a tree's siblings apart


class Attention(KVOp):
    name = "attention"
    unit = "TFLOP/s"
    # The last two have one small head, so that even a slow kernel can prefill a long context.
    added_shapes = (
        ("heads=4,kv_heads=1,head_dim=128,context=300", 300),
        ("heads=1,kv_heads=1,head_dim=32,context=600", 8193),
        ("heads=1,kv_heads=1,head_dim=32,context=600,window=1024", 2049),
    )

    @property
    def sharp(self) -> bool:
        return True

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        """Also yield these heads with a sliding window, a soft cap, and both, in a wide sweep."""
        yield from super().further_targets(kernel, sweep)
        context = self.longest(sweep, 600)
        window = 2 ** ((context // 3).bit_length())  # models' windows are powers of two
        options = [{"window": window}]
        if kernel.serving:  # the dense form has no soft cap. A low one shows if it is ignored.
            options += [{"softcap": 5}, {"window": context // 8, "softcap": 30}]
        few_sizes = Sweep(
            batch=tuple(size for size in (1, 2, 3, 8, 17) if size <= max(sweep.batch)),
            sizes=tuple(size for size in (1, 2, 9) if size <= max(sweep.sizes)),
            lengths=(33, context // 5, window + 1),  # within both windows, and past each
            drafts=(DRAFTS,),
            trees=(8,),
            threads=sweep.threads[:1],
            reruns=2,
            realistic="fewer",
        )
        skips = "process", "layout", "padding"
        for option in options if sweep.is_wide else ():
            if not option.keys() & self.shape.sizes.keys():
                op = self.at_shape(self.shape.sizes | option | {"context": context})
                yield Target(op, kernel, few_sizes, op.id, (Tier.LISTED,), added=True, skips=skips)

    def layouts(self) -> list[str]:
        return [layout for operand in "qkv" for layout in layouts_of(operand, 3)]

    def timed_steps(self, sweep: Sweep, serving: bool) -> dict[str, Schedule]:
        steps = super().timed_steps(sweep, serving)
        paged = {"paged decode": steps["decode"].but(shuffle_pages=True)} if serving else {}
        return {"decode": steps["decode"]} | paged | steps

    @cached_property
    def _pools(self) -> dict[Inputs, tuple[Tensor, ...]]:
        """Return each token's q, k and v. Each request reads them with its channels rotated."""
        count, dim = self.drawn_tokens, self.shape["head_dim"]
        q = 1.5 * draws.normal("q", count, self.shape["heads"], dim)
        k, v = (draws.normal(name, count, self.shape["kv_heads"], dim) for name in "kv")
        sensitive_q, sensitive_k = q / 2, k[:KEY_PERIOD].clone()
        cancel_in_scores(sensitive_q, sensitive_k)
        pattern = value_pattern(count, v[0].numel(), self.dtype).view(v.shape)
        return {
            "realistic": tuple(map(self.place, (q, k, v))),
            "sensitive": tuple(map(self.place, (sensitive_q, sensitive_k, pattern))),
        }

    def _sharp_pools(self, length: int = 1) -> tuple[Tensor, ...]:
        if "sharp" not in self._pools or len(self._pools["sharp"][1]) < length:
            heads, kv_heads, dim = self._heads
            count = max(self.drawn_tokens, length + length // 8)
            q, k = sharp_queries_and_keys(count, heads, kv_heads, dim)
            v = sharp_values(count, kv_heads * dim, self.dtype, self.shape.sizes.get("window"))
            self._pools["sharp"] = tuple(map(self.place, (q, k, v.view(k.shape))))
        return self._pools["sharp"]

    @cached_property
    def _requests(self) -> Recent[tuple[Tensor, Tensor]]:
        return Recent(2**27)

    def _queries(self, inputs: Inputs, request: int, numbers: Sequence[int]) -> Tensor:
        pool = (self._sharp_pools() if inputs == "sharp" else self._pools[inputs])[0]
        rows = [(number + 7 * request) % len(pool) for number in numbers]
        return rows_of(pool, rows).roll(request, -1)

    def _keys_and_values(self, inputs: Inputs, span: Span) -> tuple[Tensor, Tensor]:
        if span.tree:
            return self._drawn(inputs, span)
        # All of a request's calls read the start of one sequence, which is therefore kept.
        key, length = (inputs, span.request, span.neighbour), span.kv_len
        held = self._requests.get(key)
        if held is None or len(held[0]) < length:
            held = self._drawn(inputs, replace(span, prefix=length + 63, past=(), new=(0,)))
            self._requests.put(key, held, 2 * held[0].nbytes)
        return held[0][:length], held[1][:length]

    def _drawn(self, inputs: Inputs, span: Span) -> tuple[Tensor, Tensor]:
        def after_prefix(tail: Sequence[int]) -> Tensor:
            return torch.cat([torch.arange(span.prefix), torch.tensor(tail)]).to(self.device)

        tokens = [*span.past, *span.new]
        numbers = after_prefix([span.prefix + token for token in tokens]) % self.drawn_tokens
        positions = after_prefix(span.positions(tokens))
        _, k, v = self._pools["realistic"]
        v = v.index_select(0, numbers)
        if inputs == "realistic":
            k = k.index_select(0, numbers)
        elif inputs == "sensitive":
            _, keys, pattern = self._pools["sensitive"]
            positions %= self.drawn_tokens
            k = keys.index_select(0, positions % KEY_PERIOD)
            v = with_pattern(v, pattern.index_select(0, positions))
        else:
            by_token = v[..., ::_SIBLING_CHANNELS]
            k, v = (x.index_select(0, positions) for x in self._sharp_pools(span.kv_len)[1:])
            v[..., ::_SIBLING_CHANNELS] = by_token
        if span.request:
            k, v = k.roll(span.request, -1), v.flatten(1).roll(span.request, 1).view(v.shape)
        return as_neighbour(k, span.neighbour), as_neighbour(v, span.neighbour)

    def _qkv(self, inputs: Inputs, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        q = self._queries(inputs, span.request, [span.prefix + token for token in span.new])
        return as_neighbour(q, span.neighbour), *self._keys_and_values(inputs, span)

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        sizes, like = self.shape.sizes, self._pools["realistic"][1]
        for steps in batched_steps(schedule):
            for spans in steps:
                length = max(span.kv_len for span in spans)
                cache = KVCache(caller.kernel, inputs, schedule, len(spans), length, like)
                distinct = {span.request: span for span in spans}  # a large batch repeats a few
                qkv = {request: self._qkv(inputs, span) for request, span in distinct.items()}
                for place, span in enumerate(spans):
                    cache.fill(place, *qkv[span.request][1:])
                q = torch.cat([qkv[span.request][0] for span in spans])
                form = cache.form(spans, sizes.get("window"), sizes.get("softcap"))
                run = partial(caller.site(), *form.arguments(q), **form.options)
                yield Call(run, partial(_collect, spans, form))

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        spans, like = next(batched_steps(schedule))[0], self._pools["realistic"][1]
        length, tokens = max(s.kv_len for s in spans), sum(len(s.new) for s in spans)
        cache = KVCache(caller.kernel, "realistic", schedule, len(spans), length, like)
        form = cache.form(spans, *map(self.shape.sizes.get, ("window", "softcap")))
        q = like.new_empty(tokens, self.shape["heads"], self.shape["head_dim"])
        caller.site()(*form.arguments(q), **form.options)

    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        span, numbers = whole_span(tokens), [token.number for token in tokens]
        q = self._queries("realistic", span.request, numbers)
        k, v = self._keys_and_values("realistic", span)
        window, softcap = map(self.shape.sizes.get, ("window", "softcap"))
        return plain_attention(q, k, v, numbers, span, precision, window, softcap)

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [pool[:64] for pool in self._pools[inputs]]


def _collect(spans: Sequence[Span], form: Form, out: Tensor) -> Outputs:
    return select([key for span in spans for key in span.outputs()], form.unpack(out))
