"""One or two traces, judged against the model that should have produced them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from samebits._diagnose.findings import GRAVITY, Finding, Verdict
from samebits._diagnose.judge import pair as pairs
from samebits._diagnose.judge.diagnosis import (
    MIN_ROWS,
    Diagnosis,
    Estimate,
    Settings,
    TraceFinding,
    TracePair,
)
from samebits._diagnose.judge.evidence import Evidence
from samebits._diagnose.judge.judge import judge, quotient
from samebits._diagnose.judge.oracle import SUSPECT_ROWS, Block, Oracle
from samebits._diagnose.judge.pairing import in_order_of
from samebits._diagnose.judge.resolve import resolve
from samebits._diagnose.judge.scoring import (
    Recorded,
    Rows,
    grain_of,
    join,
    kept,
    recorded_in,
    score,
)
from samebits._diagnose.judge.storage import Storage, storage_of
from samebits._diagnose.judge.vocabulary import Vocabulary
from samebits._diagnose.traces.contrast import common_steps, rows_of
from samebits._diagnose.traces.trace import BLOCK, CUTS, PENALTIES, Detail, Generation, Trace
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text

_TWO_SIDES = math.sqrt(2)  # two independent errors add in quadrature
_SAME_SETTING = 0.02  # how far a fit to noisy logprobs may miss. Chosen by judgement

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
    def loaded() -> Oracle:  # as late as possible, so that bad input is refused first
        on_progress(f"loading {source.name}")
        inputs = (
            "fp8" if dtype == "fp8" else "int8" if quantised or source.is_quantised_gguf else None
        )
        return Oracle(
            source, load_model(source, "bf16" if dtype == "fp8" else dtype, device), inputs
        )

    vocabulary = Vocabulary(source, loaded)
    traces, pair = [resolve(trace, vocabulary) for trace in traces], None
    if traces[1:]:
        traces[1] = in_order_of(*traces)  # prompts that were text on one side can pair now
        pair = pairs.compare(traces[0], traces[1], dtype)
    oracle = loaded()
    diagnosis = Diagnosis("inconclusive", Finding("no_shared_step"), traces, pair)
    diagnosis = replace(diagnosis, model=source.name, dtype=dtype, oracle_dtype=oracle.dtype)
    decode = source.tokenizer and source.tokenizer.decode
    diagnosis = replace(diagnosis, yardstick=oracle.yardstick, decode=decode)
    if pair and quantised:
        diagnosis = _against_each_other(diagnosis, pair, oracle, on_progress)
    else:
        diagnosis = _against_oracle(diagnosis, oracle, greedy, on_progress)
    if pair and pair.identical and diagnosis.verdict != "fault":
        bare = traces[0].detail <= Detail.TOKENS
        reason = Finding("identical_tokens" if bare else "identical")
        return replace(diagnosis, verdict="identical", reason=reason)
    return diagnosis


def _against_oracle(
    diagnosis: Diagnosis, oracle: Oracle, greedy: bool, on_progress: _Progress
) -> Diagnosis:
    traces = diagnosis.traces
    evidence = [Evidence(part, oracle) for t in traces for part in (t, t.scored_prompts())]
    members: dict[Text, list[tuple[Evidence, int]]] = defaultdict(list)
    with_suspects = set()
    for side in evidence:
        generations, planted = side.trace.generations, 0
        for number, generation in filter(lambda item: item[1].tokens, enumerate(generations)):
            earlier = members[text := _text_of(generation)]
            twins = [n for e, n in earlier if e is side and _repeats(generation, generations[n])]
            if twins:  # an exact repeat is no further evidence
                side.twins[number] = twins[0]
                continue
            earlier.append((side, number))
            if planted < SUSPECT_ROWS and (generation.top or generation.logits):
                planted += min(len(text.tokens), BLOCK)
                with_suspects.add(text)
    numbers = [number for number, text in enumerate(members) if text in with_suspects]
    for block in oracle.rescore(list(members), numbers, on_progress):
        for side, number in members[block.text]:
            side.add(block, number)
    judged = [side.finding(greedy) if side.trace.token_count else None for side in evidence]
    findings = [
        _joined(judged[2 * n], judged[2 * n + 1], [t], oracle) for n, t in enumerate(traces)
    ]
    verdicts = [finding.judgement.verdict for finding in findings]
    worst = max(verdicts, key=GRAVITY.index)
    reason = findings[verdicts.index(worst)].judgement.reason
    diagnosis = replace(diagnosis, verdict=worst, reason=reason, findings=findings)
    if (pair := diagnosis.comparison) is None:
        return diagnosis
    pair = _with_oracle_margins(pair, traces, findings, oracle.source.end_tokens)
    diagnosis = replace(diagnosis, comparison=pair, likelihood_gap=_likelihood_gap(*findings))
    verdict, reason = _pair_verdict(diagnosis, pair, traces[verdicts.index(worst)], oracle)
    return replace(diagnosis, verdict=verdict, reason=reason)


def _text_of(generation: Generation, steps: int | None = None) -> Text:
    ids: Any = tuple(generation.prompt or ()), tuple(generation.tokens[:steps])
    return Text(*ids)


def _repeats(a: Generation, b: Generation) -> bool:
    rows = zip(*(rows_of(side, len(side.tokens)) for side in (a, b)), strict=False)
    return all(np.array_equal(x, y) for x, y in rows)


def _joined(
    outputs: TraceFinding | None, prompts: TraceFinding | None, traces: list[Trace], oracle: Oracle
) -> TraceFinding:
    """Join the findings on generated tokens and on prompts, and weigh what undoes both."""
    if prompts:
        reason = Finding("in_prompts", finding=prompts.judgement.reason)
        prompts = replace(prompts, judgement=replace(prompts.judgement, reason=reason))

    def gravity(part: TraceFinding) -> int:
        """A part that is only too short to clear an engine does not overrule the other."""
        judged = part.judgement
        short = judged.valued_rows < MIN_ROWS and not judged.non_argmax
        return -1 if judged.verdict == "inconclusive" and short else GRAVITY.index(judged.verdict)

    finding, *rest = sorted(filter(None, (outputs, prompts)), key=gravity, reverse=True)
    judged = finding.judgement
    also = [Finding("also", finding=p.judgement.reason, verdict=p.judgement.verdict) for p in rest]
    broken = [trace.not_finite for trace in traces if judged.verdict != "fault"]
    if doubt := next(filter(None, [oracle.flaw, pairs.unused_fields(*traces), *broken]), None):
        judged = judged.mark_inconclusive(doubt)
    chosen = outputs or replace(finding, choices={})
    return replace(chosen, judgement=judged, notes=(*finding.notes, *also))


def _with_oracle_margins(
    pair: TracePair, traces: list[Trace], findings: list[TraceFinding], ends: set[int]
) -> TracePair:
    """At each place where the two part, find how far apart the oracle puts their choices."""
    if _unlike_penalties(findings):  # then the two sides' gaps are on different scales
        return pair
    sequences = list(pair.sequences)
    for number, sequence in enumerate(sequences):
        if (at := sequence.first_divergence) is None:
            continue
        steps = [step for f in findings for step in f.choices.get(number, [])[at : at + 1]]
        shorter, longer = sorted(
            (t.generations[number] for t in traces), key=lambda g: len(g.tokens)
        )
        if not steps or shorter.prompt != longer.prompt:
            continue
        if steps[0].passed_over_end != steps[-1].passed_over_end:
            continue
        if steps[1:]:
            margin = abs(steps[0].gap - steps[1].gap)
        elif {*shorter.tokens[-1:]} & ends or steps[0].passed_over_end:  # the other ignores it
            continue
        elif {*longer.tokens[at:]} <= ends:  # only one side lists its end-of-text
            margin = 0.0
        elif (margin := abs(steps[0].gap - steps[0].end_gap)) > steps[
            0
        ].allowed or shorter.hit_limit:
            continue
        allowed = max(step.allowed for step in steps)
        sequences[number] = replace(sequence, oracle_margin=margin, allowed_margin=allowed)
    return replace(pair, sequences=sequences)


def _pair_verdict(
    diagnosis: Diagnosis, pair: TracePair, worst: Trace, oracle: Oracle
) -> tuple[Verdict, Finding]:
    """Call a pair rounding only if both sides are, and rounding explains every place they part."""
    judged = [finding.judgement for finding in diagnosis.findings]
    reason = Finding("in_trace", trace=worst.name, finding=diagnosis.reason)
    if oracle.flaw or pairs.unused_fields(*diagnosis.traces):
        return "inconclusive", reason
    cause = _not_rounding(diagnosis, pair)
    bare = worst.detail <= Detail.TOKENS
    if diagnosis.verdict == "fault":
        if all(side.verdict == "fault" for side in judged):
            reason = Finding("in_both", finding=reason)
        leads = bare and cause and cause.kind == "distant_flip"
        return "fault", Finding("and", first=cause, second=reason) if leads else reason
    if cause:
        return "inconclusive", cause
    if diagnosis.verdict == "rounding":
        first, second = (side.ratio and side.ratio.value for side in judged)
        return "rounding", Finding("both_rounding", first=first, second=second)
    flips = [
        (s.oracle_margin, n, s) for n, s in enumerate(pair.sequences) if s.oracle_margin is not None
    ]
    if not flips:
        return "inconclusive", reason
    margin, number, widest = max(flips)
    place = {"sequence": number, "step": widest.first_divergence, "allowed": widest.allowed_margin}
    explained = Finding("near_ties", count=len(flips), margin=margin, **place)
    return "inconclusive", explained.but(diagnosis.reason if bare else reason)


def _not_rounding(diagnosis: Diagnosis, pair: TracePair) -> Finding | None:
    """Find what else makes two traces differ: their prompts, their samplers or where they stop."""
    (a, b), findings = diagnosis.traces, diagnosis.findings
    if prompts := pairs.different_prompts(a, b):
        return prompts
    parted = pair.aligned < len(pair.sequences)
    if parted and (penalties := _unlike_penalties(findings)):
        return Finding("one_sided", **penalties)
    if parted and (
        cause := pairs.different_settings(a, b) or pairs.not_by_chance(pair, a, b, False)
    ):
        return cause
    drawn = [name for name, finding in zip("AB", findings, strict=True) if finding.sampled_at]
    for number, sequence in enumerate(pair.sequences):
        place = {"sequence": number, "step": sequence.first_divergence}
        margin, allowed = sequence.oracle_margin, sequence.allowed_margin
        if not sequence.parts:
            if a.format == b.format and pairs.texts_differ(
                a.generations[number], b.generations[number]
            ):
                return Finding("texts_differ", sequence=number)
        elif drawn and None not in sequence.tokens:
            return Finding("sampled_apart", sides=drawn, **place)
        elif margin is None or allowed is None:
            return Finding(
                "stops_early", side="AB"[sequence.lengths[1] < sequence.lengths[0]], **place
            )
        elif margin > allowed:
            return Finding("distant_flip", margin=margin, allowed=allowed, **place)
        for name, finding, lead in zip("AB", findings, sequence.margins, strict=True):
            if (lead or 0) < 0 and not finding.penalties and finding.greedy:
                return Finding("not_its_best", side=name, margin=-(lead or 0), **place)
    applied = [finding.applied for finding in findings]
    if steps := _unlike(applied, ("temperature", *PENALTIES), False):
        return Finding("logprobs_differ", **steps)
    cuts = [{key: settings[key] for key in CUTS if key in settings} for settings in applied]
    if bool(cuts[0]) != bool(cuts[1]) or pair.renormalised:
        side = int(not cuts[0]) if any(cuts) and not all(cuts) else int(pair.renormalised == "B")
        return pairs.renormalised(pair, diagnosis.traces[side], cuts[side])
    return None


def _unlike_penalties(findings: list[TraceFinding]) -> dict[str, Any] | None:
    guessed = any(finding.guessed for finding in findings)
    return _unlike([finding.penalties for finding in findings], PENALTIES, guessed)


def _unlike(sides: list[Settings], keys: Sequence[str], roughly: bool) -> dict[str, Any] | None:
    """Return the side that has more of these settings, with both sides' own, if they differ."""
    a, b = ({key: settings[key] for key in keys if key in settings} for settings in sides)
    close = a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=_SAME_SETTING) for k in a)
    if close or (roughly and a and b):
        return None
    return (
        {"side": "A", "settings": a, "other": b} if a else {"side": "B", "settings": b, "other": a}
    )


