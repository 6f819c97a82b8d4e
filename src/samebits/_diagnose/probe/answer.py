"""Reads a server's reply to one request."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import ValidationError, convert

from samebits._core.errors import UsageError
from samebits._diagnose.probe.connection import Declined, Delivery
from samebits._diagnose.traces.contrast import is_lone_zero
from samebits._diagnose.traces.replies import exchanges
from samebits._diagnose.traces.trace import ABSURD, NOT_KNOWN, Generation

_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "num_predict")


@dataclass(frozen=True)
class Answer:
    request: dict[str, Any]
    reply: dict[str, Any]
    delivery: Delivery
    generation: Generation
    id: Any
    cached: int | None  # prompt tokens that hit the cache. vLLM and SGLang may leave out a 0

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
        generations = generations_in(convert(reply, dict))
    except (ValidationError, UsageError) as error:
        raise Declined("the reply is not a completion", str(error), 200) from None
    if len(generations) != 1:
        raise Declined(f"the reply has {len(generations):,} choices, not 1")
    match reply:
        case {"choices": [{"finish_reason": "abort" | "error" | "content_filter" as ending}]}:
            raise Declined(f"the reply ended with {ending!r}")
    generation = generations[0]
    if generation.cut:  # at a token that is counted but not listed. The later ones still compare
        whole = generations_in(reply | {"usage": None})[0]
        generation = replace(generation, tokens=whole.tokens, top=whole.top)
    return Answer(request, reply, delivery, generation, reply.get("id"), _cached_tokens(reply))


def _cached_tokens(reply: dict[str, Any]) -> int | None:
    """Return how many of the prompt's tokens came from the cache, as OpenAI or llama.cpp says."""
    match reply:
        case {"usage": {"prompt_tokens_details": {"cached_tokens": int(count)}}} if count < 2**31:
            return count
        case {"timings": {"cache_n": int(count)}} if count < 2**31:
            return count
    return None
