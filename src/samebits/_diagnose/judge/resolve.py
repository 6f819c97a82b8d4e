"""Turning a trace's prompts and tokens into one model's ids, and refusing what does not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samebits._core.errors import UsageError
from samebits._core.text import plural
from samebits._diagnose.judge.pairing import same_width
from samebits._diagnose.judge.vocabulary import Vocabulary, end_tokens
from samebits._diagnose.traces.engines.base import with_ids
from samebits._diagnose.traces.trace import UNDECODABLE, Generation, Step, Trace, shown
from samebits._hf.loading import Source, check_length
from samebits._hf.prompts import Prompt, encode_prompts

_WRONG_TOKENIZER = "The engine used another tokenizer or model"
# Chosen by judgement, not fitted:
_MISSPELT = 0.25  # of words; the right tokenizer leaves few, and another leaves nearly all
_SOME_SPACE = 8  # words, among which one would have a leading space


def resolve(trace: Trace, vocabulary: Vocabulary) -> Trace:
    """The same trace with ids for all prompts, tokens and candidates."""
    source, warnings = vocabulary.source, list(trace.warnings)
    _check_spellings(trace, vocabulary)
    spaced = _keeps_spaces(trace, vocabulary)
    generations = []
    for number, one in enumerate(trace.generations):
        place = trace.place(number)
        resolved = _with_ids(one, place, vocabulary, spaced)
        prompt = _prompt_ids(one, place, source)
        if len(resolved.tokens) < len(one.tokens):
            step = len(resolved.tokens)
            warnings.append(f"sequence {number} is cut at step {step}, whose text gives no id")
        if scored := one.scored_prompt:
            start = len(prompt) - len(scored.tokens)
            named = all(isinstance(token, int) for token in scored.tokens)
            if start < 1 or (named and scored.tokens != prompt[start:]):
                raise UsageError(f"{place}: its prompt's logprobs are not those of its prompt")
            scored = replace(with_ids(scored, prompt[start:]), prompt=prompt[:start])
            scored = _with_ids(scored, f"the prompt of {place}", vocabulary, spaced)
        generations.append(replace(resolved, prompt=prompt, scored_prompt=scored))
    if all(_echoes(one) for one in generations):
        warnings.append("each sequence starts with its prompt, which is left out")
        generations = [replace(g, tokens=g.tokens[len(g.prompt or ()) :]) for g in generations]
    padded = replace(trace, generations=generations).token_count
    trace = replace(trace, generations=[_without_padding(one, source) for one in generations])
    if padding := padded - trace.token_count:
        warnings.append(f"left out: {plural(padding, 'token')} of padding after end-of-text")
    if not any(one.tokens for one in trace.parts()):
        raise UsageError(f"{trace.name} has no tokens left to judge. Record token ids")
    longest = max(len(one.prompt or ()) + len(one.tokens) - 1 for one in trace.generations)
    check_length(source, longest, "its longest sequence", warnings.append)
    return replace(trace, warnings=tuple(warnings))


def _keeps_spaces(trace: Trace, vocabulary: Vocabulary) -> bool:
    """SentencePiece drops the leading space of a token that is decoded on its own."""
    return vocabulary.source.tokenizer is None or not any(
        vocabulary.texts.get(number) == b" " + text
        for one in trace.generations
        for number, text in one.spellings.items()
    )


def _check_spellings(trace: Trace, vocabulary: Vocabulary) -> None:
    if vocabulary.source.tokenizer is None:
        return
    spelt = {n: text for one in trace.generations for n, text in one.spellings.items()}
    words = {n: text.strip() for n, text in spelt.items() if text.strip().isalpha()}
    wrong = [n for n, word in words.items() if vocabulary.texts.get(n, b"").strip() != word]
    if len(wrong) > _MISSPELT * len(words):
        ours = vocabulary.texts.get(wrong[0])
        raise UsageError(
            f"{trace.name} spells token {wrong[0]} as {shown(spelt[wrong[0]])!r}, but the "
            f"tokenizer of {vocabulary.source.name} has "
            f"{'no such id' if ours is None else repr(shown(ours))}. {_WRONG_TOKENIZER}"
        )
    texts = [t for one in trace.generations for t in one.tokens if isinstance(t, bytes)]
    marked = any(text.startswith((b" ", "▁".encode())) for text in texts)
    if sum(map(bytes.isalpha, texts)) >= _SOME_SPACE and not marked and not vocabulary.byte_level:
        raise UsageError(
            f"{trace.name} has tokens as text without their leading spaces, which leaves their "
            "ids ambiguous. Record token ids"
        )


def _with_ids(one: Generation, place: str, vocabulary: Vocabulary, spaced: bool) -> Generation:
    source = vocabulary.source
    if one.logits and not same_width(one.logits.width, source.vocabulary):
        raise UsageError(
            f"{place} has logits for a vocabulary of {one.logits.width:,}, but that "
            f"of {source.name} is {source.vocabulary:,}. Is the vocabulary the last axis, and "
            "the model the right one?"
        )
    steps = one.top or [{}] * len(one.tokens)
    spelt = any(isinstance(t, bytes) for listed in (one.tokens, *steps) for t in listed)
    latin1 = any(vocabulary.is_latin1(t) for listed in (one.tokens, *steps) for t in listed)
    tokens: list[int] = []
    top: list[Step] = []
    unnamed = []
    for at, (token, step) in enumerate(zip(one.tokens, steps, strict=True)):
        inside = spelt and vocabulary.ends_inside(tokens)
        if (known := vocabulary.chosen_id(one.tokens, at, inside, latin1)) is None:
            assert isinstance(token, bytes)
            if token and UNDECODABLE not in token and not vocabulary.readings(token):
                raise UsageError(
                    f"{place}, step {at}: {shown(token)!r:.60} is not a token of {source.name}. "
                    f"{_WRONG_TOKENIZER}"
                )
            unnamed.append((one.tokens[at:], steps[at:]))
            break
        named: Step = {known: step[token]} if token in step else {}
        for rival, value in step.items():
            number = vocabulary.rival_id(rival, inside) if spaced or type(rival) is int else None
            if rival != token and (number is None or named.setdefault(number, value) != value):
                unnamed.append(([rival], [{rival: value}]))
        if (largest := max([known, *named])) >= source.vocabulary:  # type: ignore[operator]
            raise UsageError(
                f"{place}, step {at} has the token id {largest!r}, beyond the vocabulary "
                f"of {source.name} ({source.vocabulary:,}). {_WRONG_TOKENIZER}"
            )
        tokens.append(known)
        top.append(named)
    unread = one.unread | ({"tokens whose text gives no id": repr(unnamed)} if unnamed else {})
    return replace(one, tokens=[*tokens], top=top if any(top) else None, unread=unread)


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
    rest = one.top[stop:] if one.top and stop else []
    unread = one.unread | ({"logprobs after end-of-text": repr(rest)} if any(rest) else {})
    return replace(one, tokens=one.tokens[:stop], top=one.top and one.top[:stop], unread=unread)
