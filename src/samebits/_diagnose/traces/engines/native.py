"""Reads our own lines of token ids or text, and vLLM's offline outputs, which are alike."""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar, Self

from msgspec import Struct

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.engines.base import (
    EngineReply,
    absorb,
    per_token,
    scored_prompt,
    step_of,
    value_of,
)
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation, Step


class _Ranked(Struct):
    logprob: float | None


# For each step: its own token's logprob, or logprobs by token id.
ById = list[dict[str, _Ranked | float | None] | float | None]


class NativeLine(EngineReply):
    FORMAT: ClassVar[str] = "native"

    token_ids: list[Id]
    top_logprobs: ById | None = None
    logprobs: ById | int | bool | None = None  # a number is what the request asked for
    prompt_logprobs: ById | int | None = None
    cumulative_logprob: float | None = None
    finish_reason: Any = None
    logits: Any = None  # this and the rest come from unpadding a batch
    spare_logits: Any = None  # a digest of the rows after the last token
    forced: bool = False
    side: str | None = None
    unused: tuple[str, ...] = ()

    def generations(self, stated: Stated) -> list[Generation]:
        ids = self.token_ids
        rivals = _steps(self.top_logprobs, ids, "top_logprobs")
        chosen = _steps(self.logprobs, ids, "logprobs")
        top = [
            alone | step_of(token, alone[token], [*listed.items()])
            if token in alone
            else listed | alone
            for token, listed, alone in zip(ids, rivals, chosen, strict=True)
        ]
        scored = prompt_by_id(self.prompt_logprobs, stated.prompt())
        output = Generation(list(ids), top if any(top) else None, self.logits, scored_prompt=scored)
        output = replace(output, forced=self.forced, side=self.side, unused=self.unused)
        output = replace(output, hit_limit=self.finish_reason == "length")
        output = output.with_unread(Finding("spare_logits"), self.spare_logits)
        total = sum(step.get(token, math.nan) for token, step in zip(ids, top, strict=True))
        if self.cumulative_logprob is None or math.isclose(total, self.cumulative_logprob):
            return [output]
        return [output.with_unread("cumulative_logprob", [self.cumulative_logprob])]


class TextLine(EngineReply):
    FORMAT: ClassVar[str] = "text"

    text: str

    def generations(self, stated: Stated) -> list[Generation]:
        return [Generation([], text=(self.text,))]


class _Output(NativeLine):
    index: int = 0

    def repeats(self, earlier: Self) -> bool:
        """Tell whether this piece repeats all that came before, rather than only adding."""
        count = len(earlier.token_ids)
        if self.token_ids[:count] != earlier.token_ids:
            return False
        if isinstance(self.logprobs, list):
            return self.logprobs[:count] == earlier.logprobs
        return len(self.token_ids) > 1


class VllmOutput(EngineReply):
    FORMAT: ClassVar[str] = "vLLM offline output"

    outputs: list[_Output]
    prompt_logprobs: ById | None = None
    finished: bool = True

    @property
    def ended(self) -> bool:
        return self.finished

    def extend(self, piece: Self) -> bool:
        if self.finished:
            return False
        outputs = {output.index: output for output in self.outputs}
        for new in piece.outputs:
            old = outputs.get(new.index)
            if old is None or new.repeats(old):
                outputs[new.index] = new
            else:
                absorb(old, new)
        self.outputs, self.finished = list(outputs.values()), piece.finished
        return True

    def generations(self, stated: Stated) -> list[Generation]:
        scored = prompt_by_id(self.prompt_logprobs, stated.prompt())
        outputs = sorted(self.outputs, key=lambda output: output.index)
        return [replace(output.generations(stated)[0], scored_prompt=scored) for output in outputs]


def prompt_by_id(values: ById | int | None, prompt: Any) -> Generation | None:
    """Read vLLM's `prompt_logprobs`, which has null for the first token."""
    if not isinstance(values, list) or not values:
        return None
    if not is_token_ids(prompt):
        if not all(isinstance(step, dict) and step for step in values[1:]):
            raise UsageError("prompt_logprobs needs prompt_token_ids beside it")
        prompt = [0, *(_id(next(iter(step))) for step in values[1:])]  # type: ignore[arg-type]
    if len(values) == len(prompt) - 1:
        values = [None, *values]
    return scored_prompt(Generation(list(prompt), _steps(values, prompt, "prompt_logprobs")))


def _steps(values: ById | int | None, ids: list[int], name: str) -> list[Step]:
    """Read a logprob, or logprobs by id, for each token. A step with neither is empty."""
    given = per_token(values if isinstance(values, list) and values else None, ids, name)
    # Among plain numbers, null stands for NaN or infinity.
    lone = any(isinstance(step, float) for step in given) or (
        given is values and name != "top_logprobs" and not any(given)
    )

    def by_id(token: int, step: Any) -> Step:
        if not isinstance(step, dict):
            return {token: value_of(step)} if lone else {}
        return {_id(key): value_of(getattr(v, "logprob", v)) for key, v in step.items()}

    return list(map(by_id, ids, given))


def _id(key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", key):
        raise UsageError(f"logprobs must be keyed by token id, not by {key[:40]!r}")
    return int(key)
