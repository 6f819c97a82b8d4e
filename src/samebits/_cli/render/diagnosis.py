"""A diagnosis in words, and as JSON."""

from dataclasses import asdict
from typing import Any

from samebits._cli.render import terminal
from samebits._diagnose.diagnosis import Diagnosis, Finding
from samebits._diagnose.evidence import Estimate
from samebits._diagnose.judge import LIMITS, MIN_ROWS, Judgement
from samebits._diagnose.pair import SequencePair, TracePair
from samebits._records.wording import figure, listing, plural
from samebits._traces.trace import Trace

_MOST_ROWS = 20
_JSON_KEYS = {  # as first released
    "baseline_error": "honest_error",
    "worst_logit_gap": "worst_deficit",
    "allowed_logit_gap": "allowed_deficit",
}
_COLOURS = {"fault": "red", "inconclusive": "yellow"}


def summary(found: Diagnosis) -> str:
    sampled = any(finding.sampled_at for finding in found.findings)
    aside = ". The tokens look sampled, not greedy, so they were not judged" * sampled
    return f"{found.verdict.capitalize()}: {found.reason}{aside}."


def tell(found: Diagnosis) -> None:
    terminal.say(summary(found), style=f"bold {_COLOURS.get(found.verdict, 'green')}")
    for number, trace in enumerate(found.traces):
        if found.findings or number == 0:
            terminal.say()
        terminal.say(f"{'AB'[number] + ': ' if found.comparison else ''}{_contents(trace)}")
        if found.findings:
            for line in _evidence(found, found.findings[number], len(trace.generations)):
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
    findings: list[Finding | None] = [*found.findings] or [None] * len(found.traces)
    return {
        "verdict": found.verdict,
        "summary": summary(found),
        "model": found.model,
        "dtype": found.dtype,
        "sequences": sequences,
        "comparison": comparison,
        "likelihood_gap": found.likelihood_gap and asdict(found.likelihood_gap),
        "traces": [_trace_json(*pair) for pair in zip(found.traces, findings, strict=True)],
        "could_have_missed": could_have_missed(found),
        "next": next_steps(found),
        "warnings": warnings(found),
    }


def warnings(found: Diagnosis) -> list[str]:
    return [f"{trace.name}: {text}" for trace in found.traces for text in trace.warnings]


def _trace_json(trace: Trace, finding: Finding | None) -> dict[str, Any]:
    described = {"name": trace.name, "format": trace.format, "evidence": trace.evidence}
    if finding is None:
        return described
    kept = ("logprob_temperature", "sampled_at", "notes")
    judged = {_JSON_KEYS.get(key, key): value for key, value in asdict(finding.judgement).items()}
    return described | judged | {key: getattr(finding, key) for key in kept}


def _contents(trace: Trace) -> str:
    tokens = sum(len(one.tokens) for one in trace.generations)
    values = "no logprobs" if trace.evidence == "tokens" else trace.evidence
    counts = f"{plural(len(trace.generations), 'sequence')}, {plural(tokens, 'token')}"
    return f"{trace.name} ({trace.format}): {counts}, {values}"


def _evidence(found: Diagnosis, finding: Finding, sequences: int) -> list[str]:
    judged, lines = finding.judgement, []
    if found.comparison:
        lines.append(f"{judged.verdict.capitalize()}: {judged.reason}.")
    if finding.logprob_temperature != 1:
        lines.append(
            f"A temperature of {finding.logprob_temperature:.3g} explains the logprobs; what "
            "remains is judged. If you set none, the logits are wrongly scaled."
        )
    if judged.ratio:
        clear, limit = LIMITS[found.dtype or ""]
        lines += [
            f"Error against the {found.oracle_dtype} oracle: {figure(judged.error)} nats a step, "
            f"where baseline {found.dtype} paths have {figure(judged.baseline_error)}.",
            f"Ratio: {figure(judged.ratio.value)} ({_interval(judged.ratio)}). Up to {clear:g} is "
            f"rounding, over {limit:g} a fault.",
        ]
    if finding.sampled_at:
        lines.append(
            f"The tokens look sampled, at a temperature near {_roughly(finding.sampled_at)}. If "
            "decoding was meant to be greedy, that is a fault."
        )
    elif finding.greedy:
        strays = f"; {judged.strays:,} of {judged.rows:,} are beyond that" * bool(judged.strays)
        lines.append(
            f"Chosen tokens: at most {figure(judged.worst_logit_gap)} nats below the oracle's "
            f"best; rounding allows {figure(judged.allowed_logit_gap)}{strays}."
        )
    if judged.gap:
        lines.append(f"Log-likelihood against the baseline: {_gap(judged.gap)}.")
    if judged.onset:
        lines += [_onset(judged, sequences), f"Likely kind: {judged.kind}."]
    elif judged.ruled_out:
        lines.append(f"Ruled out by signature: {listing(judged.ruled_out)}.")
    return [*lines, *finding.notes]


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


