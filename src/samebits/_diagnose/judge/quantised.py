"""Judges two engines that share lossy weights by their difference, for `diagnose --quantised`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from samebits._diagnose.judge.comparison import same_values
from samebits._diagnose.judge.diagnosis import TraceResult
from samebits._diagnose.judge.judge import judge
from samebits._diagnose.judge.oracle import Block, Oracle
from samebits._diagnose.judge.resolve import text_of
from samebits._diagnose.judge.scoring import (
    Recorded,
    Rows,
    grain_of,
    join,
    recorded_in,
    score,
    to_numpy,
)
from samebits._diagnose.judge.storage import Storage
from samebits._diagnose.traces.contrast import common_steps
from samebits._diagnose.traces.trace import Generation
from samebits._hf.paths import Text

_TWO_SIDES = math.sqrt(2)  # two independent errors add in quadrature
_RARELY = 0.1  # of steps. A sampler passes over its best token more often than this


def judge_difference(
    sequences: list[list[Generation]],
    storages: Sequence[Storage],
    oracle: Oracle,
    on_progress: Callable[[str], None],
) -> TraceResult | None:
    """Judge each pair of sequences up to its first divergence. Return None if no step is shared."""
    readers: dict[Text, list[int]] = defaultdict(list)
    for number, sides in enumerate(sequences):
        if (text := text_of(sides[0], common_steps(*sides))).tokens:
            earlier = readers[text]
            if not any(all(map(same_values, sides, sequences[n])) for n in earlier):
                earlier.append(number)
    if not (texts := list(readers)):
        return None
    blocks = oracle.rescore(texts, [texts], on_progress)
    rows = join([_score(b, n, sequences[n], storages) for b in blocks for n in readers[b.text]])
    greedy = all(map(_is_greedy, zip(*sequences, strict=True)))
    judged = judge(rows, oracle.baseline_dtype, is_moe=oracle.source.is_moe, greedy=greedy)
    return TraceResult(replace(judged, gap=None), int(rows.position.max()), greedy)


def _score(
    block: Block, sequence: int, pair: list[Generation], storages: Sequence[Storage]
) -> Rows:
    """Score a pair as one engine, whose error against the oracle is B's values less A's."""
    oracle = block.oracle.double()
    sides = [recorded_in(generation, block).dense(oracle) for generation in pair]
    shared = sides[0].isfinite() & sides[1].isfinite()
    raw = any(bool((side > 0).any()) for side in sides) and not any(g.logits for g in pair)
    first, second = (x.log_softmax(1) if g.logits else x for g, x in zip(pair, sides, strict=True))
    # Logprobs after a cool temperature would magnify the difference.
    scale = min([1, *(g.sampling.temperature or 1 for g in pair if g.sampling.sampled)])
    values = (oracle if raw else oracle.log_softmax(1)) + scale * (second - first)
    grain = sum(map(grain_of, sides, storages)) * shared
    recorded = Recorded(values.where(shared, -torch.inf), raw=raw, grain=grain, coarse=True)
    baseline = [oracle + _TWO_SIDES * (path - oracle) for path in block.baseline]
    rows = score(recorded, replace(block, baseline=baseline), sequence)
    chosen = torch.tensor([g.tokens[block.steps] for g in pair], device=oracle.device).T
    gaps = []
    for side in sides:  # a token that is not listed is at best as likely as the last that is
        last = side.where(side.isfinite(), torch.inf).amin(1, keepdim=True)
        gaps.append(to_numpy(side.amax(1) - side.gather(1, chosen).maximum(last).amin(1)))
    return replace(rows, logit_gap=np.maximum(np.max(gaps, 0), 0))


def _is_greedy(generations: Sequence[Generation]) -> bool:
    """Tell whether an engine meant to take its best token, with no sampling and no penalty."""
    penalised = []  # for each step that passed over better tokens: had they all come before?
    for generation in generations:
        if generation.forced or generation.sampling.drawn or generation.sampling.steered_by:
            return False
        seen = set(generation.prompt or ())
        for token, step in zip(generation.tokens, generation.top or (), strict=False):
            if better := {rival for rival in step if step[rival] > step.get(token, -math.inf)}:
                penalised.append(better <= seen)
            seen.add(token)
    steps = sum(len(generation.tokens) for generation in generations)
    return not penalised or (len(penalised) <= _RARELY * steps and not all(penalised))
