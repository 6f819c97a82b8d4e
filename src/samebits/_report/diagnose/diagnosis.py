"""Prints a diagnosis as text or JSON, with what it could have missed and what to do next."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple
from typing import Any

from samebits._core.text import figure, listing, plural
from samebits._diagnose.findings import Kind
from samebits._diagnose.judge.diagnosis import (
    LIMITS,
    MIN_ROWS,
    Diagnosis,
    Estimate,
    ImportanceRatio,
    Onset,
    SequencePair,
    TracePair,
    TraceResult,
)
from samebits._diagnose.traces.trace import CUTS, Detail, Trace
from samebits._report.diagnose.sentences import FAULTS, near_one, sentence, words
from samebits._report.terminal import say, table, warn

_MOST_ROWS, _MOST_NAMED = 20, 4
_COLOURS = {"fault": "red", "inconclusive": "yellow"}
_DETAILS = ("text", "tokens", "chosen tokens' logprobs", "top-{} logprobs", "full logits")
_RECORD_LOGPROBS = "record the top 5 logprobs of each step, with token ids."
_ISOLATE = (
    "record the same prompts one at a time, with speculation and prefix reuse off, and switch "
    "them on again until the fault returns."
)
_CHECK_MODEL = (
    "check that the engine has this model's weights, config, dtype and prompt ids; if it runs a "
    "GGUF file, give that as --model. Then compare hidden states layer by layer on one prompt."
)
# What to do about a cause that the headline names.
_CURES: dict[tuple[Kind, ...], str] = {
    ("renormalised",): "have the sampler return logprobs from before top-p and top-k, or cut the "
    "same tokens off on the other side.",
    ("not_finite",): "look for an overflow, or a row with all keys masked.",
    ("ignored_settings",): "change that setting in the server's own configuration.",
    ("penalty", "avoids_repeats", "one_sided", "penalised_apart"): "turn the penalties off: "
    "repetition 1, presence and frequency 0. A server may take its own from the model's "
    "generation_config.json.",
    ("maybe_sampled", "sampled_apart"): "record at temperature 0; if you did, add --greedy.",
    ("maybe_cut",): "state the temperature, top_p and top_k in the trace.",
    ("quantised_weights",): "give the engine's own GGUF file or checkpoint as --model.",
    ("prompts_differ", "prompt_lengths_differ"): "send both engines the same prompt_token_ids.",
    ("dated_template", "cut_short"): "record the token ids of prompts and outputs.",
    ("shared_departure",): 'if the engines applied a chat template, give "messages" in --prompts.',
    ("rope_switch",): "record prompts that are longer than that.",
    ("settings_differ", "logprobs_differ"): "give both engines the same settings.",
    ("stops_early", "end_ignored"): "give both engines the same limits and stop tokens.",
    ("unused_fields",): "remove those fields if they had no effect, or record a run without them.",
    (
        "oracle_neighbours",
        "oracle_length",
        "oracle_backends",
    ): "compare two traces with no --model.",
}


def tell_diagnosis(diagnosis: Diagnosis, in_json: bool = False) -> None:
    for warning in _warnings(diagnosis):
        warn(warning)
    if in_json:
        print(json.dumps(as_json(diagnosis), indent=2, allow_nan=False))
    else:
        _tell(diagnosis)


def summary(diagnosis: Diagnosis) -> str:
    if diagnosis.reason.kind == "renormalised":
        return f"Renormalised: {words(diagnosis.reason)}."
    text = f"{diagnosis.verdict.capitalize()}: {words(diagnosis.reason)}."
    if any(map(_looks_sampled, diagnosis.traces, diagnosis.results)):
        text += " The tokens look sampled, not greedy, so they were not judged."
    if cut := next(filter(None, map(_cut, diagnosis.results)), None):
        text += f" The logprobs were renormalised after {cut}, which is allowed for."
    return text


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    comparison = None
    if pair := diagnosis.comparison:
        comparison = asdict(pair) | {
            "printed_to": pair.printed_to and words(pair.printed_to),
            "unread_differences": list(map(words, pair.unread_differences)),
        }
    sequences = comparison.pop("sequences") if comparison else _departures(diagnosis)
    traces = [
        {"name": t.name, "format": t.format, "evidence": _detail(t)} for t in diagnosis.traces
    ]
    for described, result in zip(traces, diagnosis.results, strict=False):
        described |= _result_json(result)
    return {
        "verdict": diagnosis.verdict,
        "summary": summary(diagnosis),
        "model": diagnosis.model,
        "dtype": diagnosis.dtype,
        "sequences": sequences,
        "comparison": comparison,
        "renormalised": diagnosis.reason.kind == "renormalised",
        "quantised": diagnosis.mutual and _result_json(diagnosis.mutual),
        "likelihood_gap": diagnosis.likelihood_gap and asdict(diagnosis.likelihood_gap),
        "traces": traces,
        "could_have_missed": _could_have_missed(diagnosis),
        "next": _next_steps(diagnosis),
        "warnings": _warnings(diagnosis),
    }


def _departures(diagnosis: Diagnosis) -> list[dict[str, int | None]]:
    """List the step at which each sequence of a lone trace first leaves the oracle's best token."""
    choices = diagnosis.results[0].choices if diagnosis.results else {}
    steps = (
        next((at for at, step in enumerate(choices.get(number, ())) if step.gap > 0), None)
        for number in range(len(diagnosis.traces[0].generations))
    )
    return [{"first_divergence": step} for step in steps]


