"""A diagnosis in words, and as JSON."""

import json
from dataclasses import asdict, astuple
from typing import Any

from samebits._core.text import figure, listing, plural
from samebits._diagnose.judge.diagnosis import Diagnosis, TraceFinding, not_finite
from samebits._diagnose.judge.evidence import Estimate, ImportanceRatio
from samebits._diagnose.judge.judge import LIMITS, Judgement
from samebits._diagnose.judge.pair import SequencePair, TracePair
from samebits._diagnose.traces.trace import Trace
from samebits._report import terminal
from samebits._report.diagnose.advice import could_have_missed, next_steps, roughly

_MOST_ROWS, _MOST_NAMED = 20, 4
_JSON_KEYS = {  # as first released
    "baseline_error": "honest_error",
    "worst_logit_gap": "worst_deficit",
    "allowed_logit_gap": "allowed_deficit",
}
_COLOURS = {"fault": "red", "inconclusive": "yellow"}


def summary(found: Diagnosis) -> str:
    if found.renormalised:
        return f"Renormalised: {found.reason}."
    sampled = any(map(_looks_sampled, found.traces, found.findings))
    aside = ". The tokens look sampled, not greedy, so they were not judged" * sampled
    if cut := next(filter(None, (one.renormalised_after for one in found.findings)), None):
        aside += f". The logprobs were renormalised after {cut}, which is allowed for"
    return f"{found.verdict.capitalize()}: {found.reason}{aside}."


def _looks_sampled(trace: Trace, finding: TraceFinding) -> bool:
    return bool(finding.sampled_at) and not any(one.sampling.sampled for one in trace.generations)


def tell_diagnosis(found: Diagnosis, in_json: bool = False) -> int:
    """Print a diagnosis with its warnings, and return the exit status that goes with it."""
    for warning in warnings(found):
        terminal.warn(warning)
    if in_json:
        print(json.dumps(as_json(found), indent=2, allow_nan=False))
    else:
        tell(found)
    return {"fault": 1, "inconclusive": 3}.get(found.verdict, 0)


def tell(found: Diagnosis) -> None:
    terminal.say(summary(found), style=f"bold {_COLOURS.get(found.verdict, 'green')}")
    for number, trace in enumerate(found.traces):
        if found.findings or number == 0:
            terminal.say()
        terminal.say(f"{'AB'[number] + ': ' if found.comparison else ''}{_contents(trace)}")
        for line in _evidence(found, found.findings[number], trace) if found.findings else ():
            terminal.say(line, indent=2)
    for line in _evidence(found, found.mutual, found.traces[0]) if found.mutual else ():
        terminal.say(line, indent=2)
    if found.comparison:
        terminal.say()
        _tell_comparison(found, found.comparison)
    terminal.say()
    if missed := could_have_missed(found):
        terminal.say(f"Could have missed: {'; '.join(missed)}.")
    terminal.say(f"Next: {' '.join(next_steps(found))}")


def as_json(found: Diagnosis) -> dict[str, Any]:
    comparison = found.comparison and asdict(found.comparison)
    if comparison:
        sequences = comparison.pop("sequences")
    elif found.findings:
        sequences = [{"first_divergence": at} for at in found.findings[0].first_divergences]
    else:
        sequences = [{"first_divergence": None} for _ in found.traces[0].generations]
    findings: list[TraceFinding | None] = [*found.findings] or [None] * len(found.traces)
    return {
        "verdict": found.verdict,
        "summary": summary(found),
        "model": found.model,
        "dtype": found.dtype,
        "sequences": sequences,
        "comparison": comparison,
        "renormalised": found.renormalised,
        "quantised": found.mutual and _finding_json(found.mutual),
        "likelihood_gap": found.likelihood_gap and asdict(found.likelihood_gap),
        "traces": [_trace_json(*pair) for pair in zip(found.traces, findings, strict=True)],
        "could_have_missed": could_have_missed(found),
        "next": next_steps(found),
        "warnings": warnings(found),
    }


