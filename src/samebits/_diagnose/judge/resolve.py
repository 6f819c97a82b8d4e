"""Turns a trace's prompts and tokens into one model's ids, and refuses what does not fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._core.text import plural
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.oracle import Oracle
from samebits._diagnose.judge.pairing import same_width
from samebits._diagnose.judge.scoring import Rows
from samebits._diagnose.judge.vocabulary import Vocabulary
from samebits._diagnose.traces.engines.base import encoded, with_ids
from samebits._diagnose.traces.trace import UNDECODABLE, Floats, Generation, Step, Trace, shown
from samebits._hf.loading import Source, check_length
from samebits._hf.paths import Text
from samebits._hf.prompts import Prompt, encode_prompt

_WRONG_TOKENIZER = "The engine used another tokenizer or model"
_MISSPELT = 0.25  # of words; the right tokenizer leaves few, and another leaves nearly all
_SOME_SPACE = 8  # words, among which one would have a leading space
# Signs of the wrong model or prompts, in nats unless they say otherwise:
_UNRELATED = 4.0  # the logit gap in most steps
_BAD_START_ERROR, _BAD_START_GAP = 1.0, 2.0  # in most sequences' first step,
_RECOVERED, _RECOVERY = 4, 1.5  # which is this many times worse than those from this step on
_GIBBERISH = 0.8  # of the loss of random ids,
_PROMPTS, _SHORTEST, _LONGEST = 4, 4, 33  # in this many prompts, of so many tokens


def resolve(trace: Trace, vocabulary: Vocabulary) -> Trace:
    """Return the same trace with ids for all prompts, tokens and candidates.

    Afterwards `prompt_text` and `chat` are set only where the prompt was tokenised here.
    """
    source, warnings = vocabulary.source, list(trace.warnings)
    _check_spellings(trace, vocabulary)
    spaced = _keeps_spaces(trace, vocabulary)
    generations = []
    for number, generation in enumerate(trace.generations):
        place = trace.place(number)
        resolved = _with_ids(generation, place, vocabulary, spaced)
        prompt = _prompt_ids(generation, place, source)
        text = None if is_token_ids(generation.prompt) else generation.prompt
        chat = is_chat(text) or (generation.chat and text is not None)
        if generation.only_text:
            resolved = _tokenised(generation, prompt, place, vocabulary)
        elif len(resolved.tokens) < len(generation.tokens):
            warnings.append(Finding("no_id", sequence=number, step=len(resolved.tokens)))
        if scored := generation.scored_prompt:
            start = len(prompt) - len(scored.tokens)
            named = all(isinstance(token, int) for token in scored.tokens)
            if start < 1 or (named and scored.tokens != prompt[start:]):
                raise UsageError(f"{place}: its prompt's logprobs are not those of its prompt")
            scored = replace(with_ids(scored, prompt[start:]), prompt=prompt[:start])
            scored = _with_ids(scored, f"the prompt of {place}", vocabulary, spaced)
        if prompt[:2] == [getattr(source.text_config, "pad_token_id", None)] * 2:
            resolved = replace(resolved, unused=(*resolved.unused, Finding("unmasked_padding")))
        resolved = replace(resolved, prompt=prompt, prompt_text=text, chat=chat)
        generations.append(replace(resolved, scored_prompt=scored))
    if all(map(_echoes, generations)):
        warnings.append(Finding("echoed_prompt"))
        generations = [replace(g, tokens=g.tokens[len(g.prompt or ()) :]) for g in generations]
    padded = replace(trace, generations=generations).token_count
    trace = replace(trace, generations=[_without_padding(g, source) for g in generations])
    if padding := padded - trace.token_count:
        warnings.append(Finding("padding", count=padding))
    if not any(part.tokens for part in trace.parts()):
        raise UsageError(f"{trace.name} has no tokens left to judge. Record token ids")
    longest = max(len(g.prompt or ()) + len(g.tokens) - 1 for g in trace.generations)
    untrained = Finding("untrained_length", length=longest, trained=source.trained_length)
    check_length(source, longest, "its longest sequence", lambda _: warnings.append(untrained))
    return replace(trace, warnings=tuple(warnings))


def text_of(generation: Generation, steps: int | None = None) -> Text:
    """Return the ids of a resolved sequence, up to a step if one is given."""
    ids: Any = tuple(generation.prompt or ()), tuple(generation.tokens[:steps])
    return Text(*ids)


def _tokenised(
    generation: Generation, prompt: list[int], place: str, vocabulary: Vocabulary
) -> Generation:
    """Find the tokens of a sequence that has only its text."""
    text = "".join(generation.text)
    if isinstance(generation.prompt, str):  # transformers' own decode starts with the prompt
        text = text.removeprefix(generation.prompt) or text
    known, broken, _ = encoded(text).partition(UNDECODABLE)
    tokens: Any = vocabulary.likeliest_tokens(prompt, known)
    if tokens is None:
        raise UsageError(f"{place}: the model's tokenizer cannot spell this text. Record token ids")
    missing = 0 if broken else (generation.counted or len(tokens)) - len(tokens)
    tokenised = replace(generation, tokens=tokens, cut=bool(broken))
    return tokenised.with_unread(Finding("unlisted"), missing if abs(missing) > 1 else 0)


def _keeps_spaces(trace: Trace, vocabulary: Vocabulary) -> bool:
    """Tell whether tokens keep their leading space, which SentencePiece drops from a lone one."""
    return vocabulary.source.tokenizer is None or not any(
        vocabulary.texts.get(number) == b" " + text
        for output in trace.generations
        for number, text in output.spellings.items()
    )


def _check_spellings(trace: Trace, vocabulary: Vocabulary) -> None:
    """Refuse a trace whose tokens are spelt otherwise than by this tokenizer."""
    if vocabulary.source.tokenizer is None:
        return
    spelt = {n: text for output in trace.generations for n, text in output.spellings.items()}
    words = {n: text.strip() for n, text in spelt.items() if text.strip().isalpha()}
    wrong = [n for n, word in words.items() if vocabulary.texts.get(n, b"").strip() != word]
    if len(wrong) > _MISSPELT * len(words):
        ours = vocabulary.texts.get(wrong[0])
        raise UsageError(
            f"{trace.name} spells token {wrong[0]} as {shown(spelt[wrong[0]])!r}, but the "
            f"tokenizer of {vocabulary.source.name} has "
            f"{'no such id' if ours is None else repr(shown(ours))}. {_WRONG_TOKENIZER}"
        )
    texts = [t for output in trace.generations for t in output.tokens if isinstance(t, bytes)]
    marked = any(text.startswith((b" ", "▁".encode())) for text in texts)
    if sum(map(bytes.isalpha, texts)) >= _SOME_SPACE and not marked and not vocabulary.byte_level:
        raise UsageError(
            f"{trace.name} has tokens as text without their leading spaces, which leaves their "
            "ids ambiguous. Record token ids"
        )


def _with_ids(output: Generation, place: str, vocabulary: Vocabulary, spaced: bool) -> Generation:
    """Replace tokens' texts with ids. The sequence is cut at a chosen token that has none."""
    source = vocabulary.source
    if output.logits and not same_width(output.logits.width, source.vocabulary):
        raise UsageError(
            f"{place} has logits for a vocabulary of {output.logits.width:,}, but that "
            f"of {source.name} is {source.vocabulary:,}. Is the vocabulary the last axis, and "
            "the model the right one?"
        )
    steps = output.top or [{}] * len(output.tokens)
    spelt = any(isinstance(t, bytes) for listed in (output.tokens, *steps) for t in listed)
    latin1 = any(vocabulary.is_latin1(t) for listed in (output.tokens, *steps) for t in listed)
    tokens: list[int] = []
    top: list[Step] = []
    unnamed = []
    for at, (token, step) in enumerate(zip(output.tokens, steps, strict=True)):
        inside = spelt and vocabulary.ends_inside(tokens)
        if (known := vocabulary.chosen_id(output.tokens, at, inside, latin1)) is None:
            assert isinstance(token, bytes)
            if token and UNDECODABLE not in token and not vocabulary.readings(token):
                raise UsageError(
                    f"{place}, step {at}: {shown(token)!r:.60} is not a token of {source.name}. "
                    f"{_WRONG_TOKENIZER}"
                )
            unnamed.append((output.tokens[at:], steps[at:]))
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
    if len(tokens) < len(output.tokens):  # the rest can still be compared as text
        text = output.text if any(output.text) else (repr(output.tokens),)
        output = replace(output, text=text, cut=True)
    output = output.with_unread(Finding("without_id"), unnamed)
    return replace(output, tokens=[*tokens], top=top if any(top) else None)


