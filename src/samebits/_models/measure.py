"""`samebits model`: from a model's name to one record."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from samebits._base.bits import Difference, digest
from samebits._base.errors import Unsupported, UsageError, describe
from samebits._diagnose.evidence import join
from samebits._diagnose.judge import LIMITS, judge
from samebits._diagnose.reference import Reference, is_routed
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text, greedy
from samebits._invariant.block import covering
from samebits._models import diagnosis
from samebits._models.checks import NGRAMS
from samebits._models.comparison import PathComparison, Scope
from samebits._models.diagnosis import CheckDiagnosis, differs
from samebits._models.tally import MAX_FLIPS, Tally
from samebits._records.build import new_record, timing_of
from samebits._records.files import new_run_id
from samebits._records.record import (
    Accuracy,
    CheckResult,
    Decoding,
    Divergence,
    Lookup,
    Record,
    Timing,
)

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Request:
    source: Source
    dtype: str
    device: torch.device
    prompts: Sequence[Sequence[int]]
    tokens: int
    checks: Sequence[str]
    invariant: bool


def measure(request: Request, on_progress: Callable[[str], None]) -> Record:
    kernel = "invariant" if request.invariant else "torch"
    shape = {"prompts": len(request.prompts), "tokens": request.tokens}
    sizes = ",".join(f"{key}={value}" for key, value in shape.items())
    try:
        fields = _Measurement(request, on_progress).fields()
    except UsageError:
        raise
    except Exception as error:
        fields = {"status": "error", "reason": describe(error)}
    return new_record(
        request.device,
        case=f"model/{kernel}/{request.dtype}/{request.source.name},{sizes}",
        op="model",
        kernel=kernel,
        dtype=request.dtype,
        shape=shape,
        model=request.source.name,
        run=new_run_id(),
        input_digest=digest([repr([list(prompt) for prompt in request.prompts])]),
        **fields,
    )


class _Measurement:
    def __init__(self, request: Request, on_progress: Callable[[str], None]) -> None:
        self.request, self.source, self.on_progress = request, request.source, on_progress
        self.uncovered: dict[str, None] = {}

    def fields(self) -> dict[str, Any]:
        request = self.request
        run = self._start()
        run.decode(request.prompts, request.tokens)
        checks = {name: _result(self.source, run, name) for name in request.checks}
        measured = [name for name, result in checks.items() if result.verdict != "skipped"]
        tallies = {"decode": [run.plain]} | {name: run.tallies[name] for name in measured}
        fields = {
            "status": "ok",
            "max_logit_drift": max((checks[name].max_abs or 0 for name in measured), default=None),
            "output_digest": run.plain.sha.hexdigest()[:16],
            "timings": tuple(_timing(name, own, request.tokens) for name, own in tallies.items()),
            **self._accuracy(run),
        }
        for name, found in self._diagnoses(run, measured).items():
            checks[name] = msgspec.structs.replace(
                checks[name], diagnosis=found.verdict, evidence=found.evidence
            )
        claims = tuple(request.checks) if self._promised() else ()
        return fields | {"checks": checks, "claims": claims, "uncovered": tuple(self.uncovered)}

    def _start(self) -> PathComparison:
        request = self.request
        self.on_progress(f"loading {self.source.name} in {request.dtype}")
        model = load_model(self.source, request.dtype, request.device)
        block: Scope = self._invariant if request.invariant else nullcontext
        with block(model):
            list(greedy(model, request.prompts[0][:8], min(2, request.tokens)))  # warms up
        return PathComparison(
            model, request.checks, self._reference(model), block, self.on_progress
        )

    @contextmanager
    def _invariant(self, model: Any) -> Iterator[None]:
        with covering(model, on_gap=self.uncovered.setdefault):
            yield

    def _promised(self) -> bool:
        return self.request.invariant and not self.uncovered

    def _reference(self, model: Any) -> Reference | None:
        try:
            return Reference(self.source, model)
        except Unsupported:
            return None

    def _accuracy(self, run: PathComparison) -> dict[str, Any]:
        """Same bits prove little alone: logits that are all zero have them too."""
        if run.reference is None:
            return {}
        dtype = self.request.dtype
        found = judge(join(run.plain.evidence), dtype, routed=is_routed(self.source))
        baseline = found.baseline_error or 0.0
        return {
            "accurate": found.verdict != "fault",
            "error": found.error,
            "accuracy": Accuracy(
                precision=dtype,
                torch_error=baseline,
                bound=LIMITS[dtype][1] * baseline,
                nonfinite=0,
                worst=f"plain decoding: {found.reason}",
            ),
        }

    def _diagnoses(self, run: PathComparison, checks: list[str]) -> dict[str, CheckDiagnosis]:
        if not checks:
            return {}
        run.checks = checks
        differing = {name for name in checks if differs(run.tallies[name])}
        text = diagnosis.long_text(self.source, run.texts)
        long = self._probe(run, text)
        if long.reference is not None and (growth := diagnosis.growth_with_position(run, long)):
            return dict.fromkeys(checks, CheckDiagnosis("fault", growth))
        if self._promised():
            return {name: diagnosis.under_invariance(run, long, name) for name in checks}

        del long  # it holds the model
        rerun, found = self._rerun(run, text), {}
        for name in checks:
            found[name] = diagnosis.diagnose(self.source, self.request.dtype, run, rerun, name)
            if name not in differing and found[name].verdict != "fault":
                found[name] = CheckDiagnosis("identical", "every row has the same bits")
        return found

    def _probe(self, run: PathComparison, text: Text) -> PathComparison:
        """A long context in the run's own dtype: for bits if promised, and for growing error."""
        judged = run.model.dtype != torch.float32 and not is_routed(self.source)
        checks = run.checks if self._promised() else ()
        reference = run.reference if judged else None
        long = PathComparison(run.model, checks, reference, run.block, self.on_progress)
        if checks or reference is not None:
            long.follow([text], f"{len(text.fed) + 1:,}-token context", diagnosis.NOT_PROBED_LONG)
        return long

    def _rerun(self, run: PathComparison, text: Text) -> PathComparison | None:
        if run.reference is None:
            return None
        texts = diagnosis.rerun_texts(self.source, run)
        if self.request.dtype == "fp32":
            rerun = run
        else:
            device = run.reference.wide.device
            run.model = run.reference.model = run.reference.wide = None  # makes room for fp64
            gc.collect()
            model = load_model(self.source, "fp32", device)
            if (reference := self._reference(model)) is None:
                return None
            rerun = PathComparison(model, run.checks, reference, run.block, self.on_progress)
        if rerun.plain.tokens < sum(len(own.tokens) for own in texts):
            rerun.follow(texts, "re-run in fp32")
        label = f"{len(text.fed) + 1:,}-token context in fp32"
        rerun.follow([text], label, diagnosis.NOT_PROBED_LONG)
        return rerun


