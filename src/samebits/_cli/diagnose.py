"""samebits diagnose"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._core.errors import UsageError
from samebits._core.suites.dtypes import FLOATS, dtype_name

EXIT_STATUS = {"identical": 0, "rounding": 0, "fault": 1, "inconclusive": 3}


def command(
    trace: Annotated[
        Path,
        Argument(
            help="Saved replies of any engine, an RL batch, generated text, token ids, pasted "
            "logprobs, or logits as .npy, .npz, .safetensors, .pt or raw float32."
        ),
    ],
    other: Annotated[
        Path | None, Argument(metavar="[TRACE]", help="A second trace of the same prompts.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model that ran: a hub name, a folder or a GGUF file.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="What the engine computed in: fp32, fp16 or bf16.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="The prompts that a trace lacks, as text or JSON Lines.")
    ] = None,
    greedy: Annotated[
        bool, Option("--greedy", help="Decoding was greedy: never put a token down to sampling.")
    ] = False,
    quantised: Annotated[
        bool,
        Option(
            "--quantised",
            "--quantized",
            help="Both traces share lossy weights: judge one against the other.",
        ),
    ] = False,
    width: Annotated[
        int | None, Option(metavar="N", min=2, help="Logits in a row, for a raw float32 file.")
    ] = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tell rounding from a fault, in the output of any engine."""
    from samebits._diagnose.judge.pair_verdict import diagnose_without_model
    from samebits._diagnose.judge.pairing import read_paired
    from samebits._report.diagnose.diagnosis import tell_diagnosis
    from samebits._report.terminal import progress

    if quantised and not other:
        raise UsageError("--quantised judges one trace against another, so give two")
    dtype = engine_dtype(model, dtype, quantised)
    traces = read_paired([trace, other] if other else [trace], prompts, width)
    if model is None or dtype is None:
        diagnosis = diagnose_without_model(traces, dtype, quantised)
    else:
        from samebits._diagnose.judge.against_model import diagnose_with_model
        from samebits._hf.loading import open_model

        with progress() as show:
            source = open_model(model, trust_remote_code)
            diagnosis = diagnose_with_model(traces, source, dtype, show, greedy, quantised, device)
    tell_diagnosis(diagnosis, as_json)
    raise typer.Exit(EXIT_STATUS[diagnosis.verdict])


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
