"""Two traces from the same lossy weights, judged against each other.

The weights' error is in both and cancels. What remains is rounding on both sides, and kernels for
quantised weights also round their inputs to 8 bits, so here the baseline paths do that too.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from samebits._diagnose.judge.diagnosis import TraceFinding
from samebits._diagnose.judge.drift import common_steps
from samebits._diagnose.judge.evidence import Rows, join
from samebits._diagnose.judge.gather import grain_of, recorded_in
from samebits._diagnose.judge.judge import judge
from samebits._diagnose.judge.reference import SUSPECT_ROWS, Block, Reference
from samebits._diagnose.judge.rescore import repeats, text_of
from samebits._diagnose.judge.scoring import Recorded, kept, score
from samebits._diagnose.judge.storage import Storage, storage_of
from samebits._diagnose.traces.trace import Generation, Trace
from samebits._hf.paths import Text

_GROUP = 32  # inputs that share a scale, as in llama.cpp's Q8_0 and Q8_1
_TWO_SIDES = math.sqrt(2)  # derived: two independent errors add in quadrature


def judge_against_each_other(
    a: Trace, b: Trace, reference: Reference, inputs: str, report: Callable[[str], None]
) -> TraceFinding | None:
    """`inputs` is what a matmul's input is rounded to: int8 or fp8. None if no step is common."""
    reference.baseline_mode = partial(_RoundedInputs, inputs)
    storages = [storage_of(a), storage_of(b)]
    parts: list[Rows] = []
    done: dict[Text, list[tuple[Generation, Generation]]] = {}
    for number, pair in enumerate(zip(a.generations, b.generations, strict=True)):
        report(f"rescoring text {number + 1} of {len(a.generations)}")
        text = text_of(pair[0], common_steps(*pair))
        earlier = done.setdefault(text, [])
        if text.tokens and not any(all(map(repeats, pair, twin)) for twin in earlier):
            earlier.append(pair)
            for block in reference.blocks(text, sum(map(len, parts)) < SUSPECT_ROWS):
                parts.append(_difference(block, number, pair, storages))
    if not parts:
        return None
    rows = join(parts)
    # If both sides leave their own best token, a sampler or a penalty is at work.
    drawn = any(one.forced or one.sampling.sampled for t in (a, b) for one in t.generations)
    greedy = not drawn and not (_leaves_its_best(a) and _leaves_its_best(b))
    found = judge(rows, inputs, routed=reference.routed, greedy=greedy, best="a trace's own best")
    return TraceFinding(replace(found, gap=None), [], int(rows.position.max()), greedy=greedy)


def _difference(
    block: Block, sequence: int, pair: tuple[Generation, Generation], storages: list[Storage]
) -> Rows:
    """Scored as an engine whose error against the oracle is B's values less A's."""
    sides = [_dense(recorded_in(one, block), block.oracle) for one in pair]
    shared = sides[0].isfinite() & sides[1].isfinite()
    raw = any(bool((side > 0).any()) for side in sides) and not any(one.logits for one in pair)
    first, second = (
        side.log_softmax(1) if one.logits else side for one, side in zip(pair, sides, strict=True)
    )
    # Logprobs after a cool temperature would magnify the difference.
    scale = min(1, *(one.sampling.temperature or 1 for one in pair if one.sampling.sampled), 1)
    oracle = block.oracle.double()
    values = (oracle if raw else oracle.log_softmax(1)) + scale * (second - first)
    grain = sum(map(grain_of, sides, storages)) * shared
    rows = score(
        Recorded(values.where(shared, -torch.inf), raw=raw, grain=grain, coarse=True),
        block.oracle,
        [oracle + _TWO_SIDES * (path - oracle) for path in block.baseline],
        sequence=sequence,
        prompt_length=len(block.text.prompt),
        first_step=block.start,
        suspects=block.suspects,
    )
    steps = slice(block.start, block.start + len(oracle))
    chosen = torch.tensor([one.tokens[steps] for one in pair], device=oracle.device).T
    gaps = []
    for side in sides:  # a token that is not listed is at best as likely as the last that is
        last = side.where(side.isfinite(), torch.inf).amin(1, keepdim=True)
        gaps.append(kept(side.amax(1) - side.gather(1, chosen).maximum(last).amin(1)))
    return replace(rows, logit_gap=np.maximum(np.max(gaps, 0), 0))


def _dense(recorded: Recorded, oracle: Tensor) -> Tensor:
    if recorded.ids is None:
        return recorded.values.double()
    rows = torch.full_like(oracle, -torch.inf, dtype=torch.float64)
    return rows.scatter_reduce_(1, recorded.ids, recorded.values, "amax")


def _leaves_its_best(trace: Trace) -> bool:
    return any(
        step.get(token, -math.inf) < max(step.values(), default=-math.inf)
        for one in trace.generations
        for token, step in zip(one.tokens, one.top or (), strict=False)
    )


class _RoundedInputs(TorchFunctionMode):
    """To int8 with a scale for each group, or to fp8 with a scale for each token."""

    def __init__(self, inputs: str) -> None:
        super().__init__()
        self.inputs = inputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (at := 0 if func is linear else 1 if func is torch.addmm else None) is not None:
            args = (*args[:at], self._rounded(args[at]), *args[at + 1 :])
        return func(*args, **(kwargs or {}))

    def _rounded(self, x: Tensor) -> Tensor:
        width, fp8 = x.shape[-1], self.inputs == "fp8"
        group = width if fp8 else _GROUP
        groups = pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
        top = torch.finfo(torch.float8_e4m3fn).max if fp8 else torch.iinfo(torch.int8).max
        scale = (groups.abs().amax(-1, keepdim=True) / top).clamp(min=torch.finfo().tiny)
        units = (
            (groups / scale).to(torch.float8_e4m3fn).float() if fp8 else (groups / scale).round()
        )
        return (units * scale).flatten(-2)[..., :width].to(x.dtype)
