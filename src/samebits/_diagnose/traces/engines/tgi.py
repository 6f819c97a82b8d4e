"""Text Generation Inference's /generate and /generate_stream."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import Struct

from samebits._core.errors import UsageError
from samebits._diagnose.traces.engines.base import EngineReply, encoded, from_ids, scored_prompt
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation


class _Piece(Struct):
    id: Id
    text: str = ""
    logprob: float | None = None


class _Details(Struct):
    prefill: list[_Piece] = []
    tokens: list[_Piece] = []
    top_tokens: list[list[_Piece]] | None = None
    input_length: int | None = None


class TgiReply(EngineReply):
    FORMAT: ClassVar[str] = "TGI reply"

    generated_text: str | None = None  # null while streaming
    details: _Details | None = None
    token: _Piece | None = None  # these two are one step of a stream
    top_tokens: list[_Piece] | None = None

    def __post_init__(self) -> None:
        if self.token:
            self.details = self.details or _Details()
            self.details.tokens, self.details.top_tokens = [self.token], [self.top_tokens or []]

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "generated_text" in value or isinstance(value.get("token"), dict)

    @property
    def ended(self) -> bool:
        return self.token is None or self.generated_text is not None

    def extend(self, piece: Self) -> bool:
        old, new = self.details, piece.details
        if self.ended or not (piece.token and old and new):
            return False
        old.tokens += new.tokens
        old.top_tokens += new.top_tokens  # type: ignore[operator]
        old.input_length, self.generated_text = new.input_length, piece.generated_text
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        if self.details is None:
            raise UsageError('the reply has no tokens. Ask for "details": true, "top_n_tokens": 5')
        given, length = _scored(self.details.prefill, None), self.details.input_length
        one = _scored(self.details.tokens, self.details.top_tokens)
        prompt: Any = given.tokens or None
        return [
            replace(one, prompt=prompt, prompt_length=length, scored_prompt=scored_prompt(given))
        ]


def _scored(chosen: list[_Piece], rivals: list[list[_Piece]] | None) -> Generation:
    spellings = {piece.id: encoded(piece.text) for piece in chosen if piece.text}
    return replace(from_ids(chosen, rivals, "top_tokens"), spellings=spellings)
