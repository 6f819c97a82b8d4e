"""One or two traces, judged against the model that should have produced them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from samebits._diagnose.findings import GRAVITY, Finding, Verdict
from samebits._diagnose.judge import rules
from samebits._diagnose.judge.diagnosis import (
    MIN_ROWS,
    Diagnosis,
    Estimate,
    SequencePair,
    TraceFinding,
    TracePair,
)
from samebits._diagnose.judge.evidence import Evidence
from samebits._diagnose.judge.judge import quotient
from samebits._diagnose.judge.oracle import Oracle
from samebits._diagnose.judge.pair import compare, same_values, shared_prompt
from samebits._diagnose.judge.pairing import in_order_of
from samebits._diagnose.judge.quantised import judge_difference
from samebits._diagnose.judge.resolve import resolve, text_of
from samebits._diagnose.judge.storage import storage_of
from samebits._diagnose.judge.vocabulary import Vocabulary
from samebits._diagnose.traces.trace import Detail, Trace
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text

_Progress = Callable[[str], None]


def diagnose_with_model(
    traces: list[Trace],
    source: Source,
    dtype: str,
    greedy: bool,
    quantised: bool,
    device: str | None,
    on_progress: _Progress,
) -> Diagnosis:
    @cache
    def load_oracle() -> Oracle:  # as late as possible, so that bad input is refused first
        on_progress(f"loading {source.name}")
        if dtype == "fp8":
            return Oracle(source, load_model(source, "bf16", device), "fp8")
        inputs = "int8" if quantised or source.is_quantised_gguf else None
        return Oracle(source, load_model(source, dtype, device), inputs)

    vocabulary = Vocabulary(source, load_oracle)
    traces, pair = [resolve(trace, vocabulary) for trace in traces], None
    if len(traces) == 2:
        traces[1] = in_order_of(*traces)  # prompts that were text on one side can pair now
        pair = compare(traces[0], traces[1], dtype)
    oracle = load_oracle()
    diagnosis = Diagnosis(
        "inconclusive",
        Finding("no_shared_step"),
        traces,
        pair,
        model=source.name,
        dtype=dtype,
        oracle_dtype=oracle.dtype,
        yardstick=oracle.yardstick,
        decode=source.tokenizer and source.tokenizer.decode,
    )
    if pair and quantised:
        diagnosis = _against_each_other(diagnosis, pair, oracle, on_progress)
    else:
        diagnosis = _against_oracle(diagnosis, oracle, greedy, on_progress)
    if pair and pair.identical and diagnosis.verdict != "fault":
        reason = Finding("identical", bare=traces[0].detail <= Detail.TOKENS)
        return replace(diagnosis, verdict="identical", reason=reason)
    return diagnosis


def _against_oracle(
    diagnosis: Diagnosis, oracle: Oracle, greedy: bool, on_progress: _Progress
) -> Diagnosis:
    traces = diagnosis.traces
    evidence = [(Evidence(t, oracle), Evidence(t.scored_prompts(), oracle)) for t in traces]
    _gather([part for parts in evidence for part in parts], oracle, on_progress)
    findings = [
        _joined(outputs.finding(greedy), prompts.finding(greedy), [outputs.trace], oracle)
        for outputs, prompts in evidence
    ]
    pair = diagnosis.comparison
    if pair and (doubt := rules.shared_departure(pair, traces, findings)):
        findings = [
            replace(f, judgement=f.judgement.mark_inconclusive(doubt))
            if f.judgement.verdict == "fault"
            else f
            for f in findings
        ]
    worst = max(range(len(traces)), key=lambda n: GRAVITY.index(findings[n].judgement.verdict))
    judged = findings[worst].judgement
    diagnosis = replace(diagnosis, verdict=judged.verdict, reason=judged.reason, findings=findings)
    if pair is None:
        return diagnosis
    ends = oracle.source.end_tokens
    sequences = [_with_margin(s, n, traces, findings, ends) for n, s in enumerate(pair.sequences)]
    pair = replace(pair, sequences=sequences)
    diagnosis = replace(diagnosis, comparison=pair, likelihood_gap=_likelihood_gap(*findings))
    if oracle.flaw:
        return diagnosis
    verdict, reason = _pair_verdict(diagnosis, pair, traces[worst])
    return replace(diagnosis, verdict=verdict, reason=reason)


def _gather(evidence: Sequence[Evidence], oracle: Oracle, on_progress: _Progress) -> None:
    """Rescore each distinct text once, and hand its logits to every sequence that has that text."""
    readers: dict[Text, list[tuple[Evidence, int]]] = defaultdict(list)
    for side in evidence:
        generations = side.trace.generations
        for number, generation in enumerate(generations):
            if not generation.tokens:
                continue
            earlier = readers[text_of(generation)]
            twins = [n for e, n in earlier if e is side and same_values(generation, generations[n])]
            if twins:  # an exact repeat is no further evidence
                side.twins[number] = twins[0]
            else:
                earlier.append((side, number))
    # Faults are planted in each side's first texts, if it has values in which they could show.
    suspected = [
        [text for text, owners in readers.items() if any(owner is side for owner, _ in owners)]
        for side in evidence
        if side.trace.detail > Detail.TOKENS
    ]
    for block in oracle.rescore(list(readers), suspected, on_progress):
        for side, number in readers[block.text]:
            side.add(block, number)


def _joined(
    outputs: TraceFinding | None, prompts: TraceFinding | None, traces: list[Trace], oracle: Oracle
) -> TraceFinding:
    """Take the graver of the findings on generated tokens and on prompts, and apply the rules."""
    if prompts:
        reason = Finding("in_prompts", finding=prompts.judgement.reason)
        prompts = replace(prompts, judgement=replace(prompts.judgement, reason=reason))

    def gravity(part: TraceFinding) -> int:
        judged = part.judgement
        # A part that is only too short to clear an engine does not overrule the other.
        short = judged.valued_rows < MIN_ROWS and not judged.non_argmax
        return -1 if judged.verdict == "inconclusive" and short else GRAVITY.index(judged.verdict)

    finding, *rest = sorted(filter(None, (outputs, prompts)), key=gravity, reverse=True)
    judged = finding.judgement
    also = [Finding("also", finding=p.judgement.reason, verdict=p.judgement.verdict) for p in rest]
    not_finite = [trace.not_finite for trace in traces if judged.verdict != "fault"]
    if doubt := next(filter(None, [oracle.flaw, rules.unused_fields(*traces), *not_finite]), None):
        judged = judged.mark_inconclusive(doubt)
    chosen = outputs or replace(finding, choices={})
    return replace(chosen, judgement=judged, notes=(*finding.notes, *also))


def _with_margin(
    sequence: SequencePair,
    number: int,
    traces: list[Trace],
    findings: list[TraceFinding],
    ends: set[int],
) -> SequencePair:
    """Add how far apart the two tokens of a flip are, as the oracle sees them.

    That is measured under each side's own penalties, and the wider margin counts. A side that
    stopped of its own accord is taken to have chosen end-of-text. There is no margin if it stopped
    for another reason, or if the other side was not allowed to stop.
    """
    sides = [trace.generations[number] for trace in traces]
    if (at := sequence.first_divergence) is None or sides[0].prompt != sides[1].prompt:
        return sequence
    choices = [choice for f in findings for choice in f.choices.get(number, [])[at : at + 1]]
    shorter, longer = sorted(sides, key=lambda side: len(side.tokens))
    if len(choices) == 2:
        first, second = (choice.token for choice in choices)
        views = [choice.gaps for choice in choices if {first, second} <= choice.gaps.keys()]
        margins = [abs(gaps[first] - gaps[second]) for gaps in views]
        margin = max(margins, default=abs(choices[0].gap - choices[1].gap))
    elif not choices or shorter.cut or {*shorter.tokens[-1:]} & ends:
        return sequence
    elif {*longer.tokens[at:]} <= ends:  # only one side lists its end-of-text
        margin = 0.0
    else:
        (choice,) = choices
        end_gap = min((choice.gaps[end] for end in ends & choice.gaps.keys()), default=math.inf)
        margin = abs(end_gap - choice.gap)
        if margin > choice.allowed or shorter.hit_limit:
            return sequence
    if not math.isfinite(margin):
        return sequence
    allowed = max(choice.allowed for choice in choices)
    return replace(sequence, oracle_margin=margin, allowed_margin=allowed)


def _pair_verdict(diagnosis: Diagnosis, pair: TracePair, worst: Trace) -> tuple[Verdict, Finding]:
    """Call a pair rounding only if both sides are, and rounding explains every place they part."""
    given = pair, diagnosis.traces, diagnosis.findings
    cause = (
        rules.incomparable(*given)
        or rules.unexplained_parting(*given)
        or rules.unlike_logprobs(*given)
    )
    judged = [finding.judgement for finding in diagnosis.findings]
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
    near_ties = Finding(
        "near_ties",
        count=len(flips),
        sequence=number,
        step=widest.first_divergence,
        margin=widest.oracle_margin,
        allowed=widest.allowed_margin,
    )
    return "inconclusive", near_ties.but(diagnosis.reason if bare else reason)


def _likelihood_gap(first: TraceFinding, second: TraceFinding) -> Estimate | None:
    """Compare logit gaps, since likelihoods mostly say which side wandered into an easier text."""
    shared = [number for number in first.choices if number in second.choices]
    if not (shared and first.greedy and second.greedy):
        return None
    a, b = ([np.mean([step.gap for step in f.choices[n]]) for n in shared] for f in (first, second))
    return quotient(np.subtract(a, b), np.ones(len(shared)), np.array(shared)).estimate()


def _against_each_other(
    diagnosis: Diagnosis, pair: TracePair, oracle: Oracle, on_progress: _Progress
) -> Diagnosis:
    """Judge the difference of two traces from the same lossy weights, whose error then cancels."""
    a, b = traces = diagnosis.traces
    outputs = [list(sides) for sides in zip(a.generations, b.generations, strict=True)]
    storages = storage_of(a), storage_of(b)
    parts = [
        judge_difference(sequences, storages, oracle, on_progress)
        for sequences in (outputs, [shared_prompt(*sides) for sides in outputs])
    ]
    if not any(parts):
        return diagnosis
    mutual = _joined(parts[0], parts[1], traces, oracle)
    verdict, reason = mutual.judgement.verdict, Finding("between", finding=mutual.judgement.reason)
    cause = rules.incomparable(pair, traces)
    # Lone logprobs cannot be centred, so there a cut of the tail would pass for a fault.
    if verdict != "fault" or min(a.detail, b.detail) < Detail.TOP_LOGPROBS:
        cause = cause or rules.unlike_logprobs(pair, traces)
    if verdict != "fault":
        cause = cause or rules.unexplained_parting(pair, traces)
        if not (cause or mutual.greedy or pair.aligned == len(pair.sequences)):
            cause = reason.but(Finding("not_greedy"))
    verdict = "inconclusive" if cause else verdict
    return replace(diagnosis, verdict=verdict, reason=cause or reason, mutual=mutual)
