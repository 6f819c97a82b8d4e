"""The base class of the ops whose kernel takes a state, and returns the next one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.adapters.clone import tensors_in, with_tensors
from samebits._bench.ops.base import Call
from samebits._bench.ops.outputs import Outputs, as_matrix, select
from samebits._bench.ops.sequences import SequenceOp, Span, batched_steps
from samebits._bench.ops.variations import make_neighbours
from samebits._core.recent import Recent
from samebits._core.suites.schedule import Inputs, Schedule

# A kernel call, and a function from its result to a row for each new token and the next state.
Step = tuple[Callable[[], Any], Callable[[Any], tuple[Tensor, Any]]]
STEP_WORK = 2**22  # in operations, for a token that must wait for the one before it


class StatefulOp(SequenceOp):
    """Its state is a tensor or a container of tensors, each with a row for each request."""

    has_state = True

    @abstractmethod
    def first_state(self, inputs: Inputs, request: int) -> Any:
        """Return one request's state before its first token."""

    @abstractmethod
    def step(
        self, caller: Caller, inputs: Inputs, schedule: Schedule, spans: Sequence[Span], state: Any
    ) -> Step:
        """Return the call that feeds the spans' new tokens."""

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        state = None

        def collect(spans: Sequence[Span], unpack: Any, is_last: bool, out: Any) -> Outputs:
            nonlocal state
            rows, state = unpack(out)
            state = with_tensors(Tensor.clone, state)  # a kernel may reuse its buffer
            outputs = select([key for span in spans for key in span.outputs()], rows)
            if not (is_last and (tensors := tensors_in(state))):
                return outputs
            lasts = [s.outputs()[-1] if s.compared else None for s in spans]
            keys = [token and token._replace(of_state=True) for token in lasts]
            return replace(outputs, state=select(keys, as_matrix(tensors)))

        for steps in batched_steps(schedule):
            states = [self._after_prefix(caller, inputs, schedule, span) for span in steps[0]]
            state = _joined(states, steps[0], schedule.neighbours)
            for spans in steps:
                run, unpack = self.step(caller, inputs, schedule, spans, state)
                yield Call(run, partial(collect, spans, unpack, spans is steps[-1]))

    def _after_prefix(self, caller: Caller, inputs: Inputs, schedule: Schedule, span: Span) -> Any:
        """Have the kernel prefill the request alone, so that both sides of a trial start alike."""
        request = span.request if span.compared else 0
        states = caller.remember("states", lambda: Recent[Any](2**27))
        key = inputs, request, span.prefix, schedule.threads
        if (state := states.get(key)) is None:
            state = with_tensors(Tensor.clone, self.first_state(inputs, request))
            if span.prefix and self.has_state:
                prefill = [Span(request, 0, (), range(span.prefix))]
                run, unpack = self.step(caller, inputs, Schedule(), prefill, state)
                state = with_tensors(Tensor.clone, unpack(run())[1])
            states.put(key, state, sum(x.nbytes for x in tensors_in(state)))
        return state


def _joined(states: Sequence[Any], spans: Sequence[Span], neighbours: str | None) -> Any:
    """Return the requests' states as one, which shares no memory with them."""
    columns = zip(*map(tensors_in, states), strict=True)
    replaced = [place for place, span in enumerate(spans) if span.neighbour]
    return with_tensors(
        lambda _: make_neighbours(torch.cat(next(columns)), neighbours, replaced), states[0]
    )
