"""samebits diagnose"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._core.errors import Unsupported, UsageError
from samebits._core.suites.dtypes import FLOATS, dtype_name

_EXIT = {"identical": 0, "rounding": 0, "fault": 1, "inconclusive": 3}


def command(
    trace: Annotated[
        Path,
        Argument(
            help="JSON Lines; replies or streams from OpenAI, vLLM, SGLang, llama.cpp, Ollama or "
            "TGI; token ids; or logits as .npy, .npz, .safetensors, .pt or raw float32."
        ),
    ],
    other: Annotated[
        Path | None, Argument(metavar="[TRACE]", help="A second trace of the same prompts.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The hub name or folder of the model, to rescore with.")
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
    from samebits._diagnose.judge.diagnosis import diagnose_without_model
    from samebits._diagnose.judge.pairing import paired
    from samebits._diagnose.traces.read import read_trace
    from samebits._hf.prompts import read_prompts
    from samebits._report import terminal
    from samebits._report.diagnose import diagnosis

    if quantised and other is None:
        raise UsageError("--quantised judges one trace against another, so give two")
    dtype = dtype and dtype_name(dtype)
    if dtype and dtype not in FLOATS and not (quantised and dtype == "fp8"):
        raise UsageError(
            f"there is no baseline {dtype} path to compare with. Give the dtype of the engine's "
            f"activations ({', '.join(FLOATS)}), or two traces and --quantised"
        )
    if model is not None and not dtype:
        raise UsageError(f"--model needs --dtype, what the engine computed in: {', '.join(FLOATS)}")
    traces = [read_trace(path, width) for path in (trace, other) if path is not None]
    traces = paired(traces, read_prompts(prompts) if prompts else None, prompts)

    if model is None or dtype is None:
        found = diagnose_without_model(traces, dtype, quantised)
    else:
        from samebits._diagnose.judge.against_model import diagnose_with_model
        from samebits._hf.loading import open_model

        with terminal.progress() as report:
            source = open_model(model, trust_remote_code)
            try:
                found = diagnose_with_model(
                    traces,
                    source,
                    dtype,
                    greedy=greedy,
                    quantised=quantised,
                    device=device,
                    report=report,
                )
            except Unsupported as reason:
                raise UsageError(str(reason)) from None

    for warning in diagnosis.warnings(found):
        terminal.warn(warning)
    if as_json:
        print(json.dumps(diagnosis.as_json(found), indent=2, allow_nan=False))
    else:
        diagnosis.tell(found)
    raise typer.Exit(_EXIT[found.verdict])
