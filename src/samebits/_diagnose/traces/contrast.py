"""Compares two answers to one request: where they part, and how far apart they were until then.

`probe` and `diagnose` both use this. An answer may hold only text, tokens, logprobs or logits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from itertools import accumulate
from typing import Any

import numpy as np

from samebits._diagnose.traces.trace import (
    ABSURD,
    BLOCK,
    NOT_KNOWN,
    TYPICAL_LOGIT,
    UNDECODABLE,
    Floats,
    Generation,
    Step,
    Token,
    shown,
)

_EXCERPT = 20  # characters
_WHOLE = 1 - 1e-4  # listed probabilities that sum to this are all there are, within fp32's error

Row = Step | Floats  # the logprobs that a step lists, or all of its logits


class Differs(StrEnum):
    """Says what differs, and so what the two `values` of a `Difference` are."""

    LOGPROB = auto()  # floats
    ALTERNATIVES = auto()  # lists of tokens
    TOKEN = auto()  # ids, or texts
    LENGTH = auto()  # counts of tokens
    TEXT = auto()  # excerpts that start at `character`


@dataclass(frozen=True)
class Difference:
    what: Differs
    step: int
    values: tuple[Any, Any]
    # How far each side put its own token above the other side's, where it lists both.
    margins: tuple[float | None, float | None] = (None, None)
    character: int | None = None  # counted from 0


@dataclass(frozen=True)
class StepDrift:
    """Compares the values of one step that both sides computed from the same tokens."""

    same: bool  # both list the same tokens with the same values
    compared: int = 0
    differing: int = 0
    first: tuple[float, float] | None = None  # the first two values that differ
    nonfinite: int = 0
    overflowed: bool = False  # there is a NaN or an absurd value, rather than a null or -inf
    drift: float | None = None  # the largest difference; None if no value is finite on both sides
    largest: tuple[float, float] | None = None  # the two values that differ by that
    shift: float = 0.0  # the mean of A's logprobs less B's
    residual: float = 0.0  # the largest difference, less that shift
    size: float = 0.0  # the largest magnitude of a value
    whole: int = 0  # 1 if only A's listed probabilities sum to one, and -1 if only B's do
    log_ratio: float = math.nan  # B's logprob less A's, of the token that both took


@dataclass(frozen=True)
class Contrast:
    """Compares two answers up to their first different token. Later steps have other inputs."""

    drifts: tuple[StepDrift, ...] = ()
    first: Difference | None = None  # of any kind
    parting: Difference | None = None  # in a token, the length or the text
    steps: int = 0  # that were compared, including tokens that are counted but not listed

    @property
    def differs(self) -> bool:
        return self.first is not None

    @property
    def drift(self) -> float:
        return max((step.drift or 0.0 for step in self.drifts), default=0.0)

    @property
    def largest(self) -> Difference | None:
        for step, values in enumerate(self.drifts):
            if values.largest and values.drift == self.drift > 0:
                return Difference(Differs.LOGPROB, step, values.largest)
        return None

    @property
    def logprobs(self) -> int:
        return sum(step.compared for step in self.drifts)

    @property
    def differing(self) -> int:
        return sum(step.differing for step in self.drifts)

    @property
    def nonfinite(self) -> int:
        return sum(step.nonfinite for step in self.drifts)

    @property
    def overflowed(self) -> bool:
        return any(step.overflowed for step in self.drifts)

    @property
    def bare_steps(self) -> int:
        """Count the steps that had no logprob to compare."""
        return self.steps - sum(step.compared > 0 for step in self.drifts)


def contrast(a: Generation, b: Generation) -> Contrast:
    if a.tokens and b.tokens and type(a.tokens[0]) is not type(b.tokens[0]):
        a, b = _by_text_and_rank(a, b), _by_text_and_rank(b, a)
    count, drifts, first = common_steps(a, b), [], None
    for step, (ours, theirs) in enumerate(zip(rows_of(a, count), rows_of(b, count), strict=True)):
        x, y = a.tokens[step], b.tokens[step]
        # llama.cpp writes 0.0 for an accepted draft. Elsewhere, a 0.0 on one side may be real.
        if (any if a.placeholders or b.placeholders else all)(map(is_lone_zero, (ours, theirs))):
            drifts.append(StepDrift(all(map(is_lone_zero, (ours, theirs)))))
        else:
            drifts.append(_step_drift(ours, theirs, x if x == y else None))
        if first is None and (values := drifts[-1].first):
            first = Difference(Differs.LOGPROB, step, values)
        if x != y:
            margins = _margin(ours, x, y), _margin(theirs, y, x)
            parting = Difference(Differs.TOKEN, step, (shown(x), shown(y)), margins)
            return Contrast(tuple(drifts), first or parting, parting, count)
        if first is None and (_outranks(ours, theirs) or _outranks(theirs, ours)):
            listed = [*map(shown, ours)], [*map(shown, theirs)]
            first = Difference(Differs.ALTERNATIVES, step, listed)
    ending = _different_ending(a, b, count)
    if ending is None and a.length > count + 1:  # end-of-text is often counted and not listed
        count = a.length
    return Contrast(tuple(drifts), first or ending, ending, count)


def common_steps(a: Generation, b: Generation) -> int:
    """Count the steps that both sides computed from the same tokens. That includes a flip."""
    return min(first_unequal(a.tokens, b.tokens) + 1, len(a.tokens), len(b.tokens))


def first_unequal(a: Sequence[Any], b: Sequence[Any]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


def rows_of(generation: Generation, stop: int, start: int = 0) -> Iterator[Row]:
    if generation.logits is None:
        yield from generation.top[start:stop] if generation.top else [{}] * (stop - start)
        return
    for first in range(start, stop, BLOCK):
        yield from generation.logits.read(first, min(first + BLOCK, stop)).astype(np.float64)


def is_lone_zero(row: Row) -> bool:
    """Tell whether a step's only known value is 0.0, which some servers write for "unknown"."""
    return isinstance(row, dict) and [v for v in row.values() if not v <= NOT_KNOWN] == [0.0]


