"""`samebits model`: from a model's name to one record."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from samebits._core.bits import digest
from samebits._core.errors import Unsupported, UsageError, describe, traceback_of
from samebits._core.records.build import new_record
from samebits._core.records.files import new_run_id
from samebits._core.records.record import Accuracy, Record
from samebits._diagnose.judge.evidence import join
from samebits._diagnose.judge.judge import LIMITS, judge
from samebits._diagnose.judge.reference import Reference, is_routed
from samebits._diagnose.model import diagnosis
from samebits._diagnose.model.comparison import Crash, PathComparison, Scope
from samebits._diagnose.model.diagnosis import CheckDiagnosis, Examiner
from samebits._diagnose.model.results import check_result, timing, with_diagnosis
from samebits._diagnose.model.versions import model_env
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import greedy
from samebits._invariant.block import covering


@dataclass(frozen=True)
class Request:
    source: Source
    dtype: str
    device: torch.device
    prompts: Sequence[Sequence[int]]
    tokens: int
    checks: Sequence[str]
    invariant: bool
    quick: bool  # without the re-run in fp32 and the long contexts


def measure(request: Request, on_progress: Callable[[str], None]) -> Record:
    kernel = "invariant" if request.invariant else "torch"
    shape = {"prompts": len(request.prompts), "tokens": request.tokens}
    sizes = ",".join(f"{key}={value}" for key, value in shape.items())
    try:
        fields = _Measurement(request, on_progress).fields()
    except UsageError:
        raise
    except Exception as error:
        fields = {"status": "error", "reason": describe(error), "traceback": traceback_of(error)}
    return new_record(
        request.device,
        model_env(request.device),
        case=f"model/{kernel}/{request.dtype}/{request.source.name},{sizes}",
        op="model",
        kernel=kernel,
        dtype=request.dtype,
        shape=shape,
        model=request.source.name,
        run=new_run_id(),
        input_digest=digest([repr([list(prompt) for prompt in request.prompts])]),
        sweep={"quick": True} if request.quick else {},
        **fields,
    )


class _Measurement:
    def __init__(self, request: Request, on_progress: Callable[[str], None]) -> None:
        self.request, self.source, self.on_progress = request, request.source, on_progress
        self.routed = is_routed(self.source)
        self.uncovered: dict[str, None] = {}
        self.crashes: dict[str, Crash] = {}

    def fields(self) -> dict[str, Any]:
        request = self.request
        run = self._start()
        run.decode(request.prompts, request.tokens)
        results = {name: check_result(self.source, run, name) for name in self._left(run.checks)}
        run.checks = measured = [name for name, own in results.items() if own.decoding]
        tallies = {"decode": [run.plain]} | {name: run.tallies[name] for name in measured}
        fields = {
            "status": "ok",
            "max_logit_drift": max((results[name].max_abs or 0 for name in measured), default=None),
            "output_digest": run.plain.sha.hexdigest()[:16],
            "timings": tuple(timing(name, own, request.tokens) for name, own in tallies.items()),
            **self._accuracy(run),
        }
        for name, found in self._diagnoses(run).items():
            results[name] = with_diagnosis(results[name], found)
        if crashes := self.crashes.values():
            reason = "\n".join(crash.reason for crash in crashes)
            fields |= {
                "status": "error",
                "reason": reason,
                "traceback": next(iter(crashes)).traceback,
            }
        return fields | {
            "checks": {name: results[name] for name in self._left(results)},
            "claims": tuple(request.checks) if self._promised() else (),
            "uncovered": tuple(self.uncovered),
        }

    def _left(self, checks: Iterable[str]) -> list[str]:
        return [name for name in checks if name not in self.crashes]

    def _start(self) -> PathComparison:
        request = self.request
        self.on_progress(f"loading {self.source.name} in {request.dtype}")
        model = load_model(self.source, request.dtype, request.device)
        block: Scope = self._invariant if request.invariant else nullcontext
        with block(model):
            list(greedy(model, request.prompts[0][:8], min(2, request.tokens)))  # warms up
        limit, reference = self.source.position_limit, self._reference(model)
        return PathComparison(
            model, request.checks, reference, block, limit, self.on_progress, self.crashes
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
        found = judge(join(run.plain.evidence), dtype, routed=self.routed)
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

    def _diagnoses(self, run: PathComparison) -> dict[str, CheckDiagnosis]:
        """Of the run itself, unless a long context or the re-run in fp32 knows better."""
        examiner = Examiner(run, self.routed, self._promised())
        same = [name for name in run.checks if not diagnosis.differs(run.tallies[name])]
        found = {name: examiner.examine(name) for name in run.checks}
        rerouted = {name: examiner.rerouted(name) for name in run.checks}
        # A fault needs no second look, unless rerouting in 16 bits hides its cause.
        veiled = self.routed and self.request.dtype != "fp32" and not self._promised()
        run.checks = [name for name in found if veiled or found[name].verdict != "fault"]
        if run.checks and not self.request.quick:
            for name, later in self._looked_further(run, found).items():
                if later.verdict == "fault" or found[name].verdict != "fault":
                    found[name] = later
        for name, own in found.items():
            if name in same and own.verdict not in ("fault", "identical"):
                found[name] = CheckDiagnosis("identical", "every row has the same bits")
            elif rerouted[name] and "Likely kind" not in own.evidence:
                evidence = f"{own.evidence}. In the text that drifted most, {rerouted[name]}"
                found[name] = replace(own, evidence=evidence)
        return found

    def _looked_further(
        self, run: PathComparison, before: dict[str, CheckDiagnosis]
    ) -> dict[str, CheckDiagnosis]:
        text = diagnosis.long_text(self.source, run.texts)
        context = f"a context of {len(text.fed) + 1:,} tokens"
        # In the run's own dtype: for the bits if they are promised, and for a growing error.
        judged = run.model.dtype != torch.float32 and not self.routed
        long = run.anew(run.model, run.reference if judged else None)
        long.checks = run.checks if self._promised() else ()
        if long.checks or long.reference:
            long.probe(text, context)
        if long.reference and (growth := diagnosis.growth_with_position(run, long)):
            return dict.fromkeys(run.checks, CheckDiagnosis("fault", growth))
        if self._promised():
            late = Examiner(long, self.routed, True)
            found = {name: late.examine(name) for name in self._left(_took(long))}
            return {
                name: replace(
                    own,
                    evidence=f"at {context}, {own.evidence}"
                    if own.verdict == "fault"
                    else f"{own.evidence}, also at {context}",
                )
                for name, own in found.items()
            }

        del long  # it holds the model
        if (rerun := self._rerun(run)) is None:
            return {}
        rerun.probe(text, f"{context} in fp32")
        examiner = Examiner(rerun, self.routed, False)
        found = {name: examiner.examine(name) for name in self._left(_took(rerun))}
        if rerun is run:
            return found
        # fp32 overrules doubt in 16 bits, which is nearly always too few rows or rerouting.
        for name, own in found.items():
            first = f"{before[name].evidence}; " if own.verdict == "rounding" else ""
            found[name] = replace(own, evidence=f"{first}re-run in fp32, {own.evidence}")
        return found

    def _rerun(self, run: PathComparison) -> PathComparison | None:
        """The texts that drifted most, in fp32. A run in fp32 is only lengthened, if need be."""
        if run.reference is None:
            return None
        texts, rerun = diagnosis.rerun_texts(self.source, run), run
        if self.request.dtype != "fp32":
            device = run.reference.wide.device
            run.model = run.reference.model = run.reference.wide = None  # makes room for fp64
            gc.collect()
            model = load_model(self.source, "fp32", device)
            if (reference := self._reference(model)) is None:
                return None
            rerun = run.anew(model, reference)
        if rerun.plain.tokens < sum(len(own.tokens) for own in texts):
            rerun.follow(texts, "re-run in fp32")
        return rerun


def _took(run: PathComparison) -> list[str]:
    """The checks that got through some text. A short one may pass where a long one cannot."""
    return [name for name in run.checks if any(own.tokens for own in run.tallies.get(name, ()))]