def _prompt_ids(output: Generation, place: str, source: Source) -> list[int]:
    if not output.prompt:
        raise UsageError(
            f"{place} does not hold its prompt, and rescoring needs it. Add --prompts FILE, with "
            "one prompt for each sequence, as text or JSON Lines"
        )
    lengths = []
    for ids in _encodings(output.prompt, output.chat, source, f"the prompt of {place}"):
        if output.prompt_length in (None, len(ids)):
            return ids
        lengths.append(len(ids))
    raise UsageError(
        f"{place}: the engine counted {plural(output.prompt_length or 0, 'token')} in the prompt, "
        f"but here it has {lengths[0]}, so its chat template or tokenizer is not this model's. "
        'Give the engine\'s own ids as "prompt_token_ids" in --prompts. If it cannot return them, '
        'record again with plain text and no template, as with Ollama\'s "raw": true'
    )


def _encodings(prompt: Prompt, chat: bool, source: Source, name: str) -> Iterator[list[int]]:
    """Yield the ways in which an engine may have tokenised the prompt, the likeliest first."""
    tokenizer = source.tokenizer
    if isinstance(prompt, str) and chat and getattr(tokenizer, "chat_template", None):
        yield from _encodings([{"role": "user", "content": prompt}], chat, source, name)
    yield encode_prompt(source, prompt, name)
    if tokenizer is not None and isinstance(prompt, str):
        plain = tokenizer(prompt, add_special_tokens=False)["input_ids"]
        yield plain
        if tokenizer.bos_token_id is not None:
            yield [tokenizer.bos_token_id, *plain]
    elif is_chat(prompt) and (ids := _without_default_system(prompt, source)):
        yield ids


