"""The command `samebits model`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from samebits._cli import model_options
from samebits._core.suites.model_checks import MODEL_CHECKS, choose_checks
from samebits._hf.prompts import read_prompts


def command(
    model: model_options.Model,
    dtype: model_options.Dtype = None,
    check: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"{', '.join(MODEL_CHECKS)}. May be repeated."),
    ] = None,
    invariant: Annotated[
        bool, Option("--invariant", help="Run the model inside samebits.invariant.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="Skip the re-run in fp32 and the long contexts.")
    ] = False,
    prompts: model_options.Prompts = None,
    tokens: model_options.Tokens = 24,
    out: Annotated[
        Path | None, Option(help="Add the record to this file, not a new one in samebits-results/.")
    ] = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
) -> None:
    """Compare a real model's cached, batched and speculative decoding with plain decoding."""
    checks, given = choose_checks(check), read_prompts(prompts) if prompts else None

    from samebits._core.records.environment import pick_device
    from samebits._core.records.files import append_record, open_results, start_results
    from samebits._core.records.record import failed, with_verdict
    from samebits._diagnose.model.measure import Measurement
    from samebits._hf import loading
    from samebits._report.model.table import diagnosed, tell_next, tell_record, worded_record
    from samebits._report.terminal import progress, say, warn

    place, source = pick_device(device), loading.open_model(model, trust_remote_code)
    ids = model_options.prompt_ids(source, given, model_options.PROMPTS, tokens, warn)
    precision = loading.choose_dtype(source, dtype)
    if out:
        open_results(out, warn)  # a bad file is refused before the run, not after it
    measurement = Measurement(source, precision, place, ids, tokens, checks, invariant, quick)
    with progress() as on_progress:
        record = worded_record(measurement.run(on_progress), measurement)
    try:
        path = start_results(out, record.run, warn)
        append_record(path, record)
    finally:
        tell_record(record, measurement)
    say()
    say(f"Saved the record in {shlex.quote(str(path))}.")
    options = {"dtype": dtype, "prompts": prompts, "tokens": tokens, "device": device}
    tell_next(record, model, options | {"trust_remote_code": trust_remote_code})
    if failed(record) or record.uncovered:
        raise typer.Exit(1)
    unchecked = len(with_verdict(record, "skipped")) == len(checks)
    raise typer.Exit(3 if unchecked or diagnosed(record, "inconclusive") else 0)
