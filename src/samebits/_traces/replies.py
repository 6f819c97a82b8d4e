"""One JSON object: a native line, or a reply from OpenAI, vLLM, llama.cpp or SGLang."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from samebits._base.errors import UsageError
from samebits._hf.prompts import Prompt
from samebits._traces.trace import Generation, Step, Token

_Id = Annotated[int, Meta(ge=0, le=2**31)]
_Byte = Annotated[int, Meta(ge=0, le=255)]
_SPELT_ID = re.compile(r"token_id:(\d{1,10})", re.ASCII)
_SPELT_BYTES = re.compile(r"bytes:((?:\\x[0-9a-f]{2}|[ -~])+)")
_UNKNOWN = -math.inf


class _Entry(Struct):
    """A token in the chat shape, which llama.cpp uses everywhere."""

    id: _Id | None = None
    token: str | None = None
    bytes: list[_Byte] | None = None
    logprob: float | None = None
    prob: float | None = None
    top_logprobs: "list[_Entry] | None" = None
    top_probs: "list[_Entry] | None" = None


class _Logprobs(Struct):
    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(Struct):
    logprobs: _Logprobs | None = None
    token_ids: list[_Id] | None = None
    prompt_token_ids: list[_Id] | None = None
    message: Any = None
    delta: Any = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _OpenAi(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Settings(Struct):
    temperature: float | None = None


class _LlamaCpp(Struct):
    tokens: list[_Id] | None = None
    completion_probabilities: list[_Entry] | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    generation_settings: _Settings | None = None


class _Scored(Struct, array_like=True):
    logprob: float | None
    id: _Id
    text: str | None = None


class _MetaInfo(_Usage):
    input_token_logprobs: list[_Scored] | None = None
    output_token_logprobs: list[_Scored] | None = None
    output_top_logprobs: list[list[_Scored] | None] | None = None


class _SgLang(Struct):
    meta_info: _MetaInfo
    output_ids: list[_Id] | None = None


class _Native(Struct):
    token_ids: list[_Id]
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Request(_Settings):
    """What any object may say of its request, if the user or the engine put it there."""

    prompt_token_ids: list[_Id] | None = None
    input_ids: list[_Id] | None = None
    prompt: str | list[_Id] | None = None
    messages: list[dict[str, Any]] | None = None

    def given(self) -> Prompt | None:
        return self.prompt_token_ids or self.input_ids or self.prompt or self.messages or None


def read_object(value: dict[str, Any]) -> tuple[str, list[Generation]]:
    """The format's name, and the sequences. A field of the wrong type raises msgspec's error."""
    if isinstance(wrapped := value.get("response"), dict):  # a batch job's output, or a user's log
        request = value.get("request")
        value = value | (request if isinstance(request, dict) else {}) | wrapped
        value |= body if isinstance(body := value.get("body"), dict) else {}
    if "choices" in value:
        name, found = "OpenAI-style reply", _openai(convert(value, _OpenAi))
    elif "meta_info" in value:
        name, found = "SGLang reply", [_sglang(convert(value, _SgLang))]
    elif "completion_probabilities" in value or "tokens_predicted" in value:
        name, found = "llama.cpp reply", [_llamacpp(convert(value, _LlamaCpp))]
    elif "token_ids" in value:
        name, found = "native", [_native(convert(value, _Native))]
    elif value.get("error") or value.get("object") == "error":
        raise UsageError(
            f"the server answered with an error: {str(value.get('error', value))[:200]}"
        )
    else:
        raise UsageError(
            'expected "token_ids", or a reply from OpenAI, vLLM, llama.cpp or SGLang, but the '
            f"keys are: {', '.join(list(value)[:8])[:200] or 'none'}"
        )
    asked = convert(value, _Request)
    return name, [
        replace(
            one,
            prompt=one.prompt or asked.given(),
            temperature=asked.temperature if one.temperature is None else one.temperature,
        )
        for one in found
    ]


def _native(line: _Native) -> Generation:
    if line.top_logprobs is None:
        return Generation(list(line.token_ids))
    top: list[Step] = []
    for step in _one_each(line.top_logprobs, line.token_ids, "top_logprobs"):
        for key in step or ():
            if not re.fullmatch(r"[0-9]{1,10}", key):
                raise UsageError(f"top_logprobs must be keyed by token id, not by {key[:40]!r}")
        top.append({int(key): _value(logprob) for key, logprob in (step or {}).items()})
    return Generation(list(line.token_ids), top)


def _openai(reply: _OpenAi) -> list[Generation]:
    usage, found = reply.usage or _Usage(), []
    for choice in reply.choices:
        if choice.delta is not None:
            raise UsageError('this is a piece of a streamed reply. Record with "stream": false')
        logprobs, alone = choice.logprobs or _Logprobs(), len(reply.choices) == 1
        if logprobs.content:
            one = _entries(logprobs.content, choice.token_ids, alone and usage.completion_tokens)
        elif logprobs.tokens:
            one = _text_maps(logprobs, choice.token_ids, usage.prompt_tokens if alone else None)
        elif choice.token_ids is not None:
            one = Generation(list(choice.token_ids))
        else:
            raise UsageError("the reply has text but no tokens. Ask the server for logprobs")
        # With several choices, a completion's usage may add up several prompts.
        counted = usage.prompt_tokens if alone or choice.message is not None else None
        prompt = choice.prompt_token_ids or one.prompt
        found.append(
            replace(one, prompt=prompt, prompt_length=counted, chat=choice.message is not None)
        )
    return found


def _text_maps(logprobs: _Logprobs, ids: list[int] | None, prompt_length: int | None) -> Generation:
    tokens = [_token(text) for text in logprobs.tokens or ()]
    nothing = [None] * len(tokens)
    chosen = _one_each(logprobs.token_logprobs or nothing, tokens, "token_logprobs")
    others = _one_each(logprobs.top_logprobs or nothing, tokens, "top_logprobs")
    top = [
        {_token(text): _value(value) for text, value in (step or {}).items()}
        | ({} if logprob is None else {token: logprob})
        for token, logprob, step in zip(tokens, chosen, others, strict=True)
    ]
    prompt: Prompt | None = None
    if chosen[0] is None and any(top):  # "echo": the prompt comes first
        if ids is not None:
            prompt_length = len(tokens) - len(ids)
        if prompt_length is None:
            raise UsageError('the reply echoes a prompt of unknown length. Leave out "echo"')
        echoed, tokens, top = tokens[:prompt_length], tokens[prompt_length:], top[prompt_length:]
        text = b"".join(token for token in echoed if isinstance(token, bytes))
        prompt = text.decode(errors="replace") or [t for t in echoed if isinstance(t, int)]
    one = Generation(tokens, top, prompt=prompt)
    return one if ids is None else _with_ids(one, ids)


def _entries(entries: list[_Entry], ids: list[int] | None, counted: int | None) -> Generation:
    tokens = [_entry_token(entry) for entry in entries]
    top: list[Step] = []
    spellings: dict[int, bytes] = {}
    for token, entry in zip(tokens, entries, strict=True):
        others = entry.top_logprobs or entry.top_probs or []
        step = {_entry_token(other): _entry_value(other) for other in others}
        top.append(step if token in step else step | {token: _entry_value(entry)})
        spellings |= {e.id: _text(e) for e in (entry, *others) if e.id is not None and _text(e)}
    one = Generation(tokens, top, spellings=spellings)
    if ids and len(ids) == len(tokens):
        return _with_ids(one, ids)
    # llama.cpp lists no token that ends inside a character, and adds its bytes to the next.
    merged = [not _text(entry).isascii() for entry in entries]
    if ids:
        return _with_gaps(one, ids, merged)
    if (counted or 0) > len(tokens) and True in merged and isinstance(tokens[0], int):
        end = merged.index(True)
        return replace(one, tokens=tokens[:end], top=top[:end], cut=True)
    return one


def _with_ids(one: Generation, ids: list[int]) -> Generation:
    top, spellings = [], dict(one.spellings)
    for token, known, step in zip(
        one.tokens, _one_each(ids, one.tokens, "token_ids"), one.top or (), strict=True
    ):
        if isinstance(token, bytes):
            spellings[known] = token
        elif token != known:
            raise UsageError("its token ids and its logprobs list different tokens")
        top.append({known if key == token else key: value for key, value in step.items()})
    return replace(one, tokens=list(ids), top=top, spellings=spellings)


def _with_gaps(one: Generation, ids: list[int], merged: list[bool]) -> Generation:
    top: list[Step] = []
    for token, step, doubtful in zip(one.tokens, one.top or (), merged, strict=True):
        try:
            at = ids.index(token, len(top))  # type: ignore[arg-type]
        except ValueError:
            raise UsageError("its token ids and its logprobs list different tokens") from None
        top += [{} for _ in range(len(top), at)] + [{} if doubtful else step]
    return replace(one, tokens=list(ids), top=top + [{} for _ in ids[len(top) :]])


def _llamacpp(reply: _LlamaCpp) -> Generation:
    if reply.completion_probabilities:
        one = _entries(reply.completion_probabilities, reply.tokens, reply.tokens_predicted)
    elif reply.tokens:
        one = Generation(list(reply.tokens))
    else:
        raise UsageError('the reply has no tokens. Ask for "n_probs": 5, "return_tokens": true')
    temperature = (reply.generation_settings or _Settings()).temperature
    return replace(one, prompt_length=reply.tokens_evaluated, temperature=temperature)


def _sglang(reply: _SgLang) -> Generation:
    info = reply.meta_info
    inputs = [scored.id for scored in info.input_token_logprobs or ()]
    prompt = inputs if len(inputs) == info.prompt_tokens else None
    one = Generation([], prompt=prompt, prompt_length=info.prompt_tokens)
    if not (chosen := info.output_token_logprobs):
        if reply.output_ids is None:
            raise UsageError('the reply has no tokens. Ask for "return_logprob": true')
        # Some releases put the prompt's last ids before the output's.
        return replace(one, tokens=list(reply.output_ids[-(info.completion_tokens or 0) :]))
    others = _one_each(info.output_top_logprobs or [None] * len(chosen), chosen, "the top logprobs")
    steps = [[first, *(rest or ())] for first, rest in zip(chosen, others, strict=True)]
    return replace(
        one,
        tokens=[scored.id for scored in chosen],
        top=[{scored.id: _value(scored.logprob) for scored in step} for step in steps],
        spellings={s.id: _encoded(s.text) for step in steps for s in step if s.text},
    )


def _one_each(steps: list[Any], tokens: list[Any], name: str) -> list[Any]:
    if len(steps) != len(tokens):
        raise UsageError(f"{name} has {len(steps):,} entries for {len(tokens):,} tokens")
    return steps


def _token(text: str) -> Token:
    if spelt := _SPELT_ID.fullmatch(text):
        return int(spelt[1])
    if spelt := _SPELT_BYTES.fullmatch(text):
        return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), spelt[1].encode())
    return _encoded(text)


def _entry_token(entry: _Entry) -> Token:
    if entry.id is not None:
        return entry.id
    if entry.token is None:
        raise UsageError('a step of its logprobs has neither an "id" nor a "token"')
    token = _token(entry.token)
    return token if isinstance(token, int) or not entry.bytes else bytes(entry.bytes)


def _entry_value(entry: _Entry) -> float:
    if entry.prob is None:
        return _value(entry.logprob)
    return _UNKNOWN if entry.prob <= 0 else math.log(entry.prob)


def _text(entry: _Entry) -> bytes:
    return bytes(entry.bytes) if entry.bytes else _encoded(entry.token or "")


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _value(logprob: float | None) -> float:
    return _UNKNOWN if logprob is None else logprob
