"""OpenAI's Responses API: a whole response, or the events of its stream."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import Struct

from samebits._core.errors import UsageError
from samebits._diagnose.traces.engines.base import ChatLogprob, EngineReply, from_entries
from samebits._diagnose.traces.request import Stated
from samebits._diagnose.traces.trace import Generation

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Part(Struct):
    logprobs: list[ChatLogprob] | None = None


class _Item(Struct):
    content: list[_Part] | None = None


class _Counts(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None


class ResponsesReply(EngineReply):
    FORMAT: ClassVar[str] = "OpenAI response"

    output: list[_Item] | None = None
    usage: _Counts | None = None
    type: str | None = None  # of an event
    logprobs: list[ChatLogprob] | None = None
    part: _Part | None = None  # these two repeat what the deltas said
    item: _Item | None = None

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return value.get("object") == "response" or str(value.get("type")).startswith("response.")

    @property
    def ended(self) -> bool:
        return self.type in (None, *_LAST_EVENTS)

    def extend(self, piece: Self) -> bool:
        if self.ended or piece.type in (None, "response.created"):
            return False
        if piece.type == "response.output_text.delta":
            self.logprobs = self.logprobs or []
            self.logprobs += piece.logprobs or ()
        self.type, self.output, self.usage = piece.type, piece.output, piece.usage
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        parts = [part for item in self.output or () for part in item.content or ()]
        entries = [entry for part in parts for entry in part.logprobs or ()] or self.logprobs
        if not entries:
            raise UsageError(
                'the reply has no tokens. Ask for "include": ["message.output_text.logprobs"]'
            )
        usage = self.usage or _Counts()
        one = from_entries(entries, None, usage.output_tokens)
        return [replace(one, prompt_length=usage.input_tokens, chat=True)]
