"""Rounding or fault, for each check, with the model at hand.

Three kinds of evidence go to the judge that `samebits diagnose` uses: the run itself, a re-run in
fp32, where a fault stands out a thousandfold, and a long context. A fault in any is a fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from samebits._core.suites.dtypes import dtype_name
from samebits._core.text import figure, plural
from samebits._diagnose.judge.evidence import join
from samebits._diagnose.judge.judge import Judgement, judge
from samebits._diagnose.model.causes import cause
from samebits._diagnose.model.comparison import PathComparison
from samebits._diagnose.model.library_paths import other_backend
from samebits._diagnose.model.tally import Tally
from samebits._hf.batching import Batching
from samebits._hf.loading import Source
from samebits._hf.paths import Path, Text, decode, no_cache
from samebits._hf.tracing import Rerouting, rerouting, trace

LONG_CONTEXT = 512
_LONGEST_CONTEXT = 1100  # enough to pass a window of 1,024
_LONG_STEPS = 12
_RERUN_STEPS = 20  # two such texts are enough for the judge
_GROWTH = 6  # baseline error at a long context is about that at a short one
_FP32_ROUNDING = 1e-3  # relative; thousands of times what fp32's rounding does to a hidden state
_GRAVITY = ("rounding", "inconclusive", "fault")


@dataclass(frozen=True)
class CheckDiagnosis:
    verdict: Any  # as in CheckResult.diagnosis
    evidence: str
    faulty: tuple[Batching | None, ...] = ()  # the schedules that went wrong


def differs(tallies: Sequence[Tally]) -> bool:
    return any(tally.difference.differing or tally.nonfinite_rows for tally in tallies)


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


@dataclass
class Examiner:
    """Diagnoses the checks of one comparison. It runs the model again where that tells more."""

    run: PathComparison
    routed: bool  # the model is a mixture of experts
    promised: bool  # every op is invariant, so rounding cannot make a difference

    def examine(self, check: str) -> CheckDiagnosis:
        tallies = [tally for tally in self.run.tallies.get(check, ()) if tally.tokens]
        if broken := [tally for tally in tallies if tally.nonfinite_rows]:
            count = plural(sum(tally.nonfinite_rows for tally in broken), "row")
            who = f"{other_backend(self.run.model)} attention gives " * (check == "backend")
            reason = f"{who}NaN or infinite logits in {count}, where plain decoding's are finite"
            return _fault(reason, broken, tallies)
        if self.promised:
            if differing := [tally for tally in tallies if tally.difference.differing]:
                reason = "rows differ though every op is invariant, so logic differs"
                return self._explained(reason, differing, tallies)
            return CheckDiagnosis("identical", "every row has the same bits")
        if self.run.reference is None:
            reason = "the model does not fit in memory in a wider dtype"
            return CheckDiagnosis("inconclusive", reason)

        judged = [(tally, self._judged(tally)) for tally in tallies]
        if faults := [(tally, found) for tally, found in judged if found.verdict == "fault"]:
            return self._explained(faults[0][1].reason, [tally for tally, _ in faults], tallies)
        # A further schedule has too few rows to be cleared alone.
        pooled = self._judge([rows for tally in tallies for rows in tally.evidence], self.routed)
        sides = CheckDiagnosis(pooled.verdict, pooled.reason), self._plain
        return max(sides, key=lambda side: _GRAVITY.index(side.verdict))

    def rerouted(self, check: str) -> Rerouting | None:
        """In the schedule and the text that drifted most."""
        tally = max(self.run.tallies[check], key=lambda tally: tally.difference.max_abs)
        return self._rerouting(tally) if self.routed and tally.difference.differing else None

    @cached_property
    def _plain(self) -> CheckDiagnosis:
        plain = self.run.plain
        found = self._judged(plain)
        reason = f"plain decoding: {found.reason}"
        if found.verdict == "fault":
            return replace(self._explained(reason, [plain], [plain]), faulty=())
        return CheckDiagnosis(found.verdict, reason)

    def _judge(self, evidence: Any, routed: bool) -> Judgement:
        return judge(join(evidence), dtype_name(self.run.model.dtype), routed=routed)

    def _judged(self, tally: Tally) -> Judgement:
        """In fp32, experts excuse an error only if rounding is seen to have rerouted a token."""
        found = self._judge(tally.evidence, self.routed)
        if not (self.routed and self._exact and found.verdict == "inconclusive"):
            return found
        strict = self._judge(tally.evidence, False)
        if strict.verdict != "fault":
            return found
        seen = self._rerouting(tally)
        return found if seen and seen.drift < _FP32_ROUNDING else strict

    @property
    def _exact(self) -> bool:
        return self.promised or self.run.model.dtype == torch.float32

    def _sides(self, tally: Tally) -> tuple[Text, Path, Path]:
        """The text on which a path errs most, the path, and the one to set it against."""
        if tally is self.run.plain:
            rows = join(tally.evidence)
            return self.run.texts[rows.sequence[rows.error.argmax()]], decode, no_cache
        drifts = tally.drift_by_text or {0: 0.0}
        text = self.run.texts[max(drifts, key=drifts.__getitem__)]
        steps = tally.tokens if tally.further else None
        return Text(text.prompt, text.tokens[:steps]), tally.path, decode

    def _rerouting(self, tally: Tally) -> Rerouting | None:
        text, *paths = self._sides(tally)
        with self.run.block(self.run.model):
            a, b = (trace(self.run.model, own, [text], "layers") for own in paths)
        return rerouting(a, b)

    def _explained(self, reason: str, faulty: list[Tally], tallies: list[Tally]) -> CheckDiagnosis:
        found = _fault(reason, faulty, tallies)
        if self.routed and not self._exact:  # any change may reroute a token, so none proves much
            return found
        tally = min(faulty, key=lambda tally: (tally.batching is None, tally.batching))
        kind: str | None
        if self.routed and (seen := self._rerouting(tally)) and seen.drift < _FP32_ROUNDING:
            kind = f"rerouted experts: {seen}, though that router's input was right"
        else:
            kind = self._cause(tally)
        return replace(found, evidence=f"{found.evidence}. Likely kind: {kind}") if kind else found

    def _cause(self, tally: Tally) -> str | None:
        text, wrong, right = self._sides(tally)
        unpadded = None
        if tally.batching and tally.batching.padding:
            unpadded = partial(wrong, batching=tally.batching._replace(padding=0))
        drift = max(tally.drift_by_text.values(), default=0.0)
        with self.run.block(self.run.model):
            return cause(self.run.model, text, wrong, right, unpadded, drift)


def _fault(reason: str, faulty: Sequence[Tally], tallies: Sequence[Tally]) -> CheckDiagnosis:
    batchings = tuple(tally.batching for tally in faulty)
    tried = [tally.batching for tally in tallies if tally.batching]
    where = _in_common([own for own in batchings if own], tried)
    return CheckDiagnosis("fault", f"{reason}{where and f', only {where}'}", batchings)


def _in_common(faulty: Sequence[Batching], tried: Sequence[Batching]) -> str:
    """What the schedules that went wrong have in common, if some others did not."""
    if not faulty or set(faulty) == set(tried):
        return ""
    sizes, padded = {own.size for own in faulty}, {own.padding > 0 for own in faulty}
    words = []
    if max(own.size for own in tried) > 1 and (sizes == {1} or 1 not in sizes):
        words.append("at batch size 1" if sizes == {1} else f"from batch size {min(sizes)}")
    if len(padded) == 1:
        words.append("with padding" if True in padded else "without padding")
    return " ".join(words)
