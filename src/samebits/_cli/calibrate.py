"""samebits calibrate"""

from typing import Annotated

import typer
from typer import Option

from samebits._cli import model_options
from samebits._core.errors import Unsupported, UsageError
from samebits._hf.prompts import read_prompts


def command(
    model: model_options.Model,
    dtype: model_options.Dtype = None,
    prompts: model_options.Prompts = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Plant faults in a model, and see which the diagnosis catches."""
    given = read_prompts(prompts) if prompts else None

    from samebits._diagnose.findings import Finding
    from samebits._diagnose.judge.calibrate import PROMPTS, TOKENS, calibrate
    from samebits._diagnose.judge.oracle import Oracle
    from samebits._hf.loading import choose_dtype, load_model, open_model
    from samebits._report.diagnose.calibration import tell_calibration, tell_flaw
    from samebits._report.terminal import progress, warn

    source = open_model(model, trust_remote_code)
    dtype = choose_dtype(source, dtype)
    # One planted fault needs a position more than its tokens.
    ids = model_options.prompt_ids(source, given, PROMPTS, TOKENS + 1, warn)
    with progress() as on_progress:
        on_progress(f"loading {source.name}")
        try:
            oracle = Oracle(source, load_model(source, dtype, device))
            calibration = calibrate(oracle, ids, on_progress=on_progress)
        except Unsupported as reason:
            raise UsageError(f"cannot calibrate {source.name}: {reason}") from None
    if isinstance(calibration, Finding):
        tell_flaw(calibration)
        raise typer.Exit(3)
    tell_calibration(calibration, as_json)
    raise typer.Exit(1 if calibration.accused else 0)