def _result_json(result: TraceResult) -> dict[str, Any]:
    judged = result.judgement
    return asdict(judged) | {
        "reason": words(judged.reason),
        "kind": judged.kind and words(judged.kind),
        "ruled_out": [FAULTS[name] for name in judged.ruled_out],
        "unseen": [FAULTS[name] for name in judged.unseen],
        "logprob_temperature": result.applied.get("temperature", 1.0),
        "sampled_at": result.sampled_at,
        "penalties": result.penalties,
        "notes": list(dict.fromkeys(map(sentence, result.notes))),
        "importance_ratio": result.importance_ratio and asdict(result.importance_ratio),
        "renormalised_after": _cut(result) or None,
    }


def _warnings(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for trace in diagnosis.traces:
        unread = [f"not judged: {words(trace.unread)}"] if trace.unread else []
        lines += [f"{trace.name}: {text}" for text in (*map(words, trace.warnings), *unread)]
        lines += [words(trace.not_finite)] if trace.not_finite else []
    return list(dict.fromkeys(lines))


def _detail(trace: Trace) -> str:
    return _DETAILS[trace.detail].format(trace.listed)


def _cut(result: TraceResult) -> str:
    return words({key: size for key, size in result.applied.items() if key in CUTS})


def _looks_sampled(trace: Trace, result: TraceResult) -> bool:
    return bool(result.sampled_at) and not any(g.sampling.sampled for g in trace.generations)


def _is_rollout(trace: Trace) -> bool:
    """Tell whether a trace looks like one from RL, whose reader wants an importance ratio."""
    lone = trace.detail is Detail.CHOSEN_LOGPROB and not trace.scored_prompts().token_count
    return lone or any(g.sampling.sampled or g.forced for g in trace.generations)


def _tell(diagnosis: Diagnosis) -> None:
    say(summary(diagnosis), style=f"bold {_COLOURS.get(diagnosis.verdict, 'green')}")
    for number, trace in enumerate(diagnosis.traces):
        if diagnosis.results or number == 0:
            say()
        counts = [plural(len(trace.generations), "sequence")]
        counts += [plural(trace.token_count, "token")] if trace.token_count else []
        if forced := trace.scored_prompts().token_count:
            counts.append(f"{plural(forced, 'token')} of prompts (forced)")
        counts.append(_detail(trace) if trace.detail > Detail.TOKENS else "no logprobs")
        side = f"{'AB'[number]}: " if diagnosis.comparison else ""
        say(f"{side}{trace.name} ({trace.format}): {', '.join(counts)}")
        shown = diagnosis.results[number] if diagnosis.results else number and diagnosis.mutual
        for line in dict.fromkeys(_evidence(diagnosis, shown, trace)) if shown else ():
            say(line, indent=2)
    if diagnosis.comparison:
        say()
        _tell_comparison(diagnosis, diagnosis.comparison)
    say()
    if diagnosis.oracle_dtype:
        say(
            f"The oracle is the model in {diagnosis.oracle_dtype}. Baseline paths are correct runs "
            f"that round to {diagnosis.baseline_dtype}, so their error is rounding alone.",
            style="dim",
        )
    if missed := _could_have_missed(diagnosis):
        say(f"Could have missed: {'; '.join(missed)}.")
    say(f"Next: {' '.join(_next_steps(diagnosis))}")


def _evidence(diagnosis: Diagnosis, result: TraceResult, trace: Trace) -> Iterator[str]:
    judged, mutual = result.judgement, result is diagnosis.mutual
    if diagnosis.comparison and not mutual:
        yield f"{judged.verdict.capitalize()}: {words(judged.reason)}."
    if judged.ratio:
        clear, limit = LIMITS[diagnosis.baseline_dtype]
        error = "B against A" if mutual else f"Error against the {diagnosis.oracle_dtype} oracle"
        yield (
            f"{error}: {figure(judged.error)} nats a step, where {'two ' * mutual}baseline "
            f"{diagnosis.baseline_dtype} paths have {figure(judged.baseline_error)}."
        )
        ratio = f"{figure(judged.ratio.value)} ({_interval(judged.ratio)})"
        yield f"Ratio: {ratio}. Up to {clear:g} is rounding, over {limit:g} a fault."
    if _looks_sampled(trace, result):
        yield (
            f"The tokens look sampled, at a temperature near {_roughly(result.sampled_at or 0)}. "
            "If decoding was meant to be greedy, that is a fault."
        )
    elif result.sampled_at:
        yield "The trace says that its tokens were sampled, so only logprobs are judged."
    elif result.greedy:
        beyond = f"; {judged.non_argmax:,} of {judged.rows:,} are beyond that"
        best = "either side's" if mutual else "the oracle's"
        yield (
            f"Chosen tokens: at most {figure(judged.worst_logit_gap)} nats below {best} best; "
            f"rounding allows {figure(judged.allowed_logit_gap)}{beyond * bool(judged.non_argmax)}."
        )
    rollout = _is_rollout(trace) or result.sampled_at
    if result.importance_ratio and rollout and not diagnosis.comparison:
        yield _importance("the oracle's over the engine's", result.importance_ratio)
    if judged.gap and judged.gap.low is not None:
        yield f"Log-likelihood against the baseline: {_gap(judged.gap)}."
    if judged.onset and judged.kind:
        yield _onset(judged.onset, len(trace.generations))
        planted = judged.kind.kind == "planted"
        lead = "Its signature is that of" if planted else "A lead, from that alone:"
        yield f"{lead} {words(judged.kind)}."
    elif judged.ruled_out:
        yield f"Ruled out by signature: {listing(FAULTS[name] for name in judged.ruled_out)}."
    yield from map(sentence, result.notes)


def _importance(whose: str, ratio: ImportanceRatio) -> str:
    mean, lowest, highest, worst = map(near_one, astuple(ratio)[:4])
    return (
        f"Importance ratio, {whose}: mean {mean} in {plural(ratio.tokens, 'token')}, from {lowest} "
        f"to {highest}; {worst} for the worst whole sequence."
    )


def _roughly(value: float) -> str:
    return figure(float(f"{value:.1g}"))


def _interval(estimate: Estimate) -> str:
    if estimate.low is None:
        return "too few steps for an interval"
    return f"95% interval {figure(estimate.low)} to {figure(estimate.high)}"


def _gap(gap: Estimate) -> str:
    worse, better = (gap.high or 0) < 0, (gap.low or 0) > 0
    answer = "systematically worse" if worse else "better" if better else "no sign that it is worse"
    return f"{figure(gap.value)} nats a token ({_interval(gap)}): {answer}"


def _onset(onset: Onset, count: int) -> str:
    numbers = onset.sequences
    where = f"step {onset.step}" if onset.position is None else f"position {onset.position:,}"
    which = f"sequence{'s' * (len(numbers) > 1)} {listing(map(str, numbers))}"
    if len(numbers) > _MOST_NAMED or len(numbers) == count > 1:
        which = f"{len(numbers):,} of {count:,} sequences"
    return f"Starts at about {where}, in {which}."


def _tell_comparison(diagnosis: Diagnosis, pair: TracePair) -> None:
    total = plural(len(pair.sequences), "sequence")
    say(f"Aligned to the end: {pair.aligned:,} of {total} ({pair.aligned_share:.0%}).")
    if pair.compared_steps:
        say(
            f"Drift over the {plural(pair.compared_steps, 'step')} with a common prefix: median "
            f"{figure(pair.median_drift)}, at most {figure(pair.max_drift)}."
        )
    if pair.prompt_steps:
        count, most = pair.differing_prompt_steps, f", by up to {figure(pair.max_prompt_drift)}"
        say(f"Prompt logprobs: {count:,} of {pair.prompt_steps:,} differ{most * bool(count)}.")
    if pair.importance_ratio and (pair.renormalised or any(map(_is_rollout, diagnosis.traces))):
        say(_importance("B's probability over A's", pair.importance_ratio))
    if pair.unread_differences:
        say(f"They also differ in: {words(pair.unread_differences)}.")
    if not (parted := [(n, s) for n, s in enumerate(pair.sequences) if s.parts]):
        return
    if diagnosis.likelihood_gap and diagnosis.likelihood_gap.low is not None:
        say(f"Log-likelihood of B's choices against A's: {_gap(diagnosis.likelihood_gap)}.")
    rows = [_row(diagnosis, *parting) for parting in parted[:_MOST_ROWS]]
    headers = [header for header in rows[0] if any(row[header] != "-" for row in rows)]
    say()
    table(headers, [[row[header] for header in headers] for row in rows])
    if parted[_MOST_ROWS:]:
        say(f"... and {len(parted) - _MOST_ROWS:,} more; --json lists them all.")
    legend = "Steps count from 0. A margin is how far one of the two tokens leads the other."
    if any(sequence.ulp for sequence in pair.sequences):
        known = any(trace.detail is Detail.LOGITS for trace in diagnosis.traces)
        size = "at the size of the top logit" if known else "assuming logits between 16 and 32"
        read = "the 16-bit logits, read from the gaps between logprobs"
        legend += f" ULPs are those of {f'{pair.ulp_dtype}, {size}' if pair.ulp_dtype else read}."
    say(legend, style="dim")


def _row(diagnosis: Diagnosis, number: int, sequence: SequencePair) -> dict[str, str]:
    def token(value: int | str | None) -> str:
        if isinstance(value, int):
            return f"{value} {diagnosis.decode(value)!r:.12}" if diagnosis.decode else str(value)
        return f"{value!r:.24}" if value else "(ended)"

    def margin(nats: float | None, ulps: float | None) -> str:
        if nats is None:
            return "-" if None in sequence.tokens or sequence.max_drift is None else "not listed"
        return f"{figure(nats)} = {figure(round(ulps or 0, 1))} ULP" if nats else "tie"

    at, margins = sequence.first_divergence, map(margin, sequence.margins, sequence.margins_ulp)
    return {
        ">seq": str(number),
        ">parts at": f"character {sequence.character}" if at is None else f"step {at}",
        **dict(zip(("A chose", "B chose"), map(token, sequence.tokens), strict=True)),
        **dict(zip((">A's margin", ">B's margin"), margins, strict=True)),
        ">oracle's": figure(sequence.oracle_margin),
        ">drift": figure(sequence.max_drift),
    }


def _could_have_missed(diagnosis: Diagnosis) -> list[str]:
    results = [diagnosis.mutual] if diagnosis.mutual else diagnosis.results
    missed = []
    if diagnosis.comparison and not diagnosis.results:
        missed.append("a fault that both sides share")
    if not results:
        bare = diagnosis.verdict == "identical" and diagnosis.traces[0].detail <= Detail.TOKENS
        return ["any fault that changed no token here", *missed] if bare else missed
    if not (unaccused := [f for f in results if f.judgement.verdict != "fault"]):
        return ["a second, smaller fault behind this one"]
    missed += ["errors after a sequence's first divergence"] if diagnosis.mutual else []
    if unread := [name for trace in diagnosis.traces for name in trace.unread]:
        missed.append(f"errors in what is not judged: {words(unread)}")
    judged = [result.judgement for result in unaccused]
    if errors := [side.baseline_error for side in judged if side.baseline_error is not None]:
        floor = max(errors) * (LIMITS[diagnosis.baseline_dtype][0] ** 2 - 1) ** 0.5
        unseen = words([FAULTS[name] for side in judged for name in side.unseen])
        missed.append(
            f"an error under about {_roughly(floor)} nats a step{unseen and ', such as '}{unseen}"
        )
    if blind := sum(side.rows - side.valued_rows for side in judged):
        missed.append(
            f"any fault that changed no token in the {plural(blind, 'step')} without logprobs"
        )
    allowed = _roughly(max(side.allowed_logit_gap for side in judged))
    greedy = all(result.greedy for result in unaccused)
    missed.append(
        f"a wrong token within {allowed} nats of the best" if greedy else "any wrong acceptance"
    )
    longest = max(result.longest for result in results)
    missed.append(
        f"whatever starts past position {longest:,} or on a path that this run never took"
    )
    return missed


def _next_steps(diagnosis: Diagnosis) -> list[str]:
    steps = [cure for kinds, cure in _CURES.items() if diagnosis.reason.includes(*kinds)][:1]
    named, traces = bool(steps), diagnosis.traces
    if any(trace.detail <= Detail.CHOSEN_LOGPROB for trace in traces):
        steps.append(_RECORD_LOGPROBS)
    judged = [result.judgement for result in diagnosis.results]
    if diagnosis.oracle_dtype is None:
        lacking = any(not generation.prompt for trace in traces for generation in trace.generations)
        prompts = ", and the prompts, which are not in the trace, with --prompts FILE" * lacking
        steps.append(f"add --model MODEL and --dtype DTYPE to rescore in a wider dtype{prompts}.")
    elif diagnosis.verdict == "fault":
        if [side.verdict for side in judged] == ["fault"] * 2:
            steps.append("if both engines run the same quantised weights, add --quantised.")
        judged += [diagnosis.mutual.judgement] if diagnosis.mutual else []
        at_once = any(side.onset and side.onset.step == 0 and side.valued_rows for side in judged)
        steps.append(_CHECK_MODEL if at_once else _ISOLATE)
    elif not named and diagnosis.mutual:
        steps.append("record more prompts, to share more steps.")
    elif not named and (valued := min((side.valued_rows for side in judged), default=0)):
        if diagnosis.verdict == "inconclusive" and valued < 8 * MIN_ROWS:
            steps.append("record logprobs for 8 or more prompts of 48 tokens each.")
        if diagnosis.baseline_dtype in ("bf16", "fp16"):
            steps.append(
                "for a stricter test, run the engine in fp32, where a small fault stands out."
            )
        else:
            steps.append("to cover more, record long prompts, larger batches and speculation.")
    first, *rest = steps or [_RECORD_LOGPROBS]
    return [first, *(step[0].upper() + step[1:] for step in rest)]
