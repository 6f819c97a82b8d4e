"""What a server said to one request."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from samebits._core.errors import UsageError
from samebits._diagnose.probe.connection import Declined, Delivery
from samebits._diagnose.traces.contrast import is_lone_zero
from samebits._diagnose.traces.replies import exchanges
from samebits._diagnose.traces.trace import ABSURD, NOT_KNOWN, Generation

_UNFINISHED = ("abort", "error", "content_filter")
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "num_predict")
_Count = Annotated[int, Meta(ge=-1, le=2**31)]


class _Counts(Struct):
    """OpenAI's `usage` with its `prompt_tokens_details`, or llama.cpp's `timings`."""

    prompt_tokens_details: "_Counts | None" = None
    cached_tokens: _Count | None = None
    cache_n: _Count | None = None


class _Envelope(Struct):
    choices: list[dict[str, Any]] = []
    id: Any = None
    usage: _Counts | None = None
    timings: _Counts | None = None


@dataclass(frozen=True)
class Answer:
    request: dict[str, Any]
    reply: dict[str, Any]
    delivery: Delivery
    generation: Generation
    id: Any
    cached: int | None  # prompt tokens; vLLM and SGLang may leave out a count of 0

    @property
    def version(self) -> str | None:
        return self.reply.get("system_fingerprint")

    @property
    def prompt(self) -> Any:
        return self.request.get("prompt") or self.request.get("messages")

    @property
    def tokens_asked(self) -> Any:
        stated = self.request | self.request.get("options", {})
        return next(filter(None, map(stated.get, _LENGTH_FIELDS)), None)

    @property
    def text(self) -> str:
        return "".join(self.generation.text)

    @property
    def logprobs(self) -> list[float]:
        steps = (step for step in self.generation.top or () if not is_lone_zero(step))
        return [value for step in steps for value in step.values() if NOT_KNOWN < value < ABSURD]


def read_answer(request: dict[str, Any], reply: Any, delivery: Delivery) -> Answer:
    """Read a reply with the reader that `diagnose` uses, or raise `Declined`."""

    def generations_in(response: Any) -> list[Generation]:
        return next(exchanges({"request": request, "response": response})).generations()

    try:
        envelope, generations = convert(reply, _Envelope), generations_in(reply)
    except (ValidationError, UsageError) as error:
        raise Declined("the reply is not a completion", str(error), 200) from None
    if len(generations) != 1:
        raise Declined(f"the reply has {len(generations):,} choices, not 1")
    if envelope.choices and (ending := envelope.choices[0].get("finish_reason")) in _UNFINISHED:
        raise Declined(f"the reply ended with {ending!r}")
    generation = generations[0]
    if generation.cut:  # at a token that is counted but not listed. The later ones still compare
        whole = generations_in(reply | {"usage": None})[0]
        generation = replace(generation, tokens=whole.tokens, top=whole.top)
    details = envelope.usage and envelope.usage.prompt_tokens_details
    cached = details.cached_tokens if details else None
    if cached is None and envelope.timings:
        cached = envelope.timings.cache_n
    return Answer(request, reply, delivery, generation, envelope.id, cached)
