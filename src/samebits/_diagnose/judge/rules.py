"""Three rules that stand between the statistics and a verdict. Nothing here imports torch.

1. A pair is `rounding` only if rounding explains every place where the two part: `incomparable`,
   `unexplained_parting` and `unlike_logprobs` each name something else that separates them.
2. A field that may change what the others mean is used, or the answer is `inconclusive`, and what a
   request states is only a claim: `unused_fields`, `ignored_settings` and `excuse`.
3. The oracle is tested before it accuses or clears anyone: that is `Oracle.flaw`, and
   `shared_departure` for the prompts that it was given.

`findings` holds what the model showed of each trace. Without it, the stated settings are believed.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.diagnosis import Judgement, Settings, TraceFinding, TracePair
from samebits._diagnose.judge.pair import texts_differ
from samebits._diagnose.judge.pairing import different_prompts
from samebits._diagnose.traces.trace import CUTS, PENALTIES, Detail, Sampling, Trace

if TYPE_CHECKING:
    from samebits._hf.loading import Source

_SAME_SETTING = 0.02  # relative: how far a fit to noisy logprobs may miss
_SCALING = ("temperature", *PENALTIES)  # the settings that change the gaps between logprobs


def is_drawn(sampling: Sampling) -> bool:
    """Tell whether these settings leave a token to chance. A top-k of 1 is greedy decoding."""
    return sampling.sampled and sampling.top_k != 1


def incomparable(
    pair: TracePair, traces: Sequence[Trace], findings: Sequence[TraceFinding] = ()
) -> Finding | None:
    """Find a difference in what the two engines were given, or in the settings that they used."""
    if pair.shuffled and not findings:
        return Finding("shuffled")
    if cause := different_prompts(*traces) or unused_fields(*traces):
        return cause
    parted = pair.aligned < len(pair.sequences)
    if parted and findings and (penalties := _unlike_penalties(findings)):
        return Finding("one_sided", guessed=any(f.guessed for f in findings), **penalties)
    if parted or (pair.max_drift and not findings):
        names = list(_stated_differently(traces, () if findings else _SCALING))
        return Finding("settings_differ", names=names) if names else None
    return None


def unexplained_parting(
    pair: TracePair, traces: Sequence[Trace], findings: Sequence[TraceFinding] = ()
) -> Finding | None:
    """Find the first sequence that parts for another reason than a near tie."""
    a, b = traces
    for number, sequence in enumerate(pair.sequences):
        sides = a.generations[number], b.generations[number]
        place = {"sequence": number, "step": sequence.first_divergence}
        if sequence.first_divergence is None:
            if findings and texts_differ(*sides, same_format=a.format == b.format):
                return Finding("texts_differ", **place)
            continue
        drawn = [bool(f.sampled_at) for f in findings] or [is_drawn(g.sampling) for g in sides]
        margin, allowed = sequence.oracle_margin, sequence.allowed_margin
        if None in sequence.tokens:
            ended = sequence.tokens.index(None)
            if sides[ended].cut and "".join(sides[0].text) == "".join(sides[1].text) != "":
                continue
            if sides[ended].cut:
                return Finding("cut_short", side="AB"[ended], **place)
            if margin is None:
                return Finding("stops_early", side="AB"[ended], **place)
        elif any(side.forced for side in sides):
            return Finding("given_apart", **place)
        elif any(drawn):
            names = [name for name, sampled in zip("AB", drawn, strict=True) if sampled]
            return Finding("sampled_apart", sides=names, **place)
        elif findings and margin is None:
            return Finding("end_ignored", **place)
        penalised = [finding.penalties for finding in findings if finding.penalties]
        if margin is not None and allowed is not None and margin > allowed:
            if penalised:
                return Finding("penalised_apart", settings=penalised[0], **place)
            return Finding("distant_flip", margin=margin, allowed=allowed, **place)
        if penalised or any(_may_overrule(side.sampling, bool(findings)) for side in sides):
            continue
        for name, lead in zip("AB", sequence.margins, strict=True):
            if lead is not None and lead < 0:
                return Finding("not_its_best", side=name, margin=-lead, **place)
    return None


def unlike_logprobs(
    pair: TracePair, traces: Sequence[Trace], findings: Sequence[TraceFinding] = ()
) -> Finding | None:
    """Find a step of sampling that comes before one side's logprobs, but not the other's."""
    applied = [finding.applied for finding in findings] or [{}, {}]
    if scaling := _unlike(*applied, keys=_SCALING):
        return Finding("logprobs_differ", **scaling)
    cuts = [_only(settings, CUTS) for settings in applied]
    if any(cuts) and not all(cuts):
        side = 0 if cuts[0] else 1
    elif pair.renormalised:
        side = "AB".index(pair.renormalised)
    else:
        return None
    ratio = pair.importance_ratio and pair.importance_ratio.mean
    return Finding("renormalised", trace=traces[side].name, cut=cuts[side], ratio=ratio)


def unused_fields(*traces: Trace) -> Finding | None:
    names = [name for trace in traces for part in trace.parts() for name in part.unused]
    return Finding("unused_fields", names=names) if names else None


def ignored_settings(stated: Sampling, shown: Settings) -> Settings:
    """Return the settings that an engine showed, though its request stated other values."""
    return {
        key: value
        for key, value in shown.items()
        if (claim := getattr(stated, key)) is not None
        and not math.isclose(claim, value, rel_tol=_SAME_SETTING)
    }


def excuse(judged: Judgement, trace: Trace, source: "Source") -> Finding | None:
    """Find a sign that an engine with too much error ran something other than the oracle did."""
    generations = trace.generations
    for name in dict.fromkeys(generation.weights for generation in generations):
        if source.lacks_weights_of(name):
            return Finding("quantised_weights", name=name)
    if judged.verdict != "fault":
        return None
    if steering := steered_by(trace):
        return Finding("steered", names=steering)
    if Finding("unlisted") in trace.unread:
        return Finding("unlisted_tokens")
    # Other angles or another prompt would show from the first step on.
    if judged.valued_rows and judged.onset and judged.onset.step:
        return None
    if source.template_has_date and any(generation.chat for generation in generations):
        return Finding("dated_template")
    switch = source.rope_switch
    if switch and any(len(generation.prompt or ()) <= switch for generation in generations):
        return Finding("rope_switch", length=switch)
    return None


def shared_departure(
    pair: TracePair, traces: Sequence[Trace], findings: Sequence[TraceFinding]
) -> Finding | None:
    """Find a token that two texts share, though the oracle would never choose it.

    With no logprobs and no prompt ids, that speaks against our reading of the prompt, as when the
    engines applied a chat template, at least as much as against both engines.
    """
    if max(trace.detail for trace in traces) > Detail.TOKENS:
        return None
    for number, sequence in enumerate(pair.sequences):
        if any(trace.generations[number].prompt_text for trace in traces):
            shared = findings[0].choices.get(number, [])[: sequence.first_divergence]
            for step, choice in enumerate(shared):
                if choice.gap > choice.allowed:
                    return Finding("shared_departure", sequence=number, step=step)
    return None


def steered_by(trace: Trace) -> list[str]:
    """Name the stated settings that overrule the best token, such as a grammar."""
    return [key for generation in trace.generations for key, _ in generation.sampling.steered_by]


def _may_overrule(stated: Sampling, penalties_known: bool) -> bool:
    """Tell whether the stated settings let an engine pass over its best token."""
    penalties = (getattr(stated, key) not in (None, _neutral(key)) for key in PENALTIES)
    return bool(stated.steered_by) or (not penalties_known and any(penalties))


def _neutral(key: str) -> float:
    return 1.0 if key in ("temperature", "repetition_penalty") else 0.0


def _stated_differently(traces: Sequence[Trace], keys: Collection[str]) -> Iterator[str]:
    for sides in zip(*(trace.generations for trace in traces), strict=True):
        ours, theirs = (side.sampling for side in sides)
        yield from sorted(key for key, _ in {*ours.steered_by} ^ {*theirs.steered_by})
        for key in keys:
            stated = {getattr(ours, key), getattr(theirs, key)}
            if key == "temperature":  # a trainer often does not state the one that it applies
                stated.discard(None)
            if len({value or _neutral(key) for value in stated}) > 1:
                yield key


def _unlike_penalties(findings: Sequence[TraceFinding]) -> dict[str, Any] | None:
    a, b = findings
    if a.penalties and b.penalties and (a.guessed or b.guessed):
        return None  # a guess is too rough to compare, so the margins at the flips must tell
    return _unlike(a.penalties, b.penalties, keys=PENALTIES)


def _unlike(*sides: Settings, keys: Collection[str]) -> dict[str, Any] | None:
    """If the two sides differ in these settings, return a side that has some, and the settings."""
    a, b = (_only(settings, keys) for settings in sides)
    if a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=_SAME_SETTING) for k in a):
        return None
    return {"side": "A" if a else "B", "settings": a or b, "other": b if a else {}}


def _only(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key in keys}
