"""One or two traces, judged against the model that should have produced them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samebits._core.text import figure
from samebits._diagnose.judge.diagnosis import (
    IDENTICAL,
    Diagnosis,
    TraceFinding,
    as_renormalised,
    not_finite,
)
from samebits._diagnose.judge.drift import last_tokens
from samebits._diagnose.judge.evidence import Estimate, quotient
from samebits._diagnose.judge.finding import finding_of
from samebits._diagnose.judge.judge import MIN_ROWS, doubted
from samebits._diagnose.judge.pair import compare
from samebits._diagnose.judge.pairing import in_order_of
from samebits._diagnose.judge.quantised import judge_against_each_other
from samebits._diagnose.judge.reference import Reference
from samebits._diagnose.judge.rescore import rescore
from samebits._diagnose.judge.resolve import resolve
from samebits._diagnose.judge.vocabulary import Vocabulary
from samebits._diagnose.traces.trace import Generation, Trace
from samebits._hf.loading import Source, load_model

_WORST_FIRST = ("fault", "inconclusive", "rounding")


def diagnose_with_model(
    traces: list[Trace],
    source: Source,
    dtype: str,
    *,
    greedy: bool = False,
    quantised: bool = False,
    device: str | None = None,
    report: Callable[[str], None] = lambda text: None,
) -> Diagnosis:
    # Everything that can be refused is refused before the weights are read.
    vocabulary = Vocabulary(source)
    traces = [resolve(trace, vocabulary) for trace in traces]
    pair = None
    if len(traces) == 2:
        traces[1] = in_order_of(*traces)  # prompts that were text on one side can pair now
        pair = compare(traces[0], traces[1], dtype)
    report(f"loading {source.name}")
    reference = Reference(source, load_model(source, "bf16" if dtype == "fp8" else dtype, device))
    found = Diagnosis(
        "inconclusive",
        "the traces share no step",
        traces,
        pair,
        model=source.name,
        dtype=dtype,
        oracle_dtype=reference.oracle_dtype,
        decode=source.tokenizer and source.tokenizer.decode,
    )
    if quantised:
        found = _against_each_other(found, reference, report)
    else:
        found = _against_oracle(found, reference, greedy, report)
    if pair and pair.identical and found.verdict != "fault":
        return replace(found, verdict="identical", reason=IDENTICAL)
    cuts = [finding.renormalised_after for finding in found.findings]
    if pair and cuts.count(None) == 1:
        side = int(cuts[0] is None)
        return as_renormalised(found, "AB"[side], cuts[side])
    return as_renormalised(found, pair.renormalised if pair else None, None)


def _against_oracle(
    found: Diagnosis, reference: Reference, greedy: bool, report: Callable[[str], None]
) -> Diagnosis:
    traces = found.traces
    parts = [part for trace in traces for part in (trace, trace.scored_prompts())]
    judged = [
        finding_of(evidence, greedy) if evidence.trace.token_count else None
        for evidence in rescore(parts, reference, report)
    ]
    findings = [
        _with_prompts(judged[2 * side], judged[2 * side + 1], [trace])
        for side, trace in enumerate(traces)
    ]
    verdicts = [finding.judgement.verdict for finding in findings]
    worst = min(verdicts, key=_WORST_FIRST.index)
    reason = findings[verdicts.index(worst)].judgement.reason
    if verdicts == ["rounding"] * 2:
        first, second = (figure(r.value) for f in findings if (r := f.judgement.ratio))
        reason = f"the traces' errors are {first}× and {second}× that of baseline paths"
    elif len(traces) == 2:
        both = "both traces have one; " if verdicts == ["fault"] * 2 else ""
        reason = f"{both}in {traces[verdicts.index(worst)].name}, {reason}"
    gap = _likelihood_gap(*findings) if len(traces) == 2 else None
    return replace(found, verdict=worst, reason=reason, findings=findings, likelihood_gap=gap)


def _against_each_other(
    found: Diagnosis, reference: Reference, report: Callable[[str], None]
) -> Diagnosis:
    inputs = "fp8" if found.dtype == "fp8" else "int8"
    a, b = found.traces
    shared = [_shared_prompt(*pair) for pair in zip(a.generations, b.generations, strict=True)]
    prompts = [replace(t, generations=[s[n] for s in shared]) for n, t in enumerate((a, b))]
    outputs, scored = (
        judge_against_each_other(x, y, reference, inputs, report) for x, y in ((a, b), prompts)
    )
    if outputs is None and scored is None:
        return found
    mutual = _with_prompts(outputs, scored, found.traces)
    assert found.comparison is not None
    if mutual.judgement.verdict == "fault" and found.comparison.shuffled:
        mutual = replace(mutual, judgement=doubted(mutual.judgement, "their order seems to differ"))
    verdict = mutual.judgement.verdict
    if verdict == "fault" and found.comparison.renormalised:  # lone logprobs cannot be centred
        verdict = verdict if "top-" in a.evidence and "top-" in b.evidence else "inconclusive"
    reason = f"between the two traces, {mutual.judgement.reason}"
    return replace(found, verdict=verdict, reason=reason, mutual=mutual)


def _shared_prompt(one: Generation, other: Generation) -> list[Generation]:
    scored = last_tokens(one.scored_prompt, other.scored_prompt) or [Generation([])] * 2
    before = (one.prompt or [])[: -len(scored[0].tokens)]
    return [replace(side, prompt=before) for side in scored]


def _with_prompts(
    outputs: TraceFinding | None, prompts: TraceFinding | None, traces: list[Trace]
) -> TraceFinding:
    """One finding from those on generated tokens and on prompts' logprobs."""
    if prompts:
        reason = f"in the prompts' logprobs, {prompts.judgement.reason}"
        prompts = replace(prompts, judgement=replace(prompts.judgement, reason=reason))
    parts = [part for part in (outputs, prompts) if part]

    def rank(part: TraceFinding) -> int:
        """A part that is only too short to clear an engine does not overrule the other."""
        judged = part.judgement
        if judged.verdict == "inconclusive" and judged.valued_rows < MIN_ROWS and not judged.strays:
            return len(_WORST_FIRST)
        return _WORST_FIRST.index(judged.verdict)

    found, *rest = sorted(parts, key=rank)
    notes = [f"Also: {part.judgement.reason} ({part.judgement.verdict})." for part in rest]
    judged = found.judgement
    if judged.verdict != "fault" and (broken := next(filter(None, map(not_finite, traces)), None)):
        judged = doubted(judged, broken)
    unknown: list[int | None] = [None] * len(traces[0].generations)
    firsts = outputs.first_divergences if outputs else unknown
    return replace(found, judgement=judged, notes=(*found.notes, *notes), first_divergences=firsts)


def _likelihood_gap(first: TraceFinding, second: TraceFinding) -> Estimate | None:
    """By logit gaps: likelihoods would mostly say which side wandered into an easier text."""
    shared = [number for number in first.logit_gaps if number in second.logit_gaps]
    gaps = np.array([first.logit_gaps[number] - second.logit_gaps[number] for number in shared])
    return quotient(gaps, np.ones(len(gaps)), np.array(shared)).estimate() if shared else None