def _by_text_and_rank(ours: Generation, theirs: Generation) -> Generation:
    """Name our tokens by their text and the alternatives by their rank, for a side with no ids.

    Where a reply does not spell its ids, they are taken to be the other side's tokens for as long
    as the two texts agree.
    """
    shared = first_unequal(
        *("".join(side.text).encode(errors="replace") for side in (ours, theirs))
    )
    spelt = [token for token in theirs.tokens if isinstance(token, bytes)]
    spelt = spelt[: sum(end <= shared for end in accumulate(map(len, spelt)))]
    tokens: list[Token] = []
    top: list[Step] = []
    for at, token in enumerate(ours.tokens):
        step = ours.top[at] if ours.top else {}
        guess = spelt[at] if at < len(spelt) else UNDECODABLE
        tokens.append(token if isinstance(token, bytes) else ours.spellings.get(token, guess))
        rivals = sorted((value for rival, value in step.items() if rival != token), reverse=True)
        top.append({tokens[at]: step[token], **dict(enumerate(rivals))} if token in step else {})
    return replace(ours, tokens=tokens, top=top)


def _different_ending(a: Generation, b: Generation, step: int) -> Difference | None:
    if a.tokens and b.tokens:
        for lengths in ((a.length, b.length), (len(a.tokens), len(b.tokens))):
            if lengths[0] != lengths[1]:
                return Difference(Differs.LENGTH, step, lengths)
    ours, theirs = "".join(a.text), "".join(b.text)
    if ours == theirs:
        return None
    at = first_unequal(ours, theirs)
    excerpts = ours[at : at + _EXCERPT], theirs[at : at + _EXCERPT]
    return Difference(Differs.TEXT, step, excerpts, character=at)


