"""From the evidence on one trace to what is said of it."""

import math
from dataclasses import replace

import numpy as np

from samebits._core.text import listing, plural
from samebits._diagnose.judge.choices import Choices, judge_decoding
from samebits._diagnose.judge.diagnosis import TraceFinding
from samebits._diagnose.judge.evidence import Estimate, importance_ratio
from samebits._diagnose.judge.gather import Evidence
from samebits._diagnose.judge.judge import LIMITS, doubted
from samebits._diagnose.judge.mismatch import refuse_mismatch
from samebits._diagnose.judge.reading import Reading
from samebits._diagnose.judge.sampler import PENALTIES, stated_penalties
from samebits._diagnose.judge.storage import MANTISSA_BITS, usual_grid
from samebits._diagnose.traces.trace import UNLISTED, Sampling, Trace

# Chosen by judgement, not fitted:
_FAR_MORE_EXACT = 0.2  # an error ratio that is worth a note
_NO_CUT_EXPLAINS = 0.25  # of the error; about half of a fault's has the wrong sign


def finding_of(evidence: Evidence, greedy: bool) -> TraceFinding:
    trace, reference = evidence.trace, evidence.reference
    rows, choices = evidence.total()
    readings = list(evidence.readings.values())
    temperature = next((one.temperature for one in readings if one.temperature != 1), 1.0)
    stated = math.inf if _steering(trace) else _temperature(trace, greedy)
    found, sampled_at = judge_decoding(
        rows,
        choices,
        reference.dtype,
        routed=reference.routed,
        stated=stated,
        tempered=temperature != 1,
        unstated=[
            kind
            for kind in PENALTIES
            if any(getattr(one.sampling, f"{kind}_penalty") is None for one in trace.generations)
        ],
    )
    # Clean logprobs vouch for the prompts and the tokenizer, whatever was chosen.
    if found.ratio is None or found.ratio.value > LIMITS[reference.dtype][1]:
        refuse_mismatch(trace, rows, reference, sampled=bool(sampled_at))
    if sampled_at and found.verdict == "fault" and _a_cut_may_explain(evidence, choices, stated):
        found = doubted(found, "top-k or top-p would change a sampled token's logprob too")
    if _steering(trace) and found.verdict == "fault":
        found = doubted(found, f"the request's {_steering(trace)} may change logprobs too")
    if UNLISTED in trace.unread and found.verdict == "fault":
        found = doubted(found, f"{UNLISTED} would do that too")
    if evidence.masked and found.verdict == "rounding":
        masks = f"{plural(evidence.masked, 'step')} have no finite logit for tokens that the model"
        found = doubted(found, f"{masks} ranks above others which have one")
    sequences = {int(n): rows.sequence == n for n in np.unique(rows.sequence)}
    firsts: list[int | None] = []
    for number in range(len(trace.generations)):
        own = rows.sequence == evidence.twins.get(number, number)
        parted = rows.step[own & (rows.logit_gap > 0)]
        firsts.append(int(parted[0]) if len(parted) else None)
    return TraceFinding(
        replace(found, gap=None) if sampled_at else found,
        firsts,
        int(rows.position.max()),
        temperature,
        None if sampled_at == math.inf else sampled_at,
        not sampled_at,
        _notes(evidence, found.ratio),
        {n: float(rows.logit_gap[own].mean()) for n, own in sequences.items()},
        importance_ratio([choices.log_ratio[own] for own in sequences.values()]),
        next((str(one.cut) for one in readings if one.cut), None),
    )


def _steering(trace: Trace) -> str:
    keys = [key for one in trace.generations for key, _ in one.sampling.steered_by]
    return listing(keys) if keys else ""


def _temperature(trace: Trace, greedy: bool) -> float | None:
    """The hottest that is stated: 0 if all is greedy, and infinite for tokens that were given."""
    stated = [math.inf if one.forced else one.sampling.temperature for one in trace.generations]
    hottest = max(max(temperature or 0, 0) for temperature in stated)
    if greedy and hottest != math.inf:
        return 0.0
    return hottest or (None if None in stated else 0.0)


def _a_cut_may_explain(evidence: Evidence, choices: Choices, stated: float | None) -> bool:
    """Whether lone logprobs may be off through a top-p or top-k that the trace does not state."""
    settled = all(one.top_p is not None for one in evidence.readings)
    if choices.ranked.any() or settled or stated == math.inf:
        return False
    raised, unexplained = np.nansum(np.abs(choices.raised), 0)
    return stated is None or bool(unexplained <= _NO_CUT_EXPLAINS * raised)


def _reading_notes(stated: Sampling, reading: Reading) -> list[str]:
    notes = []
    if reading.temperature != 1:
        notes.append(
            f"The logprobs are those after the stated temperature of {reading.temperature:.3g}."
            if stated.sampled
            else f"A temperature of {reading.temperature:.3g} explains the logprobs; what "
            "remains is judged. If you set none, the logits are wrongly scaled."
        )
    if reading.unstated_temperature:
        notes.append(
            f"A temperature of {reading.unstated_temperature:.3g} would explain the logprobs, but "
            f"the trace states {stated.temperature:.3g}."
        )
    known = stated_penalties(stated)
    if reading.penalty and reading.penalty not in known:
        notes.append(
            f"The logprobs show {reading.penalty}; that is allowed for. If you set none, it is "
            "the server's default."
        )
    elif known[0]:
        notes.append(f"The trace states {known[0]}; that is allowed for.")
    return notes


def _notes(evidence: Evidence, ratio: Estimate | None) -> tuple[str, ...]:
    trace, dtype, stored = evidence.trace, evidence.reference.dtype, evidence.storage.name
    readings = evidence.readings
    notes = list(dict.fromkeys(n for pair in readings.items() for n in _reading_notes(*pair)))
    if any(one.raw for one in readings.values()) and trace.evidence != "full logits":
        notes.append("The values are raw logits, not logprobs; that is allowed for.")
    if steering := _steering(trace):
        notes.append(f"Chosen tokens were not judged, since the request states {steering}.")
    if evidence.twins:
        notes.append(f"Left out: {plural(len(evidence.twins), 'exact repeat')} of other sequences.")
    if evidence.suppressed_ends:
        notes.append(
            f"End-of-text was passed over at {plural(evidence.suppressed_ends, 'step')}, as a "
            "minimum length or ignore_eos would do; that is allowed for."
        )
    if ratio is None:
        return tuple(notes)
    narrower = MANTISSA_BITS.get(stored, math.inf) < MANTISSA_BITS[dtype]
    if ratio.value > LIMITS[dtype][0] and (narrower or (dtype == "fp32" and usual_grid(trace))):
        notes.append(
            f"The values lie on a grid too coarse for {dtype}. If the engine computes in "
            f"{stored if narrower else '16 bits'}, say so with --dtype."
        )
    elif ratio.value > LIMITS[dtype][0] and stored not in MANTISSA_BITS:
        notes.append(f"The values were rounded to {stored}; that alone is never called a fault.")
    if ratio.value < _FAR_MORE_EXACT and dtype != "fp32":
        notes.append(
            f"This is far more exact than {dtype}. If the engine computes in a wider dtype, "
            "give that as --dtype: the test is then much stricter."
        )
    return tuple(notes)
