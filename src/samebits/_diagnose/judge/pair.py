"""Two traces side by side, with no model: where they part, and how far apart they were before."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from samebits._core.errors import UsageError
from samebits._diagnose.judge import drift
from samebits._diagnose.judge.drift import StepDrift
from samebits._diagnose.judge.evidence import Floats, ImportanceRatio, importance_ratio
from samebits._diagnose.judge.pairing import check_pairing, seem_shuffled
from samebits._diagnose.judge.storage import (
    MANTISSA_BITS,
    TYPICAL_LOGIT,
    grid_of,
    storage_of,
    ulp,
    usual_grid,
)
from samebits._diagnose.traces.trace import Generation, Step, Token, Trace, shown

_ENOUGH_STEPS = 8  # for a median drift to be typical. Chosen by judgement


@dataclass(frozen=True)
class SequencePair:
    """One sequence. A margin is how far a side put its own token above the other side's."""

    first_divergence: int | None
    lengths: tuple[int, int]
    tokens: tuple[int | str | None, int | str | None] = (None, None)  # None where a side had ended
    margins: tuple[float | None, float | None] = (None, None)
    margins_ulp: tuple[float | None, float | None] = (None, None)
    ulp: float | None = None
    max_drift: float | None = None


@dataclass(frozen=True)
class TracePair:
    sequences: list[SequencePair]
    aligned: int
    aligned_share: float
    compared_steps: int  # that both sides computed from the same tokens, and have values for
    max_drift: float | None
    median_drift: float | None
    identical: bool
    ulp_basis: str | None
    prompt_steps: int  # of the compared steps
    differing_prompt_steps: int
    max_prompt_drift: float | None
    importance_ratio: ImportanceRatio | None  # B's probability of each shared token over A's
    renormalised: str | None  # A or B, if cutting off the tail explains why its values are higher
    unexplained_drift: float | None  # in a typical step, less that and less coarse storage
    printed_to: str | None  # such as "2 decimals", if that explains all of the drift
    unread_differences: list[str]
    shuffled: bool  # nothing but their lines pairs the sequences, and those seem wrong


def compare(a: Trace, b: Trace, dtype: str | None = None) -> TracePair:
    """The sequences must be in the same order."""
    check_pairing(a, b)
    a, b = _in_common_terms(a, b)
    spacing, storages = _Spacing.of(a, b, dtype), [storage_of(a), storage_of(b)]
    sequences, outputs, prompts = [], [], []
    for one, other in zip(a.generations, b.generations, strict=True):
        outputs.append(drift.step_drifts(one, other, storages))
        scored = drift.last_tokens(one.scored_prompt, other.scored_prompt)
        prompts.append(drift.step_drifts(scored[0], scored[1], storages) if scored else [])
        largest = max(_drifts([outputs[-1], prompts[-1]]), default=None)
        sequences.append(replace(_parting(one, other, spacing), max_drift=largest))
    aligned = sum(one.first_divergence is None for one in sequences)
    drifts, prompt_drifts = _drifts(outputs + prompts), _drifts(prompts)
    stated = list({one.sampling for one in (*a.generations, *b.generations)})
    renormalised = drift.renormalised_side(_valued(outputs), stated)
    typical = [_unexplained(outputs, bool(renormalised)), _unexplained(prompts, False)]
    unread = _unread_differences(a, b)
    printed = [storage.name for storage in storages if storage.name not in MANTISSA_BITS]
    within = all((step.drift or 0) <= step.grain for step in _valued(outputs + prompts))
    return TracePair(
        sequences,
        aligned,
        aligned / len(sequences),
        len(drifts),
        max(drifts, default=None),
        float(np.median(drifts)) if drifts else None,
        identical=[one.tokens for one in a.parts()] == [one.tokens for one in b.parts()]
        and all(step.same for steps in outputs + prompts for step in steps)
        and a.evidence == b.evidence
        and not (unread or a.nonfinite or b.nonfinite),
        ulp_basis=spacing.basis if any(one.ulp for one in sequences) else None,
        prompt_steps=len(prompt_drifts),
        differing_prompt_steps=sum(not step.same for step in _valued(prompts)),
        max_prompt_drift=max(prompt_drifts, default=None),
        importance_ratio=importance_ratio([[s.log_ratio for s in steps] for steps in outputs]),
        renormalised=renormalised,
        unexplained_drift=max((one for one in typical if one is not None), default=None),
        printed_to=printed[0] if printed and within else None,
        unread_differences=unread,
        shuffled=seem_shuffled(a, b),
    )


def _valued(sequences: list[list[StepDrift]]) -> list[StepDrift]:
    return [step for steps in sequences for step in steps if step.drift is not None]


def _drifts(sequences: list[list[StepDrift]]) -> list[float]:
    return [step.drift or 0.0 for step in _valued(sequences)]


def _unexplained(sequences: list[list[StepDrift]], renormalised: bool) -> float | None:
    steps = _valued(sequences)
    left = [(step.residual if renormalised else step.drift or 0) - step.grain for step in steps]
    return max(float(np.median(left)), 0.0) if len(steps) >= _ENOUGH_STEPS else None


