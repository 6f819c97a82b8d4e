"""An answer, and how two traces give one with no model. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from samebits._core.text import figure, listing, plural
from samebits._diagnose.judge.evidence import Estimate, ImportanceRatio
from samebits._diagnose.judge.judge import Judgement
from samebits._diagnose.judge.pair import TracePair, compare
from samebits._diagnose.judge.storage import TYPICAL_LOGIT, ulp
from samebits._diagnose.traces.trace import Trace

IDENTICAL = "the two traces agree in everything that they record"
# Fitted. It is about 20 times the worst step of baseline fp32 paths on SmolLM2.
_FP32_DRIFT = 1000 * float(ulp(TYPICAL_LOGIT, "fp32"))


@dataclass(frozen=True)
class TraceFinding:
    """One trace against the model, or two against each other."""

    judgement: Judgement
    first_divergences: list[int | None]  # from the oracle's own greedy choices
    longest: int  # position reached
    logprob_temperature: float = 1.0
    sampled_at: float | None = None
    greedy: bool = True  # whether the chosen tokens were judged
    notes: tuple[str, ...] = ()
    logit_gaps: dict[int, float] = field(default_factory=dict)  # each sequence's mean
    importance_ratio: ImportanceRatio | None = None  # the oracle's probability over the engine's
    renormalised_after: str | None = None  # such as "top-p 0.9"


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    reason: str
    traces: list[Trace]
    comparison: TracePair | None = None
    findings: list[TraceFinding] = field(default_factory=list)  # one for each trace, given a model
    mutual: TraceFinding | None = None  # in their place, if the weights are quantised
    model: str | None = None
    dtype: str | None = None
    oracle_dtype: str | None = None
    likelihood_gap: Estimate | None = None  # the second trace's, less the first's
    decode: Callable[[Any], str] | None = None
    renormalised: bool = False  # that is the answer, and it is not rounding

    @property
    def yardstick(self) -> str:
        """What the baseline paths round to."""
        return "int8" if self.mutual and self.dtype != "fp8" else self.dtype or ""


def diagnose_without_model(traces: list[Trace], dtype: str | None, quantised: bool) -> Diagnosis:
    if len(traces) == 1:
        reason = "one trace without its model leaves nothing to compare it with"
        return Diagnosis("inconclusive", reason, traces, dtype=dtype)
    pair = compare(traces[0], traces[1], dtype)
    verdict, reason = _verdict(pair, traces, strict=dtype == "fp32" and not quantised)
    found = Diagnosis(verdict, reason, traces, pair, dtype=dtype)
    return as_renormalised(found, pair.renormalised, None)


def as_renormalised(found: Diagnosis, side: str | None, cut: str | None) -> Diagnosis:
    """Whether a sampler's logprobs ought to differ from a trainer's is for the user to say."""
    if side is None or found.comparison is None or found.verdict in ("fault", "identical"):
        return found
    reason = (
        f"the drift is not rounding. {found.traces['AB'.index(side)].name} has logprobs that were "
        f"renormalised after {cut or 'top-p or top-k'}, and the other trace does not"
    )
    if ratio := found.comparison.importance_ratio:
        reason += f", so the mean importance ratio is {ratio.in_words(ratio.mean)}"
    if found.verdict == "rounding":
        reason += ". Apart from that, neither has a fault"
    return replace(found, verdict="inconclusive", reason=reason, renormalised=True)


def not_finite(trace: Trace) -> str | None:
    if not trace.nonfinite:
        return None
    return (
        f"{trace.name} has no finite logprob for the very token of "
        f"{plural(trace.nonfinite, 'step')}, as when a server writes null or -9999 in its place"
    )


def _other_settings(a: Trace, b: Trace) -> list[str]:
    """Those that change logprobs, where both traces state them."""
    pairs = list(zip(a.generations, b.generations, strict=True))
    steering = ({*one.sampling.steered_by} ^ {*other.sampling.steered_by} for one, other in pairs)
    return sorted(key for unlike in steering for key, _ in unlike) + [
        key
        for one, other in pairs
        for key in ("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty")
        if None not in (stated := {getattr(one.sampling, key), getattr(other.sampling, key)})
        if len(stated) > 1 and not (key == "temperature" and stated == {0, 1})
    ]


def _verdict(pair: TracePair, traces: list[Trace], strict: bool) -> tuple[str, str]:
    if pair.identical:
        only = "; that is tokens alone, which never clear an engine"
        return "identical", IDENTICAL + only * (traces[0].evidence == "tokens")
    parted = len(pair.sequences) - pair.aligned
    parting = f"{parted:,} of {plural(len(pair.sequences), 'sequence')} diverge"
    parting = f"{parting}{'s' * (parted == 1)}" if parted else "the tokens all agree"
    if pair.shuffled:
        return "inconclusive", (
            f"{parting}, but they seem to be in another order or to answer other requests, and "
            "no ids or prompts pair them"
        )
    if (pair.max_drift or parted) and (settings := _other_settings(*traces)):
        return (
            "inconclusive",
            f"{parting}, but the traces state different values of {listing(settings)}",
        )
    if strict and (pair.unexplained_drift or 0) > _FP32_DRIFT:
        return "fault", (
            f"a typical step drifts by {figure(pair.unexplained_drift)}, far beyond rounding in "
            "fp32, so at least one side has a fault, a lossy step or other sampling settings"
        )
    if broken := not_finite(traces[0]) or not_finite(traces[1]):
        return "inconclusive", f"{parting}, but {broken}"
    if pair.unread_differences and not parted and not pair.max_drift:
        names = listing(pair.unread_differences)
        return "inconclusive", f"{parting}, but the traces differ in what is not judged: {names}"
    if pair.median_drift is None:
        return "inconclusive", f"{parting}, and tokens alone cannot tell rounding from a fault"
    if not pair.max_drift and not parted:
        return "inconclusive", f"{parting}, and so do the values, but some are in only one trace"
    if pair.printed_to:
        return "inconclusive", (
            f"{parting}, and the values differ by no more than printing them to {pair.printed_to} "
            "explains"
        )
    return "inconclusive", (
        f"{parting} and the drift is up to {figure(pair.max_drift)}, but without the model "
        "there is no baseline error to measure that against"
    )
