"""Plans what a probe sends: its prompts, and how each check groups them."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from secrets import choice
from string import ascii_uppercase
from typing import Any

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._hf.prompts import Prompt, read_prompts

MAX_PROMPTS = 256
MAX_TOKENS = 2**16  # prompts × new tokens, since every reply is kept

# Of mixed lengths, and none under about 45 tokens, so that each has a real prefill. Each stops in
# mid-sentence, so that the model goes on. Two repeat themselves, so that speculation has drafts.
PASSAGES = read_prompts(Path(__file__).with_name("passages.jsonl"))


class Neighbours(StrEnum):
    """Says what a wave's other requests ask for. One can move a whole batch to another kernel."""

    GREEDY = auto()
    SAMPLING = auto()
    PENALTIES = auto()
    LONG_PREFILL = auto()


_PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.5}
_SETTINGS: dict[Neighbours, dict[str, Any]] = {
    Neighbours.SAMPLING: {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "seed": None},
    Neighbours.PENALTIES: _PENALTIES | {"repetition_penalty": 1.2, "repeat_penalty": 1.2},
}


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    tokens: int
    use_cache: bool = False  # otherwise the prefix cache is bypassed, where the engine allows
    settings: dict[str, Any] = field(default_factory=dict)  # in place of the greedy ones
    number: int | None = None  # the prompt's place in the plan, if it is in a wave and compared


@dataclass(frozen=True)
class Wave:
    """A wave is sent at once. It holds some of the prompts, and neighbours to make up its size."""

    size: int
    prompts: range
    staggered: bool  # so that some prefill while others decode
    neighbours: Neighbours


@dataclass(frozen=True)
class ProbePlan:
    prompts: list[Prompt]
    tokens: int
    concurrency: int

    def __post_init__(self) -> None:
        count = len(self.prompts)
        if count > MAX_PROMPTS:
            raise UsageError(f"{count:,} prompts are past the limit of {MAX_PROMPTS}")
        if count * self.tokens > MAX_TOKENS:
            raise UsageError(
                f"{count} prompts × {self.tokens:,} tokens are past the limit of {MAX_TOKENS:,}"
            )

    @property
    def reruns(self) -> int:
        """Return how often each prompt is sent again."""
        return max(2, math.ceil(16 / len(self.prompts)))

    @property
    def cold_prompts(self) -> list[int]:
        """Return the numbers of the prompts for `prefix`, repeated to make at least 8 trials."""
        return [number % len(self.prompts) for number in range(max(8, len(self.prompts)))]

    @property
    def token_ids(self) -> list[Any]:
        """Return the prompts that are ids. If there are any, the server may not take text."""
        return [prompt for prompt in self.prompts if is_token_ids(prompt)]

    @property
    def waves(self) -> list[Wave]:
        full, numbers = self.concurrency, range(len(self.prompts))
        rounds = (
            (full, numbers, False, Neighbours.GREEDY),
            (full, numbers, True, Neighbours.GREEDY),
            (max(2, full // 2 | 1), numbers, False, Neighbours.GREEDY),
            (full, numbers[:8], False, Neighbours.SAMPLING),
            (full, numbers[:8], False, Neighbours.PENALTIES),
            (full, numbers[:8], True, Neighbours.LONG_PREFILL),
        )
        return [
            Wave(size, chosen[start : start + math.ceil(size / 2)], staggered, neighbours)
            for size, chosen, staggered, neighbours in rounds
            for start in chosen[:: math.ceil(size / 2)]
        ]

    def neighbour(self, number: int, neighbours: Neighbours) -> Request:
        """Return an uncached request to run beside ours. Its lengths vary with its number."""
        pool: Any = self.token_ids or PASSAGES
        whole = pool[number % len(pool)]
        prompt = uncached(whole[: math.ceil(len(whole) / (1, 8, 2)[number % 3])])
        if neighbours in _SETTINGS:
            return Request(prompt, self.tokens, settings=_SETTINGS[neighbours])
        return Request(prompt, math.ceil(self.tokens * (1, 0.5, 0.75, 0.25)[number % 4]))


def beginning(prompt: Any) -> Prompt:
    """Return two thirds of the prompt, or of its last message."""
    if not is_chat(prompt):
        return prompt[: math.ceil(len(prompt) * 2 / 3)]
    *earlier, last = prompt
    content = last.get("content")
    return (
        [*earlier, last | {"content": beginning(content)}] if isinstance(content, str) else prompt
    )


def uncached(prompt: Any) -> Prompt:
    """Put a random start before the prompt, so that no prefix cache can hold it."""
    if isinstance(prompt, str):
        # Unlike digits, spaced capitals make the same number of tokens whichever are drawn.
        return f"{' '.join(choice(ascii_uppercase) for _ in range(7))}\n{prompt}"
    if is_token_ids(prompt):
        # Low ids are in every vocabulary that holds the prompt's, which may all be the same one.
        return [choice(range(max(8, *prompt) + 1)) for _ in range(8)] + prompt
    first, *rest = prompt
    content = first.get("content") or ""
    if isinstance(content, list):
        return [first | {"content": [{"type": "text", "text": uncached("")}, *content]}, *rest]
    return [first | {"content": uncached(str(content))}, *rest]
