"""A trace: the sequences that an engine generated, with whatever it recorded of each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

from numpy.typing import NDArray

from samebits._hf.prompts import Prompt

ABSURD = 1e6  # no logit is this large, short of an overflow or a read of stale memory

Token = int | bytes  # an id, or its text where a reply has no ids
Step = dict[Token, float]  # logprobs, or raw logits; empty if the engine recorded none


@dataclass(frozen=True)
class Logits:
    """Full rows, which stay in their file until they are asked for."""

    width: int
    read: Callable[[int, int], NDArray[Any]]  # steps from, up to -> [rows, width]


@dataclass(frozen=True)
class Generation:
    tokens: list[Token]
    top: list[Step] | None = None
    logits: Logits | None = None
    prompt: Prompt | None = None
    prompt_length: int | None = None  # in tokens, as the reply counts them
    borrowed: bool = False  # the prompt comes from another file
    chat: bool = False  # the server put the prompt through a chat template
    temperature: float | None = None  # as the reply states it
    forced: bool = False  # the tokens were given to the engine, not chosen by it
    spellings: dict[int, bytes] = field(default_factory=dict)  # of ids, as the reply gives them
    cut: bool = False  # the reply leaves out tokens, so it is kept only up to the first gap


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    generations: list[Generation]
    warnings: tuple[str, ...] = ()

    @property
    def evidence(self) -> str:
        if any(one.logits for one in self.generations):
            return "full logits"
        sizes = [len(step) for one in self.generations for step in one.top or () if step]
        most = median_high(sizes) if sizes else 0
        return {0: "tokens", 1: "chosen tokens' logprobs"}.get(most, f"top-{most} logprobs")

    def place(self, sequence: int, step: int | None = None) -> str:
        return f"{self.name}, sequence {sequence}{'' if step is None else f', step {step}'}"


def shown(token: Token) -> int | str:
    return token if isinstance(token, int) else token.decode(errors="replace")
