"""One or two traces, judged against the model that should have produced them."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from samebits._base.errors import UsageError
from samebits._diagnose.choices import judge_decoding
from samebits._diagnose.diagnosis import Diagnosis, Finding
from samebits._diagnose.evidence import Estimate, Floats, Rows, quotient
from samebits._diagnose.judge import LIMITS
from samebits._diagnose.pair import compare
from samebits._diagnose.reference import Reference
from samebits._diagnose.rescore import Evidence, rescore
from samebits._diagnose.resolve import Vocabulary, resolve
from samebits._diagnose.storage import MANTISSA_BITS, storage_of, usual_grid
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text
from samebits._records.wording import figure, plural
from samebits._traces.trace import Trace

_UNRELATED = 4.0  # nats below the oracle's best, in most steps


def diagnose_with_model(
    traces: list[Trace],
    source: Source,
    dtype: str,
    *,
    greedy: bool = False,
    device: str | None = None,
    report: Callable[[str], None] = lambda text: None,
) -> Diagnosis:
    # Everything that can be refused is refused before the weights are read.
    vocabulary = Vocabulary(source)
    traces = [resolve(trace, vocabulary) for trace in traces]
    comparison = compare(traces[0], traces[1], dtype) if len(traces) == 2 else None
    report(f"loading {source.name}")
    reference = Reference(source, load_model(source, dtype, device))
    evidences = rescore(traces, reference, report)
    findings = [
        _finding(trace, evidence, reference, greedy)
        for trace, evidence in zip(traces, evidences, strict=True)
    ]
    verdict, reason = _overall(traces, findings, bool(comparison and comparison.identical))
    return Diagnosis(
        verdict,
        reason,
        traces,
        comparison,
        findings,
        source.name,
        dtype,
        reference.oracle_dtype,
        _likelihood_gap(*findings) if comparison else None,
        source.tokenizer and source.tokenizer.decode,
    )


def _overall(traces: list[Trace], findings: list[Finding], identical: bool) -> tuple[str, str]:
    verdicts = [finding.judgement.verdict for finding in findings]
    worst = next(
        verdict for verdict in ("fault", "inconclusive", "rounding") if verdict in verdicts
    )
    reason = findings[verdicts.index(worst)].judgement.reason
    if len(traces) == 1:
        return worst, reason
    if identical and worst != "fault":
        return "identical", "the two traces agree in everything that they record"
    if verdicts == ["rounding"] * 2:
        first, second = (figure(r.value) for f in findings if (r := f.judgement.ratio))
        return worst, f"the traces' errors are {first}× and {second}× that of baseline paths"
    name = traces[verdicts.index(worst)].name
    both = "both traces have one; " if verdicts == ["fault"] * 2 else ""
    return worst, f"{both}in {name}, {reason}"


def _finding(trace: Trace, evidence: Evidence, reference: Reference, greedy: bool) -> Finding:
    rows, choices = evidence.total()
    stated = [math.inf if one.forced else one.temperature for one in trace.generations]
    temperature = (
        None if None in stated and not any(stated) else max(max(t or 0, 0) for t in stated)
    )
    temperature = 0.0 if greedy and temperature != math.inf else temperature
    decoding = judge_decoding(
        rows,
        choices,
        reference.dtype,
        routed=reference.routed,
        stated=temperature,
        tempered=evidence.temperature != 1,
    )
    found, sampled_at = decoding.judgement, decoding.sampled_at
    # Clean logprobs vouch for the prompts and the tokenizer, whatever was chosen.
    if found.ratio is None or found.ratio.value > LIMITS[reference.dtype][1]:
        _refuse_mismatch(trace, rows, reference, sampled=bool(sampled_at))
    if sampled_at and found.verdict == "fault" and not choices.ranked.any():
        reason = f"{found.reason}; but top-k or top-p would change a sampled token's logprob too"
        found = replace(found, verdict="inconclusive", reason=reason, onset=None, kind=None)
    firsts: list[int | None] = []
    for number in range(len(trace.generations)):
        parted = rows.step[
            (rows.sequence == evidence.twins.get(number, number)) & (rows.logit_gap > 0)
        ]
        firsts.append(int(parted[0]) if len(parted) else None)
    return Finding(
        replace(found, gap=None) if sampled_at else found,
        firsts,
        int(rows.position.max()),
        evidence.temperature,
        None if sampled_at == math.inf else sampled_at,
        not sampled_at,
        _notes(trace, evidence, found.ratio, reference),
        {
            int(n): float(rows.logit_gap[rows.sequence == n].mean())
            for n in np.unique(rows.sequence)
        },
    )


def _notes(
    trace: Trace, evidence: Evidence, ratio: Estimate | None, reference: Reference
) -> tuple[str, ...]:
    dtype, stored, notes = reference.dtype, storage_of(trace).name, []
    if evidence.raw and trace.evidence != "full logits":
        notes.append("The values are raw logits, not logprobs; that is allowed for.")
    if evidence.twins:
        notes.append(f"Left out: {plural(len(evidence.twins), 'exact repeat')} of other sequences.")
    if evidence.suppressed_ends:
        notes.append(
            f"End-of-text was passed over at {plural(evidence.suppressed_ends, 'step')}, as a "
            "minimum length or ignore_eos would do; that is allowed for."
        )
    if ratio is None:
        return tuple(notes)
    narrower = MANTISSA_BITS.get(stored, 23) < MANTISSA_BITS[dtype]
    if ratio.value > LIMITS[dtype][0] and (narrower or (dtype == "fp32" and usual_grid(trace))):
        notes.append(
            f"The values lie on a grid too coarse for {dtype}. If the engine computes in "
            f"{stored if narrower else '16 bits'}, say so with --dtype."
        )
    elif ratio.value > LIMITS[dtype][0] and stored not in MANTISSA_BITS:
        notes.append(f"The values were rounded to {stored}; that alone is never called a fault.")
    if ratio.value < 0.2 and dtype != "fp32":
        notes.append(
            f"This is far more exact than {dtype}. If the engine computes in a wider dtype, "
            "give that as --dtype: the test is then much stricter."
        )
    return tuple(notes)


def _refuse_mismatch(trace: Trace, rows: Rows, reference: Reference, sampled: bool) -> None:
    """A trace that was given the wrong tokenizer or prompts must not pass for a faulty engine."""
    source = reference.source
    if np.median(rows.logit_gap) > _UNRELATED and _prompts_are_gibberish(trace, reference):
        assert source.tokenizer is not None
        text = source.tokenizer.decode(trace.generations[0].prompt)
        raise UsageError(
            f"{trace.name} is unrelated to {source.name}, whose tokenizer reads its first prompt "
            f"as {text[:60]!r}. The engine used another tokenizer or model"
        )

    # With the wrong prompt the first step is far off, and the text then recovers on its own.
    def starts_badly(miss: Floats, least: float) -> bool:
        start, later = miss[rows.step == 0], miss[(rows.step >= 4) & np.isfinite(miss)]
        return len(later) > 0 and bool(np.median(start) > max(least, 1.5 * later.mean()))

    if any(one.borrowed for one in trace.generations) and (
        starts_badly(rows.error, 1.0)
        or starts_badly(rows.logit_gap, _UNRELATED if sampled else 2.0)
    ):
        raise UsageError(
            f"the prompts given for {trace.name} do not match it: the model would not begin its "
            "sequences so. Check their order, and whether the engine applied a chat template"
        )


def _prompts_are_gibberish(trace: Trace, reference: Reference) -> bool:
    """Whether the model finds the prompts about as unlikely as random ids."""
    losses = []
    prompts = (list(g.prompt) for g in trace.generations if g.prompt and len(g.prompt) > 3)
    for prompt in islice(prompts, 4):
        text = Text(prompt[:1], prompt[1:33])  # type: ignore[arg-type]
        logprobs = next(reference.oracle(text)).log_softmax(1)
        losses += [-float(logprobs[row, token]) for row, token in enumerate(text.tokens)]
    source = reference.source
    return bool(source.tokenizer and losses and np.mean(losses) > 0.8 * math.log(source.vocabulary))


def _likelihood_gap(first: Finding, second: Finding) -> Estimate | None:
    """By logit gaps: likelihoods would mostly say which side wandered into an easier text."""
    shared = [number for number in first.logit_gaps if number in second.logit_gaps]
    gaps = np.array([first.logit_gaps[number] - second.logit_gaps[number] for number in shared])
    return quotient(gaps, np.ones(len(gaps)), np.array(shared)).estimate() if shared else None
