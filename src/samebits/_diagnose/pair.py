"""Two traces side by side, with no model: where they part, and how far apart they were before."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from samebits._base.errors import UsageError
from samebits._diagnose.evidence import Floats
from samebits._diagnose.storage import MANTISSA_BITS, grid_of, storage_of, ulp, usual_grid
from samebits._records.wording import figure, plural
from samebits._traces.trace import Generation, Step, Token, Trace, shown

_BLOCK = 64
_TYPICAL_LOGIT = 16.0  # assumed where logprobs hide the logits' size
_FP32_DRIFT_ULPS = 1000  # the median; baseline fp32 paths reach about 50 in their worst step


@dataclass(frozen=True)
class SequencePair:
    """One sequence. A margin is how far a side put its own token above the other side's."""

    first_divergence: int | None
    lengths: tuple[int, int]
    tokens: tuple[int | str | None, int | str | None] = (None, None)  # None where a side had ended
    margins: tuple[float | None, float | None] = (None, None)
    margins_ulp: tuple[float | None, float | None] = (None, None)
    ulp: float | None = None
    max_drift: float | None = None


@dataclass(frozen=True)
class TracePair:
    sequences: list[SequencePair]
    aligned: int
    aligned_share: float
    compared_steps: int  # that both sides computed from the same tokens, and have values for
    max_drift: float | None
    median_drift: float | None
    identical: bool
    ulp_basis: str | None


def compare(a: Trace, b: Trace, dtype: str | None = None) -> TracePair:
    check_pairing(a, b)
    a, b = _in_common_terms(a, b)
    spacing = _Spacing.of(a, b, dtype)
    sequences, drifts, identical = [], [], a.evidence == b.evidence
    for one, other in zip(a.generations, b.generations, strict=True):
        lengths = len(one.tokens), len(other.tokens)
        flip = next((n for n in range(min(lengths)) if one.tokens[n] != other.tokens[n]), None)
        # The step of the flip is the last that both sides computed from the same tokens.
        common, found = min(lengths) if flip is None else flip + 1, []
        for mine, theirs in zip(_steps(one, common), _steps(other, common), strict=True):
            x, y = _paired(mine, theirs)
            identical = identical and len(mine) == len(theirs) == len(x) and np.array_equal(x, y)
            if (drift := _drift(x, y)) is not None:
                found.append(drift)
        drifts += found
        divergence = SequencePair(None, lengths, max_drift=max(found, default=None))
        if flip is not None:
            divergence = _at_flip(divergence, one, other, flip, spacing)
        elif lengths[0] != lengths[1]:
            tokens = [shown(g.tokens[common]) if g.tokens[common:] else None for g in (one, other)]
            divergence = replace(divergence, first_divergence=common, tokens=(tokens[0], tokens[1]))
        sequences.append(divergence)
    aligned = sum(one.first_divergence is None for one in sequences)
    return TracePair(
        sequences,
        aligned,
        aligned / len(sequences),
        len(drifts),
        max(drifts, default=None),
        float(np.median(drifts)) if drifts else None,
        identical and aligned == len(sequences),
        spacing.basis if any(one.ulp for one in sequences) else None,
    )


def verdict_without_model(found: TracePair, evidence: str, dtype: str | None) -> tuple[str, str]:
    if found.identical:
        only = "; that is tokens alone, which never clear an engine" * (evidence == "tokens")
        return "identical", f"the two traces agree in everything that they record{only}"
    parted = len(found.sequences) - found.aligned
    parting = f"{parted:,} of {plural(len(found.sequences), 'sequence')} diverge"
    parting = f"{parting}{'s' * (parted == 1)}" if parted else "the tokens all agree"
    if found.median_drift is None:
        return "inconclusive", f"{parting}, and tokens alone cannot tell rounding from a fault"
    drift = figure(found.median_drift)
    limit = _FP32_DRIFT_ULPS * ulp(_TYPICAL_LOGIT, "fp32")
    if dtype == "fp32" and found.compared_steps >= 8 and found.median_drift > limit:
        return "fault", (
            f"a typical step drifts by {drift}, far beyond rounding in fp32, so at least one side "
            "has a fault, a lossy step or another temperature"
        )
    return "inconclusive", (
        f"{parting} and the drift is up to {figure(found.max_drift)}, but without the model "
        "there is no baseline error to measure that against"
    )


def check_pairing(a: Trace, b: Trace) -> None:
    if len(a.generations) != len(b.generations):
        raise UsageError(
            f"{a.name} has {plural(len(a.generations), 'sequence')} and {b.name} has "
            f"{len(b.generations):,}. Both must answer the same prompts, in the same order"
        )
    for number, (one, other) in enumerate(zip(a.generations, b.generations, strict=True)):
        if difference := _prompt_difference(one, other):
            moved = one.prompt and any(one.prompt == each.prompt for each in b.generations)
            raise UsageError(
                f"the prompts of sequence {number} differ between {a.name} and {b.name}: "
                f"{difference}. "
                + (
                    "The sequences seem to be in another order"
                    if moved
                    else "Check the order, the BOS token and the chat template"
                )
            )
        if one.logits and other.logits and not same_width(one.logits.width, other.logits.width):
            raise UsageError(
                f"{a.name} has logits for a vocabulary of {one.logits.width:,} and {b.name} for "
                f"{other.logits.width:,}, so they do not come from the same model"
            )


