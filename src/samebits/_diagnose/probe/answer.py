"""What a server said to one request, and how two such answers differ."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from samebits._core.errors import UsageError
from samebits._diagnose.probe.connection import Declined, Delivery
from samebits._diagnose.traces.exchange import read_reply
from samebits._diagnose.traces.trace import ABSURD, NOT_KNOWN, Generation, Step, Token, shown

_Count = Annotated[int, Meta(ge=-1, le=2**31)]
_UNFINISHED = ("abort", "error", "content_filter")


class _ChatMessage(Struct):
    reasoning: str | None = None
    reasoning_content: str | None = None
    content: Any = None


class _TextChoice(Struct):
    text: str | None = None
    message: _ChatMessage | None = None
    finish_reason: str | None = None
    logprobs: Any = None


class _PromptDetails(Struct):
    cached_tokens: _Count | None = None


class _TokenCounts(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _SlotTimings(Struct):
    """llama.cpp's."""

    cache_n: _Count | None = None
    prompt_ms: float | None = None
    predicted_ms: float | None = None


class _Envelope(Struct):
    choices: list[_TextChoice]
    id: Any = None
    usage: _TokenCounts | None = None
    timings: _SlotTimings | None = None
    system_fingerprint: str | None = None


@dataclass(frozen=True)
class Answer:
    request: dict[str, Any]
    reply: dict[str, Any]
    delivery: Delivery
    id: str
    text: str
    tokens: list[Token]  # none if the reply has only text
    top: list[Step]  # one for each token
    placeholders: bool  # the engine writes 0.0 where it has no logprob
    unread: str | None  # why its logprobs could not be read
    length: int  # in tokens, or 0 if unknown
    prompt_length: int | None
    cached: int | None  # prompt tokens; vLLM and SGLang may leave out a count of 0
    worked: float  # seconds, where the server says
    version: str | None

    @property
    def logprobs(self) -> list[float]:
        told = (step for step in self.top if not _lone_zero(step))
        return [value for step in told for value in step.values() if _finite(value)]


def read_answer(request: dict[str, Any], reply: Any, delivery: Delivery) -> Answer:
    try:
        envelope = convert(reply, _Envelope)
    except ValidationError as error:
        raise Declined(f"the reply is not a completion ({error})") from None
    if len(envelope.choices) != 1:
        raise Declined(f"the reply has {len(envelope.choices):,} choices, not 1")
    choice, usage = envelope.choices[0], envelope.usage or _TokenCounts()
    if choice.finish_reason in _UNFINISHED:
        raise Declined(f"the reply ended with {choice.finish_reason!r}")
    try:
        one, unread = read_reply(request, reply)[0], None
        if one.cut:  # at a token that is counted but not listed. The later ones still compare
            one = read_reply(request, reply | {"usage": None})[0]
    except UsageError as error:
        one, unread = Generation([]), str(error) if choice.logprobs else None
    message, timings = choice.message or _ChatMessage(), envelope.timings or _SlotTimings()
    parts = choice.text, message.reasoning or message.reasoning_content, message.content
    cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    return Answer(
        request=request,
        reply={key: reply[key] for key in ("choices", "usage", "prompt_token_ids") if key in reply},
        delivery=delivery,
        id=str(envelope.id),
        text="".join(str(part) for part in parts if part),
        tokens=one.tokens,
        top=one.top or [{} for _ in one.tokens],
        placeholders=one.placeholders,
        unread=unread,
        length=max(usage.completion_tokens or 0, len(one.tokens)),
        prompt_length=usage.prompt_tokens,
        cached=timings.cache_n if cached is None else cached,
        worked=((timings.prompt_ms or 0) + (timings.predicted_ms or 0)) / 1000,
        version=envelope.system_fingerprint,
    )


@dataclass
class Contrast:
    """Two answers, up to their first different token: past it they continue different texts."""

    logprobs: int = 0  # that were compared
    differing: int = 0  # of those
    drift: float = 0.0
    nonfinite: int = 0
    overflowed: bool = False  # a NaN or an absurd value, rather than a null or minus infinity
    steps: int = 0
    bare_steps: int = 0  # of those, with no logprob to compare
    forked: bool = False  # the tokens or the text differ
    first: tuple[int, str, str, str] | None = None  # the step, what differs, and its two values

    @property
    def differs(self) -> bool:
        return self.first is not None

    @property
    def size(self) -> tuple[bool, bool, float]:
        return self.differs, self.forked, self.drift


def contrast(a: Answer, b: Answer) -> Contrast:
    found = Contrast()
    for step, (left, right) in enumerate(zip(a.tokens, b.tokens, strict=False)):
        before = found.logprobs
        # As for llama.cpp's accepted drafts. Elsewhere, a 0.0 on one side only may well be real.
        placeholder = (any if a.placeholders else all)(_lone_zero(x.top[step]) for x in (a, b))
        for x, y in () if placeholder else _paired(a.top[step], b.top[step]):
            if _finite(x) or _finite(y):
                found.logprobs += 1
                if repr(x) != repr(y):
                    found.differing += 1
                    found.first = found.first or (step, "a logprob", repr(x), repr(y))
            if _finite(x) and _finite(y):
                found.drift = max(found.drift, abs(x - y))
            else:
                found.nonfinite += 1
                found.overflowed |= not (x < ABSURD and y < ABSURD)
        found.steps += 1
        found.bare_steps += found.logprobs == before
        if left != right:
            found.forked = True
            found.first = found.first or (step, "the token", repr(shown(left)), repr(shown(right)))
            return found
        if _outranks(a.top[step], b.top[step]) or _outranks(b.top[step], a.top[step]):
            listed = [repr([shown(token) for token in one.top[step]]) for one in (a, b)]
            found.first = found.first or (step, "the list of alternatives", listed[0], listed[1])
    if a.tokens and b.tokens and a.length != b.length:
        found.forked = True
        found.first = found.first or (found.steps, "the length", str(a.length), str(b.length))
    elif a.text != b.text:
        same = (x == y for x, y in zip(a.text, b.text, strict=False))
        at = [*same, False].index(False)
        found.forked = True
        excerpts = repr(a.text[at : at + 20]), repr(b.text[at : at + 20])
        found.first = found.first or (found.steps, f"the text from character {at + 1:,}", *excerpts)
    elif (unlisted := a.length - found.steps) > 1:  # the end-of-text token is often not listed
        found.steps += unlisted
        found.bare_steps += unlisted
    return found


def _paired(a: Step, b: Step) -> list[tuple[float, float]]:
    """By token, and the rest by rank, since a tie for the last place may list either token."""
    rest = [[value for token, value in x.items() if token not in y] for x, y in ((a, b), (b, a))]
    ranked = zip(*map(sorted, rest), strict=True) if len(a) == len(b) else ()
    return [*((value, b[token]) for token, value in a.items() if token in b), *ranked]


def _outranks(a: Step, b: Step) -> bool:
    """Whether `a` lists a token that `b` leaves out in favour of a less likely one."""
    last = min(filter(_finite, b.values()), default=math.inf)
    return any(value > last for token, value in a.items() if token not in b)


def _lone_zero(step: Step) -> bool:
    return [value for value in step.values() if math.isnan(value) or value > NOT_KNOWN] == [0.0]


def _finite(value: float) -> bool:
    return NOT_KNOWN < value < ABSURD
