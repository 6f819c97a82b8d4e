"""Measures a model's checks for `samebits model`, and returns one record.

Three runs go to the judge that `samebits diagnose` uses: the run that was asked for, a re-run in
fp32, where rounding is too small to hide a fault, and a long context. A fault in any one counts.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from samebits._core.bits import Difference, digest
from samebits._core.busy import Watch
from samebits._core.errors import Unsupported, UsageError, describe, traceback_of
from samebits._core.records.build import new_record, timing_of
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.files import new_run_id
from samebits._core.records.model import Batched, Decoding, Divergence, Lookup
from samebits._core.records.record import Accuracy, CheckResult, Record
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.diagnosis import LIMITS
from samebits._diagnose.judge.judge import judge
from samebits._diagnose.judge.oracle import Oracle
from samebits._diagnose.judge.scoring import join
from samebits._diagnose.model.comparison import PathComparison
from samebits._diagnose.model.examine import SAME_BITS, CheckDiagnosis, Examiner
from samebits._diagnose.model.library_paths import NGRAMS
from samebits._diagnose.model.tally import Tally
from samebits._hf.loading import Source, load_model, model_env
from samebits._hf.paths import Text, greedy
from samebits._invariant.block import covering

_LONG_CONTEXT, _LONGEST_CONTEXT = 512, 1100  # the second is enough to pass a window of 1,024
_LONG_STEPS = 12
_RERUN_STEPS = 40  # in all, which is enough for the judge
_GROWTH = 6  # baseline error at a long context is about that at a short one
# fp32 has 2**13 times fp16's precision. A drift that keeps this share and size is no rounding.
_KEPT_SHARE, _KEPT_DRIFT = 1 / 8, 0.01
_MAX_FLIPS = 64  # listed in a record; all are counted
_CONTEXT_TOKENS = 8


@dataclass
class Measurement:
    """What to measure. `run` fills in the findings, from which the record's sentences are made."""

    source: Source
    dtype: str
    device: torch.device
    prompts: Sequence[Sequence[int]]
    tokens: int
    checks: Sequence[str]
    invariant: bool
    quick: bool  # without the re-run in fp32 and the long contexts
    evidence: dict[str, Finding] = field(default_factory=dict)  # by check
    accuracy: Finding | None = None  # of plain decoding
    uncovered: dict[str, None] = field(default_factory=dict)

    def run(self, on_progress: Callable[[str], None]) -> Record:
        kernel = "invariant" if self.invariant else "torch"
        shape = {"prompts": len(self.prompts), "tokens": self.tokens}
        sizes = ",".join(f"{key}={value}" for key, value in shape.items())
        try:
            fields = self._fields(on_progress)
        except UsageError:
            raise
        except Exception as error:
            causes = (Cause(kind=Kind.RAISED, detail=describe(error)),)
            fields = {"status": "error", "causes": causes, "traceback": traceback_of(error)}
        return new_record(
            self.device,
            model_env(self.device),
            case=f"model/{kernel}/{self.dtype}/{self.source.name},{sizes}",
            op="model",
            kernel=kernel,
            dtype=self.dtype,
            shape=shape,
            model=self.source.name,
            run=new_run_id(),
            input_digest=digest([repr([list(prompt) for prompt in self.prompts])]),
            sweep={"quick": True} if self.quick else {},
            **fields,
        )

    def _fields(self, on_progress: Callable[[str], None]) -> dict[str, Any]:
        run = self._start(on_progress)
        watch = Watch()
        run.generate(self.prompts, self.tokens)
        waited, disturbed = watch.read()
        ran = [name for name in run.checks if name not in run.crashes]
        run.checks = [name for name in ran if any(tally.rows for tally in run.tallies[name])]
        # The figures are taken now, before a re-run adds texts.
        results = {name: _check_result(self.source, run, name) for name in ran}
        tallies = {"decode": [run.plain]} | {name: run.tallies[name] for name in run.checks}
        timing = {"phase": "decode", "size": self.tokens, "unit": "tokens/s", "waited": waited}
        fields = {
            "max_logit_drift": max((results[n].max_abs or 0 for n in run.checks), default=None),
            "output_digest": run.plain.sha.hexdigest()[:16],
            "timings": tuple(
                timing_of(_seconds(schedules), 1, label=name, disturbed=disturbed, **timing)
                for name, schedules in tallies.items()
            ),
            **self._accuracy(run),
        }
        for name, diagnosis in self._diagnoses(run).items():
            results[name] = _with_diagnosis(results[name], diagnosis)
            self.evidence[name] = diagnosis.evidence
        crashes = list(run.crashes.values())
        return fields | {
            "status": "error" if crashes else "ok",
            "causes": tuple(crash.cause for crash in crashes),
            "traceback": crashes[0].traceback if crashes else None,
            "checks": {name: result for name, result in results.items() if name not in run.crashes},
            "claims": tuple(self.checks) if self._all_invariant else (),
            "uncovered": tuple(self.uncovered),
        }

    def _start(self, on_progress: Callable[[str], None]) -> PathComparison:
        on_progress(f"loading {self.source.name} in {self.dtype}")
        model = load_model(self.source, self.dtype, self.device)
        scope: Any = self._invariant if self.invariant else nullcontext
        with scope(model):
            list(greedy(model, self.prompts[0][:8], min(2, self.tokens)))  # warms up
        limit = self.source.position_limit
        return PathComparison(model, self.checks, self._oracle(model), scope, limit, on_progress)

    @contextmanager
    def _invariant(self, model: Any) -> Iterator[None]:
        with covering(model, grad=False) as coverage:
            yield
        self.uncovered |= dict.fromkeys(coverage.uncovered)

    @property
    def _all_invariant(self) -> bool:
        """Tell whether every op is invariant, so that any difference is a fault."""
        return self.invariant and not self.uncovered

    def _oracle(self, model: Any) -> Oracle | None:
        try:
            return Oracle(self.source, model)
        except Unsupported:
            return None

    def _accuracy(self, run: PathComparison) -> dict[str, Any]:
        """Judge plain decoding too, since logits that are all zero also have the same bits."""
        if run.oracle is None or run.oracle.flaw:
            return {}
        judged = judge(join(run.plain.evidence), self.dtype, is_moe=self.source.is_moe)
        self.accuracy = Finding("in_plain_decoding", finding=judged.reason)
        baseline = judged.baseline_error or 0.0
        bound = LIMITS[self.dtype][1] * baseline
        details = Accuracy(precision=self.dtype, torch_error=baseline, bound=bound, nonfinite=0)
        return {"accurate": judged.verdict != "fault", "error": judged.error, "accuracy": details}

    def _diagnoses(self, run: PathComparison) -> dict[str, CheckDiagnosis]:
        """Diagnose each check from the run itself, and then let the longer runs revise that."""
        examiner = Examiner(run, self.source.is_moe, self._all_invariant)
        same = [name for name in run.checks if not any(t.differs for t in run.tallies[name])]
        diagnoses = {name: examiner.examine(name) for name in run.checks}
        rerouted = {name: examiner.rerouted(name) for name in run.checks}
        # A fault needs no second look, unless rerouting in 16 bits hides its cause.
        cause_hidden = self.source.is_moe and self.dtype != "fp32" and not self._all_invariant
        run.checks = [n for n in diagnoses if cause_hidden or diagnoses[n].verdict != "fault"]
        if run.checks and not self.quick and not (run.oracle and run.oracle.flaw):
            for name, later in self._longer_runs(run, diagnoses).items():
                if later.verdict == "fault" or diagnoses[name].verdict != "fault":
                    diagnoses[name] = later
        for name, diagnosis in diagnoses.items():
            if name in same and diagnosis.verdict not in ("fault", "identical"):
                diagnoses[name] = SAME_BITS
            elif (seen := rerouted[name]) and not diagnosis.evidence.includes("likely"):
                rerouting = Finding("rerouted", **seen._asdict())
                diagnoses[name] = diagnosis.within("after_rerouting", rerouted=rerouting)
        return diagnoses

    def _longer_runs(
        self, run: PathComparison, before: dict[str, CheckDiagnosis]
    ) -> dict[str, CheckDiagnosis]:
        """Diagnose the checks again, at a long context and in fp32."""
        text, is_moe = _long_text(self.source, run.texts), self.source.is_moe
        length, checks = len(text.fed) + 1, [name for name in run.checks if MODEL_CHECKS[name].long]
        context = f"a context of {length:,} tokens"
        # The run's own dtype shows whether invariance holds that far, and if the error grows.
        long = run.restarted(run.model, run.oracle if self.dtype != "fp32" and not is_moe else None)
        if self._all_invariant or long.oracle:
            long.add([text], checks if self._all_invariant else (), context, rebatch=False)
        if long.oracle and (growth := _growth_with_position(run, long)):
            return dict.fromkeys(run.checks, CheckDiagnosis("fault", growth))
        if self.invariant and long.tallies:
            late = _examined(long, is_moe, self._all_invariant)
            return {name: late[name].within("at_context", length=length) for name in late}
        del long  # it holds the model
        if (rerun := self._rerun(run)) is None:
            return {}
        drifts = {name: (_drift(run, name), _drift(rerun, name)) for name in run.checks}
        rerun.add([text], checks, f"{context} in fp32", rebatch=False)
        diagnoses = _examined(rerun, is_moe, False)
        # fp32 overrules doubt in 16 bits, which is nearly always too few rows or rerouting.
        for name, diagnosis in diagnoses.items() if rerun is not run else ():
            diagnosis, (narrow, wide) = diagnosis.within("in_fp32"), drifts[name]
            kept = not is_moe and wide > max(_KEPT_SHARE * narrow, _KEPT_DRIFT)
            if kept and diagnosis.verdict != "fault":
                evidence = Finding("does_not_shrink", narrow=narrow, wide=wide)
                diagnosis = CheckDiagnosis("fault", evidence)
            elif diagnosis.verdict == "rounding":
                evidence = Finding("and", first=before[name].evidence, second=diagnosis.evidence)
                diagnosis = CheckDiagnosis("rounding", evidence)
            diagnoses[name] = diagnosis
        return diagnoses

    def _rerun(self, run: PathComparison) -> PathComparison | None:
        """Run the texts that drifted most in fp32. A run in fp32 is only lengthened, if need be."""
        if run.oracle is None:
            return None
        texts, rerun = _worst_texts(self.source, run), run
        if self.dtype != "fp32":
            device = run.oracle.wide.device
            run.model = run.oracle.model = run.oracle.wide = None  # makes room for fp64
            gc.collect()
            model = load_model(self.source, "fp32", device)
            if (oracle := self._oracle(model)) is None:
                return None
            rerun = run.restarted(model, oracle)
        if rerun.plain.tokens < sum(len(text.tokens) for text in texts):
            rerun.add(texts, run.checks, "re-run in fp32")
        return rerun