def _unread_differences(a: Trace, b: Trace) -> list[str]:
    names: set[str] = set()
    for pair in zip(a.generations, b.generations, strict=True):
        prompts = [one.scored_prompt or Generation([]) for one in pair]
        for one, other in (pair, prompts):
            names |= {name for name, _ in one.unread.items() ^ other.unread.items()}
            if one.tokens == other.tokens and one.clamped != other.clamped:
                names.add("clamped or null logprobs")
        if _texts_differ(*pair) and a.format == b.format:
            names.add("the generated text")
        if prompts[0].tokens != prompts[1].tokens:
            names.add("which prompt tokens have logprobs")
    return sorted(names)


def _texts_differ(one: Generation, other: Generation) -> bool:
    """Beyond their tokens. A stream may spell the same tokens otherwise than a whole reply."""
    texts = {"".join(side.text) for side in (one, other)} - {""}
    alike = (len(one.text) > 1) == (len(other.text) > 1)
    return len(texts) > 1 and alike and one.tokens == other.tokens


def _parting(one: Generation, other: Generation, spacing: "_Spacing") -> SequencePair:
    found = SequencePair(None, (len(one.tokens), len(other.tokens)))
    common = drift.common_steps(one, other)
    if one.tokens[:common] != other.tokens[:common]:
        return _at_flip(found, one, other, common - 1, spacing)
    if one.tokens == other.tokens:
        return found
    tokens = [shown(g.tokens[common]) if g.tokens[common:] else None for g in (one, other)]
    return replace(found, first_divergence=common, tokens=(tokens[0], tokens[1]))


def _in_common_terms(a: Trace, b: Trace) -> tuple[Trace, Trace]:
    """Both as text, if one has no ids; otherwise with ids for every text that only one id has."""
    everything = [*a.parts(), *b.parts()]
    spellings = {n: text for one in everything for n, text in one.spellings.items()}
    kinds = {type(token) for one in everything for token in one.tokens}
    if not spellings and len(kinds) > 1:
        raise UsageError(
            "one trace has token ids and the other has only their text. "
            "Add --model and --dtype, so that the model's tokenizer can pair them"
        )
    uses = Counter(spellings.values())
    ids: dict[Token, Token] = {text: n for n, text in spellings.items() if uses[text] == 1}
    if len(kinds) > 1:
        ids |= {n: text for n, text in spellings.items() if uses[text] > 1}

    def converted(one: Generation) -> Generation:
        top = one.top and [
            {t if ids.get(t) in step else ids.get(t, t): v for t, v in step.items()}
            for step in one.top
        ]
        scored = one.scored_prompt and converted(one.scored_prompt)
        return replace(
            one, tokens=[ids.get(t, t) for t in one.tokens], top=top, scored_prompt=scored
        )

    a, b = (replace(t, generations=[converted(one) for one in t.generations]) for t in (a, b))
    return a, b


@dataclass(frozen=True)
class _Spacing:
    """How to tell one ULP of the logits at a step."""

    dtype: str
    grid: float | None
    basis: str

    @staticmethod
    def of(a: Trace, b: Trace, dtype: str | None) -> "_Spacing":
        dtype = dtype if dtype in MANTISSA_BITS else None
        raw = [t for t in (a, b) if t.evidence == "full logits"]
        if raw:
            stored = [name for t in raw if (name := storage_of(t).name) in MANTISSA_BITS]
            dtype = dtype or min(stored, key=MANTISSA_BITS.__getitem__, default="fp32")
            return _Spacing(dtype, None, f"of {dtype}, at the size of the top logit")
        if grid := max(usual_grid(a) or 0, usual_grid(b) or 0):
            return _Spacing("", grid, "of the 16-bit logits, read from the gaps between logprobs")
        dtype = dtype or "fp32"
        return _Spacing(dtype, None, f"of {dtype}, assuming logits between 16 and 32")

    def at(self, steps: list[Step | Floats]) -> float:
        if tops := [float(step.max()) for step in steps if not isinstance(step, dict)]:
            return float(ulp(max(map(abs, tops)), self.dtype))
        if self.grid is None:
            return float(ulp(TYPICAL_LOGIT, self.dtype))
        grids = [grid_of(np.array(list(s.values()))) for s in steps if isinstance(s, dict)]
        # A few gaps can all be even by chance, so a step is at most one binade above the usual.
        return min(min(filter(None, grids), default=self.grid), 2 * self.grid)


def _at_flip(
    found: SequencePair, one: Generation, other: Generation, at: int, spacing: _Spacing
) -> SequencePair:
    steps = [next(drift.steps_of(side, at + 1, at)) for side in (one, other)]
    x, y = one.tokens[at], other.tokens[at]

    def margin(step: Step | Floats, own: Token, rival: Token) -> float | None:
        high, low = drift.value_at(step, own), drift.value_at(step, rival)
        return None if high is None or low is None else high - low

    margins = margin(steps[0], x, y), margin(steps[1], y, x)
    found = replace(found, first_divergence=at, tokens=(shown(x), shown(y)), margins=margins)
    if margins == (None, None):
        return found
    unit = spacing.at(steps)
    first, second = (None if m is None else round(m / unit, 2) for m in margins)
    return replace(found, margins_ulp=(first, second), ulp=unit)