def _likelihood_gap(first: TraceFinding, second: TraceFinding) -> Estimate | None:
    """Compare logit gaps, since likelihoods mostly say which side wandered into an easier text."""
    shared = [number for number in first.choices if number in second.choices]
    a, b = ([np.mean([step.gap for step in f.choices[n]]) for n in shared] for f in (first, second))
    if not (shared and first.greedy and second.greedy):
        return None
    return quotient(np.subtract(a, b), np.ones(len(shared)), np.array(shared)).estimate()


def _against_each_other(
    diagnosis: Diagnosis, pair: TracePair, oracle: Oracle, on_progress: _Progress
) -> Diagnosis:
    """Judge the difference of two traces from the same lossy weights, whose error then cancels."""
    a, b = diagnosis.traces
    if prompts := pairs.different_prompts(a, b):
        return replace(diagnosis, reason=prompts)
    outputs = [*map(list, zip(a.generations, b.generations, strict=True))]
    scored = [pairs.shared_prompt(*sides) for sides in outputs]
    storages = [storage_of(a), storage_of(b)]
    parts = [_mutual(sequences, storages, oracle, on_progress) for sequences in (outputs, scored)]
    if not any(parts):
        return diagnosis
    mutual = _joined(parts[0], parts[1], diagnosis.traces, oracle)
    verdict, reason = mutual.judgement.verdict, Finding("between", finding=mutual.judgement.reason)
    cause = pairs.not_comparable(pair, a, b)
    # Lone logprobs cannot be centred, so there a cut of the tail would pass for a fault.
    if pair.renormalised and (verdict != "fault" or min(a.detail, b.detail) < Detail.TOP_LOGPROBS):
        cause = cause or pairs.renormalised(pair, diagnosis.traces[pair.renormalised == "B"], {})
    if verdict != "fault":
        cause = cause or pairs.not_by_chance(pair, a, b)
        if not (cause or mutual.greedy or pair.aligned == len(pair.sequences)):
            cause = reason.but(Finding("neither_greedy"))
    verdict = "inconclusive" if cause else verdict
    return replace(diagnosis, verdict=verdict, reason=cause or reason, mutual=mutual)


