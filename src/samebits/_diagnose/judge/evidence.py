"""The evidence on one engine: gathered a block of rows at a time, and then judged."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.choices import TEMPERATURES, Choices, gaps_under, judge_decoding
from samebits._diagnose.judge.diagnosis import (
    LIMITS,
    Choice,
    Judgement,
    Settings,
    TraceFinding,
    importance_ratio,
)
from samebits._diagnose.judge.judge import allowed_logit_gaps
from samebits._diagnose.judge.oracle import Block, Oracle
from samebits._diagnose.judge.resolve import refuse_mismatch
from samebits._diagnose.judge.sampler import (
    UNCHANGED,
    LogprobTransform,
    Repeats,
    Sample,
    contradicted,
    fit_transform,
    stated_penalties,
)
from samebits._diagnose.judge.scoring import (
    Recorded,
    Rows,
    grain_of,
    join,
    kept,
    recorded_in,
    score,
)
from samebits._diagnose.judge.storage import MANTISSA_BITS, storage_of, usual_grid
from samebits._diagnose.traces.trace import (
    BLOCK,
    CUTS,
    PENALTIES,
    UNLISTED,
    Detail,
    Floats,
    Sampling,
    Trace,
)

_RIVALS = 32  # of the oracle's best tokens, among which a penalty is taken to find the winner
_PASSED_OVER = 6  # times the baseline error: end-of-text led by more than rounding. Fitted
_FIT_ROWS, _HELD_ROWS = 48, 4 * BLOCK  # with values, that a transform is fitted to; and in all
# Chosen by judgement:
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
        self.steering = [key for sampling in self.stated for key, _ in sampling.steered_by]
        self.twins: dict[int, int] = {}  # the earlier sequence that each repeats exactly
        self.transforms: dict[_Group, LogprobTransform] = {}
        self.masked = 0  # rows of full logits that lack a token which no cut of the tail would take
        self.held: dict[_Group, list[tuple[int, Sample]]] = defaultdict(list)
        self.parts: dict[tuple[int, int], tuple[Rows, Choices]] = {}

    def add(self, block: Block, sequence: int) -> None:
        """Score a block, or hold it until there are enough rows to fit its group's transform."""
        generation = self.trace.generations[sequence]
        sample = recorded_in(generation, block), block, Repeats.before(block, generation.sampling)
        group = generation.sampling, generation.side
        self.held[group].append((sequence, sample))
        counts = [values.counts for held in self.held.values() for _, (values, _, _) in held]
        if group in self.transforms or _valued(self.held[group]) >= _FIT_ROWS:
            self._score_held(group)
        elif sum(map(len, counts)) > _HELD_ROWS:
            self._score_held(next(iter(self.held)))

    def _score_held(self, group: _Group) -> None:
        held = self.held.pop(group)
        if group not in self.transforms and _valued(held) >= _TOO_FEW_TO_FIT:
            self.transforms[group] = fit_transform([sample for _, sample in held], group[0])
        for sequence, sample in held:
            scored = self._score(sequence, sample, self.transforms.get(group, UNCHANGED))
            self.parts[sequence, sample[1].start] = scored

    def _score(
        self, sequence: int, sample: Sample, transform: LogprobTransform
    ) -> tuple[Rows, Choices]:
        recorded, block, seen = sample
        generation, dtype = self.trace.generations[sequence], self.oracle.yardstick
        if not (self.lone or transform.settings(CUTS)):  # then nothing accounts for a lone 0.0
            unknown = (recorded.counts == 1)[:, None] & (recorded.values == 0)
            recorded = replace(recorded, values=recorded.values.masked_fill(unknown, -torch.inf))
        # Raw logits in the engine's dtype have been through the same rounding as the baseline's.
        if not (transform.raw and self.storage.name == dtype):
            grain, stored = grain_of(recorded.values, self.storage), self.storage.name
            recorded = replace(recorded, grain=grain, coarse=stored not in (dtype, "fp32"))
        oracle = transform.penalised_rows(block.oracle, seen)
        baseline = [transform.penalised_rows(path, seen) for path in block.baseline]
        chosen = block.text.tokens[block.steps]
        penalised = replace(block, oracle=oracle, baseline=baseline)
        rows = score(transform.read(recorded, oracle), penalised, sequence, chosen)
        if generation.logits:
            self._count_masked(recorded, oracle, rows, generation.logits.width)

        tokens = torch.tensor(chosen, device=oracle.device)[:, None]
        ids = torch.cat([tokens, block.oracle.topk(min(_RIVALS, oracle.shape[1])).indices], 1)
        logits, repeats = kept(block.oracle.gather(1, ids)), seen.of(ids).cpu().numpy()
        # A minimum length or ignore_eos passes over end-of-text on purpose.
        ending = np.isin(ids.cpu().numpy(), self.ends)
        end_gap = logits[:, 1] - np.where(ending, logits, -np.inf).max(1)
        passed = ending[:, 1] & ~ending[:, 0] & (rows.logit_gap > _PASSED_OVER * rows.scale.mean())
        logits = np.where(ending & passed[:, None], -np.inf, logits)
        shown = transform.settings(PENALTIES)
        ways = [*([transform] * 2 if shown else stated_penalties(generation.sampling)), UNCHANGED]
        gaps = np.stack([gaps_under(way, logits, repeats) for way in ways], 1)
        value = recorded.value_of(tokens)
        raised = _against_sampler(value, oracle, tokens, transform)
        plain = _against_sampler(value, block.oracle, tokens, transform) if shown else raised
        may_be_sampled = not (generation.sampling.sampled or generation.forced)
        return replace(rows, logit_gap=np.where(passed, gaps[:, -1], rows.logit_gap)), Choices(
            _normalisers(block.oracle, may_be_sampled and bool(gaps.any())),
            logits,
            repeats,
            gaps,
            ranked=kept(recorded.counts) > 1,
            off_top=(kept(value) < kept(recorded.best()[0]))[:, 0] & ~passed,
            passed_over_end=passed,
            end_gap=end_gap,
            log_ratio=-plain[:, 0],
            raised=raised,
        )

    def _count_masked(self, recorded: Recorded, oracle: Tensor, rows: Rows, width: int) -> None:
        present, tokenizer = recorded.values.isfinite(), self.oracle.source.tokenizer
        hidden = oracle.masked_fill(present, -torch.inf)
        hidden[:, min(width, len(tokenizer) if tokenizer else width) :] = -torch.inf
        hidden[:, self.ends] = -torch.inf
        leads = kept(hidden.amax(1) - oracle.masked_fill(~present, torch.inf).amin(1))
        self.masked += int((leads > allowed_logit_gaps(rows, self.oracle.yardstick)).sum())

    def finding(self, greedy: bool) -> TraceFinding:
        """Judge all that was added. With `greedy`, the user vouches that nothing was sampled."""
        for group in list(self.held):
            self._score_held(group)
        parts = [self.parts[key] for key in sorted(self.parts)]
        rows = join([rows for rows, _ in parts])
        columns = ([getattr(part, f.name) for _, part in parts] for f in fields(Choices))
        choices = Choices(*map(np.concatenate, columns))
        dtype, is_moe = self.oracle.yardstick, self.oracle.source.is_moe
        applied = {k: v for shown in self.transforms.values() for k, v in shown.settings().items()}
        temperature, tempered = self._stated_temperature(greedy), "temperature" in applied
        decoding = judge_decoding(rows, choices, dtype, is_moe, temperature, greedy, tempered)
        judged, gaps, penalised, guess, sampled_at = decoding
        # Clean logprobs vouch for the prompts and the tokenizer, whatever was chosen.
        if judged.ratio is None or judged.ratio.value > LIMITS[dtype][1]:
            refuse_mismatch(self.trace, rows, self.oracle, sampled=bool(sampled_at))

        known = {k: v for s in self.stated for k, v in stated_penalties(s)[0].settings().items()}
        shown = {key: size for key, size in applied.items() if key in PENALTIES}
        penalties = guess.settings() or shown or (known if penalised or sampled_at else {})
        ignored = {k: v for s in self.stated for k, v in contradicted(s, guess.settings()).items()}
        for (sampling, _), transform in self.transforms.items():
            ignored |= contradicted(sampling, transform.settings())
        cut_may_explain = sampled_at and self._cut_may_explain(choices, temperature)
        if doubt := self._doubt(judged, ignored, bool(cut_may_explain)):
            if doubt.kind == "ignored_settings" and judged.reason.includes("penalty"):
                judged = replace(judged, reason=judged.reason.facts["claim"])  # it names that too
            judged = judged.mark_inconclusive(doubt)

        allowed = allowed_logit_gaps(rows, dtype)
        steps = np.stack([gaps, allowed, choices.end_gap, choices.passed_over_end], 1).tolist()
        by_sequence = defaultdict(list)
        for sequence, step in zip(rows.sequence.tolist(), steps, strict=True):
            by_sequence[sequence].append(Choice(*step))
        log_ratios = [choices.log_ratio[rows.sequence == number] for number in by_sequence]
        return TraceFinding(
            judged,
            longest=int(rows.position.max()),
            greedy=not sampled_at,
            sampled_at=None if sampled_at == math.inf else sampled_at,
            applied=applied,
            penalties=penalties,
            guessed=guess is not UNCHANGED,
            choices={**by_sequence, **{n: by_sequence[twin] for n, twin in self.twins.items()}},
            importance_ratio=importance_ratio(log_ratios),
            notes=tuple(self._notes(judged, known if penalties else {}, choices)),
        )

    def _stated_temperature(self, greedy: bool) -> float | None:
        """Return the hottest that is stated, or infinity if the model did not choose the tokens."""
        if self.steering or any(generation.forced for generation in self.trace.generations):
            return math.inf
        stated = [sampling.temperature for sampling in self.stated]
        hottest = 0.0 if greedy else max(max(temperature or 0, 0) for temperature in stated)
        return None if None in stated and not (greedy or hottest) else hottest

    def _doubt(self, judged: Judgement, ignored: Settings, cut_may_explain: bool) -> Finding | None:
        """Find a reason why this verdict may be down to something other than the engine's sums."""
        if judged.verdict != "fault" and ignored:
            return Finding("ignored_settings", settings=ignored)
        if judged.verdict == "rounding":
            return Finding("masked_logits", count=self.masked) if self.masked else None
        for name in dict.fromkeys(generation.weights for generation in self.trace.generations):
            if self.oracle.source.lacks_weights_of(name):
                return Finding("quantised_weights", name=name)
        if judged.verdict != "fault":
            return None
        if self.steering:
            return Finding("steered", names=self.steering)
        if UNLISTED in self.trace.unread:
            return Finding("unlisted_tokens")
        switch = self.oracle.source.rope_switch or math.inf
        if any(
            g.forced and len(g.prompt or ()) <= switch < len(g.prompt or ()) + g.length
            for g in self.trace.generations
        ):
            return Finding("rope_switch", length=switch)
        return Finding("maybe_cut") if cut_may_explain else None

    def _cut_may_explain(self, choices: Choices, temperature: float | None) -> bool:
        """Tell whether lone logprobs may be off through a top-p or top-k that is not stated."""
        settled = all(sampling.top_p is not None for sampling, _ in self.transforms)
        if choices.ranked.any() or settled or temperature == math.inf:
            return False
        raised, unexplained = np.nansum(np.abs(choices.raised), 0)
        return temperature is None or bool(unexplained <= _NO_CUT_EXPLAINS * raised)

    def _notes(self, judged: Judgement, known: Settings, choices: Choices) -> Iterator[Finding]:
        for (stated, _), transform in self.transforms.items():
            shown = transform.settings(("temperature", *PENALTIES))
            said = {key: size for key, size in shown.items() if getattr(stated, key) == size}
            known = known | said
            if unstated := {key: size for key, size in shown.items() if key not in said}:
                yield Finding("shown_settings", settings=unstated)
            if transform.raw and self.trace.detail is not Detail.LOGITS:
                yield Finding("raw_logits")
        if known:
            yield Finding("stated_settings", settings=known)
        if self.steering:
            yield Finding("not_chosen", names=self.steering)
        if self.twins:
            yield Finding("repeats", count=len(self.twins))
        if choices.passed_over_end.any():
            yield Finding("passed_over_end", count=int(choices.passed_over_end.sum()))
        dtype, stored = self.oracle.yardstick, self.storage.name
        if judged.ratio is None or dtype not in MANTISSA_BITS:
            return
        narrower = MANTISSA_BITS.get(stored, math.inf) < MANTISSA_BITS[dtype]
        if judged.ratio.value < _FAR_MORE_EXACT and dtype != "fp32":
            yield Finding("wider_dtype", dtype=dtype)
        elif judged.ratio.value > LIMITS[dtype][0]:
            if narrower or (dtype == "fp32" and usual_grid(self.trace)):
                yield Finding(
                    "narrower_dtype", dtype=dtype, stored=stored if narrower else "bf16 or fp16"
                )
            elif stored not in MANTISSA_BITS:
                yield Finding("printed_values", storage=stored)


