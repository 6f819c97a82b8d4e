"""Sending each check's requests. A trial is two answers that ought to be the same."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, zip_longest

from samebits._core.records.server import SERVER_CHECKS
from samebits._diagnose.probe.answer import Answer, Contrast, contrast
from samebits._diagnose.probe.connection import Connection, Declined, StillBusy, Unreachable
from samebits._diagnose.probe.dialect import Dialect, ask
from samebits._diagnose.probe.workload import (
    MORE_PROMPTS,
    MORE_RERUNS,
    ProbePlan,
    Wave,
    beginning,
    unseen,
)
from samebits._hf.prompts import Prompt

PAUSE = 0.01  # seconds before a lone request: an engine may run one step more after it has replied
_JITTER = 0.01  # seconds of a reply's time that may be the client's own


@dataclass(frozen=True)
class ServerTrial:
    prompt: int
    base: Answer
    other: Answer
    in_flight: int = 1  # the most requests at once, as the client saw it
    overlapped: bool = False  # the server was plainly at work on another at the same time
    spanning: bool = False  # a rerun with the whole probe between its two sides

    @cached_property
    def found(self) -> Contrast:
        return contrast(self.base, self.other)

    @property
    def retried(self) -> bool:
        return bool(self.base.delivery.retries or self.other.delivery.retries)


Trials = list[ServerTrial | str]  # text says why a trial came to nothing


@dataclass
class Observed:
    trials: dict[str, Trials] = field(default_factory=lambda: {name: [] for name in SERVER_CHECKS})
    first: dict[int, Answer] = field(default_factory=dict)  # by prompt: what warmed the cache
    alone: dict[int, list[Answer]] = field(default_factory=dict)  # the reference, then its reruns
    full_waves: list[list[Answer]] = field(default_factory=list)  # unstaggered, with none lost
    stopped: str | None = None

    def completed(self, check: str) -> list[ServerTrial]:
        return [trial for trial in self.trials[check] if isinstance(trial, ServerTrial)]


class Prober:
    def __init__(
        self,
        connection: Connection,
        dialect: Dialect,
        workload: ProbePlan,
        on_progress: Callable[[str], None],
    ) -> None:
        self.connection, self.dialect, self.workload = connection, dialect, workload
        self.on_progress = on_progress
        self.seen = Observed()
        self.neighbours = map(workload.neighbour, count())

    async def observe(self) -> Observed:
        """Batches come last, since what they leave in a cache could move a lone request."""
        workload = self.workload
        self.on_progress("prefix: cold prompts, then the same again")
        # It joins no batch. If it changes, the server did, and that must not be blamed on batches.
        control = unseen(workload.prompts[0])
        before = await self._warm(control)
        for trial, number in enumerate(workload.cold_prompts):
            await self._prefix(number, partly=trial % 2 == 1)
        self.on_progress("rerun: each prompt alone")
        for number in range(len(workload.prompts)):
            await self._rerun(number, workload.reruns)
        self.on_progress(f"batch: up to {workload.concurrency} requests at once")
        for wave in workload.waves:
            await self._batch(wave)
        if suspects := self._rarely_differing()[:MORE_PROMPTS]:
            self.on_progress("rerun: more, since few trials differed")
            for number in suspects:
                await self._rerun(number, math.ceil(MORE_RERUNS / len(suspects)))
        self.seen.trials["rerun"].append(_trial(0, before, await self._warm(control), True))
        return self.seen

    async def _prefix(self, number: int, partly: bool) -> None:
        """`partly` caches only the prompt's beginning, as a shared system prompt would."""
        prompt = unseen(self.workload.prompts[number])
        cold = await self._alone(prompt)
        if self.dialect.cache_switch:  # which may have kept it out of the cache
            await self._alone(beginning(prompt) if partly else prompt, tokens=1, use_cache=True)
        cached = await self._alone(prompt, use_cache=True)
        self.seen.trials["prefix"].append(_trial(number, cold, cached))

    async def _rerun(self, number: int, reruns: int) -> None:
        """Back to back, so that even a cache of one prompt is in the same state for each."""
        results = [await self._alone(self.workload.prompts[number]) for _ in range(reruns + 2)]
        answers, failures = _answers(results), [one for one in results if isinstance(one, str)]
        # While a retry waited, the cache may have lost the prompt.
        warm = sorted(answers[1:], key=lambda answer: answer.delivery.retries > 0)
        if warm:
            self.seen.first.setdefault(number, answers[0])
            self.seen.alone.setdefault(number, warm)
        trials: Trials = [ServerTrial(number, warm[0], other) for other in warm[1:]]
        self.seen.trials["rerun"] += (trials + failures)[:reruns]

    async def _batch(self, wave: Wave) -> None:
        seen, workload = self.seen, self.workload
        numbers = [number for number in wave.prompts if number in seen.alone]
        lost = seen.stopped or "the prompt got no answer alone"
        seen.trials["batch"] += [lost] * (len(wave.prompts) - len(numbers))
        if not numbers:
            return
        if not self.dialect.cache_switch:
            for number in numbers:  # other prompts may have evicted it since
                await self._alone(workload.prompts[number], tokens=1)
        others = [None] * (wave.size - len(numbers))
        turns = (numbers, others) if wave.staggered else (others, numbers)
        places = [n for pair in zip_longest(*turns, fillvalue=-1) for n in pair if n != -1]
        requests = [
            next(self.neighbours) if number is None else (workload.prompts[number], workload.tokens)
            for number in places
        ]
        fastest = {n: min(answer.delivery.seconds for answer in seen.alone[n]) for n in numbers}
        gap = min(fastest.values()) / (2 * wave.size) if wave.staggered else 0
        queued = wave.size * max(fastest.values())
        results = await asyncio.gather(
            *(
                self._send(*asked, delay=at * gap, queued=queued)
                for at, asked in enumerate(requests)
            )
        )
        answers = _answers(results)
        for number, result in zip(places, results, strict=True):
            if number is None:
                continue
            if isinstance(result, str):
                seen.trials["batch"].append(result)
                continue
            base = seen.alone[number][0]
            if result.cached != base.cached and result.cached == seen.first[number].cached:
                base = seen.first[number]  # it was evicted, so compare cold with cold
            company = _in_flight(result, answers), _overlapped(result, answers, fastest[number])
            seen.trials["batch"].append(ServerTrial(number, base, result, *company))
        if len(answers) == workload.concurrency and not wave.staggered:
            seen.full_waves.append(answers)

    def _rarely_differing(self) -> list[int]:
        """The prompts of a difference so rare that the reruns so far could have missed its like."""
        numbers: list[int] = []
        if not any(trial.found.differs for trial in self.seen.completed("rerun")):
            for trials in map(self.seen.completed, ("batch", "prefix")):
                differing = [trial.prompt for trial in trials if trial.found.differs]
                numbers += differing if 2 * len(differing) <= len(trials) else []
        return [] if self.seen.stopped else list(dict.fromkeys(numbers))

    async def _warm(self, prompt: Prompt) -> Answer | str:
        warming = await self._alone(prompt, tokens=1)
        return warming if isinstance(warming, str) else await self._alone(prompt)

    async def _alone(
        self, prompt: Prompt, tokens: int = 0, use_cache: bool = False
    ) -> Answer | str:
        return await self._send(prompt, tokens or self.workload.tokens, PAUSE, use_cache=use_cache)

    async def _send(
        self, prompt: Prompt, tokens: int, delay: float, queued: float = 0, use_cache: bool = False
    ) -> Answer | str:
        if self.seen.stopped:
            return self.seen.stopped
        await asyncio.sleep(delay)
        body = self.dialect.body(prompt, tokens, use_cache)
        try:
            return await ask(self.connection, self.dialect.path, body, queued)
        except Declined as error:
            return str(error)
        except Unreachable as error:
            if not (queued and isinstance(error, StillBusy)):  # busy with our own wave, perhaps
                self.seen.stopped = str(error)
            return str(error)


def _answers(results: Iterable[Answer | str]) -> list[Answer]:
    return [result for result in results if isinstance(result, Answer)]


def _trial(
    number: int, base: Answer | str, other: Answer | str, spanning: bool = False
) -> ServerTrial | str:
    if isinstance(base, str):
        return base
    return other if isinstance(other, str) else ServerTrial(number, base, other, spanning=spanning)


def _in_flight(answer: Answer, wave: list[Answer]) -> int:
    own, all_ = answer.delivery, [one.delivery for one in wave]
    moments = [one.sent for one in all_ if own.sent <= one.sent <= own.received]
    return max(sum(one.sent <= moment <= one.received for one in all_) for moment in moments)


def _overlapped(answer: Answer, wave: list[Answer], seconds_alone: float) -> bool:
    """A server that takes requests in turn leaves at least a request's work between two replies."""
    work = (answer.worked or seconds_alone) - _JITTER
    gaps = (answer.delivery.received - one.delivery.received for one in wave if one is not answer)
    return any(0 <= gap < work / 2 for gap in gaps)
