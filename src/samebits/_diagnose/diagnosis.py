"""From trace files to an answer. torch is imported only if there is a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samebits._base.errors import UsageError
from samebits._diagnose.evidence import Estimate
from samebits._diagnose.judge import Judgement
from samebits._diagnose.pair import TracePair, compare, verdict_without_model
from samebits._hf.prompts import Prompt
from samebits._records.wording import plural
from samebits._traces.trace import Generation, Trace


@dataclass(frozen=True)
class Finding:
    """One trace against the model."""

    judgement: Judgement
    first_divergences: list[int | None]  # from the oracle's own greedy choices
    longest: int  # position reached
    logprob_temperature: float = 1.0
    sampled_at: float | None = None
    greedy: bool = True  # whether the chosen tokens were judged
    notes: tuple[str, ...] = ()
    logit_gaps: dict[int, float] = field(default_factory=dict)  # each sequence's mean


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    reason: str
    traces: list[Trace]
    comparison: TracePair | None = None
    findings: list[Finding] = field(default_factory=list)  # one for each trace, given a model
    model: str | None = None
    dtype: str | None = None
    oracle_dtype: str | None = None
    likelihood_gap: Estimate | None = None  # the second trace's, less the first's
    decode: Callable[[Any], str] | None = None


def with_prompts(
    traces: Sequence[Trace], prompts: list[Prompt] | None, path: Path | None
) -> list[Trace]:
    """Prompts for the sequences that lack one: the user's, or else the other trace's."""
    filled = []
    for trace in traces:
        count = len(trace.generations)
        if prompts and len(prompts) not in (1, count):
            raise UsageError(
                f"{path} has {plural(len(prompts), 'prompt')}, but {trace.name} has "
                f"{plural(count, 'sequence')}. Give one prompt for each, in the same order; "
                "JSON Lines can hold prompts of several lines"
            )
        others = [t for t in traces if t is not trace and len(t.generations) == count]
        generations = []
        for number, one in enumerate(trace.generations):
            if prompts:
                one = _given(one, prompts[number % len(prompts)], trace.place(number), path)
            elif others and not one.prompt:
                one = replace(one, prompt=others[0].generations[number].prompt, borrowed=True)
            generations.append(one)
        filled.append(replace(trace, generations=generations))
    return filled


def _given(one: Generation, prompt: Prompt, place: str, path: Path | None) -> Generation:
    if one.prompt and type(one.prompt[0]) is type(prompt[0]) and one.prompt != prompt:
        raise UsageError(f"{place} holds its own prompt, and the one in {path} does not match it")
    # Ids say more than text, whichever side has them.
    if one.prompt and (isinstance(one.prompt[0], int) or not isinstance(prompt[0], int)):
        return one
    return replace(one, prompt=prompt, borrowed=True)


def diagnose_without_model(traces: list[Trace], dtype: str | None) -> Diagnosis:
    if len(traces) == 1:
        reason = "one trace without its model leaves nothing to compare it with"
        return Diagnosis("inconclusive", reason, traces, dtype=dtype)
    comparison = compare(traces[0], traces[1], dtype)
    verdict, reason = verdict_without_model(comparison, traces[0].evidence, dtype)
    return Diagnosis(verdict, reason, traces, comparison, dtype=dtype)
