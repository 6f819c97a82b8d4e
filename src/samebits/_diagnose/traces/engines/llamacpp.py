"""llama.cpp's /completion. Its other endpoints are read as OpenAI's."""

from dataclasses import replace
from typing import Any, ClassVar

from samebits._core.errors import UsageError
from samebits._diagnose.traces.engines.base import ChatLogprob, EngineReply, from_entries
from samebits._diagnose.traces.request import Id, Stated
from samebits._diagnose.traces.trace import Generation


class LlamaCppReply(EngineReply):
    FORMAT: ClassVar[str] = "llama.cpp reply"

    tokens: list[Id] | None = None
    completion_probabilities: list[ChatLogprob] | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    stop: Any = True

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        return "completion_probabilities" in value or "tokens_predicted" in value

    @property
    def ended(self) -> bool:
        return self.stop is not False

    def generations(self, stated: Stated) -> list[Generation]:
        if self.completion_probabilities:
            one = from_entries(self.completion_probabilities, self.tokens, self.tokens_predicted)
        elif self.tokens:
            one = Generation(list(self.tokens))
        else:
            raise UsageError('the reply has no tokens. Ask for "n_probs": 5, "return_tokens": true')
        return [replace(one, prompt_length=self.tokens_evaluated)]
