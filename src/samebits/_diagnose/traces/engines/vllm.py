"""vLLM's offline RequestOutput, saved as JSON. Its server's replies are read as OpenAI's."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from samebits._diagnose.traces.engines.base import EngineReply, absorb
from samebits._diagnose.traces.engines.native import ById, NativeLine, prompt_by_id
from samebits._diagnose.traces.request import Stated
from samebits._diagnose.traces.trace import Generation


class _Output(NativeLine):
    index: int = 0

    def repeats(self, earlier: Self) -> bool:
        """An asynchronous engine sends all that it has so far, or only what is new."""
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

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "outputs" in value and "token_ids" not in value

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
        return [replace(one.generations(stated)[0], scored_prompt=scored) for one in outputs]
