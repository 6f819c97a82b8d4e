"""A line of token ids with their logprobs. vLLM's CompletionOutput, saved as JSON, is one too."""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar

from msgspec import Struct

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids
from samebits._diagnose.traces.engines.base import (
    EngineReply,
    one_each,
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

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "token_ids" in value

    def generations(self, stated: Stated) -> list[Generation]:
        ids = self.token_ids
        rivals = _steps(self.top_logprobs, ids, "top_logprobs")
        chosen = _steps(self.logprobs, ids, "logprobs")
        top = [
            own | step_of(token, own[token], [*listed.items()]) if token in own else listed | own
            for token, listed, own in zip(ids, rivals, chosen, strict=True)
        ]
        scored = prompt_by_id(self.prompt_logprobs, stated.prompt())
        one = Generation(list(ids), top if any(top) else None, scored_prompt=scored)
        total = sum(step.get(token, math.nan) for token, step in zip(ids, top, strict=True))
        if self.cumulative_logprob is None or math.isclose(total, self.cumulative_logprob):
            return [one]
        return [replace(one, unread={"cumulative_logprob": repr(self.cumulative_logprob)})]


def prompt_by_id(values: ById | int | None, prompt: Any) -> Generation | None:
    """vLLM's `prompt_logprobs`: null for the first token, then each with its own token first."""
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
    given = one_each(values if isinstance(values, list) and values else None, ids, name)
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
