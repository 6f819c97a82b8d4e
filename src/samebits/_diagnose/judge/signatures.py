"""Looking for known faults beneath the noise.

A fault moves the logits in a direction that can be computed by planting it. Rounding does not
favour that direction, so over many rows the fault shows even where it adds little to the error.
"""

from dataclasses import dataclass

import numpy as np

from samebits._diagnose.judge.evidence import Floats, Rows, groups_of, quotient

# Chosen by judgement: summed over rows in units of the noise, this is two standard errors, squared.
_AUDIBLE = 4
_SURELY = 0.999  # the confidence of an accusation, by convention
# Shares of the planted fault, fitted by trial:
_PRESENT = 1 / 3  # surely there: a fault
_HINTED, _HINTED_LIKELY = 1 / 6, 0.5  # surely, or likely, there: too much to clear an engine
_ABSENT = 0.75  # the most that may be there when it is ruled out
_TOUCHED = 1e-4  # of its mean squared size, in a step that it changes at all


@dataclass(frozen=True)
class Match:
    name: str
    strength: float = 0.0  # above 1: surely more than a third of the planted fault is there
    hinted: bool = False  # likely there, but not surely
    explained: float = 0.0  # its share of the squared error that baseline paths do not have
    excluded: bool = False  # surely less than the planted fault is there
    first_step: int = 0  # that the fault touches


def match_signatures(rows: Rows, baseline: Floats) -> list[Match]:
    tried = {name: found[:, 0] > 0 for name, found in rows.signatures.items()}
    return [
        _match(name, rows.where(keep), np.maximum(baseline[keep], baseline.mean()), baseline[keep])
        for name, keep in tried.items()
        if keep.any()
    ]


def _match(name: str, rows: Rows, noise: Floats, baseline: Floats) -> Match:
    size, along, *baseline_along = rows.signatures[name].T
    weight = 1 / (noise**2 + size)  # so that a few sensitive rows do not decide
    signal = float((weight * size).sum())
    if signal < _AUDIBLE:
        return Match(name)
    # Rounded weights bias baseline paths too. An engine may share that bias or not.
    fits = [
        quotient(weight * (along - bias), weight * size, groups_of(rows))
        for bias in (0, *baseline_along)
    ]
    fit = min(fits, key=lambda fit: abs(fit.value))
    surely = max(abs(fit.value) - fit.margin(_SURELY), 0)
    surplus = float((weight * (rows.error**2 - baseline**2)).sum())
    accounted = fit.value**2 * signal
    return Match(
        name,
        strength=surely / _PRESENT,
        hinted=surely > _HINTED or abs(fit.value) > max(_HINTED_LIKELY, fit.margin()),
        explained=accounted / max(surplus, accounted) if surely else 0.0,
        excluded=max(abs(fit.value) + fit.margin() for fit in fits) < _ABSENT,
        first_step=int(rows.step[size > _TOUCHED * size.mean()].min()),
    )
