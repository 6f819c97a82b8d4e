"""Defines what every engine's reader provides, and the shapes that several engines share."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from msgspec import UNSET, Meta, Struct

from samebits._core.errors import UsageError
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import SECOND_COPY, UNDECODABLE, Generation, Step, Token

_SPELT_ID = re.compile(r"token_id:(\d{1,10})", re.ASCII)
_SPELT_BYTES = re.compile(r"bytes:((?:\\x[0-9a-f]{2}|[ -~])+)")
_DIFFERENT = "its token ids and its logprobs list different tokens"
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_Byte = Annotated[int, Meta(ge=0, le=255)]


class EngineReply(Struct):
    """Parses one JSON object. Tokens or logprobs that no field takes are reported as unread."""

    FORMAT: ClassVar[str]
    STREAMS_HAVE_IDS: ClassVar[bool] = False
    DEFAULTS: ClassVar[dict[str, Any]] = {}  # settings that apply unless the request has others

    @property
    def ended(self) -> bool:
        return True

    def extend(self, piece: Self) -> bool:
        """Take in `piece`, if this is a stream and that is its next part."""
        if streaming := not self.ended:
            absorb(self, piece)
        return streaming

    def generations(self, stated: Stated) -> list[Generation]:
        raise NotImplementedError


def text_in(message: Any) -> str:
    """Return the text of a chat message, reasoning first."""
    if not isinstance(message, dict):
        return ""
    thought = next(filter(None, map(message.get, _REASONING_KEYS)), None)
    return "".join(part for part in (thought, message.get("content")) if isinstance(part, str))


def absorb(whole: Struct, piece: Struct) -> None:
    """Add a piece of a stream. Lists are appended to, but a list about the prompt is replaced."""
    for name in whole.__struct_fields__:
        old, new = getattr(whole, name), getattr(piece, name)
        if isinstance(old, Struct) and isinstance(new, Struct):
            absorb(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            old[0 if new and name.startswith(("prompt", "input")) else len(old) :] = new
        elif new is not None and new is not UNSET:
            setattr(whole, name, new)


class ChatLogprob(Struct):
    """Holds one token's logprobs in the shape of OpenAI's chat API, which most servers copy."""

    id: Id | None = None  # llama.cpp
    token_id: Id | None = None  # vLLM's token API
    token: str | None = None
    bytes: list[_Byte] | None = None
    logprob: float | None = None
    prob: float | None = None
    top_logprobs: "list[ChatLogprob] | None" = None
    top_probs: "list[ChatLogprob] | None" = None


def from_entries(
    entries: list[ChatLogprob] | None, ids: list[int] | None, counted: int | None
) -> Generation:
    """Read logprobs in OpenAI's chat shape. `counted` is the server's own count of the tokens."""
    if not entries:
        return Generation(list(ids or ()), counted=counted)
    tokens = [_entry_token(entry) for entry in entries]
    top: list[Step] = []
    spellings: dict[int, bytes] = {}
    for token, entry in zip(tokens, entries, strict=True):
        others = entry.top_logprobs or entry.top_probs or []
        rivals = [(_entry_token(other), _entry_value(other)) for other in others]
        top.append(step_of(token, _entry_value(entry), rivals))
        spellings |= {e.id: _text(e) for e in (entry, *others) if e.id is not None and _text(e)}
    llamacpp = entries[0].id is not None
    output = Generation(tokens, top, counted=counted, spellings=spellings, placeholders=llamacpp)
    # llama.cpp lists no token that ends inside a character, and adds its bytes to the next.
    merged = [not _text(entry).isascii() for entry in entries]
    if ids and len(ids) != len(tokens):
        return _with_gaps(output, ids, merged)
    missing = (counted or 0) - len(tokens)
    if missing > 0 and llamacpp and True in merged:
        end = merged.index(True)
        output = output.with_unread(Finding("after_gap"), [tokens[end:], top[end:]])
        return replace(output, tokens=tokens[:end], top=top[:end], cut=True)
    if counted and abs(missing) > 1:  # end-of-text is often counted and not listed
        output = output.with_unread(Finding("unlisted" if missing > 0 else "uncounted"), missing)
    return with_ids(output, ids) if ids else output


def step_of(token: Token, logprob: float | None, listed: Sequence[tuple[Token, Any]]) -> Step:
    """Return a step's logprobs by token. A second token with the same text is marked U+FFFD."""
    chosen = value_of(logprob)
    step: Step = {token: chosen}
    for rival, given in listed:
        value = value_of(given)
        if rival == token and (isinstance(token, int) or chosen in (value, -math.inf)):
            step |= {token: value} if value == chosen else {token: value, SECOND_COPY: chosen}
            continue
        while isinstance(rival, bytes) and rival in step:
            rival += UNDECODABLE
        step[rival] = value
    return step


