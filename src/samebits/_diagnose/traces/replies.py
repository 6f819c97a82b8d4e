"""From JSON objects to sequences: unwrapping logs, joining streams, and missing nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from msgspec import Struct, convert

from samebits._core.errors import UsageError
from samebits._diagnose.traces.engines.base import ChatLogprob, EngineReply
from samebits._diagnose.traces.engines.llamacpp import LlamaCppReply
from samebits._diagnose.traces.engines.native import NativeLine
from samebits._diagnose.traces.engines.ollama import OllamaReply
from samebits._diagnose.traces.engines.openai import OpenAiReply
from samebits._diagnose.traces.engines.responses import ResponsesReply
from samebits._diagnose.traces.engines.sglang import SgLangReply
from samebits._diagnose.traces.engines.tgi import TgiReply
from samebits._diagnose.traces.engines.vllm import VllmOutput
from samebits._diagnose.traces.request import PROMPT_KEYS, SETTINGS_KEYS, stated_in
from samebits._diagnose.traces.trace import Generation, Sampling

_SHAPES: tuple[type[EngineReply], ...] = (
    *(OpenAiReply, SgLangReply, LlamaCppReply, NativeLine),
    *(VllmOutput, ResponsesReply, OllamaReply, TgiReply),
)
_ID_KEYS = ("custom_id", "request_id", "id")
_NOT_OUTPUT = (*PROMPT_KEYS, *SETTINGS_KEYS, "stop_token_ids")
_HOLDS_TOKENS = re.compile(r"log_?p|probs|logits|(tokens|ids|scores|\blps?)$")

_Object = dict[str, Any]


@dataclass
class Exchange:
    """One request with its reply, which may still be growing."""

    reply: EngineReply
    name: str | None
    request: _Object
    said: _Object  # the reply's other keys
    unread: dict[str, list[Any]]

    def extend(self, piece: "Exchange") -> bool:
        if type(piece.reply) is not type(self.reply) or not self.reply.extend(piece.reply):
            return False
        self.said |= {key: value for key, value in piece.said.items() if value is not None}
        for key, values in piece.unread.items():
            self.unread.setdefault(key, []).extend(values)
        return True

    def generations(self) -> list[Generation]:
        stated = stated_in(self.request, self.said)
        unread = {key: repr(values) for key, values in self.unread.items()}
        return [
            replace(
                one,
                prompt=one.prompt or stated.prompt(),
                prompt_text=stated.text,
                ended=self.reply.ended,
                name=self.name and f"{self.name}, choice {number}",
                sampling=stated.sampling if one.sampling == Sampling() else one.sampling,
                unread=one.unread | unread,
            )
            for number, one in enumerate(self.reply.generations(stated))
        ]


def exchanges(value: _Object) -> Iterator[Exchange]:
    """A reply, or the replies in a log's or a batch job's line. msgspec's errors pass through."""
    request, wrapped = value.get("request"), value.get("response")
    request = request if isinstance(request, dict) else {}
    request = request | body if isinstance(body := request.get("body"), dict) else request
    wrapped = [wrapped] if isinstance(wrapped, dict) else wrapped
    if not (isinstance(wrapped, list) and wrapped and all(isinstance(x, dict) for x in wrapped)):
        yield _exchange(request, {key: item for key, item in value.items() if key != "request"})
        return
    outer = {key: item for key, item in value.items() if key not in ("request", "response")}
    for number, reply in enumerate(wrapped):
        for key in ("body", "response"):  # of a batch job; of an event in a stream
            if isinstance(inner := reply.get(key), dict):
                reply = {k: item for k, item in reply.items() if k != key} | inner
        found = _exchange(request, outer | reply)
        prompts = stated_in(request, {}).prompts
        if len(prompts) == len(wrapped) > 1 and not isinstance(found.reply, OpenAiReply):
            found.request = {k: item for k, item in request.items() if k not in PROMPT_KEYS}
            found.request["prompt"] = prompts[number]
        yield found


def _exchange(request: _Object, value: _Object) -> Exchange:
    shape = next((shape for shape in _SHAPES if shape.recognises(value)), None)
    if (value.get("error") and shape in (None, ResponsesReply)) or value.get("object") == "error":
        raise UsageError(f"the server answered with an error: {value.get('error', value)!s:.200}")
    if shape is None:
        raise UsageError(
            'expected "token_ids", or a reply from OpenAI, vLLM, SGLang, llama.cpp, Ollama or TGI, '
            f"but the keys are: {', '.join(list(value)[:8])[:200] or 'none'}"
        )
    reply = convert(value, shape)
    unread: dict[str, list[Any]] = {}
    for key, item in _leftovers({k: v for k, v in value.items() if k not in _NOT_OUTPUT}, reply):
        unread.setdefault(key, []).append(item)
    holders = (value, request, value["meta_info"] if shape is SgLangReply else {})
    # Of a stream's events, only the first and last have the response's id.
    keys = _ID_KEYS[:1] if shape is ResponsesReply and "type" in value else _ID_KEYS
    names = (str(h[key]) for key in keys for h in holders if h.get(key) is not None)
    said = {key: item for key, item in value.items() if key not in reply.__struct_fields__}
    return Exchange(reply, next(names, None), request, said, unread)


def _leftovers(value: Any, taken: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The lists of tokens or logprobs in `value` that are not in `taken`, its parsed form."""
    if isinstance(taken, ChatLogprob) or not (taken is None or isinstance(taken, Struct | list)):
        return
    listed = isinstance(value, list) and _HOLDS_TOKENS.search(path)
    if taken is None and value and (listed or ("logprob" in path and type(value) in (str, float))):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            own = getattr(taken, key) if key in getattr(taken, "__struct_fields__", ()) else None
            yield from _leftovers(item, own, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item, own in zip_longest(value, taken if isinstance(taken, list) else ()):
            if isinstance(item, dict):
                yield from _leftovers(item, own, path)