def _step_drift(ours: Row, theirs: Row, token: Token | None) -> StepDrift:
    """Compare one step's values. `token` is what both sides chose, or None if they part here."""
    x, y = _paired_values(ours, theirs, token)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        same = ours == theirs
    else:
        same = len(ours) == len(theirs) == len(x) and np.array_equal(x, y)
    finite = [(values > NOT_KNOWN) & (values < ABSURD) for values in (x, y)]
    either, both = finite[0] | finite[1], finite[0] & finite[1]
    unequal = np.flatnonzero(either & ((x != y) | (np.signbit(x) != np.signbit(y))))
    counts = (
        int(either.sum()),
        len(unequal),
        (float(x[unequal[0]]), float(y[unequal[0]])) if len(unequal) else None,
        int((~both).sum()),
        not ((x < ABSURD) & (y < ABSURD)).all(),
    )
    if not both.any():
        return StepDrift(same, *counts)
    x, y = x[both], y[both]
    shift = float((x - y).mean())
    # A constant between two rows of raw logits is no drift.
    absolute = len(x) == 1 or all(-TYPICAL_LOGIT < values.max() <= 0 for values in (x, y))
    changes = np.abs(x - y - (0 if absolute else shift))
    (logprob, whole), (other, also_whole) = _logprob(ours, token), _logprob(theirs, token)
    return StepDrift(
        same,
        *counts,
        drift=float(changes.max()),
        largest=(float(x[changes.argmax()]), float(y[changes.argmax()])),
        shift=shift if absolute else 0.0,
        residual=float(np.abs(x - y - shift).max()),
        size=float(np.abs(x).max()),
        whole=whole - also_whole,
        log_ratio=other - logprob,
    )


def _paired_values(ours: Row, theirs: Row, chosen: Token | None) -> tuple[Floats, Floats]:
    """Return the values that both sides give for the same tokens, in the same order."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        shared = [t for t in ours if t in theirs and (t == chosen or _is_named(t))]
        x, y = ([row[token] for token in shared] for row in (ours, theirs))
        if chosen is not None and len(ours) == len(theirs):
            # The rest pair by rank, since a tie for the last place may list either token.
            x += sorted(value for token, value in ours.items() if token not in shared)
            y += sorted(value for token, value in theirs.items() if token not in shared)
        return np.array(x, float), np.array(y, float)
    if isinstance(theirs, dict):
        return _paired_values(theirs, ours, chosen)[::-1]
    if not isinstance(ours, dict):
        return ours[: len(theirs)], theirs[: len(ours)]
    ids: list[Any] = [token for token in ours if _value(theirs, token) is not None]
    normaliser = _normaliser(theirs) if len(ids) == 1 else 0  # a lone logprob cannot be centred
    return np.array([ours[token] for token in ids], float), theirs[ids] - normaliser


def _is_named(token: Token | None) -> bool:
    """Tell whether a token is identified. Servers print many different ones as U+FFFD."""
    return token is not None and not (isinstance(token, bytes) and UNDECODABLE in token)


def _value(row: Row, token: Any) -> float | None:
    if isinstance(row, dict):
        value = row.get(token, math.nan) if _is_named(token) else math.nan
    else:
        value = float(row[token]) if isinstance(token, int) and token < len(row) else math.nan
    return value if NOT_KNOWN < value < ABSURD else None


def _margin(row: Row, chosen: Token, rival: Token) -> float | None:
    high, low = _value(row, chosen), _value(row, rival)
    return None if high is None or low is None else high - low


def _logprob(row: Row, token: Token | None) -> tuple[float, bool]:
    """Return the token's logprob or NaN, and whether a list holds all of the probability."""
    value = _value(row, token)
    value = math.nan if value is None else value
    if not isinstance(row, dict):
        return value - _normaliser(row), False
    if any(listed > 0 for listed in row.values()):  # raw logits
        return math.nan, False
    return value, sum(map(math.exp, row.values())) > _WHOLE


def _normaliser(row: Floats) -> float:
    return float(row.max() + np.log(np.exp(row - row.max()).sum()))


def _outranks(ours: Row, theirs: Row) -> bool:
    """Tell whether `ours` lists a token that `theirs` leaves out for a less likely one."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return False
    last = min((v for v in theirs.values() if NOT_KNOWN < v < ABSURD), default=math.inf)
    return any(value > last for token, value in ours.items() if token not in theirs)
