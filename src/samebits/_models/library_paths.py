"""Paths through transformers' own speculation and attention backends, and every check's paths.

`generate` is held to the text by a logits processor, so that positions after a flip still count.
Up to the first flip it makes just the calls that it would make when left free.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import Unsupported
from samebits._diagnose.reference import attention
from samebits._hf.paths import DRAFTS, PATHS, Path, Row, Text, decode
from samebits._hf.session import Watch, attention_windows, cache_argument
from samebits._models.checks import NGRAMS
from samebits._models.store import RowStore


def ngram(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, length: int = NGRAMS[-1]
) -> Iterator[Row]:
    options = {"prompt_lookup_num_tokens": DRAFTS, "max_matching_ngram_size": length}
    for number, text in enumerate(texts):
        yield from _generated(model, number, text, watch, None, options)


def draft(model: Any, texts: Sequence[Text], watch: Watch | None = None) -> Iterator[Row]:
    assistant = _twin(
        model,
        num_assistant_tokens=DRAFTS,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )
    for number, text in enumerate(texts):
        yield from _generated(model, number, text, watch, assistant, {})


def backend(model: Any, texts: Sequence[Text], watch: Watch | None = None) -> Iterator[Row]:
    """Plain decoding with SDPA for a model that runs eager attention, and otherwise with eager."""
    other = "sdpa" if model.config._attn_implementation == "eager" else "eager"
    if not model._supports_sdpa:
        raise Unsupported("the model has only eager attention")
    with attention(model, other):
        if model.config._attn_implementation != other:
            raise Unsupported("the model cannot change its attention backend once loaded")
        yield from (row._replace(shared=False) for row in decode(model, texts, watch))


def paths_of(check: str) -> list[Path]:
    if check == "ngram":
        return [partial(ngram, length=length) for length in NGRAMS]
    return [{**PATHS, "draft": draft, "backend": backend}[check]]


def _twin(model: Any, **settings: Any) -> Any:
    """The same weights and hooks, without the checkpoint's penalties, sampling and stop tokens."""
    from transformers import GenerationConfig

    twin = copy.copy(model)
    twin.generation_config = GenerationConfig(do_sample=False, use_cache=True, **settings)
    return twin


def _generated(
    model: Any, number: int, text: Text, watch: Watch | None, assistant: Any, options: Any
) -> Iterator[Row]:
    attention_windows(model)
    target, cache_name = _twin(model), cache_argument(model)
    whole, first = [*text.prompt, *text.tokens], len(text.prompt) - 1
    fed = range(0)  # the positions in the present call
    right = 0  # how many of them hold the text's own tokens
    shared: set[int] = set()
    speculated = False

    def before(module: Any, _: Any, inputs: dict[str, Any]) -> None:
        nonlocal fed, right, speculated
        ids, cache = inputs["input_ids"][0].tolist(), inputs.get(cache_name or "")
        start = 0 if cache is None else int(cache.get_seq_length())
        fed = range(start, start + len(ids))
        pairs = zip(ids, whole[start:-1], strict=False)
        right = [*(ours == theirs for ours, theirs in pairs), False].index(False)
        if module is target:
            speculated |= len(ids) > (1 if start else len(text.prompt))
        if watch is not None:
            places = [(number, at) if at < start + right else None for at in fed]
            watch([places] if module is target else [])

    def after(module: Any, _: Any, output: Any) -> None:
        for at, row in zip(fed[::-1], output.logits[0].unbind()[::-1], strict=False):
            if first <= at < fed.start + right:
                store[module is target, at - first] = row
                if module is target and not speculated:
                    shared.add(at - first)

    def hold_to_text(ids: Tensor, scores: Tensor) -> Tensor:
        # Finite, because prompt lookup drops any draft that a processor rules out.
        held = torch.zeros_like(scores)
        held[:, whole[min(ids.shape[1], len(whole) - 1)]] = 1.0
        return held

    prompt = torch.tensor([text.prompt], device=model.device)
    with RowStore() as store:
        with ExitStack() as hooks:
            hooks.enter_context(
                model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            )
            hooks.enter_context(model.register_forward_hook(after))
            target.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=len(text.tokens),
                logits_processor=[hold_to_text],
                assistant_model=assistant,
                **options,
            )
        for step in range(len(text.tokens)):
            drafted = store.get((False, step))
            yield Row(number, step, store[True, step], step in shared, drafted)
