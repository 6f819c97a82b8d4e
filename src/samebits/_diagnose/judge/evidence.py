"""Scores one trace against the oracle, a block of rows at a time, and then judges the scores."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.choices import (
    Choices,
    Decoding,
    gaps_of,
    judge_decoding,
    normalisers,
    penalised,
)
from samebits._diagnose.judge.diagnosis import (
    LIMITS,
    Choice,
    Judgement,
    Settings,
    TraceResult,
    importance_ratio,
    same_setting,
)
from samebits._diagnose.judge.judge import allowed_logit_gaps
from samebits._diagnose.judge.oracle import Block, Oracle
from samebits._diagnose.judge.resolve import refuse_mismatch
from samebits._diagnose.judge.sampler import (
    UNCHANGED,
    LogprobTransform,
    Repeats,
    Sample,
    fit_transform,
    stated_penalties,
)
from samebits._diagnose.judge.scoring import (
    Integers,
    Recorded,
    Rows,
    concatenated,
    grain_of,
    recorded_in,
    score,
    to_numpy,
)
from samebits._diagnose.judge.storage import MANTISSA_BITS, storage_of, usual_grid
from samebits._diagnose.traces.trace import BLOCK, CUTS, PENALTIES, Detail, Floats, Sampling, Trace

_RIVALS = 32  # of the oracle's best tokens, among which a penalty is taken to find the winner
_PASSED_OVER = 6  # times the baseline error: end-of-text led by more than rounding explains
_FIT_ROWS = 48  # with values, that a transform is fitted to
_HELD_ROWS = 4 * BLOCK  # that may wait for that in memory
_TOO_FEW_TO_FIT = 4  # any transform would fit fewer rows
_FAR_MORE_EXACT = 0.2  # an error ratio that is worth a note
_NO_CUT_EXPLAINS = 0.25  # of the error; about half of a fault's has the wrong sign

_Group = tuple[Sampling, str | None]  # sequences whose logprobs went through the same steps


class Evidence:
    def __init__(self, trace: Trace, oracle: Oracle) -> None:
        self.trace, self.oracle, self.storage = trace, oracle, storage_of(trace)
        self.ends = sorted(oracle.source.end_tokens)
        self.lone = trace.detail is Detail.CHOSEN_LOGPROB
        self.stated = list(dict.fromkeys(generation.sampling for generation in trace.generations))
        self.twins: dict[int, int] = {}  # the earlier sequence that each repeats exactly
        self.transforms: dict[_Group, LogprobTransform] = {}
        self.masked = 0  # rows of full logits that lack a token which no cut of the tail would take
        self.held: dict[_Group, list[tuple[int, Sample]]] = defaultdict(list)
        self.parts: dict[tuple[int, int], tuple[Rows, Choices]] = {}  # by sequence and first step

    def add(self, block: Block, sequence: int) -> None:
        """Score a block, or hold it until there are enough rows to fit its group's transform."""
        generation = self.trace.generations[sequence]
        repeats = Repeats.before(block, generation.sampling)
        group = generation.sampling, generation.side
        self.held[group].append((sequence, Sample(recorded_in(generation, block), block, repeats)))
        waiting = sum(len(sample.block.oracle) for held in self.held.values() for _, sample in held)
        if group in self.transforms or _valued_rows(self.held[group]) >= _FIT_ROWS:
            self._score_held(group)
        elif waiting > _HELD_ROWS:
            self._score_held(next(iter(self.held)))

    def result(self, greedy: bool) -> TraceResult | None:
        """Judge all that was added. With `greedy`, the user vouches that nothing was sampled."""
        for group in list(self.held):
            self._score_held(group)
        if not self.parts:
            return None
        parts = [self.parts[key] for key in sorted(self.parts)]
        rows, choices = map(concatenated, zip(*parts, strict=True))
        dtype, is_moe = self.oracle.baseline_dtype, self.oracle.source.is_moe
        applied = {k: v for shown in self.transforms.values() for k, v in shown.settings().items()}
        temperature, tempered = self._stated_temperature(greedy), "temperature" in applied
        decoding = judge_decoding(rows, choices, dtype, is_moe, temperature, greedy, tempered)
        judged, sampled_at = decoding.judgement, decoding.sampled_at
        # Clean logprobs vouch for the prompts and the tokenizer, whatever was chosen.
        if judged.ratio is None or judged.ratio.value > LIMITS[dtype][1]:
            refuse_mismatch(self.trace, rows, self.oracle, sampled=bool(sampled_at))
        if doubt := self._doubt(decoding, choices, temperature):
            if doubt.kind == "ignored_settings" and judged.reason.includes("penalty"):
                judged = replace(judged, reason=judged.reason.facts["claim"])  # it names that too
            judged = judged.mark_inconclusive(doubt)

        stated = {k: v for s in self.stated for k, v in stated_penalties(s)[0].settings().items()}
        shown = {key: size for key, size in applied.items() if key in PENALTIES}
        penalties = decoding.guess.settings() or shown or (stated if decoding.penalised else {})
        by_sequence = _by_sequence(rows, choices.ids, decoding.logits, dtype)
        log_ratios = [choices.log_ratio[rows.sequence == number] for number in by_sequence]
        return TraceResult(
            judged,
            longest=int(rows.position.max()),
            greedy=not sampled_at,
            sampled_at=None if sampled_at == math.inf else sampled_at,
            applied=applied,
            penalties=penalties,
            guessed=decoding.guess is not UNCHANGED,
            choices={**by_sequence, **{n: by_sequence[twin] for n, twin in self.twins.items()}},
            importance_ratio=importance_ratio(log_ratios),
            notes=tuple(self._notes(judged, stated if penalties else {}, choices)),
        )

    def _score_held(self, group: _Group) -> None:
        held = self.held.pop(group)
        if group not in self.transforms and _valued_rows(held) >= _TOO_FEW_TO_FIT:
            self.transforms[group] = fit_transform([sample for _, sample in held], group[0])
        transform = self.transforms.get(group, UNCHANGED)
        for sequence, sample in held:
            self.parts[sequence, sample.block.start] = self._score(sequence, sample, transform)

    def _score(
        self, sequence: int, sample: Sample, transform: LogprobTransform
    ) -> tuple[Rows, Choices]:
        """Score a block's logprobs and its chosen tokens, allowing for the engine's sampler."""
        recorded, block, seen = sample
        generation, dtype = self.trace.generations[sequence], self.oracle.baseline_dtype
        if not (self.lone or transform.settings(CUTS)):  # then nothing accounts for a lone 0.0
            unknown = (recorded.counts == 1)[:, None] & (recorded.values == 0)
            recorded = replace(recorded, values=recorded.values.masked_fill(unknown, -torch.inf))
        # Raw logits in the engine's dtype have been through the same rounding as the baseline's.
        if not (transform.raw and self.storage.dtype == dtype):
            grain, stored = grain_of(recorded.values, self.storage), self.storage.dtype
            recorded = replace(recorded, grain=grain, coarse=stored not in (dtype, "fp32"))
        oracle = transform.penalised_rows(block.oracle, seen)
        baseline = [transform.penalised_rows(path, seen) for path in block.baseline]
        chosen = block.text.tokens[block.steps]
        expected = replace(block, oracle=oracle, baseline=baseline)
        rows = score(transform.read(recorded, oracle), expected, sequence, chosen)
        if generation.logits:
            self._count_masked(recorded, oracle, rows, generation.logits.width)

        tokens = torch.tensor(chosen, device=oracle.device)[:, None]
        ids = torch.cat([tokens, block.oracle.topk(min(_RIVALS, oracle.shape[1])).indices], 1)
        logits, repeats = to_numpy(block.oracle.gather(1, ids)), seen.of(ids).cpu().numpy()
        # A minimum length or ignore_eos passes over end-of-text on purpose.
        ending = np.isin(ids.cpu().numpy(), self.ends)
        passed = ending[:, 1] & ~ending[:, 0] & (rows.logit_gap > _PASSED_OVER * rows.scale.mean())
        logits = np.where(ending & passed[:, None], -np.inf, logits)
        shown = transform.settings(PENALTIES)
        ways = [*([transform] * 2 if shown else stated_penalties(generation.sampling)), UNCHANGED]
        value = recorded.value_of(tokens)
        raised = _above_oracle(value, oracle, tokens, transform)
        unpenalised = _above_oracle(value, block.oracle, tokens, transform) if shown else raised
        # Only a test for unstated sampling needs sums over the whole vocabulary.
        settled = generation.sampling.drawn or generation.forced
        whole = not settled and gaps_of(logits).any()
        rows = replace(rows, logit_gap=np.where(passed, gaps_of(logits), rows.logit_gap))
        return rows, Choices(
            ids=ids.cpu().numpy(),
            logits=np.stack([penalised(logits, repeats, way) for way in ways], 1),
            repeats=repeats,
            normalisers=normalisers(block.oracle if whole else block.oracle.gather(1, ids[:, 1:])),
            ranked=to_numpy(recorded.counts) > 1,
            off_top=(to_numpy(value) < to_numpy(recorded.best()[0]))[:, 0] & ~passed,
            passed_over_end=passed,
            log_ratio=-unpenalised[:, 0],
            raised=raised,
        )

    def _count_masked(self, recorded: Recorded, oracle: Tensor, rows: Rows, width: int) -> None:
        """Count the rows of full logits that mask a token which is likelier than one they keep."""
        present, tokenizer = recorded.values.isfinite(), self.oracle.source.tokenizer
        hidden = oracle.masked_fill(present, -torch.inf)
        hidden[:, min(width, len(tokenizer) if tokenizer else width) :] = -torch.inf
        hidden[:, self.ends] = -torch.inf
        leads = to_numpy(hidden.amax(1) - oracle.masked_fill(~present, torch.inf).amin(1))
        self.masked += int((leads > allowed_logit_gaps(rows, self.oracle.baseline_dtype)).sum())

    def _stated_temperature(self, greedy: bool) -> float | None:
        """Return the highest stated temperature, or infinity for forced or steered tokens."""
        if self.trace.steered_by or any(g.forced for g in self.trace.generations):
            return math.inf
        stated = [0.0 if greedy or s.top_k == 1 else s.temperature for s in self.stated]
        hottest = max(0.0, *(temperature or 0 for temperature in stated))
        return None if None in stated and not hottest else hottest

    def _doubt(
        self, decoding: Decoding, choices: Choices, temperature: float | None
    ) -> Finding | None:
        """Find a reason why the verdict may be due to something other than the engine's sums."""
        judged = decoding.judgement
        shown = [(stated, decoding.guess) for stated in self.stated]
        shown += [(stated, transform) for (stated, _), transform in self.transforms.items()]
        ignored = {
            key: size
            for stated, transform in shown
            for key, size in transform.settings().items()
            if getattr(stated, key) is not None and not same_setting(getattr(stated, key), size)
        }
        if judged.verdict != "fault" and ignored:
            return Finding("ignored_settings", settings=ignored)
        if judged.verdict == "rounding":
            return Finding("masked_logits", count=self.masked) if self.masked else None
        for name in dict.fromkeys(generation.weights for generation in self.trace.generations):
            if self.oracle.source.lacks_weights_of(name):
                return Finding("quantised_weights", name=name)
        if judged.verdict != "fault":
            return None
        cut = decoding.sampled_at and self._cut_may_explain(choices, temperature)
        return self._other_inputs(judged) or (Finding("maybe_cut") if cut else None)

    def _other_inputs(self, judged: Judgement) -> Finding | None:
        """Find a sign that an engine with too much error was not fed what the oracle was."""
        trace, source = self.trace, self.oracle.source
        if trace.steered_by:
            return Finding("steered", names=trace.steered_by)
        if Finding("unlisted") in trace.unread:
            return Finding("unlisted_tokens")
        # Another prompt, or other RoPE angles, would show from the first step on.
        if judged.valued_rows and judged.onset and judged.onset.step:
            return None
        if source.template_has_date and any(generation.chat for generation in trace.generations):
            return Finding("dated_template")
        switch = source.rope_switch
        if switch and any(len(g.prompt or ()) <= switch for g in trace.generations):
            return Finding("rope_switch", length=switch)
        return None

    def _cut_may_explain(self, choices: Choices, temperature: float | None) -> bool:
        """Tell whether lone logprobs may be off through a top-p or top-k that is not stated."""
        settled = all(sampling.top_p is not None for sampling, _ in self.transforms)
        if choices.ranked.any() or settled or temperature == math.inf:
            return False
        raised, unexplained = np.nansum(np.abs(choices.raised), 0)
        return temperature is None or bool(unexplained <= _NO_CUT_EXPLAINS * raised)

    def _notes(self, judged: Judgement, stated: Settings, choices: Choices) -> Iterator[Finding]:
        """Say what was allowed for, and what the values reveal of the engine's dtype."""
        for (sampling, _), transform in self.transforms.items():
            shown = transform.settings(("temperature", *PENALTIES))
            as_stated = {key: size for key, size in shown.items() if getattr(sampling, key) == size}
            stated = stated | as_stated
            if unstated := {key: size for key, size in shown.items() if key not in as_stated}:
                yield Finding("shown_settings", settings=unstated)
            if transform.raw and self.trace.detail is not Detail.LOGITS:
                yield Finding("raw_logits")
        if stated:
            yield Finding("stated_settings", settings=stated)
        if self.trace.steered_by:
            yield Finding("not_chosen", names=self.trace.steered_by)
        if self.twins:
            yield Finding("repeats", count=len(self.twins))
        if choices.passed_over_end.any():
            yield Finding("passed_over_end", count=int(choices.passed_over_end.sum()))
        dtype, stored = self.oracle.baseline_dtype, self.storage.dtype
        if judged.ratio is None or dtype not in MANTISSA_BITS:
            return
        if judged.ratio.value < _FAR_MORE_EXACT and dtype != "fp32":
            yield Finding("wider_dtype", dtype=dtype)
        elif judged.ratio.value > LIMITS[dtype][0]:
            if MANTISSA_BITS.get(stored, math.inf) < MANTISSA_BITS[dtype]:
                yield Finding("narrower_dtype", dtype=dtype, stored=[stored])
            elif dtype == "fp32" and usual_grid(self.trace):
                yield Finding("narrower_dtype", dtype=dtype, stored=["bf16", "fp16"])
            elif self.storage.digits:
                yield Finding("printed_values", storage=self.storage.digits)


