"""What a diagnosis could have missed, and what to do next."""

from samebits._core.text import figure, listing, plural
from samebits._diagnose.judge.diagnosis import Diagnosis, TraceFinding
from samebits._diagnose.judge.judge import LIMITS, MIN_ROWS


def roughly(value: float) -> str:
    return figure(float(f"{value:.1g}"))


def could_have_missed(found: Diagnosis) -> list[str]:
    findings = [found.mutual] if found.mutual else found.findings
    shared = ["a fault that both sides share"] if found.comparison and not found.findings else []
    if not findings:
        only_tokens = found.verdict == "identical" and found.traces[0].evidence == "tokens"
        return ["any fault that changed no token here"] * only_tokens + shared
    if all(finding.judgement.verdict == "fault" for finding in findings):
        return ["a second, smaller fault behind this one"]
    missed = shared + ["errors after a sequence's first divergence"] * bool(found.mutual)
    if unread := [name for trace in found.traces for name in trace.unread]:
        missed.append(f"errors in what is not judged: {listing(unread):.400}")
    for finding in findings:
        judged = finding.judgement
        if judged.verdict == "fault":
            continue
        if judged.baseline_error is None:
            missed.append("any fault that changed no token by much")
        else:
            floor = judged.baseline_error * (LIMITS[found.yardstick][0] ** 2 - 1) ** 0.5
            such = f", such as {listing(judged.unseen)}" if judged.unseen else ""
            missed.append(f"an error under about {roughly(floor)} nats a step{such}")
            if blind := judged.rows - judged.valued_rows:
                missed.append(f"errors in the {plural(blind, 'step')} without logprobs")
        if finding.greedy:
            missed.append(
                f"a wrong token within {roughly(judged.allowed_logit_gap)} nats of the best"
            )
        else:
            missed.append("any wrong acceptance")
    longest = max(finding.longest for finding in findings)
    missed.append(
        f"whatever starts past position {longest:,} or on a path that this run never took"
    )
    return list(dict.fromkeys(missed))


_RECORD_LOGPROBS = "record the top 5 logprobs of each step, with token ids."
_ISOLATE = (
    "record the same prompts one at a time, with speculation and prefix reuse off, and switch "
    "them on again until the fault returns."
)


def next_steps(found: Diagnosis) -> list[str]:
    steps = []
    if found.renormalised:
        steps.append(
            "have the sampler return logprobs from before top-p and top-k, or cut the same tokens "
            "off on the other side."
        )
    if any(trace.nonfinite for trace in found.traces):
        steps.append("look for an overflow, or a row with all keys masked.")
    if any(trace.evidence in ("tokens", "chosen tokens' logprobs") for trace in found.traces):
        steps.append(_RECORD_LOGPROBS)
    if [finding.judgement.verdict for finding in found.findings] == ["fault"] * 2:
        steps.append("if both engines run the same quantised weights, add --quantised.")
    if found.mutual:
        steps.append(
            _ISOLATE if found.verdict == "fault" else "record more prompts, to share more steps."
        )
    elif not found.findings:
        lacking = any(not one.prompt for trace in found.traces for one in trace.generations)
        prompts = ", and the prompts, which are not in the trace, with --prompts FILE" * lacking
        steps.append(
            f"add --model MODEL and --dtype DTYPE to rescore with a wider oracle{prompts}."
        )
    for trace, finding in zip(found.traces, found.findings, strict=False):
        if finding.judgement.verdict == found.verdict or found.verdict == "identical":
            stated = any(one.sampling.sampled for one in trace.generations)
            steps += _after(finding, found.dtype, stated)
    first, *rest = dict.fromkeys(steps or [_RECORD_LOGPROBS])
    return [first, *(step[0].upper() + step[1:] for step in rest)]


def _after(finding: TraceFinding, dtype: str | None, sampling_stated: bool) -> list[str]:
    judged, steps = finding.judgement, []
    wider = "record the same prompts with the engine in fp32, where even a small fault stands out."
    if "penalty" in judged.reason:
        steps.append("state the penalties in the request: repetition 1, presence and frequency 0.")
    elif (finding.sampled_at and not sampling_stated) or (
        judged.strays and judged.verdict == "inconclusive"
    ):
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
        return [*steps, _ISOLATE]
    if judged.verdict == "inconclusive" and 0 < judged.valued_rows < 8 * MIN_ROWS:
        steps.append("record logprobs for 8 or more prompts of 48 tokens each.")
    if dtype != "fp32" and judged.valued_rows:
        steps.append(wider if judged.verdict == "inconclusive" else f"for a stricter test, {wider}")
    elif judged.valued_rows:
        steps.append("to cover more, record long prompts, larger batches and speculation.")
    return steps
