"""Speculative against plain decoding in the built-in decoder, the draft being the target."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.ops.base import DRAFTS
from samebits._bench.ops.sequences import Span
from samebits._bench.ops.verify import Verify
from samebits._core.bits import as_integers, count_nonfinite
from samebits._core.drafts import draft_mismatch
from samebits._core.records.model import Flip
from samebits._core.records.record import Speculation
from samebits._core.suites.schedule import Schedule

_REQUESTS = 4
_STEPS = 3 * (DRAFTS + 1)


@dataclass
class _Decoding:
    """One request. Row i follows token i and, in plain decoding, chooses token i + 1."""

    tokens: list[int]
    logits: list[Tensor] = field(default_factory=list)
    log_probabilities: list[Tensor] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0

    def keep(self, fed: range, logits: Tensor, log_probabilities: Tensor) -> None:
        """Accept drafts up to the first that is not the argmax. The rest are rolled back."""
        best = logits.argmax(1).tolist()
        kept = 1
        while kept < len(fed) and self.tokens[fed[kept]] == best[kept - 1]:
            kept += 1
        self.drafted += len(fed) - 1
        self.accepted += kept - 1
        self.logits += logits[:kept]
        self.log_probabilities += log_probabilities[:kept]
        if len(self.tokens) == len(self.logits):
            self.tokens.append(best[kept - 1])


def speculate(caller: Caller, op: Verify, prompt: int) -> Speculation | None:
    """Decode greedily, then verify those tokens as drafts. None if an output is not finite.

    After a rejection, verification goes on from the plain token, so that both sides keep the same
    text and every position counts.
    """
    starts = [Span(request, True, 1.0, prompt, (), (0,)) for request in range(_REQUESTS)]
    plain = [_Decoding(op.token_ids(span)) for span in starts]
    with torch.no_grad(), caller.kernel.configured():
        _decode(caller, op, starts, plain, 0)
        verified = [_Decoding(own.tokens) for own in plain]
        _decode(caller, op, starts, verified, DRAFTS)
    a, b = (torch.stack([x for own in side for x in own.logits]) for side in (plain, verified))
    q, p = (
        torch.stack([x for own in side for x in own.log_probabilities])
        for side in (plain, verified)
    )
    chosen = a.argmax(1)
    ratios, lost = draft_mismatch(p, q, chosen[:, None])
    lost = lost.mean(0)
    if any(map(count_nonfinite, (a, b, ratios, lost))):
        return None
    top = a.double().topk(2).values
    margins = (top[:, 0] - top[:, 1]).tolist()
    return Speculation(
        rows=len(a),
        identical_rows=int((as_integers(a) == as_integers(b)).all(1).sum()),
        max_logit_drift=float((a.double() - b.double()).abs().max()),
        flips=tuple(
            Flip(request=row // _STEPS, position=prompt + row % _STEPS, margin=margins[row])
            for row in (chosen != b.argmax(1)).nonzero()[:, 0].tolist()
        ),
        ties=margins.count(0.0),
        drafted=sum(own.drafted for own in verified),
        accepted=sum(own.accepted for own in verified),
        max_ratio_error=float(ratios.max()),
        acceptance_lost=float(lost.max()),
    )


def _decode(
    caller: Caller, op: Verify, starts: list[Span], requests: list[_Decoding], drafts: int
) -> None:
    prompt = starts[0].prefix
    caches = op.open_caches(caller, "realistic", Schedule(), starts, prompt + _STEPS)
    while any(len(own.logits) < _STEPS for own in requests):
        # A request that has finished is fed its last token again, and the result is dropped.
        firsts = [min(len(own.logits), _STEPS - 1) for own in requests]
        feeds = [range(first, min(first + drafts + 1, _STEPS)) for first in firsts]
        spans = [Span(b, True, 1.0, prompt, range(fed[0]), fed) for b, fed in enumerate(feeds)]
        ids = [own.tokens[at] for own, fed in zip(requests, feeds, strict=True) for at in fed]
        logits = op.step(caller, "realistic", caches, spans, ids)()
        # Samplers widen the logits, then take either of these. The worse of the two is reported.
        wide = logits.float()
        ways = (
            caller.site("softmax")(wide).double().log(),
            caller.site("log_softmax")(wide).double(),
        )
        sizes = [len(fed) for fed in feeds]
        results = logits.split(sizes), torch.stack(ways, 1).split(sizes)
        for own, fed, *result in zip(requests, feeds, *results, strict=True):
            if len(own.logits) < _STEPS:
                own.keep(fed, *result)
