"""samebits calibrate"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._core.errors import Unsupported, UsageError


def command(
    model: Annotated[str, Argument(help="A causal language model's hub name or folder.")],
    dtype: model_options.Dtype = None,
    prompts: Annotated[Path | None, Option(help="Your own prompts, as text or JSON Lines.")] = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Plant faults in a model, and see which the diagnosis catches."""
    from samebits._hf.prompts import default_prompt_ids, encode_prompts, read_prompts
    from samebits._report import terminal

    given = read_prompts(prompts) if prompts else None

    from samebits._diagnose.judge.calibrate.calibration import PROMPTS, TOKENS, calibrate
    from samebits._diagnose.judge.reference import Reference
    from samebits._hf.loading import check_length, choose_dtype, load_model, open_model
    from samebits._report.diagnose.calibration import tell

    source = open_model(model, trust_remote_code)
    dtype = choose_dtype(source, dtype)
    ids = encode_prompts(source, given) if given else default_prompt_ids(source, PROMPTS)
    longest = max(map(len, ids)) + TOKENS
    check_length(source, longest, f"the longest prompt with {TOKENS} more tokens", terminal.warn)
    with terminal.progress() as report:
        report(f"loading {source.name}")
        try:
            reference = Reference(source, load_model(source, dtype, device))
            found = calibrate(reference, ids, report=report)
        except Unsupported as reason:
            raise UsageError(f"cannot calibrate {source.name}: {reason}") from None
    if as_json:
        print(json.dumps(asdict(found), indent=2, allow_nan=False))
    else:
        tell(found)
    raise typer.Exit(1 if found.accused else 0)
