"""samebits diagnose"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options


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
    from samebits._diagnose.judge.diagnose import diagnose_files
    from samebits._report.diagnose.diagnosis import tell_diagnosis
    from samebits._report.terminal import progress

    with progress() as on_progress:
        diagnosis = diagnose_files(
            [trace, other] if other else [trace],
            model,
            dtype,
            prompts=prompts,
            greedy=greedy,
            quantised=quantised,
            width=width,
            device=device,
            trust_remote_code=trust_remote_code,
            on_progress=on_progress,
        )
    raise typer.Exit(tell_diagnosis(diagnosis, as_json))
