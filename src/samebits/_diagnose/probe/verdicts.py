"""Turns trials into verdicts. A check is blamed only for what no other check explains."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samebits._core.records.record import CheckResult
from samebits._core.records.server import Caveat, Note
from samebits._diagnose.probe.address import public_name
from samebits._diagnose.probe.trials import Observed, ServerTrial
from samebits._diagnose.probe.workload import Neighbours

_ABOVE_NOISE = 4  # a check's median drift over the reruns' largest, for it to have its own effect


@dataclass(frozen=True)
class Outcome:
    """Holds one check's verdict, with the trials that count towards it."""

    verdict: Literal["same", "differs", "skipped"]
    counted: list[ServerTrial]
    lost: int  # trials that failed or were spoiled
    nonfinite: int
    notes: tuple[Note, ...]

    @property
    def differing(self) -> list[ServerTrial]:
        return [trial for trial in self.counted if trial.contrast.differs]

    @property
    def distinct_outputs(self) -> int:
        texts: dict[str, set[str]] = defaultdict(set)
        for trial in self.counted:
            texts[repr(trial.base.prompt)] |= {trial.base.text, trial.other.text}
        return max(map(len, texts.values()), default=0)

    def result(self) -> CheckResult:
        contrasts = [trial.contrast for trial in self.counted]
        return CheckResult(
            verdict=self.verdict,
            compared=sum(max(1, pair.logprobs + pair.bare_steps) for pair in contrasts),
            differing=sum(max(pair.differs, pair.differing) for pair in contrasts),
            nonfinite=self.nonfinite,
            max_abs=max((pair.drift for pair in contrasts if pair.logprobs), default=None),
            sizes=(max(trial.in_flight for trial in self.counted),) if contrasts else (),
            trials=len(contrasts) + self.lost,
            declined=self.lost,
        )


def size_of_change(trial: ServerTrial) -> tuple[bool, float, bool]:
    """Return a sort key by which the trial with the largest change comes last."""
    return trial.contrast.differs, trial.contrast.drift, trial.contrast.parting is not None


def judge(seen: Observed, theirs: Observed | None) -> dict[str, Outcome]:
    """Judge each check. `theirs` holds the other server's reruns, if `against` was asked for."""
    outcomes = {"rerun": _judge(seen, "rerun", [])}
    reruns = outcomes["rerun"].counted
    outcomes |= {check: _judge(seen, check, reruns) for check in ("batch", "prefix")}
    if theirs:
        outcomes["against"] = _judge(seen, "against", reruns + theirs.trials["rerun"])
    return outcomes


def _judge(seen: Observed, check: str, reruns: list[ServerTrial]) -> Outcome:
    doubts = _doubts(seen, check)
    counted = [trial for trial, doubt in zip(seen.trials[check], doubts, strict=True) if not doubt]
    set_aside = Counter(Note(doubt) for doubt in doubts if doubt)
    set_aside.update(Note(Caveat.FAILED, detail=error.summary) for error in seen.failures[check])
    lost = set_aside.total() - set_aside[Note(Caveat.CACHE_MISSED)]
    differing = [trial for trial in counted if trial.contrast.differs]

    undecided = None
    if differing:
        undecided = None if check == "rerun" else _reruns_explain(counted, reruns)
    elif check not in seen.finished:
        undecided = Caveat.UNFINISHED
    elif lost > len(counted):
        undecided = Caveat.MOSTLY_LOST
    notes = [Note(undecided)] if undecided else []
    if differing and all(trial.spanning for trial in differing):
        notes.append(Note(Caveat.SERVER_CHANGED))
    elif not undecided and check != "rerun" and 0 < len(differing) <= 2 < len(counted):
        notes.append(Note(Caveat.FEW_DIFFER))
    if counted:
        notes += _limits(seen, check, counted, same=not (differing or undecided))
    notes += [Note(why.kind, count, detail=why.detail) for why, count in set_aside.most_common(3)]
    return Outcome(
        "skipped" if undecided or not counted else "differs" if differing else "same",
        counted,
        lost,
        sum(trial.contrast.nonfinite for trial in seen.trials[check]),
        tuple(notes),
    )