def _result(source: Source, run: PathComparison, check: str) -> CheckResult:
    tallies = run.tallies[check]
    if reason := next((tally.skipped for tally in tallies if tally.skipped), None):
        return CheckResult(verdict="skipped", reason=reason)
    rows = sum(tally.rows for tally in tallies)
    if not rows:
        reason = "there was nothing to draft" if check == "ngram" else "it needs more tokens"
        return CheckResult(verdict="skipped", reason=reason)
    total = sum((tally.difference for tally in tallies), Difference())
    flips = [flip for tally in tallies for flip in tally.flips]
    aligned = [len(run.texts) - len(tally.departures) for tally in tallies]
    return CheckResult(
        verdict="differs" if total.differing else "same",
        compared=total.compared,
        differing=total.differing,
        nonfinite=total.nonfinite,
        max_abs=total.max_abs,
        max_ulp=total.max_ulp,
        digest=digest(tally.sha.hexdigest() for tally in tallies),
        decoding=Decoding(
            rows=rows,
            identical_rows=sum(tally.identical_rows for tally in tallies),
            mean_kl=sum(tally.total_kl for tally in tallies) / rows,
            max_kl=max(tally.max_kl for tally in tallies),
            flip_count=len(flips),
            tied_flips=sum(flip.margin == 0 for flip in flips),
            flips=tuple(flips[:MAX_FLIPS]),
            sequences=len(run.texts) * len(tallies),
            aligned_sequences=sum(aligned),
            first_divergence=_first_divergence(source, run.texts, tallies),
            tokens_per_second=_tokens_per_second(tallies),
            drafting=tallies[0].drafting(),
            lookup=_lookup(tallies, aligned) if check == "ngram" else None,
        ),
    )


def _first_divergence(
    source: Source, texts: Sequence[Text], tallies: Sequence[Tally]
) -> Divergence | None:
    departures = [(found, n) for tally in tallies for n, found in tally.departures.items()]
    if not departures:
        return None
    found, number = min(departures, key=lambda pair: (pair[0].step, pair[1]))
    text = texts[number]
    return Divergence(
        request=number,
        step=found.step,
        margin=found.margin,
        context=source.spell([*text.prompt, *text.tokens[: found.step]][-_CONTEXT_TOKENS:]),
        plain=source.spell([text.tokens[found.step]]),
        other=source.spell([found.token]),
    )


def _lookup(tallies: Sequence[Tally], aligned: Sequence[int]) -> Lookup:
    short, long = (tally.departures for tally in tallies)
    return Lookup(
        lengths=NGRAMS,
        aligned_sequences=tuple(aligned),
        disagreeing_sequences=sum(short.get(n) != long.get(n) for n in short | long),
    )


def _tokens_per_second(tallies: Sequence[Tally]) -> float:
    return sum(tally.tokens for tally in tallies) / sum(tally.total_seconds for tally in tallies)


def _timing(label: str, tallies: Sequence[Tally], tokens: int) -> Timing:
    """Per new token, the prompt's prefill included. Each batch of prompts gives one sample."""
    samples = [seconds for tally in tallies for seconds in tally.seconds]
    return timing_of(samples, 1, label=label, phase="decode", size=tokens, unit="tokens/s")