def _without_default_system(messages: Any, source: Source) -> list[int] | None:
    """Apply the chat template, less the system message that it may add and Ollama does not."""
    tokenizer: Any = source.tokenizer
    system = [{"role": "system", "content": "."}]
    try:
        head = tokenizer.apply_chat_template(system)["input_ids"]
        whole = tokenizer.apply_chat_template(system + messages, add_generation_prompt=True)
    except Exception:  # a template may raise anything at a system message
        return None
    ids = whole["input_ids"]
    return ids[len(head) :] if ids[: len(head)] == head else None


def _echoes(output: Generation) -> bool:
    """Tell whether bare ids start with their prompt, as those of transformers' generate do."""
    prompt: Any = output.prompt or ()
    bare = output.top is None and output.logits is None
    return bare and 1 < len(prompt) < len(output.tokens) and output.tokens[: len(prompt)] == prompt


def _without_padding(output: Generation, source: Source) -> Generation:
    """Drop the tokens with which a batch fills up a sequence that ended early."""
    ends = source.end_tokens
    pads = (getattr(holder, "pad_token_id", None) for holder in (source.config, source.tokenizer))
    filler, length = {*ends, *pads, 0}, len(output.tokens)
    while length and output.tokens[length - 1] in filler:
        length -= 1
    stops = (at + 1 for at in range(length, len(output.tokens)) if output.tokens[at] in ends)
    stop = next(stops, None)
    rest = output.top[stop:] if output.top and stop else []
    output = output.with_unread(Finding("after_end"), any(rest) and rest)
    return replace(output, tokens=output.tokens[:stop], top=output.top and output.top[:stop])


def refuse_mismatch(trace: Trace, rows: Rows, oracle: Oracle, sampled: bool) -> None:
    """Raise UsageError if the trace looks like one of another tokenizer or other prompts."""
    source = oracle.source
    if oracle.flaw or any(generation.unused for generation in trace.generations):
        return  # either may be the reason, and the verdict will say so
    if np.median(rows.logit_gap) > _UNRELATED and _prompts_are_gibberish(trace, oracle):
        text = source.spell(trace.generations[0].prompt)
        raise UsageError(
            f"{trace.name} is unrelated to {source.name}, whose tokenizer reads its first prompt "
            f"as {text[:60]!r}. {_WRONG_TOKENIZER}"
        )

    # With the wrong prompt the first step is far off, and the text then recovers on its own.
    def starts_badly(miss: Floats, least: float) -> bool:
        start, later = miss[rows.step == 0], miss[(rows.step >= _RECOVERED) & np.isfinite(miss)]
        return len(later) > 0 and bool(np.median(start) > max(least, _RECOVERY * later.mean()))

    if any(output.borrowed for output in trace.generations) and (
        starts_badly(rows.error, _BAD_START_ERROR)
        or starts_badly(rows.logit_gap, _UNRELATED if sampled else _BAD_START_GAP)
    ):
        raise UsageError(
            f"the prompts given for {trace.name} do not match it: the model would not begin its "
            "sequences so. Check their order, and whether the engine applied a chat template"
        )


def _prompts_are_gibberish(trace: Trace, oracle: Oracle) -> bool:
    """Tell whether the model finds the prompts about as unlikely as random ids."""
    losses = []
    prompts = (list(g.prompt) for g in trace.generations if g.prompt and len(g.prompt) >= _SHORTEST)
    for prompt in islice(prompts, _PROMPTS):
        text = Text(prompt[:1], prompt[1:_LONGEST])  # type: ignore[arg-type]
        logprobs = next(oracle.logits(text)).log_softmax(1)
        losses += [-float(logprobs[row, token]) for row, token in enumerate(text.tokens)]
    random_loss = math.log(oracle.source.vocabulary)
    return bool(oracle.source.tokenizer and losses and np.mean(losses) > _GIBBERISH * random_loss)