def same_width(a: int, b: int) -> bool:
    """Engines pad the vocabulary, or cut the model's padding off."""
    return abs(a - b) <= min(512, max(a, b) // 4)


def _prompt_difference(one: Generation, other: Generation) -> str | None:
    x, y = one.prompt, other.prompt
    if x and y and type(x[0]) is type(y[0]) and x != y:
        unit = {str: "character", int: "token"}.get(type(x[0]), "message")
        pairs = enumerate(zip(x, y, strict=False))
        return f"from {unit} {next((n for n, (p, q) in pairs if p != q), min(len(x), len(y)))} on"
    m, n = (
        len(g.prompt) if g.prompt and isinstance(g.prompt[0], int) else g.prompt_length
        for g in (one, other)
    )
    return f"{m} tokens against {n}" if m and n and m != n else None


def _in_common_terms(a: Trace, b: Trace) -> tuple[Trace, Trace]:
    """Text becomes an id wherever either trace spells that id out."""
    everything = [*a.generations, *b.generations]
    spellings = {n: text for one in everything for n, text in one.spellings.items()}
    ids: dict[Token, Token] = {text: n for n, text in spellings.items()}
    if not spellings and len({type(token) for one in everything for token in one.tokens}) > 1:
        raise UsageError(
            "one trace has token ids and the other has only their text. "
            "Add --model and --dtype, so that the model's tokenizer can pair them"
        )

    def converted(one: Generation) -> Generation:
        top = one.top and [{ids.get(t, t): v for t, v in step.items()} for step in one.top]
        return replace(one, tokens=[ids.get(token, token) for token in one.tokens], top=top)

    if not ids:
        return a, b
    a, b = (replace(t, generations=[converted(one) for one in t.generations]) for t in (a, b))
    return a, b


def _steps(one: Generation, stop: int, start: int = 0) -> Iterator[Step | Floats]:
    if one.logits is None:
        yield from one.top[start:stop] if one.top else ({} for _ in range(start, stop))
        return
    for first in range(start, stop, _BLOCK):
        yield from one.logits.read(first, min(first + _BLOCK, stop)).astype(np.float64)


def _value(step: Step | Floats, token: Token) -> float | None:
    if isinstance(step, dict):
        return step.get(token)
    known = isinstance(token, int) and token < len(step) and np.isfinite(step[token])
    return float(step[token]) if known else None  # type: ignore[index]


def _paired(mine: Step | Floats, theirs: Step | Floats) -> tuple[Floats, Floats]:
    """Both sides' values for the tokens that both list, whatever their rank."""
    if not isinstance(mine, dict) and not isinstance(theirs, dict):
        return mine[: len(theirs)], theirs[: len(mine)]
    listed, full = (mine, theirs) if isinstance(mine, dict) else (theirs, mine)
    shared = [token for token in listed if _value(full, token) is not None]
    x, y = (np.array([_value(step, token) for token in shared]) for step in (mine, theirs))
    if len(shared) == 1 and not isinstance(full, dict):  # a lone logprob needs a normalised row
        shift = np.logaddexp.reduce(full)
        return (x, y - shift) if full is theirs else (x - shift, y)
    return x, y


def _drift(x: Floats, y: Floats) -> float | None:
    """The largest difference. A constant between two rows of raw logits is left out."""
    known = np.isfinite(x) & np.isfinite(y)
    if not known.any():
        return None
    x, y = x[known], y[known]
    logprobs = max(x.max(), y.max()) <= 0 and min(x.max(), y.max()) > -_TYPICAL_LOGIT
    return float(np.abs(x - y - (0 if logprobs or len(x) == 1 else (x - y).mean())).max())


@dataclass(frozen=True)
class _Spacing:
    """How to tell one ULP of the logits at a step."""

    dtype: str
    grid: float | None
    basis: str

    @staticmethod
    def of(a: Trace, b: Trace, dtype: str | None) -> "_Spacing":
        raw = [t for t in (a, b) if t.evidence == "full logits"]
        if raw:
            stored = [name for t in raw if (name := storage_of(t).name) in MANTISSA_BITS]
            dtype = dtype or min(stored, key=MANTISSA_BITS.__getitem__, default="fp32")
            return _Spacing(dtype, None, f"of {dtype}, at the size of the top logit")
        if grid := max(usual_grid(a) or 0, usual_grid(b) or 0):
            return _Spacing("", grid, "of the 16-bit logits, read from the gaps between logprobs")
        dtype = dtype or "fp32"
        return _Spacing(dtype, None, f"of {dtype}, assuming logits between 16 and 32")

    def at(self, steps: list[Step | Floats]) -> float:
        if tops := [float(step.max()) for step in steps if not isinstance(step, dict)]:
            return float(ulp(max(map(abs, tops)), self.dtype))
        if self.grid is None:
            return float(ulp(_TYPICAL_LOGIT, self.dtype))
        grids = [grid_of(np.array(list(s.values()))) for s in steps if isinstance(s, dict)]
        # A few gaps can all be even by chance, so a step is at most one binade above the usual.
        return min(min(filter(None, grids), default=self.grid), 2 * self.grid)


def _at_flip(
    found: SequencePair, one: Generation, other: Generation, at: int, spacing: _Spacing
) -> SequencePair:
    steps = [next(_steps(side, at + 1, at)) for side in (one, other)]
    x, y = one.tokens[at], other.tokens[at]

    def margin(step: Step | Floats, own: Token, rival: Token) -> float | None:
        high, low = _value(step, own), _value(step, rival)
        return None if high is None or low is None else high - low

    margins = margin(steps[0], x, y), margin(steps[1], y, x)
    found = replace(found, first_divergence=at, tokens=(shown(x), shown(y)), margins=margins)
    if margins == (None, None):
        return found
    unit = spacing.at(steps)
    first, second = (None if m is None else round(m / unit, 2) for m in margins)
    return replace(found, margins_ulp=(first, second), ulp=unit)