def with_ids(output: Generation, ids: list[int]) -> Generation:
    """Name the chosen tokens by these ids, and remember how the reply spelt them."""
    top, spellings = [], dict(output.spellings)
    steps = output.top or [{}] * len(ids)
    for token, token_id, step in zip(
        output.tokens, per_token(ids, output.tokens, "token_ids"), steps, strict=True
    ):
        if isinstance(token, bytes):
            spellings[token_id] = token
        elif token != token_id:
            raise UsageError(_DIFFERENT)
        top.append({token_id if key == token else key: value for key, value in step.items()})
    return replace(output, tokens=list(ids), top=output.top and top, spellings=spellings)


def _with_gaps(output: Generation, ids: list[int], merged: list[bool]) -> Generation:
    """Place the logprobs among all ids, where llama.cpp listed only some of the tokens."""
    top: list[Step] = []
    dropped = []
    for token, step, spans in zip(output.tokens, output.top or (), merged, strict=True):
        try:
            at = ids.index(token, len(top))  # type: ignore[arg-type]
        except ValueError:
            raise UsageError(_DIFFERENT) from None
        top += [{} for _ in range(len(top), at)] + [{} if spans else step]
        dropped += [step] if spans else []
    top += [{} for _ in ids[len(top) :]]
    output = output.with_unread(Finding("split_characters"), dropped)
    return replace(output, tokens=list(ids), top=top)


def scored_prompt(output: Generation) -> Generation | None:
    """Turn a prompt's logprobs into steps with forced tokens, from its second token on."""
    first, *rest = output.top or [{}]
    given = any(value != -math.inf for value in first.values())
    if not (given or any(rest)):
        return None
    output = replace(output, tokens=output.tokens[1:], top=rest, forced=True)
    return output.with_unread(Finding("first_prompt_token"), given and first)


def per_token(steps: list[Any] | None, tokens: Sequence[Any], name: str) -> list[Any]:
    if steps is None:
        return [None] * len(tokens)
    if len(steps) != len(tokens):
        raise UsageError(f"{name} has {len(steps):,} entries for {len(tokens):,} tokens")
    return steps


def token_of(text: str) -> Token:
    """Read a token's text, which vLLM may spell as token_id:N and OpenAI as bytes:\\xNN."""
    if spelt := _SPELT_ID.fullmatch(text):
        return int(spelt[1])
    if spelt := _SPELT_BYTES.fullmatch(text):
        return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), spelt[1].encode())
    return encoded(text)


def encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def value_of(logprob: float | None) -> float:
    """Read a logprob. JSON has no NaN or infinity, so servers write null for them."""
    return -math.inf if logprob is None else logprob


def _entry_token(entry: ChatLogprob) -> Token:
    if (token_id := entry.token_id if entry.id is None else entry.id) is not None:
        return token_id
    if entry.token is None:
        raise UsageError('a step of its logprobs has neither an "id" nor a "token"')
    token = token_of(entry.token)
    return token if isinstance(token, int) or not entry.bytes else bytes(entry.bytes)


def _entry_value(entry: ChatLogprob) -> float:
    if entry.prob is None:
        return value_of(entry.logprob)
    return -math.inf if entry.prob <= 0 else math.log(entry.prob)


def _text(entry: ChatLogprob) -> bytes:
    return bytes(entry.bytes) if entry.bytes else encoded(entry.token or "")
