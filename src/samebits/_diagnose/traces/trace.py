"""A trace: the sequences that an engine generated, with whatever it recorded of each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import median_high
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._hf.prompts import Prompt

ABSURD = 1e6  # no logit is this large, short of an overflow or a read of stale memory
NOT_KNOWN = -9999.0  # OpenAI's and vLLM's floor; llama.cpp's is the lowest float
UNDECODABLE = "\ufffd".encode()  # what most servers print for part of a character
SECOND_COPY = b"\xff again"  # the key of the chosen token's other logprob, where the two disagree
UNLISTED = "tokens that the reply does not list"

TYPICAL_LOGIT = 16.0  # assumed where logprobs hide the logits' size
BLOCK = 64  # rows of logits that are held at once

Floats = NDArray[np.float64]
Token = int | bytes  # an id, or its text where a reply has no ids
Step = dict[Token, float]  # logprobs, or raw logits; empty if the engine recorded none


@dataclass(frozen=True)
class Logits:
    """Full rows, which stay in their file until they are asked for."""

    width: int
    read: Callable[[int, int], NDArray[Any]]  # steps from, up to -> [rows, width]


@dataclass(frozen=True)
class Sampling:
    """As a trace states it. None is not stated, and a server may then have its own default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None  # llama.cpp and Ollama penalise only this many recent tokens
    steered_by: tuple[tuple[str, str], ...] = ()  # settings that overrule the argmax, with values

    @property
    def sampled(self) -> bool:
        return (self.temperature or 0) > 0

    @property
    def cuts_tail(self) -> bool:
        cuts = (self.top_k or 0) > 0 or 0 < (self.top_p or 1) < 1 or (self.min_p or 0) > 0
        return cuts and (self.temperature is None or self.sampled)


@dataclass(frozen=True)
class Generation:
    tokens: list[Token]
    top: list[Step] | None = None
    logits: Logits | None = None
    prompt: Prompt | None = None
    prompt_text: Prompt | None = None  # the request's text or messages, even if `prompt` is ids
    text: tuple[str, ...] = ()  # that was generated, reasoning included; an item a piece
    prompt_length: int | None = None  # in tokens, as the reply counts them
    counted: int | None = None  # the tokens that the server says it generated
    scored_prompt: "Generation | None" = None  # the prompt's last tokens, if they have logprobs
    name: str | None = None  # the request's id, and which of its choices this is
    borrowed: bool = False  # the prompt comes from another file
    chat: bool = False  # the server put the prompt through a chat template
    sampling: Sampling = Sampling()
    forced: bool = False  # the tokens were given to the engine, not chosen by it
    spellings: dict[int, bytes] = field(default_factory=dict)  # of ids, as the reply gives them
    cut: bool = False  # the reply leaves out tokens, so it is kept only up to the first gap
    ended: bool = True  # or the stream broke off, or the server aborted the request
    placeholders: bool = False  # the engine writes 0.0 where it has no logprob
    unread: dict[str, str] = field(default_factory=dict)  # what cannot be judged, as text, by name
    clamped: tuple[tuple[int, float], ...] = ()  # the steps and values that were left out of `top`
    nonfinite: int = 0  # steps whose own token has no finite value

    @property
    def length(self) -> int:
        return max(self.counted or 0, len(self.tokens))


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    generations: list[Generation]
    warnings: tuple[str, ...] = ()

    def parts(self) -> Iterator[Generation]:
        """Each sequence, and then its scored prompt."""
        for one in self.generations:
            yield from filter(None, (one, one.scored_prompt))

    def steps(self) -> Iterator[Step]:
        return (step for one in self.parts() for step in one.top or () if step)

    def scored_prompts(self) -> "Trace":
        prompts = [one.scored_prompt or Generation([], forced=True) for one in self.generations]
        return replace(self, generations=prompts)

    @property
    def token_count(self) -> int:
        return sum(len(one.tokens) for one in self.generations)

    @property
    def nonfinite(self) -> int:
        return sum(one.nonfinite for one in self.parts())

    @property
    def unread(self) -> list[str]:
        return sorted({name for one in self.parts() for name in one.unread})

    @property
    def evidence(self) -> str:
        if any(one.logits for one in self.generations):
            return "full logits"
        most = median_high([len(step) for step in self.steps()] or [0])
        return {0: "tokens", 1: "chosen tokens' logprobs"}.get(most, f"top-{most} logprobs")

    def place(self, sequence: int, step: int | None = None) -> str:
        return f"{self.name}, sequence {sequence}{'' if step is None else f', step {step}'}"


def shown(token: Token) -> int | str:
    return token if isinstance(token, int) else token.decode(errors="replace")
