"""Turning a trace's prompts and tokens into one model's ids, and refusing what does not fit."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from samebits._base.errors import UsageError
from samebits._diagnose.pair import same_width
from samebits._hf.loading import Source, check_length
from samebits._hf.prompts import Prompt, encode_prompts
from samebits._records.wording import plural
from samebits._traces.trace import Generation, Token, Trace, shown

_UNDECODABLE = "\ufffd".encode()
_WRONG_TOKENIZER = "The engine used another tokenizer or model"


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

    def id_of(self, token: Token) -> int | None:
        if isinstance(token, int):
            return token
        return None if _UNDECODABLE in token else self.ids.get(token)


def end_tokens(source: Source) -> set[int]:
    found: set[int] = set()
    for holder in (source.text_config, source.tokenizer):
        ids = getattr(holder, "eos_token_id", None)
        found.update(ids if isinstance(ids, list) else [] if ids is None else [ids])
    return {token for token in found if 0 <= token < source.vocabulary}


def resolve(trace: Trace, vocabulary: Vocabulary) -> Trace:
    """The same trace with ids for all prompts, tokens and candidates."""
    source, warnings = vocabulary.source, list(trace.warnings)
    _check_spellings(trace, vocabulary)
    generations = []
    for number, one in enumerate(trace.generations):
        one = _with_ids(one, trace, number, vocabulary, warnings)
        generations.append(replace(one, prompt=_prompt_ids(one, trace.place(number), source)))
    if all(_echoes(one) for one in generations):
        warnings.append("each sequence starts with its prompt, which is left out")
        generations = [replace(g, tokens=g.tokens[len(g.prompt or ()) :]) for g in generations]
    generations = [_without_padding(one, source) for one in generations]
    if not any(one.tokens for one in generations):
        raise UsageError(f"{trace.name} has no tokens left to judge. Record token ids")
    longest = max(len(one.prompt or ()) + len(one.tokens) - 1 for one in generations)
    check_length(source, longest, "its longest sequence", warnings.append)
    return replace(trace, generations=generations, warnings=tuple(warnings))


def _check_spellings(trace: Trace, vocabulary: Vocabulary) -> None:
    if vocabulary.source.tokenizer is None:
        return
    spelt = {n: text for one in trace.generations for n, text in one.spellings.items()}
    words = {n: text.strip() for n, text in spelt.items() if text.strip().isalpha()}
    wrong = [n for n, word in words.items() if vocabulary.texts.get(n, b"").strip() != word]
    if len(wrong) > len(words) / 4:
        ours = vocabulary.texts.get(wrong[0])
        raise UsageError(
            f"{trace.name} spells token {wrong[0]} as {shown(spelt[wrong[0]])!r}, but the "
            f"tokenizer of {vocabulary.source.name} has "
            f"{'no such id' if ours is None else repr(shown(ours))}. {_WRONG_TOKENIZER}"
        )
    texts = [t for one in trace.generations for t in one.tokens if isinstance(t, bytes)]
    marked = any(text.startswith((b" ", "▁".encode())) for text in texts)
    if sum(map(bytes.isalpha, texts)) >= 8 and not marked and not vocabulary.byte_level:
        raise UsageError(
            f"{trace.name} has tokens as text without their leading spaces, which leaves their "
            "ids ambiguous. Record token ids"
        )


def _with_ids(
    one: Generation, trace: Trace, number: int, vocabulary: Vocabulary, warnings: list[str]
) -> Generation:
    source = vocabulary.source
    if one.logits and not same_width(one.logits.width, source.vocabulary):
        raise UsageError(
            f"{trace.place(number)} has logits for a vocabulary of {one.logits.width:,}, but that "
            f"of {source.name} is {source.vocabulary:,}. Is the vocabulary the last axis, and "
            "the model the right one?"
        )
    tokens: list[int] = []
    for step, token in enumerate(one.tokens):
        if (known := vocabulary.id_of(token)) is not None:
            tokens.append(known)
        elif isinstance(token, bytes) and (not token or _UNDECODABLE in token):
            warnings.append(f"sequence {number} is cut at step {step}, whose text gives no id")
            break
        else:
            raise UsageError(
                f"{trace.place(number, step)}: {shown(token)!r:.60} is not a token of "
                f"{source.name}. {_WRONG_TOKENIZER}"
            )
    top: Any = one.top and [
        {n: value for token, value in step.items() if (n := vocabulary.id_of(token)) is not None}
        for step in one.top[: len(tokens)]
    ]
    for step, token in enumerate(tokens):
        if (largest := max([token, *(top[step] if top else ())])) >= source.vocabulary:
            raise UsageError(
                f"{trace.place(number, step)} has the token id {largest}, beyond the vocabulary "
                f"of {source.name} ({source.vocabulary:,}). {_WRONG_TOKENIZER}"
            )
    return replace(one, tokens=[*tokens], top=top)


def _prompt_ids(one: Generation, place: str, source: Source) -> list[int]:
    if not one.prompt:
        raise UsageError(
            f"{place} does not hold its prompt, and rescoring needs it. Add --prompts FILE, with "
            "one prompt for each sequence, as text or JSON Lines"
        )
    lengths = []
    try:
        for ids in _readings(one.prompt, one.chat, source):
            if one.prompt_length in (None, len(ids)):
                return ids
            lengths.append(len(ids))
    except UsageError as error:
        raise UsageError(f"{place}: {str(error).replace('prompt 1', 'the prompt')}") from None
    raise UsageError(
        f"{place}: the engine counted {plural(one.prompt_length or 0, 'token')} in the prompt, "
        f"but here it has {lengths[0]}. The prompt, its chat template or the tokenizer is not "
        'the one that the engine used; "prompt_token_ids" in --prompts settles it'
    )


def _readings(prompt: Prompt, chat: bool, source: Source) -> Iterator[list[int]]:
    """The ways in which an engine may have tokenised the prompt, the likeliest first."""
    tokenizer = source.tokenizer
    if isinstance(prompt, str) and chat and getattr(tokenizer, "chat_template", None):
        yield from encode_prompts(source, [[{"role": "user", "content": prompt}]])
    (usual,) = encode_prompts(source, [prompt])
    yield usual
    if isinstance(prompt, str) and tokenizer is not None:
        plain = tokenizer(prompt, add_special_tokens=False)["input_ids"]
        yield plain
        if tokenizer.bos_token_id is not None:
            yield [tokenizer.bos_token_id, *plain]


def _echoes(one: Generation) -> bool:
    prompt: Sequence[Any] = one.prompt or ()
    bare = one.top is None and one.logits is None
    return bare and 1 < len(prompt) < len(one.tokens) and one.tokens[: len(prompt)] == prompt


def _without_padding(one: Generation, source: Source) -> Generation:
    """A batch fills up the sequences that ended early."""
    ends = end_tokens(source)
    pads = (getattr(holder, "pad_token_id", None) for holder in (source.config, source.tokenizer))
    filler, length = {*ends, *pads, 0}, len(one.tokens)
    while length and one.tokens[length - 1] in filler:
        length -= 1
    stop = next((n + 1 for n in range(length, len(one.tokens)) if one.tokens[n] in ends), None)
    return replace(one, tokens=one.tokens[:stop], top=one.top and one.top[:stop])
