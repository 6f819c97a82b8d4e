"""Adds paths through transformers' own speculation and backends, and gives each check's paths.

A logits processor forces `generate` to write the given text, so that positions after a flip can
still be compared. Up to the first flip, it makes the same calls as it would without the processor.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._core.errors import Unsupported
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._diagnose.model.tally import RowStore
from samebits._hf.paths import DRAFTS, PATHS, Path, Row, Text, decode
from samebits._hf.session import (
    ALONE,
    Batching,
    Watch,
    attention,
    attention_windows,
    cache_argument,
    padding_mask,
)

NGRAMS = (1, 3)
PADDING = 5


def ngram(
    model: Any,
    texts: Sequence[Text],
    watch: Watch | None = None,
    batching: Batching = ALONE,
    length: int = NGRAMS[-1],
) -> Iterator[Row]:
    """Let transformers draft by prompt lookup, with n-grams of up to `length` tokens."""
    options = {"prompt_lookup_num_tokens": DRAFTS, "max_matching_ngram_size": length}
    for number, text in enumerate(texts):
        yield from _generated(model, number, text, watch, batching.padding, **options)


def draft(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Let transformers draft with the model as its own assistant."""
    twin = _twin(
        model,
        num_assistant_tokens=DRAFTS,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0.0,
    )
    for number, text in enumerate(texts):
        yield from _generated(model, number, text, watch, batching.padding, assistant_model=twin)


def backend(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Decode with SDPA if the model runs eager attention, and otherwise with eager attention."""
    other = other_backend(model)
    if not model._supports_sdpa:
        raise Unsupported("the model has only eager attention")
    with attention(model, other):
        if model.config._attn_implementation != other:
            raise Unsupported("the model cannot change its attention backend once loaded")
        yield from (row._replace(shared=False) for row in decode(model, texts, watch, batching))


def other_backend(model: Any) -> str:
    return "sdpa" if model.config._attn_implementation == "eager" else "eager"


def paths_of(check: str) -> list[Path]:
    if check == "ngram":
        return [partial(ngram, length=length) for length in NGRAMS]
    return [{**PATHS, "draft": draft, "backend": backend}[check]]


def batchings_of(check: str) -> list[Batching]:
    """Return the batchings that repeat a check: each batch size, with and without padding."""
    sizes = MODEL_CHECKS[check].batch_sizes
    grid = [Batching(size, padding) for size in sizes for padding in (0, PADDING)]
    return [batching for batching in grid if batching != ALONE]


def batched_path(check: str, batching: Batching) -> Path:
    return partial(decode if check == "batch" else paths_of(check)[-1], batching=batching)


def _twin(model: Any, **settings: Any) -> Any:
    """Return the model with the same weights and hooks, but no penalty, sampling or stop token."""
    from transformers import GenerationConfig

    twin = copy.copy(model)
    twin.generation_config = GenerationConfig(do_sample=False, use_cache=True, **settings)
    return twin


@contextmanager
def _refusal_as_unsupported() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Cannot `crop` a `DynamicSlidingWindowLayer`"):
            raise
        raise Unsupported("this transformers cannot drop drafts past a sliding window") from None


def _generated(
    model: Any, number: int, text: Text, watch: Watch | None, padding: int, **options: Any
) -> Iterator[Row]:
    """Run `generate` on one text, and yield the logits that hooks catch at the text's tokens."""
    attention_windows(model)  # refuses a model whose cache cannot drop a draft
    target, cache_name = _twin(model), cache_argument(model)
    padded = [text.prompt[0]] * padding + list(text.prompt)
    whole, first = [*padded, *text.tokens], len(text.prompt) - 1
    fed = range(0)  # the positions in the present call; those of padding are negative
    right = 0  # how many of them hold the text's own tokens
    shared: set[int] = set()
    unlike_plain = padding > 0

    def before(module: Any, _: Any, inputs: dict[str, Any]) -> None:
        nonlocal fed, right, unlike_plain
        ids, cache = inputs["input_ids"][0].tolist(), inputs.get(cache_name or "")
        start = 0 if cache is None else int(cache.get_seq_length())
        fed = range(start - padding, start - padding + len(ids))
        pairs = zip(ids, whole[start:-1], strict=False)
        right = [*(ours == theirs for ours, theirs in pairs), False].index(False)
        if module is target:
            unlike_plain |= len(ids) > (1 if start else len(text.prompt))
        if watch is not None:
            places = [(number, at) if 0 <= at < fed.start + right else None for at in fed]
            watch([places] if module is target else [])

    def after(module: Any, _: Any, output: Any) -> None:
        for at, row in zip(fed[::-1], output.logits[0].unbind()[::-1], strict=False):
            if first <= at < fed.start + right:
                store[module is target, at - first] = row
                if module is target and not unlike_plain:
                    shared.add(at - first)

    def hold_to_text(ids: Tensor, scores: Tensor) -> Tensor:
        # Finite, because prompt lookup drops any draft that a processor rules out.
        held = torch.zeros_like(scores)
        held[:, whole[min(ids.shape[1], len(whole) - 1)]] = 1.0
        return held

    prompt = torch.tensor([padded], device=model.device)
    with RowStore() as store:
        with ExitStack() as hooks, _refusal_as_unsupported():
            hooks.enter_context(
                model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            )
            hooks.enter_context(model.register_forward_hook(after))
            target.generate(
                prompt,
                attention_mask=padding_mask(model, [padding], range(len(padded))),
                max_new_tokens=len(text.tokens),
                logits_processor=[hold_to_text],
                **options,
            )
        for step in range(len(text.tokens)):
            drafted = store[False, step] if (False, step) in store.index else None
            yield Row(number, step, store[True, step], step in shared, drafted)
