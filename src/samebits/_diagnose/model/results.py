"""From a check's tallies to its part of the record."""

from collections.abc import Sequence

from msgspec.structs import replace

from samebits._core.bits import Difference, digest
from samebits._core.records.build import timing_of
from samebits._core.records.model import Batched, Decoding, Divergence, Lookup
from samebits._core.records.record import CheckResult, Timing
from samebits._diagnose.model.checks import NGRAMS
from samebits._diagnose.model.comparison import PathComparison
from samebits._diagnose.model.diagnosis import CheckDiagnosis, differs
from samebits._diagnose.model.tally import Tally
from samebits._hf.loading import Source
from samebits._hf.paths import Text

_MAX_FLIPS = 64  # listed in a record; all are counted
_CONTEXT_TOKENS = 8


def check_result(source: Source, run: PathComparison, check: str) -> CheckResult:
    planned = run.tallies[check]
    tallies = [tally for tally in planned if tally.rows]
    main = [tally for tally in planned if not tally.further]
    reason = next((tally.skipped for tally in planned if tally.skipped), None)
    if not tallies:
        idle = "there was nothing to draft" if check == "ngram" else "it needs more tokens"
        return CheckResult(verdict="skipped", reason=reason or idle)
    rows = sum(tally.rows for tally in tallies)
    total = sum((tally.difference for tally in tallies), Difference())
    flips = [flip for tally in tallies for flip in tally.flips]
    # The further schedules are of the last path.
    departed = [set(tally.departures) for tally in main]
    departed[-1].update(*(tally.departures for tally in planned[len(main) :]))
    aligned = [len(run.texts) - len(own) for own in departed]
    return CheckResult(
        verdict="differs" if differs(tallies) else "same",
        reason=reason,
        compared=total.compared,
        differing=total.differing,
        nonfinite=total.nonfinite,
        max_abs=total.max_abs,
        max_ulp=total.max_ulp,
        digest=digest(tally.sha.hexdigest() for tally in tallies),
        trials=len(planned),
        declined=sum(tally.skipped is not None for tally in planned),
        decoding=Decoding(
            rows=rows,
            identical_rows=sum(tally.identical_rows for tally in tallies),
            nonfinite_rows=sum(tally.nonfinite_rows for tally in tallies),
            mean_kl=sum(tally.total_kl for tally in tallies) / rows,
            max_kl=max(tally.max_kl for tally in tallies),
            flip_count=len(flips),
            tied_flips=sum(flip.margin == 0 for flip in flips),
            flips=tuple(flips[:_MAX_FLIPS]),
            sequences=len(run.texts) * len(main),
            aligned_sequences=sum(aligned),
            first_divergence=_first_divergence(source, run.texts, tallies),
            tokens_per_second=sum(own.tokens for own in main)
            / sum(own.total_seconds for own in main),
            drafting=main[0].drafting(),
            lookup=_lookup(main, aligned) if check == "ngram" else None,
            schedules=tuple(map(_schedule, tallies)),
        ),
    )


def with_diagnosis(result: CheckResult, found: CheckDiagnosis) -> CheckResult:
    assert result.decoding is not None
    faulty = [own or (None, None) for own in found.faulty]
    schedules = tuple(
        replace(own, fault=(own.batch, own.padding) in faulty) for own in result.decoding.schedules
    )
    decoding = replace(result.decoding, schedules=schedules)
    return replace(result, diagnosis=found.verdict, evidence=found.evidence, decoding=decoding)


def timing(label: str, tallies: Sequence[Tally], tokens: int) -> Timing:
    """Per new token, the prompt's prefill included. Each batch of prompts gives one sample."""
    samples = [seconds for tally in tallies if not tally.further for seconds in tally.seconds]
    return timing_of(samples, 1, label=label, phase="decode", size=tokens, unit="tokens/s")


def _schedule(tally: Tally) -> Batched:
    batch, padding = tally.batching or (None, None)
    return Batched(
        batch=batch,
        padding=padding,
        rows=tally.rows,
        identical_rows=tally.identical_rows,
        max_abs=tally.difference.max_abs,
    )


def _first_divergence(
    source: Source, texts: Sequence[Text], tallies: Sequence[Tally]
) -> Divergence | None:
    departures = [(own, n) for tally in tallies for n, own in tally.departures.items() if own]
    if not departures:
        return None
    found, number = min(departures, key=lambda pair: (pair[0].step, pair[1]))
    text = texts[number]
    return Divergence(
        request=number,
        step=found.step,
        margin=found.margin,
        context=source.spell([*text.prompt, *text.tokens[: found.step]][-_CONTEXT_TOKENS:]),
        plain=source.spell([text.tokens[found.step]]),
        other=source.spell([found.token]),
    )


def _lookup(tallies: Sequence[Tally], aligned: Sequence[int]) -> Lookup:
    short, long = (tally.departures for tally in tallies)
    return Lookup(
        lengths=NGRAMS,
        aligned_sequences=tuple(aligned),
        disagreeing_sequences=sum(short.get(n) != long.get(n) for n in short | long),
    )
