"""Rounding or fault, for each check, with the model at hand.

Three kinds of evidence go to the judge that `samebits diagnose` uses: the run itself, a re-run in
fp32, where a fault stands out a thousandfold, and a long context. A fault in any is a fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from samebits._diagnose.evidence import join
from samebits._diagnose.judge import Judgement, judge
from samebits._diagnose.reference import is_routed
from samebits._hf.loading import Source
from samebits._hf.paths import Text
from samebits._models.comparison import PathComparison
from samebits._models.tally import Tally
from samebits._records.wording import figure

LONG_CONTEXT = 512
_LONGEST_CONTEXT = 1100  # enough to pass a window of 1,024
_LONG_STEPS = 12
_RERUN_STEPS = 20  # two such texts are enough for the judge
_GROWTH = 6  # baseline error at a long context is about that at a short one
# Their verifying calls are those of `chain`, and each would cost two more long prefills.
NOT_PROBED_LONG = ("ngram", "draft")


@dataclass(frozen=True)
class CheckDiagnosis:
    verdict: Any  # as in CheckResult.diagnosis
    evidence: str


def differs(tallies: Sequence[Tally]) -> bool:
    return any(tally.difference.differing for tally in tallies)


def long_text(source: Source, texts: Sequence[Text]) -> Text:
    """The run's own texts end to end, past the sliding window if that is within reach."""
    window = getattr(source.text_config, "sliding_window", None) or 0
    length = max(LONG_CONTEXT, window + 64 if window + 64 <= _LONGEST_CONTEXT else 0)
    length = min(length, source.trained_length or length)
    ids = list(islice(cycle(t for text in texts for t in (*text.prompt, *text.tokens)), length))
    steps = min(_LONG_STEPS, length // 2)
    return Text(ids[:-steps], ids[-steps:])


def rerun_texts(source: Source, run: PathComparison) -> list[Text]:
    """The two texts that drifted most, lengthened if need be by repeating themselves."""
    tallies = [tally for own in run.tallies.values() for tally in own]

    def drift(number: int) -> float:
        return max((tally.drift_by_text.get(number, 0.0) for tally in tallies), default=0.0)

    worst = [run.texts[n] for n in sorted(range(len(run.texts)), key=drift, reverse=True)[:2]]
    texts = []
    for text in worst:
        steps = _RERUN_STEPS * 2 // len(worst)
        steps = min(steps, (source.position_limit or 2**31) - len(text.prompt))
        tokens = islice(cycle([*text.tokens, *text.prompt]), max(steps, len(text.tokens)))
        texts.append(Text(text.prompt, list(tokens)))
    return texts


def under_invariance(run: PathComparison, long: PathComparison, check: str) -> CheckDiagnosis:
    """With every op covered, rounding cannot make a difference."""
    length = len(long.texts[0].fed) + 1
    if differs(run.tallies[check]):
        where = ""
    elif differs(long.tallies.get(check, ())):
        where = f" at a context of {length:,} tokens"
    else:
        probed = f", also at a context of {length:,} tokens" if _took(long, check) else ""
        return CheckDiagnosis("identical", f"every row has the same bits{probed}")
    return CheckDiagnosis(
        "fault", f"rows differ{where} though every op is invariant, so logic differs"
    )


def growth_with_position(run: PathComparison, long: PathComparison) -> str | None:
    """Rotary angles held in 16 bits spoil every path alike, and a re-run in fp32 cures them."""
    near, far = (np.median(join(own.plain.evidence).error) for own in (run, long))
    shortest = min(len(text.prompt) for text in run.texts)
    if not near > 0 or far <= _GROWTH * near or 4 * shortest > len(long.texts[0].prompt):
        return None
    return (
        f"plain decoding's error grows {figure(far / near)}× by position "
        f"{len(long.texts[0].fed):,}, as when rotary angles are held in too little precision"
    )


def diagnose(
    source: Source, dtype: str, run: PathComparison, rerun: PathComparison | None, check: str
) -> CheckDiagnosis:
    """`rerun` is in fp32. If `run` was too, it is the same comparison with more texts."""

    def judged(comparison: PathComparison, name: str) -> list[tuple[str, Judgement]]:
        sides = [("", tally) for tally in comparison.tallies[check]]
        return [
            (side, judge(join(tally.evidence), name, routed=is_routed(source)))
            for side, tally in [*sides, ("plain decoding: ", comparison.plain)]
        ]

    stages: list[tuple[str, list[tuple[str, Judgement]]]] = []
    if run.reference is not None and run is not rerun:
        stages.append(("", judged(run, dtype)))
    if rerun is not None and _took(rerun, check):
        stages.append(("" if run is rerun else "re-run in fp32, ", judged(rerun, "fp32")))
    if not stages:
        return CheckDiagnosis("inconclusive", "the model does not fit in memory in a wider dtype")

    for stage, sides in reversed(stages):
        for side, found in sides:
            if found.verdict == "fault":
                return CheckDiagnosis("fault", stage + side + _accusation(found))
    # fp32 overrules doubt in 16 bits, which is nearly always too few rows or a change of expert.
    stage, sides = stages[-1]
    for side, found in sides:
        if found.verdict != "rounding":
            return CheckDiagnosis("inconclusive", stage + side + found.reason)
    return CheckDiagnosis(
        "rounding", "; ".join(stage + sides[0][1].reason for stage, sides in stages)
    )


def _took(comparison: PathComparison, check: str) -> bool:
    """Whether the check got through any text. A short one may pass where a long one cannot."""
    tallies = comparison.tallies.get(check, ())
    return bool(tallies) and all(tally.tokens for tally in tallies)


def _accusation(found: Judgement) -> str:
    return found.reason + (f". Likely kind: {found.kind}" if found.kind else "")
