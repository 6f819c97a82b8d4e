"""Sends each check's requests. A trial is two answers that ought to be the same."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, zip_longest
from typing import Any

from samebits._diagnose.probe import lengths
from samebits._diagnose.probe.answer import Answer
from samebits._diagnose.probe.client import Client
from samebits._diagnose.probe.connection import Declined, RequestError, StillBusy
from samebits._diagnose.probe.workload import (
    Neighbours,
    ProbePlan,
    Request,
    Wave,
    beginning,
    uncached,
)
from samebits._diagnose.traces.contrast import Contrast, contrast
from samebits._hf.prompts import Prompt

PAUSE = 0.01  # seconds before a lone request: an engine may run one step more after it has replied
_MORE_RERUNS, _MORE_PROMPTS = 32, 8  # before a rare difference is blamed on another check
_MOST_LENGTHS = 26  # trials in which `prefix` makes a prompt to a length

Result = Answer | RequestError


@dataclass(frozen=True)
class ServerTrial:
    prompt: int | None  # its place in the plan, or None if it was made to a length
    base: Answer
    other: Answer
    length: int | None = None  # that it was made to
    in_flight: int = 1  # the most requests at once, as the client saw it
    neighbours: Neighbours | None = None  # their kind, if the server answered them
    longest: int = 0  # tokens in the longest prompt of its wave
    spanning: bool = False  # a rerun with the whole probe between its two sides

    @cached_property
    def contrast(self) -> Contrast:
        return contrast(self.base.generation, self.other.generation)

    @property
    def retried(self) -> bool:
        return bool(self.base.delivery.retries or self.other.delivery.retries)

    @property
    def hit(self) -> bool:
        return (self.other.cached or 0) > (self.base.cached or 0)


@dataclass
class Observed:
    """Holds all that was measured on one server so far."""

    # By check: the trials that got both answers, and why the others did not.
    # The error that ended the probe, if any, is under "stop".
    trials: dict[str, list[ServerTrial]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[str, list[RequestError]] = field(default_factory=lambda: defaultdict(list))
    finished: set[str] = field(default_factory=set)  # the checks that were not cut short
    first: dict[int, Answer] = field(default_factory=dict)  # by prompt: what warmed the cache
    alone: dict[int, list[Answer]] = field(default_factory=dict)  # the reference, then its reruns
    full_waves: list[list[Answer]] = field(default_factory=list)  # greedy, unstaggered and whole
    cache_block: int | None = None
    bypasses_cache: bool = False

    def reference(self, number: int) -> Result:
        """Return a prompt's lone answer, or else why lone requests failed."""
        return self.alone[number][0] if number in self.alone else self.failures["rerun"][0]

    def add(
        self, check: str, number: int | None, base: Result, other: Result, **facts: Any
    ) -> None:
        if isinstance(base, RequestError):
            self.failures[check].append(base)
        elif isinstance(other, RequestError):
            self.failures[check].append(other)
        else:
            self.trials[check].append(ServerTrial(number, base, other, **facts))

    def differing(self, check: str) -> list[ServerTrial]:
        return [trial for trial in self.trials[check] if trial.contrast.differs]

    @property
    def reports_hits(self) -> bool:
        return any(trial.other.cached is not None for trial in self.trials["prefix"])


def most_requests(plan: ProbePlan, client: Client) -> int:
    """Return the most requests that `Prober.observe` sends to this server, apart from retries."""
    rerun = len(plan.prompts) * (plan.reruns + 2) + _MORE_RERUNS + 3 * _MORE_PROMPTS + 4
    prefix = 3 * len(plan.cold_prompts) + 2 * (len(lengths.TEST_LENGTHS) + 1)
    prefix += _MOST_LENGTHS * (lengths.TRIES + 3) if client.engine.paged else 0
    batch = sum(wave.size for wave in plan.waves)
    warming = sum(len(wave.prompts) + 1 for wave in plan.waves)
    return rerun + prefix + (batch if client.cache_switch else 2 * (batch + warming))


