"""samebits diagnose"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._base.errors import Unsupported, UsageError
from samebits._cli import model_options
from samebits._suites.dtypes import FLOATS, dtype_name

_EXIT = {"identical": 0, "rounding": 0, "fault": 1, "inconclusive": 3}


def command(
    trace: Annotated[
        Path,
        Argument(
            help="JSON Lines; OpenAI, vLLM, llama.cpp or SGLang replies; token ids; or logits as "
            ".npy, .npz, .safetensors or .pt."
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
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Tell rounding from a fault, in the output of any engine."""
    from samebits._cli.render import diagnosis, terminal
    from samebits._diagnose.diagnosis import diagnose_without_model, with_prompts
    from samebits._hf.prompts import read_prompts
    from samebits._traces.read import read_trace

    if dtype is not None and (dtype := dtype_name(dtype)) not in FLOATS:
        raise UsageError(
            f"there is no baseline {dtype} path to compare with. Give the dtype of the engine's "
            f"activations ({', '.join(FLOATS)}); quantisation then shows as a fault"
        )
    if model is not None and dtype is None:
        raise UsageError(f"--model needs --dtype, what the engine computed in: {', '.join(FLOATS)}")
    traces = [read_trace(path) for path in (trace, other) if path is not None]
    traces = with_prompts(traces, read_prompts(prompts) if prompts else None, prompts)

    if model is None or dtype is None:
        found = diagnose_without_model(traces, dtype)
    else:
        from samebits._diagnose.against_model import diagnose_with_model
        from samebits._hf.loading import open_model

        with terminal.progress() as report:
            source = open_model(model, trust_remote_code)
            try:
                found = diagnose_with_model(
                    traces, source, dtype, greedy=greedy, device=device, report=report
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
