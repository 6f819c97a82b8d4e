"""From trace files to a diagnosis, and what two traces show with no model. This needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from samebits._core.errors import Unsupported, UsageError
from samebits._core.suites.dtypes import FLOATS, dtype_name
from samebits._diagnose.findings import Finding, Verdict
from samebits._diagnose.judge import rules
from samebits._diagnose.judge.diagnosis import Diagnosis, TracePair
from samebits._diagnose.judge.pair import compare
from samebits._diagnose.judge.pairing import paired
from samebits._diagnose.judge.storage import ulp
from samebits._diagnose.traces.read import PLAIN_TEXT, read_trace
from samebits._diagnose.traces.trace import TYPICAL_LOGIT, Detail, Trace
from samebits._hf.prompts import read_prompts

# Correct fp32 engines differ by up to about 50 ULPs in their worst step.
_FP32_DRIFT = 1000 * float(ulp(TYPICAL_LOGIT, "fp32"))


def engine_dtype(model: str | None, dtype: str | None, quantised: bool = False) -> str | None:
    """Return our name for the dtype that an engine computed in, or refuse it."""
    dtype = dtype and dtype_name(dtype)
    if dtype and dtype not in FLOATS and not (quantised and dtype == "fp8"):
        raise UsageError(
            f"there is no baseline {dtype} path to compare with. Give the dtype of the engine's "
            f"activations ({', '.join(FLOATS)}), or two traces and --quantised"
        )
    if model is not None and not dtype:
        raise UsageError(f"a model needs --dtype, what the engine computed in: {', '.join(FLOATS)}")
    return dtype


def diagnose_files(
    paths: Sequence[Path],
    model: str | None = None,
    dtype: str | None = None,
    *,
    prompts: Path | None = None,
    greedy: bool = False,
    quantised: bool = False,
    width: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    on_progress: Callable[[str], None] = lambda text: None,
) -> Diagnosis:
    """Diagnose one or two trace files. `model` is a hub name, a folder or a GGUF file."""
    if quantised and len(paths) < 2:
        raise UsageError("--quantised judges one trace against another, so give two")
    dtype = engine_dtype(model, dtype, quantised)
    traces = [read_trace(path, width) for path in paths]
    traces = paired(traces, read_prompts(prompts) if prompts else None, prompts)
    if model is None or dtype is None:
        return diagnose_without_model(traces, dtype, quantised)

    from samebits._diagnose.judge.against_model import diagnose_with_model
    from samebits._hf.loading import open_model

    source = open_model(model, trust_remote_code)
    try:
        return diagnose_with_model(traces, source, dtype, greedy, quantised, device, on_progress)
    except Unsupported as reason:
        raise UsageError(str(reason)) from None


def diagnose_without_model(traces: list[Trace], dtype: str | None, quantised: bool) -> Diagnosis:
    pair = compare(traces[0], traces[1], dtype) if traces[1:] else None
    if traces[0].format == PLAIN_TEXT and (pair is None or pair.identical):
        raise UsageError(
            f"{traces[0].name} is not JSON, an array file or token ids. If it is generated text, "
            "add --prompts FILE, --model MODEL and --dtype DTYPE"
        )
    diagnosis = Diagnosis("inconclusive", Finding("lone_trace"), traces, pair, dtype=dtype)
    if pair is None:
        return diagnosis
    verdict, reason = _verdict(pair, traces, strict=dtype == "fp32" and not quantised)
    return replace(diagnosis, verdict=verdict, reason=reason)


def _verdict(pair: TracePair, traces: list[Trace], strict: bool) -> tuple[Verdict, Finding]:
    """Judge a pair with no model. Only `strict` fp32 has a drift that is surely too large."""
    if pair.identical:
        return "identical", Finding("identical", bare=traces[0].detail <= Detail.TOKENS)
    parted = len(pair.sequences) - pair.aligned
    steps = [s.first_divergence for s in pair.sequences if s.first_divergence is not None]
    counts = {"count": parted, "total": len(pair.sequences), "first": sorted(steps)[:1]}
    finding = Finding("parted" if parted else "aligned", **counts)
    if cause := rules.incomparable(pair, traces):
        return "inconclusive", finding.but(cause)
    if strict and (pair.unexplained_drift or 0) > _FP32_DRIFT:
        return "fault", Finding("fp32_drift", drift=pair.unexplained_drift)
    if cause := rules.unlike_logprobs(pair, traces):
        return "inconclusive", cause
    if not_finite := traces[0].not_finite or traces[1].not_finite:
        doubt = not_finite
    elif cause := rules.unexplained_parting(pair, traces):
        return "inconclusive", Finding("and", first=finding, second=cause)
    elif pair.unread_differences and not parted and not pair.max_drift:
        doubt = Finding("unread_differs", names=pair.unread_differences)
    elif pair.median_drift is None or (parted and not pair.max_drift):
        doubt = Finding("no_values")
    elif not pair.max_drift:
        doubt = Finding("one_sided_values")
    elif pair.printed_to:
        doubt = Finding("printed_drift", storage=pair.printed_to)
    else:
        doubt = Finding("no_baseline", drift=pair.max_drift)
    return "inconclusive", finding.but(doubt)
