"""From trials to verdicts. A check is blamed only for what no other check explains."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samebits._core.records.record import CheckResult, Witness
from samebits._core.text import figure, plural
from samebits._diagnose.probe.answer import contrast
from samebits._diagnose.probe.engines import ServerEngine
from samebits._diagnose.probe.trials import Observed, ServerTrial

_ABOVE_NOISE = 4  # a check's median drift over the reruns' largest, for it to have its own effect
_SIDES = {
    "rerun": ("at first", "when sent again"),
    "batch": ("alone", "among others"),
    "prefix": ("cold", "cached"),
}


@dataclass(frozen=True)
class Sifted:
    """One check's trials."""

    counted: list[ServerTrial]
    set_aside: Counter[str]  # by reason

    @property
    def differing(self) -> list[ServerTrial]:
        return [trial for trial in self.counted if trial.found.differs]

    @property
    def drift(self) -> float:
        return max((trial.found.drift for trial in self.counted), default=0)

    @property
    def distinct_outputs(self) -> int:
        texts: dict[str, set[str]] = {}
        for trial in self.counted:
            prompt = repr(trial.base.request.get("prompt") or trial.base.request["messages"])
            texts.setdefault(prompt, set()).update((trial.base.text, trial.other.text))
        return max(map(len, texts.values()), default=0)


def sift(seen: Observed) -> dict[str, Sifted]:
    prefix = _sift(seen, "prefix", cache_matters=False)
    cache_matters = bool(prefix.differing or not prefix.counted)
    return {name: _sift(seen, name, cache_matters) for name in ("rerun", "batch")} | {
        "prefix": prefix
    }


def _sift(seen: Observed, check: str, cache_matters: bool) -> Sifted:
    counted, set_aside = [], Counter[str]()
    for trial in seen.trials[check]:
        if isinstance(trial, str):
            set_aside[trial] += 1
        elif doubt := _doubt(seen, check, trial, cache_matters):
            set_aside[doubt] += 1
        else:
            counted.append(trial)
    return Sifted(counted, set_aside)


def _doubt(seen: Observed, check: str, trial: ServerTrial, cache_matters: bool) -> str | None:
    """Why a trial says nothing of its check."""
    if trial.found.differs:
        return _cache_moved(seen, check, trial) if cache_matters else None
    if trial.found.overflowed:
        return "logprobs were NaN or overflowed"
    if not trial.base.text and not trial.found.logprobs:
        return "the reply was empty"
    if trial.base.id == trial.other.id and _ids_vary(seen):
        return "the reply had an earlier one's id, so it came from a cache of whole replies"
    if check == "batch" and trial.other.delivery.retries:
        return "spoiled by a retry, which took the request out of its batch"
    if check == "batch" and trial.in_flight == 1:
        return "no other request overlapped it"
    if check == "prefix" and trial.retried and not _hit(trial):
        return "spoiled by a retry, which left the cache's state unknown"
    return None


def _cache_moved(seen: Observed, check: str, trial: ServerTrial) -> str | None:
    if (trial.base.cached or 0) != (trial.other.cached or 0):
        return "the cache held another part of the prompt"
    if trial.other.cached is not None:
        return None
    if check == "rerun" and trial.retried and not _all_retried(seen):
        return "spoiled by a retry, during which the cache may have changed"
    if check == "batch" and not contrast(seen.first[trial.prompt], trial.other).differs:
        return "it matched the cold reply, so the cache had probably lost the prompt"
    return None


def _ids_vary(seen: Observed) -> bool:
    """Some servers give every reply the same id."""
    return len({trial.base.id for trial in seen.completed("prefix")}) > 1


def _all_retried(seen: Observed) -> bool:
    """Then a retry is no change from one side to the other."""
    return all(answer.delivery.retries for own in seen.alone.values() for answer in own)


def _hit(trial: ServerTrial) -> bool:
    return (trial.other.cached or 0) > (trial.base.cached or 0)


