"""Measures where two traces part, and how far their logprobs drift until then."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from samebits._core.errors import UsageError
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.diagnosis import SequencePair, TracePair, importance_ratio
from samebits._diagnose.judge.pairing import different_prompts, seem_shuffled
from samebits._diagnose.judge.storage import MANTISSA_BITS, grid_of, storage_of, ulp, usual_grid
from samebits._diagnose.traces.contrast import Contrast, Differs, StepDrift, contrast, rows_of
from samebits._diagnose.traces.trace import (
    TYPICAL_LOGIT,
    Detail,
    Generation,
    Name,
    Sampling,
    Token,
    Trace,
    shown,
)

_ENOUGH_STEPS = 8  # for a median drift to be typical
_SURE = 4  # standard deviations by which a renormalised side must be higher more often
_AGAINST = 0.1  # the most that its steps may move the other way, as a share of the shift
_WHOLE_SHARE = 0.1  # of steps, in which only that side lists all the probability that is left


def compare(a: Trace, b: Trace, dtype: str | None = None) -> TracePair:
    """Compare two traces whose sequences are in the same order."""
    a, b = _in_common_terms(a, b)
    pairs = list(zip(a.generations, b.generations, strict=True))
    storages = [storage_of(a), storage_of(b)]
    grid = max(usual_grid(a) or 0, usual_grid(b) or 0)
    if dtype not in MANTISSA_BITS:
        stored = [storage_of(trace).dtype for trace in (a, b) if trace.detail is Detail.LOGITS]
        dtype = next((name for name in MANTISSA_BITS if name in stored), "fp32")
    outputs = [contrast(_comparable(x, y), _comparable(y, x)) for x, y in pairs]
    scored = [contrast(*shared_prompt(x, y)) for x, y in pairs]
    sequences = [
        replace(_parting(pair, output, dtype, grid), max_drift=_largest([output, prompt]))
        for pair, output, prompt in zip(pairs, outputs, scored, strict=True)
    ]
    steps, prompt_steps = _valued(outputs + scored), _valued(scored)
    side = _renormalised_side(_valued(outputs), {g.sampling for pair in pairs for g in pair})

    def beyond_storage(step: StepDrift, centred: bool = False) -> float:
        grain = max(float(storage.spacing(np.array([step.size]))[0]) for storage in storages)
        return max((step.residual if centred else step.drift or 0) - grain, 0)

    typical = [
        float(np.median([beyond_storage(step, centred) for step in part]))
        for part, centred in ((_valued(outputs), bool(side)), (prompt_steps, False))
        if len(part) >= _ENOUGH_STEPS
    ]
    printed = [storage.digits for storage in storages if storage.digits]
    aligned, unread = sum(not sequence.parts for sequence in sequences), _unread_differences(a, b)
    return TracePair(
        sequences,
        aligned,
        aligned / len(sequences),
        len(steps),
        _largest(outputs + scored),
        float(np.median([step.drift or 0 for step in steps])) if steps else None,
        identical=aligned == len(sequences)
        and all(step.same for part in outputs + scored for step in part.drifts)
        and a.detail is b.detail
        and not (unread or a.not_finite or b.not_finite or different_prompts(a, b)),
        ulp_dtype=None if grid else dtype,
        prompt_steps=len(prompt_steps),
        differing_prompt_steps=sum(not step.same for step in prompt_steps),
        max_prompt_drift=_largest(scored),
        importance_ratio=importance_ratio([[s.log_ratio for s in c.drifts] for c in outputs]),
        renormalised=side,
        unexplained_drift=max(typical, default=None),
        printed_to=printed[0] if printed and not any(map(beyond_storage, steps)) else None,
        unread_differences=unread,
        shuffled=seem_shuffled(a, b),
    )


def shared_prompt(a: Generation, b: Generation) -> list[Generation]:
    """Cut two scored prompts to the last tokens that both have, with what came before those."""
    if not (a.scored_prompt and b.scored_prompt):
        return [Generation([])] * 2
    count = min(len(a.scored_prompt.tokens), len(b.scored_prompt.tokens))
    before = a.prompt[:-count] if a.prompt else None
    return [
        replace(g, tokens=g.tokens[-count:], top=g.top and g.top[-count:], prompt=before)
        for g in (a.scored_prompt, b.scored_prompt)
    ]


def same_values(a: Generation, b: Generation) -> bool:
    """Tell whether two sequences with the same tokens also have the same logprobs or logits."""
    rows = zip(*(rows_of(side, len(side.tokens)) for side in (a, b)), strict=False)
    return all(np.array_equal(x, y) for x, y in rows)


def _comparable(ours: Generation, theirs: Generation) -> Generation:
    """Drop the count of tokens, and the text if both sides have tokens. Servers differ in those."""
    return replace(ours, counted=None, text=() if ours.tokens and theirs.tokens else ours.text)


def _valued(contrasts: Iterable[Contrast]) -> list[StepDrift]:
    return [step for part in contrasts for step in part.drifts if step.drift is not None]


def _largest(contrasts: Iterable[Contrast]) -> float | None:
    return max((step.drift or 0.0 for step in _valued(contrasts)), default=None)


def _parting(
    sides: tuple[Generation, ...], output: Contrast, dtype: str, grid: float
) -> SequencePair:
    """Describe where a sequence parts. `grid` is the usual ULP of its logits, or 0 if unknown."""
    lengths, parting = (len(sides[0].tokens), len(sides[1].tokens)), output.parting
    if parting and parting.what is Differs.TEXT and any(g.only_text for g in sides):
        return SequencePair(None, lengths, parting.character, parting.values)
    if sides[0].tokens == sides[1].tokens or any(g.only_text for g in sides):
        return SequencePair(None, lengths)
    at = parting.step if parting else 0
    x, y = (shown(g.tokens[at]) if g.tokens[at:] else None for g in sides)
    if not parting or parting.margins == (None, None):
        return SequencePair(at, lengths, tokens=(x, y))
    rows = [next(rows_of(g, at + 1, at)) for g in sides]
    tops = [abs(row.max()) for row in rows if not isinstance(row, dict)]
    unit = float(ulp(max(tops, default=TYPICAL_LOGIT), dtype))
    if grid and not tops:
        grids = [grid_of(np.array([*row.values()])) for row in rows if isinstance(row, dict)]
        # A few gaps can all be even by chance, so a step is at most one binade above the usual.
        unit = min(min(filter(None, grids), default=grid), 2 * grid)
    first, second = (None if m is None else round(m / unit, 2) for m in parting.margins)
    return SequencePair(at, lengths, None, (x, y), parting.margins, (first, second), unit)


def _unread_differences(a: Trace, b: Trace) -> list[Name]:
    """Name the values that cannot be judged, but differ and so rule out `identical`."""
    names: list[Name] = []
    for pair in zip(a.generations, b.generations, strict=True):
        prompts = [generation.scored_prompt or Generation([]) for generation in pair]
        for ours, theirs in (pair, prompts):
            x, y = ours.unread, theirs.unread
            names += [name for name in x | y if repr(x.get(name)) != repr(y.get(name))]
            if ours.tokens == theirs.tokens and ours.clamped != theirs.clamped:
                names.append(Finding("clamped_values"))
        if texts_differ(*pair, same_format=a.format == b.format):
            names.append(Finding("text"))
        if prompts[0].tokens != prompts[1].tokens:
            names.append(Finding("scored_tokens"))
    return list(dict.fromkeys(names))


def texts_differ(a: Generation, b: Generation, same_format: bool) -> bool:
    """Tell whether the same tokens came with other text.

    Two servers, or a stream and a whole reply, may spell the same tokens differently. So their
    texts count only where the tokens stop short of the text.
    """
    texts = {"".join(side.text) for side in (a, b)} - {""}
    spelt_alike = same_format and (len(a.text) > 1) == (len(b.text) > 1)
    return len(texts) > 1 and (spelt_alike or a.cut or b.cut) and a.tokens == b.tokens != []


def _in_common_terms(a: Trace, b: Trace) -> tuple[Trace, Trace]:
    """Name tokens alike in both traces: by id where a text has only one, and otherwise by text."""
    everything = [*a.parts(), *b.parts()]
    spellings = {n: text for part in everything for n, text in part.spellings.items()}
    kinds = {type(token) for part in everything for token in part.tokens}
    textless = any(g.tokens and not any(g.text) for g in (*a.generations, *b.generations))
    if (not spellings and len(kinds) > 1) or (textless and Detail.TEXT in (a.detail, b.detail)):
        raise UsageError(
            "one trace has tokens or ids, and the other has only their text. "
            "Add --model and --dtype, so that the model's tokenizer can pair them"
        )
    uses = Counter(spellings.values())
    ids: dict[Token, Token] = {text: n for n, text in spellings.items() if uses[text] == 1}
    if len(kinds) > 1:
        ids |= {n: text for n, text in spellings.items() if uses[text] > 1}

    def converted(generation: Generation) -> Generation:
        top = generation.top and [
            {t if ids.get(t) in step else ids.get(t, t): v for t, v in step.items()}
            for step in generation.top
        ]
        tokens = [ids.get(token, token) for token in generation.tokens]
        scored = generation.scored_prompt and converted(generation.scored_prompt)
        return replace(
            generation, tokens=tokens, top=top, scored_prompt=scored, spellings=spellings
        )

    a, b = (replace(t, generations=[*map(converted, t.generations)]) for t in (a, b))
    return a, b


def _renormalised_side(steps: list[StepDrift], stated: Collection[Sampling]) -> str | None:
    """Return A or B, if its logprobs are higher in just the way that cutting the tail makes them.

    That raises all of a step's logprobs by one amount, for top-p at most -log(top_p). Rounding
    moves them either way.
    """
    sign = 1 if sum(step.shift for step in steps) > 0 else -1
    shifts = sign * np.array([step.shift for step in steps])
    up, down = shifts[shifts > 0], -shifts[shifts < 0]
    if (
        len(up) - len(down) <= _SURE * math.sqrt(len(up) + len(down))
        or down.sum() > _AGAINST * up.sum()
        or sum(step.residual for step in steps) > shifts.sum()
    ):
        return None
    cuts = [sampling for sampling in stated if sampling.cuts_tail]
    bound = max((-math.log(cut.top_p or 1) or math.inf for cut in cuts), default=0.0)
    if any((cut.top_k or 0) > 0 or cut.min_p for cut in cuts):
        bound = math.inf
    within = np.maximum(up - bound, 0).sum() <= _AGAINST * up.sum()
    whole = sign * sum(step.whole for step in steps) >= _WHOLE_SHARE * len(steps)
    return ("A" if sign > 0 else "B") if within or whole else None