def _onset(judged: Judgement, count: int) -> str:
    assert judged.onset is not None
    onset, numbers = judged.onset, judged.onset.sequences
    where = f"step {onset.step}" if onset.position is None else f"position {onset.position}"
    if len(numbers) > 4 or len(numbers) == count > 1:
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


def could_have_missed(found: Diagnosis) -> list[str]:
    if not found.findings:
        if found.verdict == "identical" and found.traces[0].evidence == "tokens":
            return ["any fault that changed no token here", "a fault that both sides share"]
        return ["a fault that both sides share"] if found.comparison else []
    if all(finding.judgement.verdict == "fault" for finding in found.findings):
        return ["a second, smaller fault behind this one"]
    missed = []
    for finding in found.findings:
        judged = finding.judgement
        if judged.verdict == "fault":
            continue
        if judged.baseline_error is None:
            missed.append("any fault that changed no token by much")
        else:
            floor = judged.baseline_error * (LIMITS[found.dtype or ""][0] ** 2 - 1) ** 0.5
            such = f", such as {' or '.join(judged.unseen)}" if judged.unseen else ""
            missed.append(f"an error under about {_roughly(floor)} nats a step{such}")
            if blind := judged.rows - judged.valued_rows:
                missed.append(f"errors in the {plural(blind, 'step')} without logprobs")
        if finding.greedy:
            missed.append(
                f"a wrong token within {_roughly(judged.allowed_logit_gap)} nats of the best"
            )
        else:
            missed.append("any wrong acceptance")
    longest = max(finding.longest for finding in found.findings)
    missed.append(
        f"whatever starts past position {longest:,} or on a path that this run never took"
    )
    return list(dict.fromkeys(missed))


_RECORD_LOGPROBS = "record the top 5 logprobs of each step, with token ids."


def next_steps(found: Diagnosis) -> list[str]:
    steps = []
    if any(trace.evidence in ("tokens", "chosen tokens' logprobs") for trace in found.traces):
        steps.append(_RECORD_LOGPROBS)
    if not found.findings:
        lacking = any(not one.prompt for trace in found.traces for one in trace.generations)
        prompts = ", and the prompts, which are not in the trace, with --prompts FILE" * lacking
        steps.append(
            f"add --model MODEL and --dtype DTYPE to rescore with a wider oracle{prompts}."
        )
    for finding in found.findings:
        if finding.judgement.verdict == found.verdict or found.verdict == "identical":
            steps += _after(finding, found.dtype)
    first, *rest = dict.fromkeys(steps or [_RECORD_LOGPROBS])
    return [first, *(step[0].upper() + step[1:] for step in rest)]


def _after(finding: Finding, dtype: str | None) -> list[str]:
    judged, steps = finding.judgement, []
    wider = "record the same prompts with the engine in fp32, where even a small fault stands out."
    if finding.sampled_at or (judged.strays and judged.verdict == "inconclusive"):
        steps.append(
            "record at temperature 0 without penalties; if that is what you did, add --greedy."
        )
    if judged.verdict == "fault":
        if judged.onset and judged.onset.step == 0 and judged.valued_rows:
            return [
                *steps,
                "check that weights, config, dtype and prompt ids match the model's, then compare "
                "hidden states layer by layer on one prompt.",
            ]
        return [
            *steps,
            "record the same prompts one at a time, with speculation and prefix reuse off, and "
            "switch them on again until the fault returns.",
        ]
    if judged.verdict == "inconclusive" and 0 < judged.valued_rows < 8 * MIN_ROWS:
        steps.append("record logprobs for 8 or more prompts of 48 tokens each.")
    if dtype != "fp32" and judged.valued_rows:
        steps.append(wider if judged.verdict == "inconclusive" else f"for a stricter test, {wider}")
    elif judged.valued_rows:
        steps.append("to cover more, record long prompts, larger batches and speculation.")
    return steps
