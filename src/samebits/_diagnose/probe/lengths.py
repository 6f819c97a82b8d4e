"""Makes prompts with a chosen number of tokens, without the server's tokenizer."""

import random
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Any

from samebits._diagnose.probe.answer import Answer
from samebits._diagnose.probe.connection import RequestError
from samebits._diagnose.probe.workload import Request, uncached
from samebits._hf.prompts import Prompt

BLOCKS = (16, 32, 64, 128, 256, 512, 1024, 2048)  # the usual sizes of a cache's block
NEW_TOKENS = 32  # the most that follow such a prompt
# The prompt lengths that test how much a server takes. Each fits a block and those new tokens.
TEST_LENGTHS = (70, 170, 300, 600, 1100, 2100)
TRIES = 6  # to hit one length

# Each is one token of four characters in most vocabularies, so that the first guess is right.
_WORDS = "the old man saw his red car and her big dog run out for two but not one day was too hot"


def lengths_around(block: int | None) -> list[int]:
    """Return the prompt lengths that end just before, on and just past the edge of a block."""
    if block is None or block == 1:
        return [size + extra for size in BLOCKS[:5] for extra in (0, 1, 2)]
    edges = (count * block + extra for count in (1, 2) for extra in (-1, 0, 1, 2))
    return [*edges, 3 * block + 1]


class PromptCutter:
    """Cuts filler text to a length in tokens, using the server's counts of earlier cuts."""

    def __init__(
        self, send: Callable[[Request], Awaitable[Answer | RequestError]], ids: list[Any]
    ) -> None:
        self.send, self.rate = send, 1 if ids else 4  # the items of filler in a token, at a guess
        items = random.Random(0).choices([*chain(*ids)] or _WORDS.split(), k=3 * TEST_LENGTHS[-1])
        self.filler: Any = items if ids else " " + " ".join(items)
        self.start: Any = uncached(self.filler[:1])[:-1]  # one for all cuts, so that a cache helps
        self.counts: dict[int, int] = {}  # tokens, by the size of the cut
        self.longest = 0  # tokens that the server is known to take
        self.longest_seconds = 0.0

    async def find_longest(self, seconds: float) -> None:
        """Try longer prompts until the server refuses one, or takes over `seconds` for one."""
        for tokens in (0, *TEST_LENGTHS):
            size = self._guess(tokens)
            answer = await self._measure(size) or await self._measure(size)
            if answer is None:
                break
            self.longest, self.longest_seconds = tokens, answer.delivery.seconds
            if tokens and self.longest_seconds > seconds:
                break
        if len(set(self.counts.values())) < 2:  # the server does not really count
            self.counts.clear()

    def reaches(self, tokens: int) -> bool:
        return min(self.counts.values(), default=0) <= tokens <= self.longest - NEW_TOKENS

    def about(self, tokens: int) -> Prompt:
        """Return a cold prompt as near to this length as the counts so far allow."""
        return uncached(self.filler[: self._guess(tokens)])

    async def exactly(self, tokens: int) -> Prompt:
        for _ in range(TRIES if self.counts else 0):
            if self._guess(tokens) not in self.counts:
                await self._measure(self._guess(tokens))
        return self.about(tokens)

    async def _measure(self, size: int) -> Answer | None:
        answer = await self.send(Request(self.start + self.filler[:size], 1, use_cache=True))
        if isinstance(answer, RequestError):
            return None
        if answer.generation.prompt_length:
            self.counts[size] = answer.generation.prompt_length
        return answer

    def _guess(self, tokens: int) -> int:
        """Interpolate the size of the cut that has this many tokens."""
        points = sorted(self.counts.items()) or [(0, 8)]  # the random start has about 8 tokens
        low, fewer = max((point for point in points if point[1] <= tokens), default=points[0])
        high, more = next((point for point in points if point[1] > tokens), points[0])
        rate = (high - low) / (more - fewer) if more != fewer else self.rate
        size = low + round((tokens - fewer) * rate)
        if fewer < tokens < more and high - low > 1:  # try a cut that is not yet known
            size = min(max(size, low + 1), high - 1)
        return min(max(size, self.rate), len(self.filler))
