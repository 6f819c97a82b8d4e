"""Defines a trace: the sequences that an engine generated, with what it recorded of each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from statistics import median_high
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._diagnose.findings import Finding
from samebits._hf.prompts import Prompt

ABSURD = 1e6  # no logit is this large, short of an overflow or a read of stale memory
NOT_KNOWN = -9999.0  # OpenAI's and vLLM's floor; llama.cpp's is the lowest float
TYPICAL_LOGIT = 16.0  # assumed where logprobs hide the logits' size
BLOCK = 64  # rows of logits that are held at once
UNDECODABLE = "\ufffd".encode()  # what most servers print for part of a character
SECOND_COPY = b"\xff again"  # the key of the chosen token's other logprob, where the two disagree
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
CUTS = ("top_k", "top_p", "min_p")

Floats = NDArray[np.float64]
Token = int | bytes  # an id, or its text where a reply has no ids
Name = str | Finding  # of a part of a trace: its key in the file, or else what it is
Step = dict[Token, float]  # logprobs, or raw logits; empty if the engine recorded none


class Detail(IntEnum):
    """Says how much a trace records of each step."""

    TEXT, TOKENS, CHOSEN_LOGPROB, TOP_LOGPROBS, LOGITS = range(5)


@dataclass(frozen=True)
class Logits:
    """Gives full rows of logits, which stay in their file until they are read."""

    count: int
    width: int
    read: Callable[[int, int], NDArray[Any]]  # takes a start and a stop, and gives [rows, width]


@dataclass(frozen=True)
class Sampling:
    """Holds the settings that a trace states. A server may ignore them, or add its own defaults."""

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
    def drawn(self) -> bool:
        """Tell whether these settings leave a token to chance. A top-k of 1 is greedy decoding."""
        return self.sampled and self.top_k != 1

    @property
    def cuts_tail(self) -> bool:
        cuts = (self.top_k or 0) > 0 or 0 < (self.top_p or 1) < 1 or (self.min_p or 0) > 0
        return cuts and (self.temperature is None or self.sampled)


@dataclass(frozen=True)
class Generation:
    tokens: list[Token]
    top: list[Step] | None = None
    logits: Logits | None = None
    text: tuple[str, ...] = ()  # that was generated, reasoning included, as the stream's pieces
    counted: int | None = None  # the tokens that the server says it generated
    prompt: Prompt | None = None
    prompt_text: Prompt | None = None  # the request's text or messages, even if `prompt` is ids
    prompt_length: int | None = None  # in tokens, as the reply counts them
    scored_prompt: "Generation | None" = None  # the prompt's last tokens, if they have logprobs
    borrowed: bool = False  # the prompt comes from another file
    chat: bool = False  # the server put the prompt through a chat template
    name: str | None = None  # the request's id, and which of its choices this is
    side: str | None = None  # the key or heading that it came under, in a file that holds two runs
    weights: str = ""  # the model or file that the reply names
    sampling: Sampling = Sampling()
    forced: bool = False  # the tokens were given to the engine, not chosen by it
    spellings: dict[int, bytes] = field(default_factory=dict)  # of ids, as the reply gives them
    cut: bool = False  # the reply leaves out tokens, so it is kept only up to the first gap
    ended: bool = True  # or the stream broke off, or the server aborted the request
    hit_limit: bool = False  # it stopped at the request's number of tokens
    placeholders: bool = False  # the engine writes 0.0 where it has no logprob
    unread: dict[Name, Any] = field(default_factory=dict)  # values that cannot be judged
    unused: tuple[Name, ...] = ()  # fields that were not applied, and may change what the rest mean
    clamped: tuple[tuple[int, float], ...] = ()  # the steps and values that were left out of `top`
    nonfinite: int = 0  # steps whose chosen token has no finite value

    @property
    def length(self) -> int:
        return max(self.counted or 0, len(self.tokens))

    @property
    def only_text(self) -> bool:
        return any(self.text) and not (self.tokens or self.cut or self.scored_prompt)

    def with_unread(self, name: Name, values: object) -> "Generation":
        return replace(self, unread=self.unread | {name: values}) if values else self


@dataclass(frozen=True)
class Trace:
    name: str
    format: str
    generations: list[Generation]
    warnings: tuple[Finding, ...] = ()

    def parts(self) -> Iterator[Generation]:
        """Yield each sequence, and then its scored prompt."""
        for generation in self.generations:
            yield from filter(None, (generation, generation.scored_prompt))

    def steps(self) -> Iterator[Step]:
        return (step for part in self.parts() for step in part.top or () if step)

    def scored_prompts(self) -> "Trace":
        prompts = [g.scored_prompt or Generation([], forced=True) for g in self.generations]
        return replace(self, generations=prompts)

    @property
    def token_count(self) -> int:
        return sum(len(generation.tokens) for generation in self.generations)

    @property
    def unread(self) -> list[Name]:
        return list(dict.fromkeys(name for part in self.parts() for name in part.unread))

    @property
    def unused(self) -> list[Name]:
        return [name for part in self.parts() for name in part.unused]

    @property
    def steered_by(self) -> list[str]:
        """Name the stated settings that overrule the best token, such as a grammar."""
        return [key for g in self.generations for key, _ in g.sampling.steered_by]

    @property
    def listed(self) -> int:
        """Count the logprobs of a typical step."""
        return median_high([len(step) for step in self.steps()] or [0])

    @property
    def detail(self) -> Detail:
        if any(generation.logits for generation in self.generations):
            return Detail.LOGITS
        if not any(part.tokens for part in self.parts()):
            return Detail.TEXT
        return Detail(min(Detail.TOKENS + self.listed, Detail.TOP_LOGPROBS))

    @property
    def not_finite(self) -> Finding | None:
        count = sum(part.nonfinite for part in self.parts())
        return Finding("not_finite", trace=self.name, count=count) if count else None

    def place(self, sequence: int) -> str:
        return f"{self.name}, sequence {sequence}"


def shown(token: Token) -> int | str:
    return token if isinstance(token, int) else token.decode(errors="replace")