class Prober:
    """Runs the checks on one server. Whatever interrupts it, `seen` holds what was measured."""

    def __init__(self, client: Client, plan: ProbePlan, seen: Observed) -> None:
        self.client, self.plan, self.seen = client, plan, seen
        self.cutter = lengths.PromptCutter(self._send, plan.token_ids)
        self.neighbour_numbers = count()
        seen.bypasses_cache = bool(client.cache_switch)

    async def observe(
        self, against: "Prober | list[Answer]", on_check: Callable[[str], None]
    ) -> None:
        """Run every check. `batch` is last, since what it leaves in a cache could move others."""
        on_check("rerun")
        # It joins no batch. If it changes, the server did, and that must not be blamed on batches.
        control = uncached(self.plan.prompts[0])
        before = await self._warm(control)
        for number in range(len(self.plan.prompts)):
            await self._rerun(number, self.plan.reruns)
        self.seen.finished.add("rerun")
        checks = {"against": lambda: self._against(against)} if against else {}
        for check, run in (checks | {"prefix": self._prefix, "batch": self._batch}).items():
            on_check(check)
            await run()
            self.seen.finished.add(check)
        suspects = self._rarely_differing()[:_MORE_PROMPTS]
        for number in suspects:
            await self._rerun(number, math.ceil(_MORE_RERUNS / len(suspects)))
        self.seen.add("rerun", 0, before, await self._warm(control), spanning=True)

    async def _rerun(self, number: int, reruns: int) -> None:
        """Send a prompt back to back, so that even a cache of one prompt is alike each time."""
        request = Request(self.plan.prompts[number], self.plan.tokens)
        results = [await self._send(request) for _ in range(reruns + 2)]
        answers = _answers(results)
        # While a retry waited, the cache may have lost the prompt.
        warm = sorted(answers[1:], key=lambda answer: answer.delivery.retries > 0)
        if warm:
            self.seen.first.setdefault(number, answers[0])
            self.seen.alone.setdefault(number, warm)
        self.seen.trials["rerun"] += [ServerTrial(number, warm[0], again) for again in warm[1:]]
        errors = [result for result in results if isinstance(result, RequestError)]
        self.seen.failures["rerun"] += errors[:reruns]

    async def _against(self, other: "Prober | list[Answer]") -> None:
        for number in range(len(self.plan.prompts)):
            if isinstance(other, Prober):
                await other._rerun(number, self.plan.reruns)
            theirs = other.seen.reference(number) if isinstance(other, Prober) else other[number]
            self.seen.add("against", number, self.seen.reference(number), theirs)

    async def _prefix(self) -> None:
        """Lengthen prompts until one hits, learn the block size, and try lengths around it."""
        seen, paged = self.seen, self.client.engine.paged
        await self.cutter.find_longest(self.client.connection.timeout / 16)
        for block in lengths.BLOCKS if paged else ():
            if not any(trial.hit for trial in seen.trials["prefix"]):
                await self._at_length(block + 1)
        for turn, number in enumerate(self.plan.cold_prompts):
            await self._cold_then_cached(uncached(self.plan.prompts[number]), number, turn % 2 == 1)
        hits = [trial.other.cached or 0 for trial in seen.trials["prefix"] if trial.hit]
        seen.cache_block = math.gcd(*hits) or None
        if paged and (hits or not seen.reports_hits):
            for length in lengths.lengths_around(seen.cache_block):
                if all(trial.length != length for trial in seen.trials["prefix"]):
                    await self._at_length(length)
            await self._at_length(7 * max(seen.cache_block or 128, 16) // 2, partly=True)

    async def _at_length(self, length: int, partly: bool = False) -> None:
        if not self.cutter.reaches(length):
            return
        was_same = not self.seen.differing("prefix")
        for _ in range(3):  # the first difference is repeated, to show that the length causes it
            await self._cold_then_cached(await self.cutter.exactly(length), None, partly, length)
            if not (was_same and self.seen.differing("prefix")):
                break

    async def _cold_then_cached(
        self, prompt: Prompt, number: int | None, partly: bool, length: int | None = None
    ) -> None:
        """Run one trial. `partly` caches only the prompt's start, like a shared system prompt."""
        tokens = min(self.plan.tokens, lengths.NEW_TOKENS) if length else self.plan.tokens
        cold = await self._send(Request(prompt, tokens))
        if self.client.cache_switch:  # which may have kept it out of the cache
            await self._send(Request(beginning(prompt) if partly else prompt, 1, use_cache=True))
        cached = await self._send(Request(prompt, tokens, use_cache=True))
        self.seen.add("prefix", number, cold, cached, length=length)

    async def _batch(self) -> None:
        for wave in self.plan.waves:
            numbers = [number for number in wave.prompts if number in self.seen.alone]
            lost = len(wave.prompts) - len(numbers)  # for want of a lone answer to compare with
            self.seen.failures["batch"] += self.seen.failures["rerun"][:1] * lost
            if numbers:
                await self._wave(wave, numbers)

    async def _wave(self, wave: Wave, numbers: list[int]) -> None:
        """Send these prompts together with neighbours, and compare each with its lone answer."""
        seen, plan = self.seen, self.plan
        ours = [Request(plan.prompts[number], plan.tokens, number=number) for number in numbers]
        *theirs, flush = (
            plan.neighbour(next(self.neighbour_numbers), wave.neighbours)
            for _ in range(wave.size - len(ours) + 1)
        )
        if wave.neighbours is Neighbours.LONG_PREFILL:
            theirs[0] = Request(self.cutter.about(self.cutter.longest - lengths.NEW_TOKENS), 2)
        turns = zip_longest(ours, theirs) if wave.staggered else zip_longest(theirs, ours)
        requests = [request for turn in turns for request in turn if request]
        fastest = [min(answer.delivery.seconds for answer in seen.alone[n]) for n in numbers]
        gap = min(fastest) / (2 * wave.size) if wave.staggered else 0
        queued = wave.size * max(fastest) + 4 * self.cutter.longest_seconds

        # After `flush`, a cache of one prompt is in the same state for the wave and for its replay.
        warming = [] if seen.bypasses_cache else [replace(r, tokens=1) for r in (flush, *ours)]
        for request in warming:
            await self._send(request)
        sending = (self._send(request, at * gap, queued) for at, request in enumerate(requests))
        results = list(zip(requests, await asyncio.gather(*sending), strict=True))
        answered = [(request, result) for request, result in results if isinstance(result, Answer)]
        answers = [answer for _, answer in answered]
        if len(answers) == plan.concurrency and wave.neighbours is Neighbours.GREEDY and not gap:
            seen.full_waves.append(answers)
        replayed = await self._replay(warming, answered)
        had_neighbours = any(request is theirs[0] for request, _ in answered)
        for request, result in results:
            if request.number is not None and isinstance(result, RequestError):
                seen.failures["batch"].append(result)
            elif request.number is not None and isinstance(result, Answer):
                trial = replace(
                    self._against_alone(request.number, result, replayed.get(request.number)),
                    in_flight=_in_flight(result, answers),
                    neighbours=wave.neighbours if had_neighbours else None,
                    longest=max(answer.generation.prompt_length or 0 for answer in answers),
                )
                seen.trials["batch"].append(trial)

    async def _replay(
        self, warming: list[Request], answered: list[tuple[Request, Answer]]
    ) -> dict[int | None, Result]:
        """Resend a differing batch one request at a time, if a hidden cache may be the cause."""
        moved = any(
            self._against_alone(request.number, answer).contrast.differs
            for request, answer in answered
            if request.number is not None
        )
        if not moved or self.seen.bypasses_cache or self.seen.reports_hits:
            return {}
        in_turn = sorted(answered, key=lambda pair: pair[1].delivery.received)
        requests = [*warming, *(request for request, _ in in_turn)]
        return {request.number: await self._send(request) for request in requests}

    def _against_alone(
        self, number: int, answer: Answer, replayed: Result | None = None
    ) -> ServerTrial:
        """Pair a batch's answer with the lone answer that found the cache in the same state."""
        lone = _answers((self.seen.alone[number][0], self.seen.first[number], replayed))
        alike = [base for base in lone if base.cached == answer.cached]
        trials = [ServerTrial(number, base, answer) for base in alike or lone[:1]]
        return next((trial for trial in trials if not trial.contrast.differs), trials[0])

    def _rarely_differing(self) -> list[int]:
        """Return the prompts to rerun again, since a rare difference may be plain noise."""
        numbers: list[int] = []
        for check in () if self.seen.differing("rerun") else ("batch", "prefix", "against"):
            differing = [trial.prompt or 0 for trial in self.seen.differing(check)]
            numbers += differing if 2 * len(differing) <= len(self.seen.trials[check]) else []
        return list(dict.fromkeys(numbers))

    async def _warm(self, prompt: Prompt) -> Result:
        """Send a prompt once to fill the cache, and return the answer to a second request."""
        warming = await self._send(Request(prompt, 1))
        if isinstance(warming, RequestError):
            return warming
        return await self._send(Request(prompt, self.plan.tokens))

    async def _send(self, request: Request, delay: float = 0, queued: float = 0) -> Result:
        await asyncio.sleep(delay if queued else PAUSE)
        try:
            return await self.client.ask(request, queued)
        except (Declined, StillBusy) as error:
            if isinstance(error, StillBusy) and not queued:  # and not just with our own wave
                raise
            return error


def _answers(results: Iterable[Result | None]) -> list[Answer]:
    return [result for result in results if isinstance(result, Answer)]


def _in_flight(answer: Answer, wave: list[Answer]) -> int:
    """Count the most requests that were in flight at any moment of this one."""
    ours, spans = answer.delivery, [other.delivery for other in wave]
    moments = [span.sent for span in spans if ours.sent <= span.sent <= ours.received]
    return max(sum(span.sent <= moment <= span.received for span in spans) for moment in moments)
