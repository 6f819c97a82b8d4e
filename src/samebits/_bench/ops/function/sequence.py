"""A function whose arguments have a token axis, and which may carry a state."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import Expected, Workload, make_neighbours
from samebits._bench.ops.function.arguments import in_order_of
from samebits._bench.ops.function.base import MOST_WEIGHTS, ExampleOp
from samebits._bench.ops.rows import BYTE_WORK, ROW_WORK
from samebits._bench.ops.sequences import Span, Token
from samebits._bench.ops.series import Tier
from samebits._bench.ops.stateful import STEP_WORK, StatefulOp, Step
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError
from samebits._core.suites.case import Sweep, default_lengths
from samebits._core.suites.ops import MIN_CONTEXT
from samebits._core.suites.schedule import Inputs, Schedule

_CONTEXT = 130  # of the basic sweep, whatever the example's length
_DISTINCT_TOKENS = 509  # at least; later ones repeat


class SequenceFunctionOp(ExampleOp, StatefulOp):
    unbudgeted = Tier.LARGE  # a request may cost any amount

    @property
    def context(self) -> int:
        return max(MIN_CONTEXT, min(_CONTEXT, max(self.case.sweep.lengths or [_CONTEXT])))

    @property
    def has_state(self) -> bool:  # type: ignore[override]
        return self.example.state is not None

    def fitted(self, sweep: Sweep) -> Sweep:
        longer = (self.example.tokens,) if self.example.tokens > self.context else ()
        lengths = (sweep.lengths or default_lengths(self.context)) + longer
        return super().fitted(sweep).but(lengths=lengths)

    def signature(self) -> list[Schedule]:
        rows = self.example.rows
        return [Schedule(count=rows, batch=rows, tokens=self.example.tokens)]

    def can_build(self, schedule: Schedule) -> bool:
        """A call is a rectangle, so contexts can differ only where that changes no shape."""
        if schedule.neighbour_prefix is not None:
            return schedule.neighbour_tokens is None and not self._looks_back and self._state[0]
        return schedule.neighbour_tokens is None and super().can_build(schedule)

    def first_state(self, inputs: Inputs, request: int) -> Any:
        state = None if self.example.state is None else self.example.args[self.example.state]
        return with_tensors(lambda x: self.arguments.rows(x, [request]), state)

    def step(
        self, caller: Caller, inputs: Inputs, schedule: Schedule, spans: Sequence[Span], state: Any
    ) -> Step:
        new = len(spans[0].new)
        numbers = [range(0 if self._looks_back else s.kv_len - new, s.kv_len) for s in spans]
        tokens = [[Token(s.request, n) for n in ns] for s, ns in zip(spans, numbers, strict=True)]
        replaced = [place for place, span in enumerate(spans) if span.neighbour]
        args = self._args(inputs, schedule, tokens, state, replaced)
        run, unpack = self._step(caller, schedule, args)

        def new_rows(out: Any) -> tuple[Tensor, Any]:
            rows, state = unpack(out)
            return rows.unflatten(0, (len(spans), -1))[:, -new:].flatten(0, 1), state

        return run, new_rows

    def _args(
        self,
        inputs: Inputs,
        schedule: Schedule,
        tokens: list[list[Token]],
        state: Any,
        replaced: Sequence[int] = (),
    ) -> list[Any]:
        """Requests read on past the example's tokens. Realistic ones start where its rows do."""
        example, arguments, neighbours = self.example, self.arguments, schedule.neighbours
        size, requests = example.rows * example.tokens, [row[0].request for row in tokens]
        distinct, stagger = -(-_DISTINCT_TOKENS // size) * size, 7 * (inputs != "realistic")
        places = [
            (request % example.rows * example.tokens + stagger * request + number) % distinct
            for row in tokens
            for request, number, *_ in row
        ]

        def take(x: Tensor) -> Tensor:
            if (pool := self._token_pools[id(x)]) is None:
                numbers = torch.tensor([[token.number for token in row] for row in tokens])
                numbers = numbers.to(x).view(*numbers.shape, *[1] * (x.ndim - 2))
                return arguments.rows(x[:, :1], requests) + numbers
            rows = arguments.rows(pool, places, self.survey.varies).unflatten(0, (len(tokens), -1))
            return in_order_of(x, make_neighbours(rows, neighbours, replaced))

        given = {place: with_tensors(take, example.args[place]) for place in example.sequence}
        given |= {} if example.state is None else {example.state: state}
        shared, layout = arguments.shared(schedule.layout), schedule.layout
        changes = neighbours, replaced
        return arguments.for_call(shared, requests, neighbours=changes, layout=layout, given=given)

    @cached_property
    def _token_pools(self) -> dict[int, Tensor | None]:
        """Each tensor with a row for each token, or None if it counts up and so holds positions."""

        def counts(x: Tensor) -> bool:
            return x.shape[1] > 1 and x.element_size() > 1 and bool((x.diff(dim=1) == 1).all())

        tensors = self.example.tensors(self.example.sequence)
        return {id(x): None if counts(x) else x.detach().flatten(0, 1) for x in tensors}

    def _probe(self, tokens: list[Token]) -> tuple[Tensor, Any]:
        """Call the function on one request's first tokens, to learn what kind it is."""
        args = self._args("sensitive", Schedule(), [tokens], self.first_state("sensitive", 0))
        run, unpack = self._step(Caller(Kernel(self.name, "", self.function)), Schedule(), args)
        try:
            rows, state = unpack(run())
        except KernelError as error:
            hint = "Does sequence hold every argument that has a token axis?"
            raise type(error)(
                f"at a length of {len(tokens)}, {str(error).rstrip('.')}. {hint}"
            ) from error
        return rows.clone(), state

    @cached_property
    def _looks_back(self) -> bool:
        """Whether it has no state and yet reads other tokens, so that calls must start at token 0.

        Dependence on a token's place in the call counts too, if it is more than rounding.
        """
        if self.has_state:
            return False
        tokens = [Token(0, number) for number in range(MIN_CONTEXT)]
        mixed = [token if token.number % 2 else Token(1, token.number) for token in tokens[:-1]]
        mixed[0] = tokens[0]  # which says whose request it is
        first, shifted, other = (self._probe(x)[0] for x in (tokens[:-1], tokens[1:], mixed))
        moved, size = (
            x.double().nan_to_num(0, 0, 0).norm() for x in (first[1:] - shifted[:-1], first)
        )
        return not same_bits(first[1::2], other[1::2]) or bool(moved > size / 32)

    @cached_property
    def _state(self) -> tuple[bool, int, int]:
        """Whether the state keeps its form; its bytes; and the bytes that each token adds."""
        states = [self.first_state("sensitive", 0)]
        states += [self._probe([Token(0, n) for n in range(length)])[1] for length in (1, 8)]
        forms = [[getattr(x, "shape", id(x)) for x in tree_leaves(state)] for state in states]
        _, short, long = (sum(x.nbytes for x in tensors_in(state)) for state in states)
        return forms[0] == forms[1] == forms[2], long, max(0, long - short) // 7

    def has_reference(self, schedule: Schedule) -> bool:
        within = schedule.prefix + schedule.tokens <= self.example.tokens
        return within and super().has_reference(schedule)

    def expected(self, keys: Sequence[Token], precision: str) -> list[Expected]:
        rows = [key.request * self.example.tokens + key.number for key in keys]
        return super().expected(rows, precision)

    def describe(self, key: Token, column: int, schedule: Schedule) -> dict[str, Any]:
        place = StatefulOp.describe(self, key, column, schedule)
        output = super().describe(key.request, 0 if key.of_state else column, schedule)
        return output | place if key.of_state else place | output

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        return [load for load in super().workloads(sweep, serving) if self.can_build(load.schedule)]

    def _bytes(self, context: int, tokens: int) -> int:
        """Estimate what one request takes in a call."""
        example, parts = self.example, self.survey.results.parts
        taken = sum(x[0, 0].nbytes for x in example.tensors(example.sequence))
        token = taken + sum(part.width * part.stored.itemsize for part in parts)
        _, state, growth = self._state
        return (context if self._looks_back else tokens) * token + state + growth * context

    @cached_property
    def _row_bytes(self) -> int:
        return self._bytes(self.context, 33)

    def cost(self, spans: Sequence[Span]) -> tuple[int, int]:
        return 0, self._shared_bytes + sum(self._bytes(s.kv_len, len(s.new)) for s in spans)

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        # Its work is unknown, so it is taken to be a loop over tokens, with attention's scores.
        batch, context, tokens = self.extents(schedule).values()
        fed = context if self._looks_back else tokens // batch
        held = batch * (self._bytes(context, fed) + 16 * fed * context)
        token = ROW_WORK + min(self._shared_bytes, MOST_WEIGHTS)
        prefills = self.has_state * schedule.prefix * (schedule.distinct or schedule.count)
        work = self.call_work(schedule, fed * (STEP_WORK + batch * token) + 4 * BYTE_WORK * held)
        return work + prefills * STEP_WORK, 6 * held + 64 * context**2 * bool(prefills)

    def memory(self, sweep: Sweep) -> int:
        return 6 * max(*sweep.batch, *sweep.sizes) * self._row_bytes + 3 * self._shared_bytes
