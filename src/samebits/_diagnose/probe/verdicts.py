"""From trials to verdicts. A check is blamed only for what no other check explains."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samebits._core.records.record import CheckResult
from samebits._core.records.server import Caveat, Note
from samebits._diagnose.probe.trials import Observed, ServerTrial
from samebits._diagnose.probe.workload import Company

_ABOVE_NOISE = 4  # a check's median drift over the reruns' largest, for it to have its own effect

Verdict = Literal["same", "differs", "skipped"]


@dataclass(frozen=True)
class Finding:
    """What one check showed."""

    verdict: Verdict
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
    return trial.contrast.differs, trial.contrast.drift, trial.contrast.parting is not None


def judge(seen: Observed, theirs: Observed | None) -> dict[str, Finding]:
    """Judge each check. `theirs` holds the other server's reruns, if `against` was asked for."""
    findings = {"rerun": _judge(seen, "rerun", [])}
    reruns = findings["rerun"].counted
    findings |= {check: _judge(seen, check, reruns) for check in ("batch", "prefix")}
    if theirs:
        findings["against"] = _judge(seen, "against", reruns + theirs.completed("rerun"))
    return findings


def _judge(seen: Observed, check: str, reruns: list[ServerTrial]) -> Finding:
    counted, set_aside = [], Counter[Note]()
    for trial, doubt in _doubts(seen, check):
        if isinstance(trial, Note):
            set_aside[trial] += 1
        elif doubt:
            set_aside[Note(doubt)] += 1
        else:
            counted.append(trial)
    lost = set_aside.total() - set_aside[Note(Caveat.CACHE_MISSED)]
    differing = [trial for trial in counted if trial.contrast.differs]

    undecided = None
    if differing:
        undecided = None if check == "rerun" else _reruns_explain(counted, reruns)
    elif check not in seen.finished:
        undecided = Caveat.UNFINISHED
    elif lost > len(counted):
        undecided = Caveat.MOSTLY_LOST
    verdict: Verdict = "skipped" if undecided or not counted else "differs" if differing else "same"
    notes = [Note(undecided)] if undecided else []
    if verdict == "differs" and all(trial.spanning for trial in differing):
        notes.append(Note(Caveat.SERVER_CHANGED))
    elif verdict == "differs" and check != "rerun" and len(differing) <= 2 < len(counted):
        notes.append(Note(Caveat.FEW_DIFFER))
    if counted:
        notes += _limits(seen, check, counted, verdict == "same")
    notes += [Note(why.kind, count, detail=why.detail) for why, count in set_aside.most_common(3)]
    nonfinite = sum(trial.contrast.nonfinite for trial in seen.completed(check))
    return Finding(verdict, counted, lost, nonfinite, tuple(notes))


def _doubts(seen: Observed, check: str) -> Iterator[tuple[ServerTrial | Note, Caveat | None]]:
    """Yield each trial with the reason, if any, that it says nothing of its check."""
    prefix, completed = seen.completed("prefix"), seen.completed(check)
    cache_matters = check != "against" and (seen.differing("prefix") or not prefix)
    any_hit = check == "prefix" and any(trial.hit for trial in prefix)
    # Some servers give every reply the same id, and Ollama's are so short that they collide.
    repeats = sum(trial.base.id == trial.other.id for trial in seen.completed("rerun"))
    ids_vary = len({repr(trial.base.id) for trial in seen.completed("rerun") + prefix}) > 1
    stores_replies = check != "against" and ids_vary and 4 * repeats > len(seen.trials["rerun"])
    # Then a retry is no change from one side to the other.
    all_retried = all(trial.retried for trial in completed)

    def doubt(trial: ServerTrial) -> Caveat | None:
        if trial.contrast.differs:
            if check == "prefix" or not cache_matters:
                return None
            unseen_cache = trial.other.cached is None
            if (trial.base.cached or 0) != (trial.other.cached or 0):
                return Caveat.CACHE_MOVED
            if unseen_cache and trial.spanning and not seen.bypasses_cache:
                return Caveat.CACHE_MOVED
            spoiled = unseen_cache and check == "rerun" and trial.retried and not all_retried
            return Caveat.RETRIED if spoiled else None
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

    for trial in seen.trials[check]:
        yield trial, doubt(trial) if isinstance(trial, ServerTrial) else None


def _reruns_explain(trials: list[ServerTrial], reruns: list[ServerTrial]) -> Caveat | None:
    if not reruns:
        return Caveat.NO_RERUNS
    typical = statistics.median(trial.contrast.drift for trial in trials)
    noise = [trial.contrast.drift for trial in reruns if trial.contrast.differs]
    return Caveat.RERUNS_DIFFER if noise and not typical > _ABOVE_NOISE * max(noise) > 0 else None


def _limits(seen: Observed, check: str, trials: list[ServerTrial], same: bool) -> Iterator[Note]:
    """Yield what the trials that count did not show."""
    if check == "batch" and same:
        if 8 * sum(trial.overlapped for trial in trials) < len(trials):
            yield Note(Caveat.SERIAL)
        tried = {trial.company for trial in trials}
        yield from (Note(Caveat.COMPANY_MISSING, detail=c) for c in Company if c not in tried)
    if check == "prefix" and same:
        if not any(trial.hit for trial in trials):
            yield Note(Caveat.NEVER_HIT if seen.reports_hits else Caveat.HITS_UNREPORTED)
        made = [trial for trial in trials if trial.length]
        if missed := sum(trial.base.generation.prompt_length != trial.length for trial in made):
            yield Note(Caveat.LENGTHS_MISSED, missed, len(made))
    if check == "against":
        sides = trials[0].base, trials[0].other
        if sides[0].request.get("model") != sides[1].request.get("model"):
            yield Note(Caveat.OTHER_MODEL, detail=str(sides[1].request.get("model")))
        ours, theirs = (side.generation.prompt_length for side in sides)
        if ours and theirs and ours != theirs:
            yield Note(Caveat.OTHER_TEMPLATE, ours, theirs)
    contrasts = [trial.contrast for trial in trials]
    bare = sum(pair.bare_steps or not (pair.logprobs or pair.differs) for pair in contrasts)
    if bare and any(trial.base.logprobs or trial.other.logprobs for trial in trials):
        yield Note(Caveat.LOGPROBS_MISSING, bare, sum(pair.steps or 1 for pair in contrasts))
    if nonfinite := sum(pair.nonfinite for pair in contrasts):
        yield Note(Caveat.NOT_FINITE, nonfinite)
