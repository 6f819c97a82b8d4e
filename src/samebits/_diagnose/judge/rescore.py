"""Feeding traces' own tokens to the oracle and the baseline paths, each text once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from samebits._diagnose.judge.gather import Evidence, recorded_in
from samebits._diagnose.judge.reading import Reading, fit_reading
from samebits._diagnose.judge.reference import BLOCK, SUSPECT_ROWS, Block, Reference
from samebits._diagnose.traces.trace import Generation, Sampling, Trace
from samebits._hf.paths import Text

_FIT_ROWS = 48  # from which a reading is fitted: a bound on time
_TOO_FEW_TO_FIT = 4  # any reading would fit fewer. Chosen by judgement


def rescore(
    traces: Sequence[Trace], reference: Reference, report: Callable[[str], None]
) -> list[Evidence]:
    found = [Evidence(trace, reference) for trace in traces]
    sharing = _sharing(found)
    passes: dict[Text, Iterator[Block]] = {}
    tried = [0] * len(traces)
    for text, members in sharing.items():
        valued = [side for side, n in members if _has_values(traces[side].generations[n])]
        passes[text] = reference.blocks(text, any(tried[side] < SUSPECT_ROWS for side in valued))
        for side in valued:
            tried[side] += min(len(text.tokens), BLOCK)
    for done, (text, members) in enumerate(sharing.items()):
        report(f"rescoring text {done + 1} of {len(sharing)}")
        for side, number in members:
            one = traces[side].generations[number]
            if _has_values(one) and one.sampling not in found[side].readings:
                found[side].readings[one.sampling] = _reading(traces[side], one.sampling, passes)
        for block in passes.pop(text):
            for side, number in members:
                found[side].add(block, number)
    return found


def text_of(one: Generation, steps: int | None = None) -> Text:
    ids: Any = tuple(one.prompt or ()), tuple(one.tokens[:steps])
    return Text(*ids)


def _sharing(found: list[Evidence]) -> dict[Text, list[tuple[int, int]]]:
    """The sides and sequences that have each text. An exact repeat is no further evidence."""
    sharing: dict[Text, list[tuple[int, int]]] = {}
    for side, evidence in enumerate(found):
        generations = evidence.trace.generations
        for number, one in enumerate(generations):
            if one.tokens:
                members = sharing.setdefault(text_of(one), [])
                twins = (n for s, n in members if s == side and repeats(one, generations[n]))
                if (twin := next(twins, None)) is None:
                    members.append((side, number))
                else:
                    evidence.twins[number] = twin
    return sharing


def _reading(trace: Trace, stated: Sampling, passes: dict[Text, Iterator[Block]]) -> Reading:
    """From the first blocks of some texts, which are then put back."""
    blocks, rows = [], 0
    for one in trace.generations:
        if rows >= _FIT_ROWS:
            break
        if one.sampling == stated and _has_values(one) and (text := text_of(one)) in passes:
            block = next(passes[text])
            passes[text] = chain([block], passes[text])
            blocks.append((recorded_in(one, block), block))
            rows += int((blocks[-1][0].counts > 0).sum())
    return fit_reading(blocks, stated) if rows >= _TOO_FEW_TO_FIT else Reading()


def _has_values(one: Generation) -> bool:
    return bool(one.logits or one.top)


def repeats(one: Generation, other: Generation) -> bool:
    """Whether two sequences with the same text have the same values."""
    if one.logits and other.logits:
        ends = range(len(one.tokens))
        return all(
            np.array_equal(one.logits.read(at, at + BLOCK), other.logits.read(at, at + BLOCK))
            for at in ends[::BLOCK]
        )
    return one.top == other.top
