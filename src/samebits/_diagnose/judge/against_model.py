"""Judges one or two traces against the model that should have produced them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from samebits._core.errors import Unsupported, UsageError
from samebits._diagnose.findings import GRAVITY, Finding
from samebits._diagnose.judge.comparison import compare, same_values, shared_prompt
from samebits._diagnose.judge.diagnosis import (
    MIN_ROWS,
    Diagnosis,
    Estimate,
    SequencePair,
    TracePair,
    TraceResult,
)
from samebits._diagnose.judge.evidence import Evidence
from samebits._diagnose.judge.judge import quotient
from samebits._diagnose.judge.oracle import Oracle
from samebits._diagnose.judge.pair_verdict import verdict_on_difference, verdict_with_model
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
    on_progress: _Progress,
    greedy: bool,
    quantised: bool = False,
    device: str | None = None,
) -> Diagnosis:
    """Diagnose one trace, or two that are paired. With `greedy`, no token counts as sampled."""

    @cache
    def load_oracle() -> Oracle:  # as late as possible, so that bad input is refused first
        on_progress(f"loading {source.name}")
        if dtype == "fp8":
            return Oracle(source, load_model(source, "bf16", device), "fp8")
        inputs = "int8" if quantised or source.is_quantised_gguf else None
        return Oracle(source, load_model(source, dtype, device), inputs)

    try:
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
            baseline_dtype=oracle.baseline_dtype,
            decode=source.tokenizer and source.tokenizer.decode,
        )
        if pair and quantised:
            diagnosis = _against_each_other(diagnosis, pair, oracle, on_progress)
        else:
            diagnosis = _against_oracle(diagnosis, oracle, greedy, on_progress)
    except Unsupported as reason:
        raise UsageError(str(reason)) from None
    identical = pair and pair.identical and diagnosis.verdict != "fault"
    return diagnosis.as_identical() if identical else diagnosis


def _against_oracle(
    diagnosis: Diagnosis, oracle: Oracle, greedy: bool, on_progress: _Progress
) -> Diagnosis:
    """Judge each trace alone, and then the two together."""
    traces, pair = diagnosis.traces, diagnosis.comparison
    evidence = [(Evidence(t, oracle), Evidence(t.scored_prompts(), oracle)) for t in traces]
    _gather([part for parts in evidence for part in parts], oracle, on_progress)
    results = [
        _joined(outputs.result(greedy), prompts.result(greedy), [outputs.trace], oracle)
        for outputs, prompts in evidence
    ]
    if pair and (doubt := _shared_departure(pair, traces, results[0])):
        for side, result in enumerate(results):
            if result.judgement.verdict == "fault":
                results[side] = replace(result, judgement=result.judgement.mark_inconclusive(doubt))
    worst = max(range(len(traces)), key=lambda n: GRAVITY.index(results[n].judgement.verdict))
    judged = results[worst].judgement
    diagnosis = replace(diagnosis, verdict=judged.verdict, reason=judged.reason, results=results)
    if pair is None:
        return diagnosis
    ends = oracle.source.end_tokens
    sequences = [_with_margin(s, n, diagnosis, ends) for n, s in enumerate(pair.sequences)]
    pair = replace(pair, sequences=sequences)
    diagnosis = replace(diagnosis, comparison=pair, likelihood_gap=_likelihood_gap(*results))
    if oracle.flaw:
        return diagnosis
    verdict, reason = verdict_with_model(diagnosis, pair, traces[worst])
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
    plant_in = [
        [text for text, owners in readers.items() if any(owner is side for owner, _ in owners)]
        for side in evidence
        if side.trace.detail > Detail.TOKENS
    ]
    for block in oracle.rescore(list(readers), plant_in, on_progress):
        for side, number in readers[block.text]:
            side.add(block, number)


def _joined(
    outputs: TraceResult | None, prompts: TraceResult | None, traces: list[Trace], oracle: Oracle
) -> TraceResult:
    """Join the results on generated tokens and on prompt logprobs. The worse verdict counts."""
    if prompts:
        reason = Finding("in_prompts", finding=prompts.judgement.reason)
        prompts = replace(prompts, judgement=replace(prompts.judgement, reason=reason))

    def gravity(part: TraceResult) -> int:
        judged = part.judgement
        # A part that is only too short to clear an engine does not overrule the other.
        short = judged.valued_rows < MIN_ROWS and not judged.non_argmax
        return -1 if judged.verdict == "inconclusive" and short else GRAVITY.index(judged.verdict)

    worse, *rest = sorted(filter(None, (outputs, prompts)), key=gravity, reverse=True)
    judged, unused = worse.judgement, [name for trace in traces for name in trace.unused]
    doubts = [oracle.flaw, Finding("unused_fields", names=unused) if unused else None]
    doubts += [trace.not_finite for trace in traces if judged.verdict != "fault"]
    if doubt := next(filter(None, doubts), None):
        judged = judged.mark_inconclusive(doubt)
    also = [Finding("also", finding=p.judgement.reason, verdict=p.judgement.verdict) for p in rest]
    result = outputs or replace(worse, choices={})
    return replace(result, judgement=judged, notes=(*worse.notes, *also))


def _shared_departure(pair: TracePair, traces: list[Trace], first: TraceResult) -> Finding | None:
    """Find a token that two texts share, though the oracle would never choose it.

    With no logprobs and no prompt ids, we may simply have the wrong prompt, as when the engines
    applied a chat template. That is at least as likely as the same fault in both engines.
    """
    if max(trace.detail for trace in traces) > Detail.TOKENS:
        return None
    for number, sequence in enumerate(pair.sequences):
        if any(trace.generations[number].prompt_text for trace in traces):
            shared = first.choices.get(number, [])[: sequence.first_divergence]
            for step, choice in enumerate(shared):
                if choice.gap > choice.allowed:
                    return Finding("shared_departure", sequence=number, step=step)
    return None


def _with_margin(
    sequence: SequencePair, number: int, diagnosis: Diagnosis, ends: set[int]
) -> SequencePair:
    """Add how far apart the two tokens of a flip are, as the oracle sees them.

    That is measured under each side's own penalties, and the wider margin counts. A side that
    stopped of its own accord is taken to have chosen end-of-text. There is no margin if it stopped
    for another reason, or if the other side was not allowed to stop.
    """
    sides = [trace.generations[number] for trace in diagnosis.traces]
    if (at := sequence.first_divergence) is None or sides[0].prompt != sides[1].prompt:
        return sequence
    choices = [c for result in diagnosis.results for c in result.choices.get(number, [])[at:][:1]]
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


def _likelihood_gap(first: TraceResult, second: TraceResult) -> Estimate | None:
    """Estimate how much likelier the oracle finds the second trace's choices than the first's.

    This compares logit gaps. Likelihoods would mostly say which side wandered into an easier text.
    """
    shared = [number for number in first.choices if number in second.choices]
    if not (shared and first.greedy and second.greedy):
        return None
    a, b = ([np.mean([step.gap for step in r.choices[n]]) for n in shared] for r in (first, second))
    return quotient(np.subtract(a, b), np.ones(len(shared)), np.array(shared)).estimate()


def _against_each_other(
    diagnosis: Diagnosis, pair: TracePair, oracle: Oracle, on_progress: _Progress
) -> Diagnosis:
    """Judge the difference of two traces from the same lossy weights, whose error then cancels."""
    a, b = diagnosis.traces
    outputs = [list(sides) for sides in zip(a.generations, b.generations, strict=True)]
    on_outputs, on_prompts = (
        judge_difference(sequences, (storage_of(a), storage_of(b)), oracle, on_progress)
        for sequences in (outputs, [shared_prompt(*sides) for sides in outputs])
    )
    if not (on_outputs or on_prompts):
        return diagnosis
    diagnosis = replace(diagnosis, mutual=_joined(on_outputs, on_prompts, [a, b], oracle))
    verdict, reason = verdict_on_difference(diagnosis, pair)
    return replace(diagnosis, verdict=verdict, reason=reason)