def _valued(held: list[tuple[int, Sample]]) -> int:
    return sum(int((values.counts > 0).sum()) for _, (values, _, _) in held)


def _normalisers(oracle: Tensor, needed: bool) -> Floats:
    gaps = (oracle - oracle.amax(1, keepdim=True)).float()
    if not needed:  # the leaders hold enough of the sum where every choice is the best
        gaps = gaps.topk(min(_RIVALS, gaps.shape[1])).values
    # Clamped, because exp is slow where its result is subnormal.
    sums = [(gaps / t).clamp_(min=-80).exp_().sum(1) for t in TEMPERATURES.tolist()]
    return kept(torch.stack(sums, 1).log())


def _against_sampler(
    value: Tensor, oracle: Tensor, tokens: Tensor, transform: LogprobTransform
) -> Floats:
    """Return [R, 2]: how much higher the engine puts its token, and the part no cut explains."""
    logprobs = (oracle.double() / transform.temperature).log_softmax(1)
    truth = logprobs.gather(1, tokens)
    raised = (value - truth).where(value.isfinite() & (not transform.raw), torch.nan)
    # A cut that keeps a token keeps all that are likelier.
    most = -logprobs.masked_fill_(logprobs < truth, -torch.inf).logsumexp(1, keepdim=True)
    return kept(torch.cat([raised, raised - raised.clamp(min=0).minimum(most)], 1))
