"""Finds the id of a token that is given as text, and the tokens of a generated text."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from samebits._core.errors import UsageError
from samebits._diagnose.judge.oracle import Oracle
from samebits._diagnose.traces.trace import UNDECODABLE, Token
from samebits._hf.loading import Source, check_length
from samebits._hf.paths import Text

_LONGEST_CHARACTER = 4  # bytes, in UTF-8
_RIVALS = 3  # of the oracle's best tokens, that are tried as another way to spell a text
_VAIN_TRIES = 4  # spellings that may turn out no likelier. Each costs a pass
_CUT_SHORT = 1.0  # nats by which a longer token must lead, for a text to have ended inside it


class Vocabulary:
    """Holds a tokenizer's pieces as bytes. `oracle` loads the model, which only texts need."""

    def __init__(self, source: Source, oracle: Callable[[], Oracle]) -> None:
        self.source, self.oracle = source, oracle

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
        """Map texts to ids. Where a byte and a piece have the same text, the piece wins."""
        ordered = sorted(self.pieces.items(), key=lambda item: not item[0].startswith("<0x"))
        as_stored = {piece.encode(): number for piece, number in ordered}
        return as_stored | {self.texts[number]: number for _, number in ordered}

    def readings(self, token: Token) -> list[int]:
        """Return the ids that a text may stand for, also as SGLang spells part of a character."""
        if isinstance(token, int):
            return [token]
        if UNDECODABLE in token:
            return []
        fragment = _latin1(token)
        texts = [token, fragment] if fragment and not _is_text(fragment) else [token]
        return [self.ids[text] for text in texts if text in self.ids]

    def is_latin1(self, token: Token) -> bool:
        """Tell whether a text can only be SGLang's spelling of part of a character."""
        return isinstance(token, bytes) and token not in self.ids and bool(self.readings(token))

    def chosen_id(
        self, tokens: Sequence[Token], step: int, inside: bool, latin1: bool
    ) -> int | None:
        """Return the id of a step's token, or None if its text is ambiguous.

        `inside` says that the tokens before it end inside a character, and `latin1` that the server
        spells a lone byte as a Latin-1 character, as SGLang does.
        """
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
        """Return a rival's id. Inside a character, vLLM spells it as that whole character."""
        readings = self.readings(token)
        if isinstance(token, bytes) and inside and not token.isascii():
            readings = [n for n in readings if not _is_text(self.texts[n])]
        return readings[0] if len(readings) == 1 else None

    def ends_inside(self, ids: Sequence[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(self.texts.get(n, b"") for n in ids[-_LONGEST_CHARACTER:]))
        return bool(decoder.getstate()[0])

    def spelt(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.texts.get(number, b"") for number in ids)

    def encode(self, text: bytes) -> list[int] | None:
        """Tokenise the rest of a text exactly, without the space that SentencePiece puts first."""
        tokenizer: Any = self.pieces and self.source.tokenizer
        for anchor in ("", "\n") if _is_text(text) else ():
            ids = tokenizer(anchor + text.decode(), add_special_tokens=False)["input_ids"]
            for start in range(3):
                if self.spelt(ids[start:]) == text:
                    return list(ids[start:])
        return None

    def likeliest_tokens(self, prompt: Sequence[int], text: bytes) -> list[int] | None:
        """Find the tokens by which greedy decoding most likely wrote `text`.

        A model does not always split its text as the tokenizer would, and the tokenizer's way would
        then look like a wrong choice. So wherever a likelier token also fits, that one is tried.
        """
        if not (tokens := self.encode(text)):
            return tokens
        check_length(self.source, len(prompt) + len(tokens) - 1, "a text", lambda _: None)
        steps, step, vain = self._scored(prompt, tokens), 0, 0
        while step < len(tokens) and vain < _VAIN_TRIES:
            gap, rivals = steps[step]
            spellings = (self._respelt(tokens, step, rival, gap) for rival in rivals)
            if other := next(filter(None, spellings), None):
                scored = self._scored(prompt, other)
                if sum(gap for gap, _ in scored) < sum(gap for gap, _ in steps):
                    tokens, steps = other, scored
                else:
                    vain += 1
            step += 1
        return tokens

    def _scored(self, prompt: Sequence[int], tokens: list[int]) -> list[tuple[float, list[int]]]:
        """Return each token's logit gap, and the oracle's best tokens that lead it."""
        rows = (row for block in self.oracle().logits(Text(prompt, tokens)) for row in block)
        steps = []
        for token, row in zip(tokens, rows, strict=True):
            values, ids = row.topk(_RIVALS)
            steps.append((float(values[0] - row[token]), ids[values > row[token]].tolist()))
        return steps

    def _respelt(self, tokens: list[int], step: int, rival: int, gap: float) -> list[int] | None:
        """Spell the same text with `rival` at this step, if it fits there."""
        hidden = rival in self.source.tokenizer.all_special_ids  # type: ignore[union-attr]
        piece = b"" if hidden else self.texts.get(rival, UNDECODABLE)
        rest = self.spelt(tokens[step:])
        if rival in self.source.end_tokens:
            return None
        if not self.spelt(tokens[:step]).strip() and not rest.startswith(piece):
            piece = piece.lstrip()  # servers and people strip the space that a text starts with
        if not rest.startswith(piece):
            return tokens[:step] if piece.startswith(rest) and gap > _CUT_SHORT else None
        after = self.encode(rest[len(piece) :])
        return None if after is None else [*tokens[:step], rival, *after]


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
