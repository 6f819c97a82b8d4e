"""Turns JSON objects into sequences. It unwraps logs, joins streams, and notes what is unread."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from msgspec import Struct, convert

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids
from samebits._diagnose.traces.arrays import with_arrays
from samebits._diagnose.traces.batches import is_batch, native_lines
from samebits._diagnose.traces.engines import native, openai, others
from samebits._diagnose.traces.engines.base import ChatLogprob, EngineReply
from samebits._diagnose.traces.request import PROMPT_KEYS, SETTINGS_KEYS, STEERING_KEYS, stated_in
from samebits._diagnose.traces.trace import Generation

_ID_KEYS = ("custom_id", "request_id", "id")
_NOT_OUTPUT = (*PROMPT_KEYS, *SETTINGS_KEYS, *STEERING_KEYS, "stop_token_ids")
_HOLDS_TOKENS = re.compile(r"log_?p|probs|logits|(tokens|ids|scores|\blps?)$")
# The oracle is given none of these, and each may change what the model computed.
_OTHER_INPUTS = re.compile(
    r"(^|_)(mask|position|cu_seq|seq_?lens|token_type|segment|embeds|lora|adapter|pixel)"
    r"|^(image|video|input_audio|multi_?modal)"
)
# A server splits these off a text, and drops the tokens that marked them.
_SPLIT_OFF = ("reasoning", "reasoning_content", "thinking", "tool_calls")

_Object = dict[str, Any]


@dataclass
class Exchange:
    """Holds one request with its reply, to which a stream may still add pieces."""

    reply: EngineReply
    name: str | None
    request: _Object
    extras: _Object  # the reply's other keys
    unread: dict[str, list[Any]]  # tokens and logprobs that no reader takes, by their path
    keys: set[str]  # that hold something, at any depth of the request or the reply

    def extend(self, piece: "Exchange", streamed: bool) -> bool:
        """Take in `piece`, if it is the next part of this reply's stream."""
        # A whole reply may have a null finish_reason too, so those with no id are not joined.
        streamed = streamed or piece.extras.get("object") == "chat.completion.chunk"
        if (
            (piece.request and piece.request != self.request)
            or (piece.reply.STREAMS_HAVE_IDS and piece.name is None and not streamed)
            or type(piece.reply) is not type(self.reply)
            or not self.reply.extend(piece.reply)
        ):
            return False
        self.extras |= {key: value for key, value in piece.extras.items() if value is not None}
        self.keys |= piece.keys
        for key, values in piece.unread.items():
            self.unread.setdefault(key, []).extend(values)
        return True

    def generations(self) -> list[Generation]:
        stated = stated_in(self.request, self.extras, self.reply.DEFAULTS)
        inputs = tuple(sorted(filter(_OTHER_INPUTS.search, self.keys)))
        split_off = tuple(key for key in _SPLIT_OFF if key in self.keys)
        both = self.request | self.extras
        weights = " ".join(str(both[key]) for key in ("model", "quantization_level") if key in both)
        endings = [self.extras.get(key) for key in ("finish_reason", "done_reason", "stop_type")]
        generations = []
        for number, generation in enumerate(self.reply.generations(stated)):
            prompt = generation.prompt or stated.prompt()
            unused = inputs + (split_off if generation.only_text else ())
            unused += () if is_token_ids(prompt) else stated.template_options
            generation = replace(
                generation,
                prompt=prompt,
                prompt_text=stated.text,
                ended=self.reply.ended,
                hit_limit=generation.hit_limit or "length" in endings or "limit" in endings,
                name=self.name and f"{self.name}, choice {number}",
                weights=weights,
                sampling=stated.sampling,
                unread=generation.unread | self.unread,
                unused=generation.unused + unused,
            )
            generations.append(generation)
        return generations


def exchanges(value: _Object) -> Iterator[Exchange]:
    """Yield the replies in an object, which may be a log's line. msgspec's errors pass through."""
    request, wrapped = value.get("request"), value.get("response")
    request = request if isinstance(request, dict) else {}
    request = request | body if isinstance(body := request.get("body"), dict) else request
    wrapped = [wrapped] if isinstance(wrapped, dict) else wrapped
    if not (isinstance(wrapped, list) and wrapped and all(isinstance(x, dict) for x in wrapped)):
        yield from _read(request, {key: item for key, item in value.items() if key != "request"})
        return
    outer = {key: item for key, item in value.items() if key not in ("request", "response")}
    prompts = stated_in(request, {}, {}).prompts
    for number, reply in enumerate(wrapped):
        for key in ("body", "response"):  # of a batch job; of an event in a stream
            if isinstance(inner := reply.get(key), dict):
                reply = {k: item for k, item in reply.items() if k != key} | inner
        asked = request
        if len(prompts) == len(wrapped) > 1 and "choices" not in reply:
            asked = {key: item for key, item in request.items() if key not in PROMPT_KEYS}
            asked["prompt"] = prompts[number]
        yield from _read(asked, outer | reply)