def _doubts(seen: Observed, check: str) -> list[Caveat | None]:
    """Return, for each trial of a check, the reason that it does not count, or None."""
    prefix, reruns = seen.trials["prefix"], seen.trials["rerun"]
    cache_matters = check in ("rerun", "batch") and (seen.differing("prefix") or not prefix)
    any_hit = check == "prefix" and any(trial.hit for trial in prefix)
    # Some servers give every reply the same id, and Ollama's are so short that they collide.
    repeats = sum(trial.base.id == trial.other.id for trial in reruns)
    ids_vary = len({repr(trial.base.id) for trial in reruns + prefix}) > 1
    stores_replies = check != "against" and ids_vary and 4 * repeats > len(reruns)
    # If every trial was retried, a retry is not what sets one side apart from the other.
    all_retried = all(trial.retried for trial in seen.trials[check])

    def doubt_of_difference(trial: ServerTrial) -> Caveat | None:
        if not cache_matters:
            return None
        if (trial.base.cached or 0) != (trial.other.cached or 0):
            return Caveat.CACHE_MOVED
        if trial.other.cached is not None:
            return None
        if trial.spanning and not seen.bypasses_cache:
            return Caveat.CACHE_MOVED
        return Caveat.RETRIED if check == "rerun" and trial.retried and not all_retried else None

    def doubt_of_agreement(trial: ServerTrial) -> Caveat | None:
        if trial.contrast.overflowed:
            return Caveat.OVERFLOWED
        if not trial.base.text and not trial.contrast.logprobs:
            return Caveat.EMPTY
        if stores_replies and trial.base.id == trial.other.id:
            return Caveat.STORED_REPLY
        if check == "batch" and trial.other.delivery.retries:
            return Caveat.RETRIED
        if check == "batch" and trial.in_flight == 1:
            return Caveat.NO_OVERLAP
        if check == "prefix" and trial.retried and not trial.hit:
            return Caveat.RETRIED
        return Caveat.CACHE_MISSED if any_hit and not trial.hit else None

    return [
        doubt_of_difference(trial) if trial.contrast.differs else doubt_of_agreement(trial)
        for trial in seen.trials[check]
    ]


def _reruns_explain(trials: list[ServerTrial], reruns: list[ServerTrial]) -> Caveat | None:
    """Return why a difference cannot be told from the noise of plain reruns, or None if it can."""
    if not reruns:
        return Caveat.NO_RERUNS
    typical = statistics.median(trial.contrast.drift for trial in trials)
    noise = [trial.contrast.drift for trial in reruns if trial.contrast.differs]
    return Caveat.RERUNS_DIFFER if noise and not typical > _ABOVE_NOISE * max(noise) > 0 else None


def _limits(seen: Observed, check: str, trials: list[ServerTrial], same: bool) -> Iterator[Note]:
    """Yield the caveats on one check's verdict, such as a cache that was never hit."""
    if check == "batch" and same:
        tried = {trial.neighbours for trial in trials}
        yield from (Note(Caveat.COMPANY_MISSING, detail=c) for c in Neighbours if c not in tried)
    if check == "prefix" and same:
        if not any(trial.hit for trial in trials):
            yield Note(Caveat.NEVER_HIT if seen.reports_hits else Caveat.HITS_UNREPORTED)
        made = [trial for trial in trials if trial.length]
        if missed := sum(trial.base.generation.prompt_length != trial.length for trial in made):
            yield Note(Caveat.LENGTHS_MISSED, missed, len(made))
    if check == "against":
        sides = trials[0].base, trials[0].other
        our_model, their_model = (public_name(str(side.request.get("model"))) for side in sides)
        if our_model != their_model:
            yield Note(Caveat.OTHER_MODEL, detail=their_model)
        ours, theirs = (side.generation.prompt_length for side in sides)
        if ours and theirs and ours != theirs:
            yield Note(Caveat.OTHER_TEMPLATE, ours, theirs)
    contrasts = [trial.contrast for trial in trials]
    bare = sum(pair.bare_steps or not (pair.logprobs or pair.differs) for pair in contrasts)
    if bare and any(trial.base.logprobs or trial.other.logprobs for trial in trials):
        yield Note(Caveat.LOGPROBS_MISSING, bare, sum(pair.steps or 1 for pair in contrasts))
    if nonfinite := sum(pair.nonfinite for pair in contrasts):
        yield Note(Caveat.NOT_FINITE, nonfinite)
