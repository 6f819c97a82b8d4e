"""A trace that was given the wrong tokenizer or prompts must not pass for a faulty engine."""

import math
from itertools import islice

import numpy as np

from samebits._core.errors import UsageError
from samebits._diagnose.judge.evidence import Floats, Rows
from samebits._diagnose.judge.reference import Reference
from samebits._diagnose.traces.trace import Trace
from samebits._hf.paths import Text

# All fitted by trial, in nats unless they say otherwise.
_UNRELATED = 4.0  # the logit gap in most steps
_BAD_START_ERROR, _BAD_START_GAP = 1.0, 2.0  # in most sequences' first step,
_RECOVERED, _RECOVERY = 4, 1.5  # which is this many times worse than those from this step on
_GIBBERISH = 0.8  # of the loss of random ids,
_PROMPTS, _SHORTEST, _LONGEST = 4, 4, 33  # in this many prompts, of so many tokens


def refuse_mismatch(trace: Trace, rows: Rows, reference: Reference, sampled: bool) -> None:
    source = reference.source
    if np.median(rows.logit_gap) > _UNRELATED and _prompts_are_gibberish(trace, reference):
        assert source.tokenizer is not None
        text = source.tokenizer.decode(trace.generations[0].prompt)
        raise UsageError(
            f"{trace.name} is unrelated to {source.name}, whose tokenizer reads its first prompt "
            f"as {text[:60]!r}. The engine used another tokenizer or model"
        )

    # With the wrong prompt the first step is far off, and the text then recovers on its own.
    def starts_badly(miss: Floats, least: float) -> bool:
        start, later = miss[rows.step == 0], miss[(rows.step >= _RECOVERED) & np.isfinite(miss)]
        return len(later) > 0 and bool(np.median(start) > max(least, _RECOVERY * later.mean()))

    if any(one.borrowed for one in trace.generations) and (
        starts_badly(rows.error, _BAD_START_ERROR)
        or starts_badly(rows.logit_gap, _UNRELATED if sampled else _BAD_START_GAP)
    ):
        raise UsageError(
            f"the prompts given for {trace.name} do not match it: the model would not begin its "
            "sequences so. Check their order, and whether the engine applied a chat template"
        )


def _prompts_are_gibberish(trace: Trace, reference: Reference) -> bool:
    """Whether the model finds the prompts about as unlikely as random ids."""
    losses = []
    prompts = (list(g.prompt) for g in trace.generations if g.prompt and len(g.prompt) >= _SHORTEST)
    for prompt in islice(prompts, _PROMPTS):
        text = Text(prompt[:1], prompt[1:_LONGEST])  # type: ignore[arg-type]
        logprobs = next(reference.oracle(text)).log_softmax(1)
        losses += [-float(logprobs[row, token]) for row, token in enumerate(text.tokens)]
    source = reference.source
    return bool(
        source.tokenizer and losses and np.mean(losses) > _GIBBERISH * math.log(source.vocabulary)
    )
