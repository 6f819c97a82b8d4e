"""linear_attention: the gated delta rule, or Mamba-2 where beta is None.

For each token: S *= exp(g); u = beta * (v - k @ S), or v in Mamba-2; S += outer(k, u); out = q @ S.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.attention_inputs import cancel_in_scores
from samebits._bench.ops.base import Target
from samebits._bench.ops.outputs import rows_of
from samebits._bench.ops.reference import as_operand
from samebits._bench.ops.sequences import MAX_REQUESTS, ReferencedSequenceOp, Span, Token
from samebits._bench.ops.series import Tier
from samebits._bench.ops.stateful import STEP_WORK, StatefulOp, Step
from samebits._bench.ops.variations import arrange, layouts_of, make_neighbours
from samebits._core import draws
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule

_CHUNK = 64
_POOL = 521  # distinct tokens. Each request starts at another one, and wraps around.
_CANCELLING = 2.0**14  # so large that q @ S keeps fewer bits than fp16 has, and still fits fp16


def stock(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the op as engines do, recurrently for one token and in chunks for more."""
    if q.shape[1] > 1:
        return chunked(q, k, v, g, beta, state)
    query, key, update = (x.transpose(1, 2).float() for x in (q, k, v))
    state = state * g.mT[..., None].exp()
    if beta is not None:
        update = (update - key @ state) * beta.mT[..., None]
    return (query @ state.addcmul_(key.mT, update)).transpose(1, 2).to(q.dtype), state


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    operand: Callable[[Tensor], Tensor] = lambda x: x,
) -> tuple[Tensor, Tensor]:
    """Compute the op in chunks, in the state's dtype. `operand` rounds a matmul's operands."""
    dtype, length, size = q.dtype, q.shape[1], min(_CHUNK, q.shape[1])

    def cut(x: Tensor) -> Tensor:  # [B, L, H, D] to [B, H, chunks, size, D]
        x = pad(x.transpose(1, 2).to(state.dtype), (0, 0, 0, -length % size))
        return x.contiguous().unflatten(2, (-1, size))

    q, k, v, g = operand(cut(q)), operand(cut(k)), cut(v), cut(g[..., None]).cumsum(3)
    decays = (g - g.mT).tril_().exp_().tril_()  # from each token to every later one
    scores, recall = operand((q @ k.mT) * decays), None
    if beta is not None:  # each token's u depends on the earlier ones': a triangular system
        beta = cut(beta[..., None])
        system = ((k * beta) @ k.mT) * decays
        v, recall = (
            torch.linalg.solve_triangular(system, x, upper=False, unitriangular=True)
            for x in (v * beta, k * (beta * g.exp()))
        )
    total = g[..., -1:, :]
    q, k, total, outs = q * g.exp(), k * (total - g).exp(), total.exp(), []
    for c in range(q.shape[2]):
        read = operand(state)
        update = operand(v[:, :, c] if recall is None else v[:, :, c] - recall[:, :, c] @ read)
        outs.append(q[:, :, c] @ read + scores[:, :, c] @ update)
        state = (k[:, :, c].mT @ update).addcmul_(state, total[:, :, c])
    return torch.cat(outs, 2)[:, :, :length].transpose(1, 2).to(dtype), state