def _mutual(
    sequences: list[list[Generation]],
    storages: list[Storage],
    oracle: Oracle,
    on_progress: _Progress,
) -> TraceFinding | None:
    members: dict[Text, list[int]] = defaultdict(list)
    for number, sides in enumerate(sequences):
        if (text := _text_of(sides[0], common_steps(*sides))).tokens:
            repeated = any(all(map(_repeats, sides, sequences[n])) for n in members[text])
            members[text] += [number] * (not repeated)
    starts = np.cumsum([0, *(len(text.tokens) for text in members)])
    blocks = oracle.rescore(list(members), range((starts < SUSPECT_ROWS).sum()), on_progress)
    parts = [_difference(b, n, sequences[n], storages) for b in blocks for n in members[b.text]]
    if not parts:
        return None
    # If both sides leave their own best token, a sampler or a penalty is at work.
    drawn = any(side.forced or side.sampling.sampled for sides in sequences for side in sides)
    greedy = not drawn and not all(
        any(map(_leaves_its_best, s)) for s in zip(*sequences, strict=True)
    )
    rows = join(parts)
    judged = judge(rows, oracle.yardstick, is_moe=oracle.source.is_moe, greedy=greedy)
    return TraceFinding(replace(judged, gap=None), int(rows.position.max()), greedy)


def _difference(
    block: Block, sequence: int, pair: list[Generation], storages: list[Storage]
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
        gaps.append(kept(side.amax(1) - side.gather(1, chosen).maximum(last).amin(1)))
    return replace(rows, logit_gap=np.maximum(np.max(gaps, 0), 0))


def _leaves_its_best(generation: Generation) -> bool:
    steps = zip(generation.tokens, generation.top or (), strict=False)
    return any(step and step.get(token, -math.inf) < max(step.values()) for token, step in steps)