def _shape_of(value: _Object) -> type[EngineReply] | None:
    """Recognise the engine that wrote an object, by its keys."""
    match value:
        case {"choices": _}:
            return openai.OpenAiReply
        # A batch from verl has a meta_info too.
        case {"meta_info": dict(info)} if info.keys() & others.SgLangInfo.__struct_fields__:
            return others.SgLangReply
        case {"completion_probabilities": _} | {"tokens_predicted": _}:
            return others.LlamaCppReply
        case {"token_ids": _}:
            return native.NativeLine
        case {"outputs": _}:
            return native.VllmOutput
        case {"object": "response"}:
            return openai.ResponsesReply
        case {"type": str(event)} if event.startswith("response."):
            return openai.ResponsesReply
        case {"done": _, "response": _} | {"done": _, "message": _}:
            return others.OllamaReply
        case {"generated_text": _} | {"token": dict()}:
            return others.TgiReply
        case {"text": str()}:
            return native.TextLine
    return None


def _read(request: _Object, value: _Object) -> Iterator[Exchange]:
    shape = _shape_of(value)
    may_be_batch = shape in (None, native.NativeLine, native.TextLine)
    if may_be_batch and is_batch(value := with_arrays(value)):
        yield from (_exchange(request, line, native.NativeLine) for line in native_lines(value))
        return
    failed = value.get("error") and shape in (None, openai.ResponsesReply, native.TextLine)
    if failed or value.get("object") == "error":
        raise UsageError(f"the server answered with an error: {value.get('error', value)!s:.200}")
    if shape is None:
        raise UsageError(
            'expected "token_ids", "logits", "text" or a reply from OpenAI, vLLM, SGLang, '
            f"llama.cpp, Ollama or TGI, but the keys are: {', '.join(value)[:200] or 'none'}"
        )
    yield _exchange(request, value, shape)


def _exchange(request: _Object, value: _Object, shape: type[EngineReply]) -> Exchange:
    reply = convert(value, shape)
    unread: dict[str, list[Any]] = {}
    for key, item in _leftovers({k: v for k, v in value.items() if k not in _NOT_OUTPUT}, reply):
        unread.setdefault(key, []).append(item)
    holders = (value, request, value["meta_info"] if shape is others.SgLangReply else {})
    # Only a response's first and last events have its id, and Ollama's short ids collide.
    event = shape is openai.ResponsesReply and "type" in value
    keys = _ID_KEYS[:1] if event or value.get("system_fingerprint") == "fp_ollama" else _ID_KEYS
    names = (str(h[key]) for key in keys for h in holders if h.get(key) is not None)
    extras = {key: item for key, item in value.items() if key not in reply.__struct_fields__}
    return Exchange(reply, next(names, None), request, extras, unread, {*_keys([request, value])})


def _keys(value: Any) -> Iterator[str]:
    """Yield the keys that hold something, at any depth."""
    for holder in value if isinstance(value, list) else [value]:
        for key, item in holder.items() if isinstance(holder, dict) else ():
            if item:
                yield key
            if not (_HOLDS_TOKENS.search(key) or key in (*STEERING_KEYS, "tools", "usage")):
                yield from _keys(item)


def _leftovers(value: Any, taken: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tokens or logprobs in `value` that are not in `taken`, its parsed form."""
    if isinstance(taken, ChatLogprob) or not (taken is None or isinstance(taken, Struct | list)):
        return
    listed = isinstance(value, list) and _HOLDS_TOKENS.search(path)
    lone = type(value) in (str, float) and re.search("log_?p|logits", path)
    if taken is None and value and (listed or lone):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            parsed = getattr(taken, key) if key in getattr(taken, "__struct_fields__", ()) else None
            yield from _leftovers(item, parsed, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item, parsed in zip_longest(value, taken if isinstance(taken, list) else ()):
            if isinstance(item, dict):
                yield from _leftovers(item, parsed, path)