def warnings(found: Diagnosis) -> list[str]:
    lines = []
    for trace in found.traces:
        unread = [f"not judged: {listing(trace.unread):.400}"] if trace.unread else []
        lines += [f"{trace.name}: {text}" for text in (*trace.warnings, *unread)]
        lines += filter(None, [not_finite(trace)])
    return list(dict.fromkeys(lines))


def _trace_json(trace: Trace, finding: TraceFinding | None) -> dict[str, Any]:
    described = {"name": trace.name, "format": trace.format, "evidence": trace.evidence}
    return described | (_finding_json(finding) if finding else {})


def _finding_json(finding: TraceFinding) -> dict[str, Any]:
    whole = asdict(finding)
    judged = {_JSON_KEYS.get(key, key): value for key, value in whole["judgement"].items()}
    kept = ("logprob_temperature", "sampled_at", "notes", "importance_ratio", "renormalised_after")
    return judged | {key: whole[key] for key in kept}


def _contents(trace: Trace) -> str:
    counts = [plural(len(trace.generations), "sequence")]
    counts += [plural(trace.token_count, "token")] * bool(trace.token_count)
    if forced := trace.scored_prompts().token_count:
        counts.append(f"{plural(forced, 'token')} of prompts (forced)")
    values = "no logprobs" if trace.evidence == "tokens" else trace.evidence
    return f"{trace.name} ({trace.format}): {', '.join(counts)}, {values}"


def _evidence(found: Diagnosis, finding: TraceFinding, trace: Trace) -> list[str]:
    judged, lines, mutual = finding.judgement, [], finding is found.mutual
    if found.comparison and not mutual:
        lines.append(f"{judged.verdict.capitalize()}: {judged.reason}.")
    if judged.ratio:
        clear, limit = LIMITS[found.yardstick]
        error = "B against A" if mutual else f"Error against the {found.oracle_dtype} oracle"
        lines += [
            f"{error}: {figure(judged.error)} nats a step, where {'two ' * mutual}baseline "
            f"{found.yardstick} paths have {figure(judged.baseline_error)}.",
            f"Ratio: {figure(judged.ratio.value)} ({_interval(judged.ratio)}). Up to {clear:g} is "
            f"rounding, over {limit:g} a fault.",
        ]
    if _looks_sampled(trace, finding):
        lines.append(
            f"The tokens look sampled, at a temperature near {roughly(finding.sampled_at or 0)}. "
            "If decoding was meant to be greedy, that is a fault."
        )
    elif finding.sampled_at:
        lines.append("The trace says that its tokens were sampled, so only logprobs are judged.")
    elif finding.greedy:
        strays = f"; {judged.strays:,} of {judged.rows:,} are beyond that" * bool(judged.strays)
        best = "either side's" if mutual else "the oracle's"
        lines.append(
            f"Chosen tokens: at most {figure(judged.worst_logit_gap)} nats below {best} best; "
            f"rounding allows {figure(judged.allowed_logit_gap)}{strays}."
        )
    if finding.importance_ratio and not found.comparison and _is_rollout(trace, finding):
        lines.append(_importance("the oracle's over the engine's", finding.importance_ratio))
    if judged.gap:
        lines.append(f"Log-likelihood against the baseline: {_gap(judged.gap)}.")
    if judged.onset:
        by_signature = judged.kind in (*judged.unseen, *judged.ruled_out)
        lead = "Its signature is that of" if by_signature else "A lead, from that alone:"
        lines += [_onset(judged, len(trace.generations)), f"{lead} {judged.kind}."]
    elif judged.ruled_out:
        lines.append(f"Ruled out by signature: {listing(judged.ruled_out)}.")
    return [*lines, *finding.notes]


def _is_rollout(trace: Trace, finding: TraceFinding | None = None) -> bool:
    drawn = any(one.sampling.sampled or one.forced for one in trace.generations)
    lone = trace.evidence == "chosen tokens' logprobs" and not trace.scored_prompts().token_count
    return drawn or lone or bool(finding and finding.sampled_at)


