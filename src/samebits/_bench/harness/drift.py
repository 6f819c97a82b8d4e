"""Max logit drift: how far logits move between schedules, on realistic inputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from math import inf

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.adapters.registry import find_kernel, kernel_set
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.base import DRAFTS, Op
from samebits._bench.ops.outputs import shared_rows
from samebits._bench.ops.sequences import MAX_REQUESTS, ending_at
from samebits._bench.ops.verify import Verify
from samebits._core.bits import count_nonfinite
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import DECODER_PARTS, OPS
from samebits._core.suites.shapes import Shape, decoder_shape

_ROWS = 16  # rows that are widened to fp64 at a time


def logit_change(op: Op, a: Tensor, b: Tensor, *, agreed: bool = False) -> float:
    """Return the largest difference between two outputs as logits, or inf if any is not finite."""
    assert op.as_logits is not None
    if agreed:
        return inf if count_nonfinite(b) else 0.0
    blocks = zip(a.split(_ROWS), b.split(_ROWS), strict=True)
    changes = ((op.as_logits(left) - op.as_logits(right)).abs_() for left, right in blocks)
    return max(inf if count_nonfinite(change) else float(change.max()) for change in changes)


def largest_change(changes: Sequence[float]) -> float | None:
    return max(changes) if changes and inf not in changes else None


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
    context, changes = decoder.context, []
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
            changes.append(logit_change(decoder, *shared_rows(*sides)[1:]))
    inside.caller.check_weights()
    return largest_change(changes)


# Whichever op of ours is under test, the decoder is the same one.
_shared_drift = cache(_drift)