def _examined(run: PathComparison, is_moe: bool, all_invariant: bool) -> dict[str, CheckDiagnosis]:
    """Diagnose the checks that ran. One may have crashed, or been skipped for a long text."""
    examiner, left = Examiner(run, is_moe, all_invariant), set(run.checks) - run.crashes.keys()
    took = (name for name, tallies in run.tallies.items() if any(t.tokens for t in tallies))
    return {name: examiner.examine(name) for name in took if name in left}


def _drift(run: PathComparison, check: str) -> float:
    return max((tally.difference.max_abs for tally in run.tallies.get(check, ())), default=0.0)


def _long_text(source: Source, texts: Sequence[Text]) -> Text:
    """Put the run's own texts end to end, past the sliding window if that is within reach."""
    window = getattr(source.text_config, "sliding_window", None) or 0
    length = max(_LONG_CONTEXT, window + 64 if window + 64 <= _LONGEST_CONTEXT else 0)
    length = min(length, source.trained_length or length)
    ids = list(islice(cycle(t for text in texts for t in (*text.prompt, *text.tokens)), length))
    steps = min(_LONG_STEPS, length // 2)
    return Text(ids[:-steps], ids[-steps:])


def _worst_texts(source: Source, run: PathComparison) -> list[Text]:
    """Return the two texts that drifted most, lengthened if need be by repeating themselves."""
    tallies = [tally for schedules in run.tallies.values() for tally in schedules]

    def drift(number: int) -> float:
        return max((tally.drift_by_text.get(number, 0) for tally in tallies), default=0)

    worst = sorted(range(len(run.texts)), key=drift, reverse=True)[:2]
    texts = []
    for text in (run.texts[number] for number in worst):
        room = (source.position_limit or 2**31) - len(text.prompt)
        steps = min(_RERUN_STEPS // len(worst), room)
        tokens = islice(cycle([*text.tokens, *text.prompt]), max(steps, len(text.tokens)))
        texts.append(Text(text.prompt, list(tokens)))
    return texts


def _growth_with_position(run: PathComparison, long: PathComparison) -> Finding | None:
    """Look for rotary angles in 16 bits. They spoil every path alike, and fp32 cures them."""
    near, far = (np.median(join(side.plain.evidence).error) for side in (run, long))
    shortest = min(len(text.prompt) for text in run.texts)
    if not near > 0 or far <= _GROWTH * near or 4 * shortest > len(long.texts[0].prompt):
        return None
    return Finding("growing_error", growth=float(far / near), position=len(long.texts[0].fed))


def _seconds(tallies: Sequence[Tally]) -> list[float]:
    """Return the time of a new token, prefill included, for each batch of prompts."""
    return [seconds for tally in tallies if not tally.rebatched for seconds in tally.seconds]


def _check_result(source: Source, run: PathComparison, check: str) -> CheckResult:
    planned = run.tallies[check]
    tallies, main = [t for t in planned if t.rows], [t for t in planned if not t.rebatched]
    idle = "there was nothing to draft" if check == "ngram" else "it needs more tokens"
    skips = [tally.skipped for tally in planned if tally.skipped] or [idle] * (not tallies)
    causes = tuple(Cause(kind=Kind.NOT_APPLICABLE, detail=skip) for skip in skips[:1])
    if not tallies:
        return CheckResult(verdict="skipped", causes=causes)
    rows = sum(tally.rows for tally in tallies)
    total = sum((tally.difference for tally in tallies), Difference())
    flips = [flip for tally in tallies for flip in tally.flips]
    # Only the check's last path is repeated at other batch sizes and paddings.
    departed = [set(tally.departures) for tally in main]
    departed[-1].update(*(tally.departures for tally in planned[len(main) :]))
    aligned = tuple(len(run.texts) - len(texts) for texts in departed)
    short, long = main[0].departures, main[-1].departures
    disagreeing = sum(short.get(n) != long.get(n) for n in short | long)
    lookup = Lookup(lengths=NGRAMS, aligned_sequences=aligned, disagreeing_sequences=disagreeing)
    return CheckResult(
        verdict="differs" if any(tally.differs for tally in tallies) else "same",
        causes=causes,
        compared=total.compared,
        differing=total.differing,
        nonfinite=total.nonfinite,
        max_abs=total.max_abs,
        max_ulp=total.max_ulp,
        digest=digest(tally.sha.hexdigest() for tally in tallies),
        trials=len(planned),
        declined=sum(tally.skipped is not None for tally in planned),
        decoding=Decoding(
            rows=rows,
            identical_rows=sum(tally.identical_rows for tally in tallies),
            nonfinite_rows=sum(tally.nonfinite_rows for tally in tallies),
            mean_kl=sum(tally.total_kl for tally in tallies) / rows,
            max_kl=max(tally.max_kl for tally in tallies),
            flip_count=len(flips),
            tied_flips=sum(flip.margin == 0 for flip in flips),
            flips=tuple(flips[:_MAX_FLIPS]),
            sequences=len(run.texts) * len(main),
            aligned_sequences=sum(aligned),
            first_divergence=_first_divergence(source, run.texts, tallies),
            tokens_per_second=sum(t.tokens for t in main) / sum(t.total_seconds for t in main),
            drafting=main[0].drafting() if main[0].drafted else None,
            lookup=lookup if check == "ngram" else None,
            schedules=tuple(
                Batched(
                    batch=tally.batching.size if tally.batching else None,
                    padding=tally.batching.padding if tally.batching else None,
                    rows=tally.rows,
                    identical_rows=tally.identical_rows,
                    max_abs=tally.difference.max_abs,
                )
                for tally in tallies
            ),
        ),
    )


def _with_diagnosis(result: CheckResult, diagnosis: CheckDiagnosis) -> CheckResult:
    decoding = result.decoding
    assert decoding is not None
    faulty = [batching or (None, None) for batching in diagnosis.faulty]
    schedules = (replace(s, fault=(s.batch, s.padding) in faulty) for s in decoding.schedules)
    decoding = replace(decoding, schedules=tuple(schedules))
    return replace(result, diagnosis=diagnosis.verdict, decoding=decoding)


def _first_divergence(
    source: Source, texts: Sequence[Text], tallies: Sequence[Tally]
) -> Divergence | None:
    departures = [(d.step, n, d) for tally in tallies for n, d in tally.departures.items() if d]
    if not departures:
        return None
    step, number, departure = min(departures)
    text = texts[number]
    return Divergence(
        request=number,
        step=step,
        margin=departure.margin,
        context=source.spell([*text.prompt, *text.tokens[:step]][-_CONTEXT_TOKENS:]),
        plain=source.spell([text.tokens[step]]),
        other=source.spell([departure.token]),
    )
