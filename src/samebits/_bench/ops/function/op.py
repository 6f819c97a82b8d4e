"""The op `function`, whose inputs and outputs are whatever a user's example makes them."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits._bench.adapters.caller import Caller, call
from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import Call, Expected, Op, Workload, batches
from samebits._bench.ops.function.arguments import in_order_of
from samebits._bench.ops.function.base import CALL_BYTES, MOST_WEIGHTS, ExampleOp
from samebits._bench.ops.function.builder import builder_options, built
from samebits._bench.ops.outputs import Outputs, select
from samebits._bench.ops.rows import BYTE_WORK, CALL_WORK, ROW_WORK, BatchOp
from samebits._bench.ops.sequences import Span, Token
from samebits._bench.ops.stateful import STEP_WORK, StatefulOp, Step
from samebits._bench.ops.variations import make_neighbours
from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, Unsupported
from samebits._core.suites.case import Case, Sweep, default_lengths
from samebits._core.suites.ops import MIN_CONTEXT
from samebits._core.suites.schedule import Inputs, Schedule

# Many outputs are compared, since a change of order moves only one 16-bit output in 10,000 or more.
_ELEMENTS, _MOST_ROWS, _MOST_BYTES = 2**18, 1023, 2**24
_FEW_ROWS = 8
_FP32_ROWS = 127  # even in fp32, a norm's square root hides a change of order in most rows
_CONTEXT = 130  # the basic sweep's longest context, whatever the example's length
_DISTINCT_TOKENS = 509  # tokens repeat after at least this many


class FunctionOp(ExampleOp, BatchOp):
    """A function whose batched arguments hold independent rows."""

    @classmethod
    def for_case(cls, case: Case, kernel: Kernel, device: torch.device) -> tuple[Op, Kernel]:
        kernel = kernel if kernel.example else built(kernel, case, device)
        assert kernel.function and kernel.example
        kind = SequenceFunctionOp if kernel.example.sequence else cls
        return kind(kernel.function, kernel.example, case, device), kernel

    @classmethod
    def preview(cls, case: Case, kernel: Kernel, device: torch.device) -> None:
        if not kernel.example:
            builder_options(kernel, case, device)

    @property
    def widths(self) -> tuple[int, int]:
        return self.example.width, self.survey.results.width

    def signature(self) -> list[Schedule]:
        return [Schedule(count=self.example.rows, batch=self.example.rows)]

    def histories(self, sweep: Sweep) -> tuple[Schedule, list[Schedule]]:
        """Add the smallest batch as a first call, since the usual one is the example."""
        _, firsts = super().histories(sweep)
        return self.repeating(max(2, self.smallest)), [*firsts, Schedule(batch=self.smallest)]

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        example = self.example
        if self.survey.addresses and schedule.batch > example.rows and not self.survey.repeats:
            raise Unsupported(
                f"past the example's {example.rows} rows, two rows would write to one place of a "
                "shared argument; give a larger example"
            )
        shared = self.arguments.shared(schedule.layout)
        distinct = schedule.distinct or schedule.filled
        for numbers, replaced, keys in batches(schedule):
            rows = [number % distinct for number in numbers]
            # A neighbour becomes another row altogether, so that its integers change too.
            for place in () if self.survey.addresses else replaced:
                rows[place] += 1
            args = self.arguments.for_call(
                shared,
                rows,
                varied=self.survey.varies and inputs != "realistic",
                neighbours=(schedule.neighbours, replaced),
                layout=schedule.layout,
            )
            run, unpack = self._step(caller, schedule, args)
            yield Call(run, partial(_collect, keys, unpack))

    def run_blank(self, caller: Caller, schedule: Schedule) -> None:
        """Use real rows, since they may be indices. They are cut from one batch that is kept."""
        rows, arguments = 2 ** schedule.batch.bit_length(), self.arguments
        args = caller.remember(rows, lambda: arguments.for_call(arguments.shared(), range(rows)))
        function, who = self._function(caller, schedule.variant)
        call(who, None, function, *arguments.first_rows(args, schedule.batch))

    @cached_property
    def _row_bytes(self) -> int:
        example, results = self.example, self.survey.results
        taken = sum(x.nbytes for x in example.tensors(example.batched)) // example.rows
        return taken + sum(part.width * part.stored.itemsize for part in results.parts)

    @property
    def _rounds(self) -> bool:
        """Whether an output is so coarse that it can hide a change of order."""
        return any(part.stored.itemsize < 4 for part in self.survey.results.parts)

    @cached_property
    def _distinct(self) -> int:
        """The number of distinct rows that it takes to show a change of order."""
        if not self.survey.varies:
            return self.example.rows
        wanted = _ELEMENTS // self.survey.results.width if self._rounds else _FP32_ROWS
        return max(_FEW_ROWS, min(wanted, _MOST_ROWS, _MOST_BYTES // self._row_bytes)) | 1

    def compared(self, batch: int) -> int:
        wanted = min(self._distinct, _FEW_ROWS * batch) if self._rounds else _FEW_ROWS
        return max(batch, wanted)

    def repeating(self, rows: int) -> Schedule:
        return Schedule(count=max(rows, self._distinct), batch=rows, distinct=self._distinct)

    def workloads(self, sweep: Sweep, serving: bool) -> list[Workload]:
        most = max(self.example.rows, 4 * CALL_BYTES // self._row_bytes)
        return [workload for workload in super().workloads(sweep, serving) if workload.size <= most]

    def cost(self, rows: int) -> tuple[int, int]:
        return 0, rows * self._row_bytes + self._shared_bytes

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        # Its work is unknown, so it is taken to be a matmul with the arguments that rows share.
        row = ROW_WORK + 4 * BYTE_WORK * self._row_bytes + min(self._shared_bytes, MOST_WEIGHTS)
        calls = schedule.filled // schedule.batch
        return calls * CALL_WORK + schedule.filled * row, 6 * schedule.filled * self._row_bytes

    def memory(self, sweep: Sweep) -> int:
        rows = max(*sweep.batch, *sweep.sizes, self._distinct)
        return 6 * rows * self._row_bytes + 3 * self._shared_bytes


def _collect(keys: list[int | None], unpack: Any, out: Any) -> Outputs:
    return select(keys, unpack(out)[0])


class SequenceFunctionOp(ExampleOp, StatefulOp):
    """A function whose arguments have a token axis, and which may carry a state."""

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
        """Requests get equal new tokens, and equal contexts unless the state's size is fixed."""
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
        """Return a call's arguments. Past the example's tokens, a request gets altered copies."""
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
        """For each token tensor, its tokens as rows, or None if it counts up as positions do."""

        def counts(x: Tensor) -> bool:
            return x.shape[1] > 1 and x.element_size() > 1 and bool((x.diff(dim=1) == 1).all())

        tensors = self.example.tensors(self.example.sequence)
        return {id(x): None if counts(x) else x.detach().flatten(0, 1) for x in tensors}

    def _probe(self, tokens: list[Token]) -> tuple[Tensor, Any]:
        """Return the function's outputs and state for one request with these tokens."""
        args = self._args("sensitive", Schedule(), [tokens], self.first_state("sensitive", 0))
        run, unpack = self._step(Caller(Kernel(self.name, "", self.function)), Schedule(), args)
        try:
            rows, state = unpack(run())
        except KernelError as error:
            hint = "Does sequence hold every argument that has a token axis?"
            raise type(error)(f"at a length of {len(tokens)}, {error} ({hint})") from error
        return rows.clone(), state

    @cached_property
    def _looks_back(self) -> bool:
        """Whether each call must start at token 0, as it has no state and yet reads other tokens.

        Depending on a token's place in the call counts too, if by more than rounding.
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
        """Whether the state keeps its shapes, its bytes, and the bytes that each token adds."""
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
