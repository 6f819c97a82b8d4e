"""Gives the verdict on two traces together. Nothing here imports torch.

A pair is `rounding` only if rounding explains every place where the two part. Three searches look
for anything else that separates them: `_unlike_requests`, `_unexplained_parting` and
`_unlike_logprobs`. They use what the model showed of each trace, and otherwise believe the settings
that the traces state.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from samebits._core.errors import UsageError
from samebits._diagnose.findings import Finding, Verdict
from samebits._diagnose.judge.comparison import compare, texts_differ
from samebits._diagnose.judge.diagnosis import Diagnosis, Settings, TracePair, same_setting
from samebits._diagnose.judge.pairing import different_prompts
from samebits._diagnose.judge.storage import ulp
from samebits._diagnose.traces.read import PLAIN_TEXT
from samebits._diagnose.traces.trace import CUTS, PENALTIES, TYPICAL_LOGIT, Detail, Sampling, Trace

# Correct fp32 engines differ by up to about 50 ULPs in their worst step.
_FP32_DRIFT = 1000 * float(ulp(TYPICAL_LOGIT, "fp32"))
_SCALING = ("temperature", *PENALTIES)  # the settings that change the gaps between logprobs

_Answer = tuple[Verdict, Finding]


def diagnose_without_model(traces: list[Trace], dtype: str | None, quantised: bool) -> Diagnosis:
    pair = compare(traces[0], traces[1], dtype) if traces[1:] else None
    if traces[0].format == PLAIN_TEXT and (pair is None or pair.identical):
        raise UsageError(
            f"{traces[0].name} is not JSON, an array file or token ids. If it is generated text, "
            "add --prompts FILE, --model MODEL and --dtype DTYPE"
        )
    diagnosis = Diagnosis("inconclusive", Finding("lone_trace"), traces, pair, dtype=dtype)
    if pair is None:
        return diagnosis
    if pair.identical:
        return diagnosis.as_identical()
    verdict, reason = _verdict_without_model(diagnosis, pair, dtype == "fp32" and not quantised)
    return replace(diagnosis, verdict=verdict, reason=reason)


def _verdict_without_model(diagnosis: Diagnosis, pair: TracePair, is_fp32: bool) -> _Answer:
    """Judge a pair that differs. Only in fp32 can a drift be surely too large for rounding."""
    (a, b), parted = diagnosis.traces, len(pair.sequences) - pair.aligned
    steps = [s.first_divergence for s in pair.sequences if s.first_divergence is not None]
    counts = {"count": parted, "total": len(pair.sequences), "first": sorted(steps)[:1]}
    finding = Finding("parted" if parted else "aligned", **counts)
    if cause := _unlike_requests(diagnosis, pair):
        return "inconclusive", finding.but(cause)
    if is_fp32 and (pair.unexplained_drift or 0) > _FP32_DRIFT:
        return "fault", Finding("fp32_drift", drift=pair.unexplained_drift)
    if cause := _unlike_logprobs(diagnosis, pair):
        return "inconclusive", cause
    if not_finite := a.not_finite or b.not_finite:
        doubt = not_finite
    elif cause := _unexplained_parting(diagnosis, pair):
        return "inconclusive", Finding("and", first=finding, second=cause)
    elif pair.unread_differences and not parted and not pair.max_drift:
        doubt = Finding("unread_differs", names=pair.unread_differences)
    elif pair.median_drift is None or (parted and not pair.max_drift):
        doubt = Finding("no_values")
    elif not pair.max_drift:
        doubt = Finding("one_sided_values")
    elif pair.printed_to:
        doubt = Finding("printed_drift", storage=pair.printed_to)
    else:
        doubt = Finding("no_baseline", drift=pair.max_drift)
    return "inconclusive", finding.but(doubt)


def verdict_with_model(diagnosis: Diagnosis, pair: TracePair, worst: Trace) -> _Answer:
    """Judge a pair. So far, `diagnosis` has the verdict that its `worst` trace got alone."""
    cause = (
        _unlike_requests(diagnosis, pair)
        or _unexplained_parting(diagnosis, pair)
        or _unlike_logprobs(diagnosis, pair)
    )
    judged = [result.judgement for result in diagnosis.results]
    reason = Finding("in_trace", trace=worst.name, finding=diagnosis.reason)
    bare = worst.detail <= Detail.TOKENS  # then the flip is all that the user has seen
    if diagnosis.verdict == "fault":
        if all(side.verdict == "fault" for side in judged):
            reason = Finding("in_both", finding=reason)
        if bare and cause and cause.kind == "distant_flip":
            reason = Finding("and", first=cause, second=reason)
        return "fault", reason
    if cause:
        if cause.kind == "distant_flip" and diagnosis.verdict != "rounding":
            cause = Finding("and", first=cause, second=reason)  # this says why it is no fault
        return "inconclusive", cause
    if diagnosis.verdict == "rounding":
        first, second = (side.ratio and side.ratio.value for side in judged)
        return "rounding", Finding("both_rounding", first=first, second=second)
    flips = {n: s for n, s in enumerate(pair.sequences) if s.oracle_margin is not None}
    if not flips:
        return "inconclusive", reason
    number, widest = max(flips.items(), key=lambda flip: flip[1].oracle_margin or 0)
    place = {"sequence": number, "step": widest.first_divergence}
    margins = {"margin": widest.oracle_margin, "allowed": widest.allowed_margin}
    near_ties = Finding("near_ties", count=len(flips), **place, **margins)
    return "inconclusive", near_ties.but(diagnosis.reason if bare else reason)


def verdict_on_difference(diagnosis: Diagnosis, pair: TracePair) -> _Answer:
    """Judge a pair under --quantised, where only the difference of the two has been judged."""
    assert diagnosis.mutual
    judged, greedy = diagnosis.mutual.judgement, diagnosis.mutual.greedy
    reason, cause = Finding("between", finding=judged.reason), _unlike_requests(diagnosis, pair)
    # Lone logprobs cannot be centred, so there a cut of the tail would pass for a fault.
    if judged.verdict != "fault" or min(t.detail for t in diagnosis.traces) < Detail.TOP_LOGPROBS:
        cause = cause or _unlike_logprobs(diagnosis, pair)
    if judged.verdict != "fault":
        cause = cause or _unexplained_parting(diagnosis, pair)
        if not (cause or greedy or pair.aligned == len(pair.sequences)):
            cause = reason.but(Finding("not_greedy"))
    return ("inconclusive", cause) if cause else (judged.verdict, reason)


def _unlike_requests(diagnosis: Diagnosis, pair: TracePair) -> Finding | None:
    """Find a difference in what the two engines were given, or in the settings that they used."""
    traces, results = diagnosis.traces, diagnosis.results
    if pair.shuffled and not results:
        return Finding("shuffled")
    if cause := different_prompts(*traces):
        return cause
    if unused := traces[0].unused + traces[1].unused:
        return Finding("unused_fields", names=unused)
    parted = pair.aligned < len(pair.sequences)
    if parted and results:
        (a, b), guessed = results, any(result.guessed for result in results)
        # A guess is too rough to compare with another penalty, so the flips' margins must tell.
        comparable = not (guessed and a.penalties and b.penalties)
        if comparable and (penalties := _unlike(a.penalties, b.penalties, keys=PENALTIES)):
            return Finding("one_sided", guessed=guessed, **penalties)
    if parted or (pair.max_drift and not results):
        names = list(_stated_differently(traces, () if results else _SCALING))
        return Finding("settings_differ", names=names) if names else None
    return None


def _unexplained_parting(diagnosis: Diagnosis, pair: TracePair) -> Finding | None:
    """Find the first sequence that parts for another reason than a near tie."""
    (a, b), results = diagnosis.traces, diagnosis.results
    penalties = next((result.penalties for result in results if result.penalties), None)
    for number, sequence in enumerate(pair.sequences):
        sides = a.generations[number], b.generations[number]
        place = {"sequence": number, "step": sequence.first_divergence}
        if sequence.first_divergence is None:
            if results and texts_differ(*sides, same_format=a.format == b.format):
                return Finding("texts_differ", **place)
            continue
        drawn = [bool(r.sampled_at) for r in results] or [side.sampling.drawn for side in sides]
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
        elif results and margin is None:
            return Finding("end_ignored", **place)
        if margin is not None and allowed is not None and margin > allowed:
            if penalties:
                return Finding("penalised_apart", settings=penalties, **place)
            return Finding("distant_flip", margin=margin, allowed=allowed, **place)
        if penalties or any(_may_overrule(side.sampling, bool(results)) for side in sides):
            continue
        for name, lead in zip("AB", sequence.margins, strict=True):
            if lead is not None and lead < 0:
                return Finding("not_its_best", side=name, margin=-lead, **place)
    return None


def _unlike_logprobs(diagnosis: Diagnosis, pair: TracePair) -> Finding | None:
    """Find a step of sampling that comes before one side's logprobs, but not the other's."""
    applied = [result.applied for result in diagnosis.results] or [{}, {}]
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
    return Finding("renormalised", trace=diagnosis.traces[side].name, cut=cuts[side], ratio=ratio)


def _may_overrule(stated: Sampling, penalties_known: bool) -> bool:
    """Tell whether the stated settings let an engine pass over its best token."""
    penalties = (getattr(stated, key) not in (None, _neutral(key)) for key in PENALTIES)
    return bool(stated.steered_by) or (not penalties_known and any(penalties))


def _neutral(key: str) -> float:
    return 1.0 if key in ("temperature", "repetition_penalty") else 0.0


def _stated_differently(traces: list[Trace], keys: Collection[str]) -> Iterator[str]:
    for sides in zip(*(trace.generations for trace in traces), strict=True):
        ours, theirs = (side.sampling for side in sides)
        yield from sorted(key for key, _ in {*ours.steered_by} ^ {*theirs.steered_by})
        for key in keys:
            stated = {getattr(ours, key), getattr(theirs, key)}
            if key == "temperature":  # a trainer often does not state the one that it applies
                stated.discard(None)
            if len({value or _neutral(key) for value in stated}) > 1:
                yield key


def _unlike(*sides: Settings, keys: Collection[str]) -> dict[str, Any] | None:
    """If the two sides differ in these settings, return a side that has some, and the settings."""
    a, b = (_only(settings, keys) for settings in sides)
    if a.keys() == b.keys() and all(same_setting(a[key], b[key]) for key in a):
        return None
    return {"side": "A" if a else "B", "settings": a or b, "other": b if a else {}}


def _only(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key in keys}