def result_of(
    check: str, sifted: dict[str, Sifted], seen: Observed, engine: ServerEngine, command: str
) -> CheckResult:
    own = sifted[check]
    found = [trial.found for trial in own.counted]
    verdict: Literal["same", "differs", "skipped"] = "same" if found else "skipped"
    notes = []
    if own.differing:
        doubt = None if check == "rerun" else _rerun_explains(own, sifted["rerun"])
        verdict = "skipped" if doubt else "differs"
        if doubt:
            notes.append(doubt)
        elif all(trial.spanning for trial in own.differing):
            notes.append(
                "only the first request and the last differ, so the server changed between"
            )
        elif check != "rerun" and len(own.differing) <= 2 < len(found):
            notes.append(
                "so few trials differ that a rare change between reruns could be the cause"
            )
    if found:
        notes += _reach(check, own, engine, verdict == "same")
    notes += [f"{plural(n, 'trial')} not counted: {why}" for why, n in own.set_aside.most_common(3)]
    return CheckResult(
        verdict=verdict,
        reason="; ".join(notes) or None,
        compared=sum(max(1, one.logprobs + one.bare_steps) for one in found),
        differing=sum(max(one.differs, one.differing) for one in found),
        nonfinite=sum(trial.found.nonfinite for trial in seen.completed(check)),
        max_abs=own.drift if any(one.logprobs for one in found) else None,
        sizes=(max(trial.in_flight for trial in own.counted),) if found else (),
        witness=_witness(check, own, command) if verdict == "differs" else None,
        trials=len(seen.trials[check]),
        declined=own.set_aside.total(),
        cover=_cover(check, own.counted) if found else None,
    )


def _rerun_explains(own: Sifted, rerun: Sifted) -> str | None:
    if not rerun.counted:
        return "replies differ, but no rerun shows that they would otherwise agree"
    typical = statistics.median(trial.found.drift for trial in own.counted)
    if rerun.differing and not typical > _ABOVE_NOISE * rerun.drift > 0:
        size = f" (by up to {figure(rerun.drift)})" if rerun.drift else ""
        return f"replies differ, but so do plain reruns{size}, which hides any effect of its own"
    return None


def _reach(check: str, own: Sifted, engine: ServerEngine, same: bool) -> Iterator[str]:
    """What the trials that count did not show."""
    trials = own.counted
    if check == "batch" and same and 8 * sum(trial.overlapped for trial in trials) < len(trials):
        yield (
            "the replies' timing suggests that the server ran them one at a time, so they may "
            "never have overlapped in a batch"
        )
    if check == "prefix" and not any(map(_hit, trials)):
        if any(trial.other.cached is not None for trial in trials):
            yield "by the server's count the cache was never hit, so cached prompts are untested"
        elif same:
            flag = f" (it needs {engine.cache_report} to say)" if engine.cache_report else ""
            yield f"the server reported no cache hit{flag}, so the cache may never have been used"
    found = [trial.found for trial in trials]
    if any(one.logprobs for one in found):
        if bare := sum(one.bare_steps for one in found):
            steps = plural(sum(one.steps for one in found), "token")
            yield f"logprobs were missing for {bare:,} of {steps}, which is weaker"
        elif blind := sum(not one.logprobs and not one.differs for one in found):
            yield f"logprobs were missing in {plural(blind, 'trial')}, which is weaker"
    elif any(trial.base.logprobs or trial.other.logprobs for trial in trials):
        yield "logprobs were missing on one side, so only text was compared, which is far weaker"
    if nonfinite := sum(one.nonfinite for one in found):
        yield f"{plural(nonfinite, 'logprob')} null or not finite"


def _cover(check: str, trials: list[ServerTrial]) -> str:
    def span(values: list[int]) -> str:
        low, high = min(values), max(values)
        return f"{high:,}" if low == high else f"{low:,} to {high:,}"

    text = plural(len({trial.prompt for trial in trials}), "prompt")
    if lengths := [trial.base.prompt_length for trial in trials if trial.base.prompt_length]:
        text += f" of {span(lengths)} tokens"
    if new := [trial.base.length for trial in trials if trial.base.length]:
        text += f" with {span(new)} new"
    if check == "batch":
        text += f", up to {max(trial.in_flight for trial in trials)} requests at once"
    if check == "prefix" and (hits := [t.other.cached or 0 for t in trials if _hit(t)]):
        text += f", {span(hits)} cached in {plural(len(hits), 'trial')}"
    return text


def _witness(check: str, own: Sifted, command: str) -> Witness:
    trial = max(own.differing, key=lambda trial: trial.found.size)
    assert trial.found.first is not None
    step, what, left, right = trial.found.first
    before, after = _SIDES[check]
    place = f", new token {step + 1}" if trial.base.tokens and trial.other.tokens else ""
    text = f"prompt {trial.prompt + 1}{place}: {what} is {left} {before} and {right} {after}"
    if forks := sum(trial.found.forked for trial in own.differing):
        text += f"; the output changed in {plural(forks, 'trial')}"
    return Witness(
        text=text,
        inputs=f"prompt {trial.prompt + 1}",
        base={},
        other={"batch": trial.in_flight},
        column=step,
        values=(left, right),
        command=f"{command} --require {check}",
    )
