"""Gives the default prompts or reads the user's, and turns them into token ids."""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits._core.errors import UsageError, describe
from samebits._core.files import is_chat, is_token_ids, json_values, read_text

if TYPE_CHECKING:
    from samebits._hf.loading import Source

# Text, token ids, or chat messages.
Prompt = str | list[int] | list[dict[str, Any]]

# Of unequal lengths, so that a batch needs padding. Several repeat themselves, so that prompt
# lookup has something to draft. Any first few are a fair mix.
DEFAULT_PROMPTS = (
    "The lighthouse keeper had not spoken to anyone in a month when",
    'def mean(values):\n    """Return the mean of the values."""\n',
    "Monday: rain in the north. Tuesday: rain in the south. Wednesday:",
    "Q: Why does bread go stale faster in a fridge?\nA:",
    "Le marché du village ouvre tous les samedis, et",
    "A train covers 180 km in 2 hours. To find its speed, we",
    '[{"city": "Oslo", "river": "Akerselva"}, {"city": "Cairo",',
    "Dear Ms Okafor,\n\nThank you for your letter about",
    "To repot a fern, first",
    "SELECT name, COUNT(*) FROM orders JOIN customers ON",
    "The committee gave three reasons for closing the old bridge. The first reason was",
    "Tides are caused by",
    "Der Zug nach Hamburg hatte Verspätung, weil",
    "Review: The soup was cold and the waiter forgot us twice, but",
    "Ana: Did you lock the shed?\nBen: I thought you locked the shed.\nAna:",
    "In chess, a knight differs from every other piece because",
)

_LIMIT_MIB = 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("prompt_token_ids", "prompt", "text", "messages")


def read_prompts(path: Path) -> list[Prompt]:
    """Read a prompt from each line of plain text, or from JSON. Blank lines are skipped."""
    text = read_text(path, _LIMIT_MIB)
    opening = "".join(text[:200].split())
    named_json = path.suffix.lower() in _JSON_SUFFIXES
    if named_json or opening.startswith(('{"', '[{"')) or _is_array(text):
        prompts = [_prompt(value, f"{path}, line {n}") for n, value in json_values(text, path)]
    else:
        prompts = [line for line in text.split("\n") if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompts. Write one on each line, as text or JSON Lines")
    return prompts


def _is_array(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        # One that is damaged, or one of several, must not pass for lines of text.
        return bool(re.match(r'\s*\[\s*(\[\s*[\d{]|")', text))


def default_prompt_ids(source: "Source", count: int = len(DEFAULT_PROMPTS)) -> list[list[int]]:
    """Return the first default prompts, or seeded random ids for a model without a tokenizer."""
    if source.tokenizer is not None:
        return encode_prompts(source, DEFAULT_PROMPTS[:count])
    draw = random.Random(0).random
    phrases = ([int(draw() * source.vocabulary) for _ in range(5 + n)] for n in range(count))
    return [phrase + phrase[:3] for phrase in phrases]


def encode_prompts(source: "Source", prompts: Sequence[Prompt]) -> list[list[int]]:
    return [
        encode_prompt(source, prompt, f"prompt {n}") for n, prompt in enumerate(prompts, start=1)
    ]


def encode_prompt(source: "Source", prompt: Any, name: str) -> list[int]:
    """Tokenise text as it stands. Only messages go through the chat template."""
    tokenizer = source.tokenizer
    if not isinstance(prompt, str) and all(isinstance(token, int) for token in prompt):
        ids = prompt
    elif tokenizer is None:
        raise UsageError(f"{source.name} has no tokenizer, so give {name} as prompt_token_ids")
    else:
        try:
            if isinstance(prompt, str):
                ids = tokenizer(prompt)["input_ids"]
            else:
                ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        except Exception as error:  # a chat template may raise anything
            raise UsageError(f"cannot tokenise {name}. {describe(error)}") from None
    if not ids:
        raise UsageError(f"{name} has no tokens")
    for token in ids:
        if not 0 <= token < source.vocabulary:
            raise UsageError(
                f"{name} has the token id {token}, outside the model's vocabulary of "
                f"{source.vocabulary:,}"
            )
    return list(ids)


def _prompt(value: Any, place: str) -> Prompt:
    if isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key) is not None), None)
    if value in ("", []):
        raise UsageError(f"{place}: the prompt is empty")
    if isinstance(value, str) or is_token_ids(value) or is_chat(value):
        return value
    raise UsageError(
        f'{place}: expected "prompt" or "text" with a string, "prompt_token_ids" with a list of '
        'integers, or "messages" with a list of chat messages'
    )