def _importance(whose: str, ratio: ImportanceRatio) -> str:
    mean, lowest, highest, worst = map(ratio.in_words, astuple(ratio)[:4])
    return (
        f"Importance ratio, {whose}: mean {mean} in {plural(ratio.tokens, 'token')}, from {lowest} "
        f"to {highest}; {worst} for the worst whole sequence."
    )


def _interval(estimate: Estimate) -> str:
    if estimate.low is None:
        return "too few steps for an interval"
    return f"95% interval {figure(estimate.low)} to {figure(estimate.high)}"


def _gap(gap: Estimate) -> str:
    worse, better = (gap.high or 0) < 0, (gap.low or 0) > 0
    answer = "systematically worse" if worse else "better" if better else "no sign that it is worse"
    return f"{figure(gap.value)} nats a token ({_interval(gap)}): {answer}"


def _onset(judged: Judgement, count: int) -> str:
    assert judged.onset is not None
    onset, numbers = judged.onset, judged.onset.sequences
    where = f"step {onset.step}" if onset.position is None else f"position {onset.position}"
    if len(numbers) > _MOST_NAMED or len(numbers) == count > 1:
        return f"Starts at about {where}, in {len(numbers):,} of {count:,} sequences."
    which = f"sequence{'s' * (len(numbers) > 1)} {listing(map(str, numbers))}"
    return f"Starts at about {where}, in {which}."


def _tell_comparison(found: Diagnosis, pair: TracePair) -> None:
    terminal.say(
        f"Aligned to the end: {pair.aligned:,} of {plural(len(pair.sequences), 'sequence')} "
        f"({pair.aligned_share:.0%})."
    )
    if pair.compared_steps:
        terminal.say(
            f"Drift over the {plural(pair.compared_steps, 'step')} with a common prefix: median "
            f"{figure(pair.median_drift)}, at most {figure(pair.max_drift)}."
        )
    if pair.prompt_steps:
        terminal.say(
            f"Prompt logprobs: {pair.differing_prompt_steps:,} of {pair.prompt_steps:,} differ"
            + f", by up to {figure(pair.max_prompt_drift)}" * bool(pair.differing_prompt_steps)
            + "."
        )
    if pair.importance_ratio and (found.renormalised or any(map(_is_rollout, found.traces))):
        terminal.say(_importance("B's probability over A's", pair.importance_ratio))
    if pair.unread_differences:
        terminal.say(f"They also differ in: {listing(pair.unread_differences):.400}.")
    if found.likelihood_gap and pair.aligned < len(pair.sequences):
        terminal.say(f"Log-likelihood of B's choices against A's: {_gap(found.likelihood_gap)}.")
    parted = [(n, one) for n, one in enumerate(pair.sequences) if one.first_divergence is not None]
    if not parted:
        return
    headers = [">sequence", ">first divergence", "A chose", "B chose"]
    if pair.compared_steps:
        headers += [">A's margin", ">B's margin", ">drift"]
    terminal.say()
    terminal.table(headers, [_row(found, *each)[: len(headers)] for each in parted[:_MOST_ROWS]])
    if parted[_MOST_ROWS:]:
        terminal.say(f"... and {len(parted) - _MOST_ROWS:,} more; --json lists them all.")
    if pair.ulp_basis:
        terminal.say(
            "Steps count from 0. A margin is how far a side put its token above the other's. "
            f"ULPs are those {pair.ulp_basis}.",
            style="dim",
        )


def _row(found: Diagnosis, number: int, one: SequencePair) -> list[str]:
    def token(value: int | str | None) -> str:
        if isinstance(value, int):
            return f"{value} {found.decode(value)!r:.14}" if found.decode else str(value)
        return "(ended)" if value is None else f"{value!r:.20}"

    def margin(nats: float | None, ulps: float | None) -> str:
        if nats is None:
            return "-" if None in one.tokens else "not listed"
        return f"{figure(nats)} = {figure(ulps)} ULP" if nats else "tie"

    margins = map(margin, one.margins, one.margins_ulp)
    cells = str(number), str(one.first_divergence), *map(token, one.tokens), *margins
    return [*cells, figure(one.max_drift)]
