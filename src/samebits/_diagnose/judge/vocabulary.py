"""From a token's text back to its id, where the text says enough."""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property

from samebits._core.errors import UsageError
from samebits._diagnose.traces.trace import UNDECODABLE, Token
from samebits._hf.loading import Source

_LONGEST_CHARACTER = 4  # bytes, in UTF-8


class Vocabulary:
    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def pieces(self) -> dict[str, int]:
        if self.source.tokenizer is None:
            raise UsageError(f"{self.source.name} has no tokenizer, so the trace must hold ids")
        return self.source.tokenizer.get_vocab()

    @cached_property
    def byte_level(self) -> bool:
        return any(piece.startswith("Ġ") for piece in self.pieces)

    @cached_property
    def texts(self) -> dict[int, bytes]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {char: byte for byte, char in bytes_to_unicode().items()}

        def text(piece: str) -> bytes:
            if self.byte_level and all(char in byte_of for char in piece):
                return bytes(byte_of[char] for char in piece)
            if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(fallback[1])
            return piece.replace("▁", " ").encode()

        return {number: text(piece) for piece, number in self.pieces.items()}

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """Where a byte and a piece have the same text, the piece wins, as in tokenising."""
        ordered = sorted(self.pieces.items(), key=lambda item: not item[0].startswith("<0x"))
        as_stored = {piece.encode(): number for piece, number in ordered}
        return as_stored | {self.texts[number]: number for _, number in ordered}

    def readings(self, token: Token) -> list[int]:
        """The ids that a text may stand for: as it is, and as SGLang spells part of a character."""
        if isinstance(token, int):
            return [token]
        if UNDECODABLE in token:
            return []
        fragment = _latin1(token)
        texts = [token, fragment] if fragment and not _is_text(fragment) else [token]
        return [self.ids[text] for text in texts if text in self.ids]

    def is_latin1(self, token: Token) -> bool:
        """Whether a text can only be SGLang's spelling of part of a character."""
        return isinstance(token, bytes) and token not in self.ids and bool(self.readings(token))

    def chosen_id(
        self, tokens: Sequence[Token], step: int, inside: bool, latin1: bool
    ) -> int | None:
        """`inside`: the text so far ends inside a character. `latin1`: the server is SGLang."""
        readings = self.readings(tokens[step])
        if len(readings) < 2 or inside:
            return readings[-1] if readings else None
        # "é" is also a byte that starts a character. It is that if the next tokens finish one.
        joined = b""
        for token in tokens[step : step + _LONGEST_CHARACTER]:
            joined += (isinstance(token, bytes) and _latin1(token)) or b"?"
            if _is_text(joined):
                return readings[1]
            if not _is_text(joined, whole=False):
                return None if latin1 else readings[0]
        return None if step + _LONGEST_CHARACTER > len(tokens) else readings[1]

    def rival_id(self, token: Token, inside: bool) -> int | None:
        """Inside a character, vLLM spells a token as the whole character that it would finish."""
        readings = self.readings(token)
        if isinstance(token, bytes) and inside and not token.isascii():
            readings = [n for n in readings if not _is_text(self.texts[n])]
        return readings[0] if len(readings) == 1 else None

    def ends_inside(self, ids: Sequence[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(self.texts.get(n, b"") for n in ids[-_LONGEST_CHARACTER:]))
        return bool(decoder.getstate()[0])


def _latin1(text: bytes) -> bytes | None:
    try:
        return text.decode().encode("latin-1")
    except UnicodeError:
        return None


def _is_text(data: bytes, whole: bool = True) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", whole)
    except UnicodeError:
        return False
    return True


def end_tokens(source: Source) -> set[int]:
    found: set[int] = set()
    for holder in (source.text_config, source.tokenizer):
        ids = getattr(holder, "eos_token_id", None)
        found.update(ids if isinstance(ids, list) else [] if ids is None else [ids])
    return {token for token in found if 0 <= token < source.vocabulary}