def _by_sequence(rows: Rows, ids: Integers, logits: Floats, dtype: str) -> dict[int, list[Choice]]:
    choices = defaultdict(list)
    gaps, allowed = logits.max(1, keepdims=True) - logits, allowed_logit_gaps(rows, dtype)
    for row, sequence in enumerate(rows.sequence.tolist()):
        by_token = dict(zip(ids[row].tolist(), gaps[row].tolist(), strict=True))
        choices[sequence].append(Choice(int(ids[row, 0]), by_token, float(allowed[row])))
    return choices


def _valued_rows(held: list[tuple[int, Sample]]) -> int:
    return sum(int((sample.recorded.counts > 0).sum()) for _, sample in held)


def _above_oracle(
    value: Tensor, oracle: Tensor, tokens: Tensor, transform: LogprobTransform
) -> Floats:
    """Return [R, 2]: how far the engine's logprob of its token is above the oracle's.

    The second column is the part of that which no top-k or top-p could explain.
    """
    logprobs = (oracle.double() / transform.temperature).log_softmax(1)
    truth = logprobs.gather(1, tokens)
    raised = (value - truth).where(value.isfinite() & (not transform.raw), torch.nan)
    # A cut that keeps a token keeps all that are likelier.
    most = -logprobs.masked_fill_(logprobs < truth, -torch.inf).logsumexp(1, keepdim=True)
    return to_numpy(torch.cat([raised, raised - raised.clamp(min=0).minimum(most)], 1))
