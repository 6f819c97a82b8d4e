"""Reads the replies of llama.cpp's, Ollama's, SGLang's and TGI's own endpoints."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import UNSET, Struct

from samebits._diagnose.traces.engines.base import (
    ChatLogprob,
    EngineReply,
    absorb,
    encoded,
    from_entries,
    per_token,
    scored_prompt,
    step_of,
    text_in,
)
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation


class LlamaCppReply(EngineReply):
    FORMAT: ClassVar[str] = "llama.cpp reply"

    content: Any = None
    tokens: list[Id] | None = None
    completion_probabilities: list[ChatLogprob] | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    truncated: bool = False  # tokens were dropped from the context
    stop: Any = True

    def __post_init__(self) -> None:
        self.content = [text_in({"content": self.content})]

    @property
    def ended(self) -> bool:
        return self.stop is not False

    def generations(self, stated: Stated) -> list[Generation]:
        output = from_entries(self.completion_probabilities, self.tokens, self.tokens_predicted)
        output = replace(output, text=tuple(self.content), prompt_length=self.tokens_evaluated)
        return [replace(output, unused=("truncated",) if self.truncated else ())]


class OllamaReply(EngineReply):
    FORMAT: ClassVar[str] = "Ollama reply"
    DEFAULTS: ClassVar[dict[str, Any]] = {"repeat_penalty": 1.1}

    done: bool
    logprobs: list[ChatLogprob] | None = None
    context: list[Id] | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    response: Any = None
    thinking: Any = None
    message: Any = None

    def __post_init__(self) -> None:
        plain = {"thinking": self.thinking, "content": self.response}
        self.response = [text_in(self.message or plain)]

    @property
    def ended(self) -> bool:
        return self.done

    def generations(self, stated: Stated) -> list[Generation]:
        output, length = from_entries(self.logprobs, None, self.eval_count), self.prompt_eval_count
        # The context is the whole text tokenised anew, so it need not hold the sampled ids.
        generated = len(output.tokens) or output.length
        if self.context and length and len(self.context) == length + generated:
            spellings: Any = dict(zip(self.context[length:], output.tokens, strict=False))
            output = replace(output, prompt=self.context[:length], spellings=spellings)
        else:
            output = output.with_unread("context", self.context)
        text = tuple(self.response)
        return [replace(output, text=text, prompt_length=length, chat=not stated.raw)]


class _Scored(Struct):
    id: Id
    logprob: float | None = None
    text: str | None = None


class _Triple(Struct, array_like=True):
    logprob: float | None
    id: Id
    text: str | None = None


def _from_ids(chosen: list[Any] | None, rivals: list[Any] | None) -> Generation:
    """Read each step's chosen token and its rivals, which have an id, a logprob and a text."""
    chosen = chosen or []
    steps = zip(chosen, per_token(rivals or None, chosen, "the top logprobs"), strict=True)
    top = [
        step_of(token.id, token.logprob, [(rival.id, rival.logprob) for rival in rest or ()])
        for token, rest in steps
    ]
    listed = [token for step in (chosen, *(rivals or ())) for token in step or ()]
    spellings = {token.id: encoded(token.text) for token in listed if token.text}
    return Generation([token.id for token in chosen], top, spellings=spellings)


class SgLangInfo(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Any = UNSET  # null while streaming
    input_token_logprobs: list[_Triple] | None = None
    input_top_logprobs: list[list[_Triple] | None] | None = None
    output_token_logprobs: list[_Triple] | None = None
    output_top_logprobs: list[list[_Triple] | None] | None = None


class SgLangReply(EngineReply):
    FORMAT: ClassVar[str] = "SGLang reply"
    STREAMS_HAVE_IDS: ClassVar[bool] = True

    meta_info: SgLangInfo
    output_ids: list[Id] | None = None
    text: str | None = None

    @property
    def ended(self) -> bool:
        reason = self.meta_info.finish_reason
        return reason is not None and "abort" not in str(reason)

    def extend(self, piece: Self) -> bool:
        if self.meta_info.finish_reason is not None:
            return False
        old, new = self.meta_info, piece.meta_info
        for earlier, later in (
            (self.output_ids, piece.output_ids),
            (old.output_token_logprobs, new.output_token_logprobs),
            (old.output_top_logprobs, new.output_top_logprobs),
        ):
            # By default a piece repeats all that came before it.
            if earlier and later and len(later) >= (new.completion_tokens or 0):
                earlier.clear()
        absorb(self, piece)
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        info = self.meta_info
        given = _from_ids(info.input_token_logprobs, info.input_top_logprobs)
        output = _from_ids(info.output_token_logprobs, info.output_top_logprobs)
        # Some releases put the prompt's last ids before the output's.
        ids: Any = (self.output_ids or [])[-(info.completion_tokens or len(output.tokens)) :]
        if ids[: len(output.tokens)] == output.tokens:  # the last steps may lack logprobs
            missing: Any = [{}] * (len(ids) - len(output.tokens))
            output = replace(output, tokens=ids, top=[*(output.top or ()), *missing])
        elif ids:
            output = replace(output, unused=("output_ids",)).with_unread("output_ids", ids)
        prompt: Any = given.tokens if len(given.tokens) == info.prompt_tokens else None
        output = replace(output, prompt=prompt, prompt_length=info.prompt_tokens)
        output = replace(output, counted=info.completion_tokens, scored_prompt=scored_prompt(given))
        hit_limit = "length" in str(info.finish_reason)
        return [replace(output, text=() if ids else (self.text or "",), hit_limit=hit_limit)]


class _Details(Struct):
    prefill: list[_Scored] = []
    tokens: list[_Scored] = []
    top_tokens: list[list[_Scored]] | None = None
    input_length: int | None = None
    finish_reason: str | None = None


class TgiReply(EngineReply):
    FORMAT: ClassVar[str] = "TGI reply"

    generated_text: str | None = None  # null while streaming
    details: _Details | None = None
    token: _Scored | None = None  # these two are one step of a stream
    top_tokens: list[_Scored] | None = None

    def __post_init__(self) -> None:
        if self.token:
            self.details = self.details or _Details()
            self.details.tokens, self.details.top_tokens = [self.token], [self.top_tokens or []]

    @property
    def ended(self) -> bool:
        return self.token is None or self.generated_text is not None

    def extend(self, piece: Self) -> bool:
        if self.ended or not (piece.token and self.details and piece.details):
            return False
        absorb(self.details, piece.details)
        self.generated_text = piece.generated_text
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        if (details := self.details) is None:
            return [Generation([], text=(self.generated_text or "",))]
        prefill = _from_ids(details.prefill, None)
        output = replace(
            _from_ids(details.tokens, details.top_tokens),
            prompt=[token.id for token in details.prefill] or None,
            prompt_length=details.input_length,
            scored_prompt=scored_prompt(prefill),
            hit_limit=details.finish_reason == "length",
        )
        return [output]
