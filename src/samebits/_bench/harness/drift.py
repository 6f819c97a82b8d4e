"""Max logit drift: how far logits move between schedules, on realistic inputs."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel, kernel_set
from samebits._bench.harness.subject import Subject, shared_rows
from samebits._bench.ops.base import DRAFTS, Op
from samebits._bench.ops.sequences import MAX_REQUESTS, ending_at
from samebits._bench.ops.verify import Verify
from samebits._core.bits import count_nonfinite
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import DECODER_PARTS, OPS
from samebits._core.suites.shapes import Shape, decoder_shape

_ROWS = 16  # rows that are widened to fp64 at a time


class DriftMeter:
    """A meter keeps the largest change in the outputs of an op that gives logits or logprobs."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._largest: float | None = None
        self._finite = True

    @property
    def drift(self) -> float | None:
        return self._largest if self._finite else None

    def observe(self, a: Tensor, b: Tensor, agreed: bool) -> None:
        if (as_logits := self.op.as_logits) is None:
            return
        self._largest = self._largest or 0.0
        if agreed:
            self._finite &= not count_nonfinite(b)
            return
        for left, right in zip(a.split(_ROWS), b.split(_ROWS), strict=True):
            change = (as_logits(left) - as_logits(right)).abs_()
            self._finite &= not count_nonfinite(change)
            self._largest = max(self._largest, float(change.max()))


def decoder_for(op: Op, sweep: Sweep) -> Verify | None:
    """Return the decoder in which a single op's drift is measured, if its shape is a model's."""
    has_options = op.shape.sizes.keys() & OPS[op.name].optional_keys
    if OPS[op.name].decoder != "layer" or op.shape.model is None or has_options:
        return None
    context = min(sweep.drift_context, op.shape.sizes.get("context", sweep.drift_context))
    return Verify(decoder_shape(op.shape.model, context), op.dtype_name, op.device)


def drift_in_decoder(subject: Subject, decoder: Verify, sweep: Sweep) -> float | None:
    """Measure the drift that this kernel alone causes, with every other op one of ours."""
    ours = "cpu" if decoder.device.type == "cpu" else "portable"
    parts = tuple(
        subject.kernel if op == subject.op.name else find_kernel(op, ours, "bf16")
        for op in DECODER_PARTS
    )
    batch = min(max(sweep.batch), MAX_REQUESTS)
    measure = _shared_drift if subject.kernel.name == ours else _drift
    return measure(parts, decoder.shape, decoder.dtype_name, decoder.device, batch)


def _drift(
    parts: tuple[Kernel, ...], shape: Shape, dtype: str, device: torch.device, batch: int
) -> float | None:
    decoder = Verify(shape, dtype, device)
    inside = Subject(decoder, kernel_set({part.op: part for part in parts}))
    context, meter = decoder.context, DriftMeter(decoder)
    whole, chain = ending_at(context, context), ending_at(context, DRAFTS + 1)
    decode, tree = chain.but(step=1), chain.but(tree=True)
    pairs = [
        (whole.but(step=1), whole),
        (decode, chain),
        (decode, chain.but(batch=batch)),
        (decode, chain.but(batch=2, neighbour_prefix=context + 7)),
        (tree.but(step=1), tree),
    ]
    for base, other in pairs:
        with suppress(NotImplementedError):
            sides = inside.baseline("realistic", base), inside.outputs("realistic", other)
            meter.observe(*shared_rows(*sides)[1:], agreed=False)
    inside.caller.check_weights()
    return meter.drift


# Whichever op of ours is under test, the decoder is the same one.
_shared_drift = cache(_drift)
