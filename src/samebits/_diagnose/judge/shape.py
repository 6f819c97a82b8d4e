"""Where an error starts, and the kind of fault that starts so."""

from dataclasses import dataclass

import numpy as np

from samebits._diagnose.judge.evidence import TINY, Flags, Floats, Integers, Rows

# These place and name a fault, and never decide one. All are fitted.
_SPIKE = 3  # times the limit, in one step
_LOWEST_LEVEL = 1.2  # of an error ratio that counts as raised
_VOTES = -0.7, 1.0  # the most that one step's log ratio counts against an onset, and for it
_POSITION_FACTOR, _POSITION_LEAD = 1.1, 2  # by which a position must outvote a step
_ONLY_SOME = 0.5  # of the sequences


@dataclass(frozen=True)
class Onset:
    step: int  # zero-based, among the generated tokens
    sequences: tuple[int, ...]  # that are affected
    position: int | None = None  # if the sequences agree on a position better than on a step


def describe_strays(rows: Rows, strays: Flags) -> tuple[Onset, str]:
    """For chosen tokens that the oracle rejects, where the logprobs show no fault."""
    onset = Onset(int(rows.step[strays].min()), _listed(rows.sequence[strays]))
    if np.isfinite(rows.error[strays]).any():
        return onset, (
            "a wrong acceptance or another fault in choosing the token, since the logprobs do "
            "not account for it"
        )
    return onset, "wrong logits or a wrong acceptance; logprobs at those steps would tell which"


def describe_error(rows: Rows, error: Floats, baseline: Floats, limit: float) -> tuple[Onset, str]:
    excess = error / ((baseline + baseline.mean()) / 2)
    numbers = np.unique(rows.sequence)
    spikes = error > _SPIKE * limit * np.maximum(rows.scale, np.maximum(baseline, baseline.mean()))
    # Halfway, on a log scale, between baseline error and this engine's.
    level = float(np.clip(np.sqrt(excess.mean()), _LOWEST_LEVEL, limit))
    raised = [n for n in numbers if excess[rows.sequence == n].mean() > level]
    affected = np.isin(rows.sequence, [*raised, *rows.sequence[spikes]])
    if not affected.any():
        affected[:] = True
    sequences = _listed(rows.sequence[affected])
    rows, excess, spikes = rows.where(affected), excess[affected], spikes[affected]

    votes = np.clip(np.log(np.maximum(excess, TINY) / level), *_VOTES)
    step, by_step = _change(rows.step, votes)
    position, by_position = _change(rows.position, votes)
    if spikes.any() and (first := int(rows.step[spikes].min())) < step:
        step = first
    if step > 1 and by_position > _POSITION_FACTOR * by_step + _POSITION_LEAD:
        first = int(rows.step[rows.position >= position].min())
        kind = "a limit reached at one length: a sliding window, a page boundary or a table's end"
        return Onset(first, sequences, position), kind

    onset, after = Onset(step, sequences), rows.step >= step
    if spikes.any() and (np.median(excess[after]) < level or step == rows.step.max() > 0):
        kind = "single steps go wrong: a mask in draft or tree verification, or a window's edge"
    elif len(sequences) <= _ONLY_SOME * len(numbers):
        kind = "only some requests go wrong: padding, batching, a reused prefix or their prompts"
    elif step == 0:
        kind = (
            "something that every step shares, which fits almost any cause, from other weights "
            "or prompt tokens to positions under padding"
        )
    elif step == 1:
        kind = "the prefill is right and decoding is not: positions, the KV cache or its mask"
    else:
        kind = "the KV cache or a mask goes wrong along the way, as when a rejected draft is kept"
    return onset, kind


def _change(places: Integers, votes: Floats) -> tuple[int, float]:
    """The place from which on the votes add up to most, and that sum."""
    known, member = np.unique(places, return_inverse=True)
    sums = np.bincount(member, votes)[::-1].cumsum()[::-1]
    return int(known[sums.argmax()]), float(sums.max())


def _listed(sequences: Integers) -> tuple[int, ...]:
    return tuple(np.unique(sequences).tolist())
