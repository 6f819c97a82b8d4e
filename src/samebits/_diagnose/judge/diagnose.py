"""From trace files to a diagnosis."""

from collections.abc import Callable, Sequence
from pathlib import Path

from samebits._core.errors import Unsupported, UsageError
from samebits._core.suites.dtypes import FLOATS, dtype_name
from samebits._diagnose.judge.diagnosis import Diagnosis, diagnose_without_model
from samebits._diagnose.judge.pairing import paired
from samebits._diagnose.traces.read import read_trace
from samebits._hf.prompts import read_prompts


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
        return diagnose_with_model(
            traces,
            source,
            dtype,
            greedy=greedy,
            quantised=quantised,
            device=device,
            report=on_progress,
        )
    except Unsupported as reason:
        raise UsageError(str(reason)) from None
