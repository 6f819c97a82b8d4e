"""Reads a request's prompt and sampling settings, under each engine's names for them."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, convert

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._diagnose.traces.trace import ABSURD, Sampling
from samebits._hf.prompts import Prompt

Id = Annotated[int, Meta(ge=0, le=2**31)]

REPEAT_LAST_N = 64  # llama.cpp's and Ollama's default
PROMPT_KEYS = ("prompt_token_ids", "input_ids", "prompt", "messages")
SETTINGS_KEYS = (
    "sampling_params",
    "parameters",
    "options",
    "generation_settings",
    "generation_config",
)

# These change which tokens a request's text or messages become.
TEMPLATE_KEYS = """
    tools documents suffix truncate_prompt_tokens continue_final_message
    template chat_template chat_template_kwargs add_generation_prompt
""".split()  # noqa: SIM905

_REQUEST_PROMPT_KEYS = ("token_ids", "input", "inputs", "text")  # in a reply these mean otherwise
_SAMPLING_KEYS = [field.name for field in fields(Sampling) if field.name != "steered_by"]
# These can overrule the best token.
STEERING_KEYS = """
    logit_bias response_format format grammar json_schema regex ebnf structured_outputs guided_json
    guided_regex guided_choice guided_grammar allowed_token_ids bad_words bad_words_ids num_beams
    use_beam_search suppress_tokens sequence_bias no_repeat_ngram_size dry_multiplier mirostat
""".split()  # noqa: SIM905
_COUNTS = ("top_k", "repeat_last_n")
_Setting = Annotated[float, Meta(ge=-ABSURD, le=ABSURD)]


@dataclass(frozen=True)
class Stated:
    """Holds what a request, or its reply, states of the prompt and the sampling."""

    prompts: list[Prompt]  # one request may hold several
    sampling: Sampling
    text: Prompt | None  # the request's one prompt, unless that is ids
    raw: bool  # Ollama was asked to apply no chat template
    template_options: tuple[str, ...]  # those of TEMPLATE_KEYS that the request sets

    def prompt(self, choice: int = 0, choices: int = 1) -> Prompt | None:
        """Return a choice's prompt. The choices of each come together, in the prompts' order."""
        if not self.prompts or choices % len(self.prompts):
            return None
        return self.prompts[choice * len(self.prompts) // choices]


def stated_in(request: dict[str, Any], reply: dict[str, Any], defaults: dict[str, Any]) -> Stated:
    """Read the prompt and the settings. The reply overrules the request, and ids overrule text."""
    given = [(key, side.get(key)) for key in PROMPT_KEYS for side in (reply, request)]
    given += [(key, request.get(key)) for key in _REQUEST_PROMPT_KEYS]
    given.sort(key=lambda item: item[0] not in PROMPT_KEYS[:2] and not is_token_ids(item[1]))
    key, prompt = next(((key, value) for key, value in given if value), ("", None))
    # OpenAI's Responses and Ollama take the system message apart from the others.
    system = request.get("instructions" if key == "input" else "system")
    if isinstance(system, str) and (isinstance(prompt, str) or is_chat(prompt)):
        turns = prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]
        prompt = [{"role": "system", "content": system}, *turns]  # type: ignore[misc]
    asked = (request.get(key) for key in (*PROMPT_KEYS, *_REQUEST_PROMPT_KEYS))
    text = next((value for value in asked if isinstance(value, str) or is_chat(value)), None)
    switched = request | {"add_generation_prompt": request.get("add_generation_prompt") is False}
    options = tuple(filter(switched.get, TEMPLATE_KEYS))
    raw = bool(request.get("raw"))
    return Stated(_prompts(key, prompt), _sampling(defaults, request, reply), text, raw, options)


def _prompts(key: str, value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or is_token_ids(item) or is_chat(item)

    if value is None or is_prompt(value):
        return [value] if value else []
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    if key in _REQUEST_PROMPT_KEYS:
        return []
    raise UsageError(f"{key} must be text, token ids or chat messages, not {value!r:.40}")


def _sampling(*holders: dict[str, Any]) -> Sampling:
    given: dict[str, Any] = {}
    for holder in holders:
        for settings in (holder, *map(holder.get, (*SETTINGS_KEYS, "meta_info"))):  # as in verl
            if isinstance(settings, dict):
                given |= {key: value for key, value in settings.items() if value is not None}
    if "repeat_penalty" in given:
        given.setdefault("repetition_penalty", given["repeat_penalty"])
        given.setdefault("repeat_last_n", REPEAT_LAST_N)
    stated: dict[str, Any] = {}
    for key in (key for key in _SAMPLING_KEYS if key in given):
        try:
            value = convert(given[key], _Setting)
        except ValueError:
            if key == "top_k":  # SGLang's "all" is 2**30
                continue
            raise UsageError(f"{key} must be a finite number, not {given[key]!r:.40}") from None
        # An array file, or llama.cpp, gives 0.7 as the nearest float32.
        stated[key] = int(value) if key in _COUNTS else float(str(np.float32(value)))
    if "do_sample" in given:  # transformers ignores the temperature without it
        stated["temperature"] = stated.get("temperature", 1.0) if given["do_sample"] else 0.0
    idle = {"response_format": {"type": "text"}, "num_beams": 1}
    steering = (key for key in STEERING_KEYS if given.get(key) and given[key] != idle.get(key))
    return Sampling(**stated, steered_by=tuple((key, repr(given[key])) for key in steering))