class LinearAttention(StatefulOp, ReferencedSequenceOp):
    name = "linear_attention"
    unit = "TFLOP/s"
    added_shapes = (("heads=1,key_dim=16,value_dim=16", 8193),)

    def further_targets(self, kernel: Kernel, sweep: Sweep) -> Iterator[Target]:
        """Also yield Mamba-2 at the same shape, which a kernel may decline."""
        yield from super().further_targets(kernel, sweep)
        if "mamba" not in self.shape.sizes:
            op = self.at_shape(self.shape.sizes | {"mamba": 1})
            tiers = Tier.LISTED, Tier.LARGE, Tier.SWITCHES, Tier.EDGES
            skips = ("process",) if sweep.is_wide else ("process", "layout")
            yield Target(op, kernel, sweep, op.id, tiers, added=True, skips=skips)

    def layouts(self) -> list[str]:
        return [*(x for operand in "qkv" for x in layouts_of(operand, 3)), *layouts_of("state", 2)]

    def can_build(self, schedule: Schedule) -> bool:
        return schedule.neighbours != "masked"

    @cached_property
    def _pools(self) -> dict[Inputs, tuple[Tensor, ...]]:
        """Return each token's q, k, v, g and beta, and then the first state."""
        heads, key_dim, value_dim = map(self.shape.__getitem__, ("heads", "key_dim", "value_dim"))
        q, k = (draws.normal(name, _POOL, heads, key_dim).double() for name in "qk")
        v = self.place(draws.normal("v", _POOL, heads, value_dim))
        g = (draws.spread("g", 3, _POOL, heads).abs() / -32).to(self.device)
        beta = self.place((1 + draws.integers("beta", 1023, _POOL, heads)) / 1024)
        state = draws.normal("state", 1, heads, key_dim, value_dim) / 4

        def pools(gain: float = 0) -> tuple[Tensor, ...]:
            queries, keys, first = normalize(q, dim=-1), k.clone(), state.clone()
            if gain:  # rows of the state are equal in pairs, and q's large entries cancel on them
                cancel_in_scores(first.mT, queries.clone())
                cancel_in_scores(keys, queries, gain)
            keys = normalize(keys, dim=-1)
            return self.place(queries), self.place(keys), v, g, beta, first.to(self.device)

        return {"realistic": pools(), "sensitive": pools(_CANCELLING)}

    def sample(self, inputs: Inputs) -> list[Tensor]:
        return [pool[:64] for pool in self._pools[inputs]]

    def first_state(self, inputs: Inputs, request: int) -> Tensor:
        return self._pools[inputs][-1].roll(request, -1)

    def _operands(
        self, inputs: Inputs, schedule: Schedule, spans: Sequence[Span]
    ) -> tuple[list[Tensor], list[int]]:
        """Return q, k, v, g and beta, padded with zeros, and the real tokens' places in them."""
        length = schedule.pad_before + max(len(s.new) for s in spans) + schedule.pad_after
        rows, real = [], list[int]()
        for place, span in enumerate(spans):
            rows += [(7 * span.request + span.prefix + token) % _POOL for token in span.new]
            start = place * length + schedule.pad_before
            real += range(start, start + len(span.new))
        operands, places = [], torch.tensor(real, device=self.device)
        for pool in self._pools[inputs][:-1]:
            x = pool.new_zeros(len(spans) * length, *pool.shape[1:])
            operands.append(
                x.index_copy_(0, places, rows_of(pool, rows)).unflatten(0, (-1, length))
            )
        return operands, real

    def step(
        self,
        caller: Caller,
        inputs: Inputs,
        schedule: Schedule,
        spans: Sequence[Span],
        state: Tensor,
    ) -> Step:
        (q, k, v, g, beta), real = self._operands(inputs, schedule, spans)
        replaced = [place for place, span in enumerate(spans) if span.neighbour]
        q, k, v = (make_neighbours(x, schedule.neighbours, replaced) for x in (q, k, v))
        named = {"q": q, "k": k, "v": v, "state": state}
        q, k, v, state = (arrange(x, name, schedule.layout) for name, x in named.items())
        run = partial(caller.site(), q, k, v, g, self._rule(beta), state)
        return run, lambda out: (rows_of(out[0].flatten(0, 1), real), out[1])

    def _rule(self, beta: Tensor) -> Tensor | None:
        return None if "mamba" in self.shape.sizes else beta

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        """Skip the prefill, since a launcher cannot tell from a state how long its prefix was."""
        super().run_blank(caller, schedule.but(prefix=0))

    def plain(self, tokens: Sequence[Token], precision: str) -> Tensor:
        def operand(x: Tensor) -> Tensor:
            if precision in ("tf32", "fp8"):
                return as_operand(x, precision)
            return x.to(torch.bfloat16 if precision == "reduced" else self.dtype).float()

        request, numbers = tokens[0].request, [token.number for token in tokens]
        span = Span(request, 0, (), range(max(numbers) + 1))
        q, k, v, g, beta = self._operands("realistic", Schedule(), [span])[0]
        state = self.first_state("realistic", request)
        if precision == "fp64":
            out, _ = chunked(q.double(), k, v, g, self._rule(beta), state.double())
        else:
            out, _ = chunked(q, k, v, g, self._rule(beta), state, operand)
        return rows_of(out[0], numbers)

    @property
    def _sizes(self) -> tuple[int, int]:
        """The entries of a request's state, and the bytes of a token's q, k, v and output."""
        heads, key_dim, value_dim = map(self.shape.__getitem__, ("heads", "key_dim", "value_dim"))
        return heads * key_dim * value_dim, 2 * heads * (key_dim + value_dim) * self.dtype.itemsize

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        (entries, token_bytes), tokens = self._sizes, sum(len(span.new) for span in spans)
        flops = (5 if "mamba" in self.shape.sizes else 7) * entries
        return tokens * flops, tokens * token_bytes + 8 * len(spans) * entries

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        (entries, token_bytes), (batch, _, tokens) = self._sizes, self.extents(schedule).values()
        tokens += batch * (schedule.pad_before + schedule.pad_after)
        prefills = schedule.prefix * (schedule.distinct or schedule.count)
        token_work = 8 * entries + STEP_WORK // 8
        work = self.call_work(schedule, tokens * token_work + 400 * batch * entries)
        held = 24 * schedule.filled * entries + 8 * max(tokens, schedule.prefix) * token_bytes
        return work + prefills * token_work, held

    def memory(self, sweep: Sweep) -> int:
        requests = min(MAX_REQUESTS, max(*sweep.batch, *sweep.sizes, *sweep.timed_batch))
        pools = 8 * (_POOL + self.context) * self._sizes[1]
        return pools + self.demands(Schedule(count=requests, batch=requests, tokens=33))[1]
