"""What a probe sends: its prompts, and how they are grouped for each check."""

import math
from dataclasses import dataclass
from secrets import choice, randbelow
from typing import Any

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._hf.prompts import Prompt

MAX_PROMPTS = 256
MAX_TOKENS = 2**16  # prompts × new tokens, since every reply is kept
MORE_RERUNS, MORE_PROMPTS = 32, 8  # before a rare difference is blamed on another check

# Of mixed lengths, and none under about 45 tokens: a shorter prompt fills few cache blocks, and may
# not reach the kernels of a real prefill. Each stops in mid-sentence, so that the model goes on.
PASSAGES = (
    "The lighthouse keeper had not spoken to anyone in a month when the supply boat failed to "
    "come. He counted the tins in the store room, trimmed the lamp, and wrote the weather in the "
    "log as he did on every other day. On the third night he saw",
    'def merge(left, right):\n    """Merge two sorted lists into one sorted list, keeping equal '
    'items in their order."""\n    merged = []\n    i = j = 0\n    while i < len(left) and j < '
    "len(right):\n        if left[i] <= right[j]:\n            merged.append(",
    "The committee gave three reasons for closing the old bridge. First, the survey in March "
    "found that salt had eaten through a third of the steel in the northern pier. Second, the new "
    "ring road already carries most of the lorries that once queued through the village. Third, "
    "repairs would cost more than the council spends on all its other roads in five years. The "
    "shopkeepers were not convinced, and at the next meeting they argued that",
    "A train leaves the coast at 9:15 and covers the 180 km to the capital at 90 km/h. A second "
    "train leaves the capital at 9:45 and runs the other way at 120 km/h. To find when and where "
    "they meet, we first",
    "Dear Ms Okafor,\n\nThank you for your letter of 4 May about the damp in the back bedroom. Our "
    "surveyor came on Tuesday and found that the gutter above the window has split, so that rain "
    "runs down the wall and soaks the brickwork. I am sorry that this was missed last autumn. The "
    "work will be done in three stages, beginning with",
    "Tides are caused by the pull of the Moon and, to a lesser degree, of the Sun. When the two "
    "line up, at new and full moon, their effects add and the range is at its greatest. The shape "
    "of the coast matters as much as the sky does, however, because",
    "Notes for new bakers. Flour, water, salt and yeast are all that a loaf needs, but time does "
    "most of the work. Mix the dough until no dry flour is left, then let it rest for half an "
    "hour. Fold it over on itself four times, and do so again every half hour until it holds its "
    "shape. Leave it overnight in a cold place, where the flavour develops while the yeast slows "
    "down. In the morning, heat the oven as high as it will go, with a heavy pot inside it. Turn "
    "the dough out, cut the top with a sharp blade, and bake it with the lid on so that the steam "
    "keeps the crust soft while the loaf rises. The commonest mistakes are these: first,",
    "Ana: Did you lock the shed?\nBen: I thought you locked the shed.\nAna: I gave you the key "
    "after lunch, when you went to put the ladder away.\nBen: Then it is still in my other coat, "
    "and my other coat is in the shed.\nAna: In that case we will have to",
)


@dataclass(frozen=True)
class Wave:
    """Requests that are sent together: some of the prompts, and neighbours to make up the size."""

    size: int
    prompts: range
    staggered: bool  # so that some prefill while others decode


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
        """Of each prompt."""
        return max(2, math.ceil(16 / len(self.prompts)))

    @property
    def cold_prompts(self) -> list[int]:
        return [number % len(self.prompts) for number in range(max(8, len(self.prompts)))]

    @property
    def waves(self) -> list[Wave]:
        full, numbers = self.concurrency, range(len(self.prompts))
        return [
            Wave(size, numbers[start : start + math.ceil(size / 2)], staggered)
            for size, staggered in ((full, False), (full, True), (max(2, full // 2 | 1), False))
            for start in numbers[:: math.ceil(size / 2)]
        ]

    def most_requests(self, cache_switch: bool) -> int:
        control = 4  # warmed and asked, at the start and at the end
        alone = len(self.prompts) * (self.reruns + 2) + 2 * len(self.cold_prompts) + control
        warming = (
            len(self.cold_prompts) if cache_switch else sum(len(w.prompts) for w in self.waves)
        )
        together = sum(wave.size for wave in self.waves)
        return alone + warming + together + MORE_RERUNS + 3 * min(MORE_PROMPTS, len(self.prompts))

    def neighbour(self, number: int) -> tuple[Prompt, int]:
        """A cold prompt and its new tokens, both of mixed lengths."""
        # A server that is given ids may have no tokenizer.
        pool: Any = [prompt for prompt in self.prompts if is_token_ids(prompt)] or PASSAGES
        whole = pool[number % len(pool)]
        kept = math.ceil(len(whole) / (1, 8, 2)[number % 3])
        return unseen(whole[:kept]), math.ceil(self.tokens * (1, 0.5, 0.75, 0.25)[number % 4])


def beginning(prompt: Any) -> Prompt:
    """Two thirds of the prompt, or of its last message."""
    if not is_chat(prompt):
        return prompt[: math.ceil(len(prompt) * 2 / 3)]
    *earlier, last = prompt
    content = last.get("content")
    return (
        [*earlier, last | {"content": beginning(content)}] if isinstance(content, str) else prompt
    )


def unseen(prompt: Any) -> Prompt:
    """The prompt after a random start, so that no prefix cache can hold it."""
    if isinstance(prompt, str):
        return f"{10**8 + randbelow(9 * 10**8)}\n{prompt}"
    if is_token_ids(prompt):
        # Low ids are in every vocabulary that holds the prompt's, which may all be the same one.
        return [choice(range(max(8, *prompt) + 1)) for _ in range(8)] + prompt
    first, *rest = prompt
    content = first.get("content") or ""
    if isinstance(content, list):
        return [first | {"content": [{"type": "text", "text": unseen("")}, *content]}, *rest]
    return [first | {"content": unseen(str(content))}, *rest]
