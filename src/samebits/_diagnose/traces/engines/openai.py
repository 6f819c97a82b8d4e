"""Reads OpenAI's completions, chat and responses, with what other servers add to them."""

import re
from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import UNSET, Struct, UnsetType

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.engines.base import (
    ChatLogprob,
    EngineReply,
    absorb,
    from_entries,
    per_token,
    scored_prompt,
    step_of,
    text_in,
    token_of,
    value_of,
    with_ids,
)
from samebits._diagnose.traces.engines.native import ById, prompt_by_id
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation, Step

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_BROKEN_TEXT = re.compile("[\x80-\x9f\ufffd]")  # left by tokens that are parts of characters


class _Logprobs(Struct):
    content: list[ChatLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    text_offset: Any = None


class _Choice(Struct):
    index: int = 0
    logprobs: _Logprobs | None = None
    token_ids: list[Id] | None = None
    response_token_ids: list[Id] | None = None  # SGLang's chat
    prompt_token_ids: list[Id] | None = None
    prompt_logprobs: ById | None = None
    message: Any = None
    delta: Any = None
    finish_reason: str | dict[str, Any] | UnsetType | None = UNSET  # null while streaming
    text: Any = None
    # Not in the reply: the text of each piece, and of those that list no tokens.
    pieces: list[str] = []
    bare_pieces: list[str] = []

    def __post_init__(self) -> None:
        self.pieces = [text_in(self.message or self.delta or {"content": self.text})]
        listed = self.logprobs or self.token_ids or self.response_token_ids
        self.bare_pieces = [] if listed or not self.delta else list(filter(None, self.pieces))


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class OpenAiReply(EngineReply):
    FORMAT: ClassVar[str] = "OpenAI-style reply"
    STREAMS_HAVE_IDS: ClassVar[bool] = True

    choices: list[_Choice]
    usage: _Usage | None = None
    prompt_logprobs: ById | None = None

    @property
    def ended(self) -> bool:
        return all(choice.finish_reason not in (None, "abort") for choice in self.choices)

    def extend(self, piece: Self) -> bool:
        earlier = {choice.index: choice for choice in self.choices}
        streaming = any(
            c.delta is not None or (c.finish_reason is None and c.message is None)
            for c in self.choices
        )
        new = [c for c in piece.choices if c.logprobs or c.token_ids or c.delta != {}]
        ended = any(c.index in earlier and earlier[c.index].finish_reason for c in new)
        if piece.choices and (ended or not streaming):
            return False
        for choice in piece.choices:
            if earlier.setdefault(choice.index, choice) is not choice:
                absorb(earlier[choice.index], choice)
        self.choices, self.usage = list(earlier.values()), piece.usage or self.usage
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        outputs, count = [], len(self.choices)
        for number, choice in enumerate(sorted(self.choices, key=lambda choice: choice.index)):
            chat = choice.message is not None or choice.delta is not None
            # With several choices, usage adds up their tokens, and in completions their prompts.
            usage = self.usage or _Usage()
            usage = usage if count == 1 else _Usage(usage.prompt_tokens if chat else None)
            prompt = choice.prompt_token_ids or stated.prompt(number, count)
            output = _generation(choice, prompt, usage)
            if scored := prompt_by_id(choice.prompt_logprobs or self.prompt_logprobs, prompt):
                output = _with_scores(output, scored)
            output = output.with_unread(Finding("unlisted"), output.tokens and choice.bare_pieces)
            output = replace(output, text=tuple(choice.pieces), counted=usage.completion_tokens)
            output = replace(output, prompt=prompt or output.prompt, chat=chat)
            hit_limit = choice.finish_reason == "length"
            outputs.append(replace(output, prompt_length=usage.prompt_tokens, hit_limit=hit_limit))
        return outputs


def _generation(choice: _Choice, prompt: Any, usage: _Usage) -> Generation:
    logprobs, ids = choice.logprobs or _Logprobs(), choice.response_token_ids or choice.token_ids
    if logprobs.tokens and not logprobs.content:
        return _completion(logprobs, ids, prompt if is_token_ids(prompt) else None, usage)
    return from_entries(logprobs.content, ids, usage.completion_tokens)


def _completion(
    logprobs: _Logprobs, ids: list[int] | None, prompt: list[int] | None, usage: _Usage
) -> Generation:
    """Read logprobs in the shape of OpenAI's completions, splitting off an echoed prompt."""
    tokens = [token_of(text) for text in logprobs.tokens or ()]
    chosen = per_token(logprobs.token_logprobs or None, tokens, "token_logprobs")
    others = per_token(logprobs.top_logprobs or None, tokens, "top_logprobs")
    top: list[Step] = []
    for token, logprob, step in zip(tokens, chosen, others, strict=True):
        listed = [(token_of(text), value_of(value)) for text, value in (step or {}).items()]
        given = bool(logprobs.token_logprobs)
        top.append(step_of(token, logprob, listed) if given else dict(listed))
    length = len(prompt) if prompt else usage.prompt_tokens
    if prompt and ids and len(ids) == len(tokens) and ids[:length] == prompt and chosen[0] is None:
        ids = ids[length:]
    generated = usage.completion_tokens if ids is None else len(ids)
    echoes = chosen[0] is None and any(value is not None for value in chosen)
    adds_up = length and generated and length + generated == len(tokens)
    if generated == len(tokens) or not (echoes or adds_up):
        output = Generation(tokens, top)
        return output if ids is None else with_ids(output, ids)

    spare = None
    if length == len(tokens):  # with max_tokens 0, vLLM still lists a token that it sampled
        spare, ids = ids, None
    elif generated is not None and generated < len(tokens):
        length = len(tokens) - generated
    elif length is None:
        raise UsageError(
            'its first logprob is null, from a NaN or an "echo", and no "usage" tells which'
        )
    echo = Generation(tokens[:length], top[:length])
    if prompt and len(prompt) == length:
        echo = with_ids(echo, prompt)
    text = b"".join(t or b"\x80" for t in echo.tokens if isinstance(t, bytes))
    spelt: Any = text.decode(errors="replace") or echo.tokens
    spelt = None if text and _BROKEN_TEXT.search(spelt) else spelt
    output = Generation(tokens[length:], top[length:], prompt=spelt)
    output = replace(output, scored_prompt=scored_prompt(echo)).with_unread("token_ids", spare)
    return output if ids is None else with_ids(output, ids)


def _with_scores(output: Generation, scored: Generation) -> Generation:
    """Add the prompt's logprobs. With "echo", vLLM sends them twice, and this copy has ids."""

    def chosen(part: Generation) -> list[float | None]:
        return [step.get(t) for t, step in zip(part.tokens, part.top or (), strict=True)]

    if output.scored_prompt and chosen(output.scored_prompt) != chosen(scored):
        output = output.with_unread(Finding("second_echo"), output.scored_prompt.top)
    return replace(output, scored_prompt=scored)


class _Part(Struct):
    text: Any = None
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
        usage = self.usage or _Counts()
        output = from_entries(entries, None, usage.output_tokens)
        text = () if entries else tuple(part.text for part in parts if isinstance(part.text, str))
        return [replace(output, text=text, prompt_length=usage.input_tokens, chat=True)]
