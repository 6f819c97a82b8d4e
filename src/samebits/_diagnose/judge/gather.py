"""The evidence on one engine, gathered a block of rows at a time."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.judge.choices import TEMPERATURES, Choices, gaps_under
from samebits._diagnose.judge.evidence import Floats, Rows, join
from samebits._diagnose.judge.judge import allowed_logit_gaps
from samebits._diagnose.judge.reading import Reading
from samebits._diagnose.judge.reference import Block, Reference
from samebits._diagnose.judge.sampler import Repeats, stated_penalties
from samebits._diagnose.judge.scoring import Recorded, kept, score
from samebits._diagnose.judge.storage import Storage, storage_of
from samebits._diagnose.judge.vocabulary import end_tokens
from samebits._diagnose.traces.trace import NOT_KNOWN, Generation, Sampling, Trace

_RIVALS = 32  # of the oracle's best tokens, among which a penalty is taken to find the winner
_PASSED_OVER = 6  # times the baseline error: end-of-text led by more than rounding. Fitted


@dataclass
class Evidence:
    trace: Trace
    reference: Reference
    readings: dict[Sampling, Reading] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)  # the earlier sequence that each repeats
    suppressed_ends: int = 0
    masked: int = 0  # rows of full logits that lack a token which no cut of the tail would take
    _parts: dict[tuple[int, int], tuple[Rows, Choices]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ends = sorted(end_tokens(self.reference.source))
        self.storage = storage_of(self.trace)
        self.temperature_unknown = any(
            one.sampling.temperature is None and not one.forced for one in self.trace.generations
        )
        self.lone = self.trace.evidence == "chosen tokens' logprobs"

    def add(self, block: Block, sequence: int) -> None:
        one = self.trace.generations[sequence]
        reading = self.readings.get(one.sampling, Reading())
        seen, recorded = Repeats.before(block, one.sampling), recorded_in(one, block)
        chosen = block.text.tokens[block.start : block.start + len(block.oracle)]
        if not (self.lone or reading.cut):  # then nothing accounts for a logprob of 0.0 on its own
            unknown = (recorded.counts == 1)[:, None] & (recorded.values == 0)
            recorded = replace(recorded, values=recorded.values.masked_fill(unknown, -torch.inf))
        oracle, *baseline = (
            reading.penalty.on_rows(logits, seen) for logits in (block.oracle, *block.baseline)
        )
        stored = _stored(recorded, self.storage, self.reference.dtype, reading.raw)
        rows = score(
            reading.of(stored, oracle),
            oracle,
            baseline,
            sequence=sequence,
            prompt_length=len(block.text.prompt),
            first_step=block.start,
            chosen=chosen,
            suspects=block.suspects,
        )
        if one.logits:
            self._count_masked(recorded, oracle, rows, one.logits.width)
        tokens = torch.tensor(chosen, device=oracle.device)[:, None]
        ids = torch.cat([tokens, block.oracle.topk(min(_RIVALS, oracle.shape[1])).indices], 1)
        logits, repeats = kept(block.oracle.gather(1, ids)), seen.of(ids).cpu().numpy()
        # A minimum length or ignore_eos passes over end-of-text on purpose.
        ending = np.isin(ids.cpu().numpy(), self.ends)
        passed = ending[:, 1] & ~ending[:, 0] & (rows.logit_gap > _PASSED_OVER * rows.scale.mean())
        self.suppressed_ends += int(passed.sum())
        open_logits = np.where(ending & passed[:, None], -np.inf, logits)
        known = [reading.penalty] * 2 if reading.penalty else stated_penalties(one.sampling)
        ways = [gaps_under(way, open_logits, repeats) for way in (Reading().penalty, *known)]
        rows = replace(rows, logit_gap=np.where(passed, ways[0], rows.logit_gap))
        own = recorded.value_of(tokens)
        raised = _against_sampler(own, oracle, tokens, reading)
        plain = _against_sampler(own, block.oracle, tokens, reading) if reading.penalty else raised
        choices = Choices(
            _normalisers(block.oracle, needed=self.temperature_unknown),
            open_logits,
            repeats,
            np.stack(ways, 1),
            kept(recorded.counts) > 1,
            (kept(own) < kept(recorded.best()[0]))[:, 0] & ~passed,
            -plain[:, 0],
            raised,
        )
        self._parts[sequence, block.start] = rows, choices

    def total(self) -> tuple[Rows, Choices]:
        parts = [self._parts[key] for key in sorted(self._parts)]
        columns: dict[str, Any] = {
            column.name: np.concatenate([getattr(choices, column.name) for _, choices in parts])
            for column in fields(Choices)
        }
        return join([rows for rows, _ in parts]), Choices(**columns)

    def _count_masked(self, recorded: Recorded, oracle: Tensor, rows: Rows, width: int) -> None:
        present, tokenizer = recorded.values.isfinite(), self.reference.source.tokenizer
        hidden = oracle.masked_fill(present, -torch.inf)
        hidden[:, min(width, len(tokenizer) if tokenizer else width) :] = -torch.inf
        hidden[:, self.ends] = -torch.inf
        leads = kept(hidden.amax(1) - oracle.masked_fill(~present, torch.inf).amin(1))
        self.masked += int((leads > allowed_logit_gaps(rows, self.reference.dtype)).sum())


def recorded_in(one: Generation, block: Block) -> Recorded:
    (count, width), start, device = block.oracle.shape, block.start, block.oracle.device
    if one.logits:
        rows = torch.from_numpy(one.logits.read(start, start + count)[:, :width])
        rows = torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=-torch.inf)
        # Some engines mask a token with a huge finite number.
        return Recorded(rows.where(rows > NOT_KNOWN, -torch.inf).to(device))
    steps = one.top[start : start + count] if one.top else [{}] * count
    most = max(1, *map(len, steps))
    ids = [[*step, *[0] * (most - len(step))] for step in steps]
    values = [[*step.values(), *[-torch.inf] * (most - len(step))] for step in steps]
    return Recorded(
        torch.tensor(values, dtype=torch.float64, device=device), torch.tensor(ids, device=device)
    )


def _stored(recorded: Recorded, storage: Storage, dtype: str, raw: bool) -> Recorded:
    if raw and storage.name == dtype:
        return recorded  # baseline paths' logits have been through the same rounding
    grain = grain_of(recorded.values, storage)
    return replace(recorded, grain=grain, coarse=storage.name not in (dtype, "fp32"))


def grain_of(values: Tensor, storage: Storage) -> Tensor:
    present = values.isfinite()
    spacing = storage.spacing(values.where(present, 1).double().cpu().numpy())
    return torch.from_numpy(spacing).to(present.device) * present


def _normalisers(oracle: Tensor, needed: bool) -> Floats:
    if not needed:
        return np.zeros((len(oracle), len(TEMPERATURES)))
    gaps = (oracle - oracle.amax(1, keepdim=True)).float()
    # Clamped, because exp is slow where its result is subnormal.
    sums = [(gaps / t).clamp_(min=-80).exp_().sum(1) for t in TEMPERATURES.tolist()]
    return kept(torch.stack(sums, 1).log())


def _against_sampler(own: Tensor, oracle: Tensor, tokens: Tensor, reading: Reading) -> Floats:
    """[R, 2]: how much higher the engine puts its token, and how much of that no cut explains."""
    logprobs = (oracle.double() / reading.temperature).log_softmax(1)
    truth = logprobs.gather(1, tokens)
    raised = (own - truth).where(own.isfinite() & (not reading.raw), torch.nan)
    # A cut that keeps a token keeps all that are likelier.
    most = -logprobs.masked_fill_(logprobs < truth, -torch.inf).logsumexp(1, keepdim=True)
    return kept(torch.cat([raised, raised - raised.clamp(min=0).minimum(most)], 1))
