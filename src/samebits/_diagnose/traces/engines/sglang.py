"""SGLang's /generate and its offline engine. Its other endpoints are read as OpenAI's."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import UNSET, Struct

from samebits._core.errors import UsageError
from samebits._diagnose.traces.engines.base import (
    EngineReply,
    absorb,
    encoded,
    from_ids,
    scored_prompt,
)
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation


class _Triple(Struct, array_like=True):
    logprob: float | None
    id: Id
    text: str | None = None


_Rivals = list[list[_Triple] | None]


class _MetaInfo(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Any = UNSET  # null while streaming
    input_token_logprobs: list[_Triple] | None = None
    input_top_logprobs: _Rivals | None = None
    output_token_logprobs: list[_Triple] | None = None
    output_top_logprobs: _Rivals | None = None


class SgLangReply(EngineReply):
    FORMAT: ClassVar[str] = "SGLang reply"
    STREAMS_HAVE_IDS: ClassVar[bool] = True

    meta_info: _MetaInfo
    output_ids: list[Id] | None = None

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "meta_info" in value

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
        given = _scored(info.input_token_logprobs, info.input_top_logprobs)
        one = _scored(info.output_token_logprobs, info.output_top_logprobs)
        # Some releases put the prompt's last ids before the output's.
        ids = (self.output_ids or [])[-(info.completion_tokens or len(one.tokens)) :]
        if not one.tokens:
            if self.output_ids is None and not given.tokens:
                raise UsageError('the reply has no tokens. Ask for "return_logprob": true')
            one = Generation(list(ids))
        elif ids and ids != one.tokens:
            one = replace(one, unread={"output_ids": repr(ids)})
        prompt: Any = given.tokens if len(given.tokens) == info.prompt_tokens else None
        scored = scored_prompt(given)
        return [replace(one, prompt=prompt, prompt_length=info.prompt_tokens, scored_prompt=scored)]


def _scored(chosen: list[_Triple] | None, rivals: _Rivals | None) -> Generation:
    listed = [triple for step in (chosen, *(rivals or ())) for triple in step or ()]
    spellings = {triple.id: encoded(triple.text) for triple in listed if triple.text}
    return replace(from_ids(chosen or [], rivals, "the top logprobs"), spellings=spellings)
