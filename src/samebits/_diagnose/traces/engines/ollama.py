"""Ollama's /api/generate and /api/chat."""

from dataclasses import replace
from typing import Any, ClassVar

from msgspec import field

from samebits._diagnose.traces.engines.base import ChatLogprob, EngineReply, from_entries, text_in
from samebits._diagnose.traces.request import REPEAT_LAST_N, Id, Stated
from samebits._diagnose.traces.trace import Generation


class OllamaReply(EngineReply):
    FORMAT: ClassVar[str] = "Ollama reply"

    done: bool
    logprobs: list[ChatLogprob] | None = None
    context: list[Id] | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    response: Any = None
    thinking: Any = None
    message: Any = None
    pieces: list[str] = field(default_factory=list)  # not in the reply: each one's text

    def __post_init__(self) -> None:
        plain = {"thinking": self.thinking, "content": self.response}
        self.pieces = [text_in(self.message or plain)]

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "done" in value and ("response" in value or "message" in value)

    @property
    def ended(self) -> bool:
        return self.done

    def generations(self, stated: Stated) -> list[Generation]:
        if not self.logprobs:
            return [Generation([], text=tuple(self.pieces), counted=self.eval_count)]
        one, length = from_entries(self.logprobs, None, self.eval_count), self.prompt_eval_count
        # The context is the whole text tokenised anew, so it need not hold the sampled ids.
        if self.context and length and len(self.context) == length + len(one.tokens):
            spellings: Any = dict(zip(self.context[length:], one.tokens, strict=True))
            one = replace(one, prompt=self.context[:length], spellings=spellings)
        elif self.context:
            one = replace(one, unread=one.unread | {"context": repr(self.context)})
        one, sampling = replace(one, text=tuple(self.pieces)), stated.sampling
        if sampling.repeat_last_n is None:
            sampling = replace(sampling, repeat_last_n=REPEAT_LAST_N)
        return [replace(one, prompt_length=length, chat=True, sampling=sampling)]
