"""The command `samebits locate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from samebits._cli import model_options
from samebits._core.errors import UsageError, describe, known
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._hf.prompts import read_prompts

_MAX_BATCH = _MAX_PADDING = 256


def command(
    model: model_options.Model,
    dtype: model_options.Dtype = None,
    check: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(MODEL_CHECKS)}.")
    ] = "cache",
    batch: Annotated[
        int | None, Option(metavar="N", min=1, max=_MAX_BATCH, help="The check's batch size.")
    ] = None,
    padding: Annotated[
        int | None, Option(metavar="N", min=0, max=_MAX_PADDING, help="Tokens of left padding.")
    ] = None,
    prompts: model_options.Prompts = None,
    tokens: model_options.Tokens = 16,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also draw a layer × token heatmap.")
    ] = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
) -> None:
    """Find the first module where a check differs from plain decoding, and the ops to blame."""
    import msgspec

    from samebits._report.output import check_page, save_page, write_output
    from samebits._report.terminal import progress, warn

    known("check", check, MODEL_CHECKS)
    check_page(out, "locate")
    if (batch or 1) > 1 and MODEL_CHECKS[check].batch_sizes == (1,):
        raise UsageError(f"transformers runs the check {check} at batch size 1 only")
    given = read_prompts(prompts) if prompts else None

    from samebits._core.records.environment import pick_device
    from samebits._diagnose.model.locate.search import locate_check
    from samebits._hf import loading
    from samebits._hf.session import Batching
    from samebits._report.model.heatmap import page
    from samebits._report.model.location import tell_location, worded_location

    place, source = pick_device(device), loading.open_model(model, trust_remote_code)
    ids = model_options.prompt_ids(source, given, model_options.PROMPTS, tokens, warn, padding or 0)
    precision = loading.choose_dtype(source, dtype)
    batching = None if batch is None and padding is None else Batching(batch or 1, padding or 0)
    try:
        with progress() as on_progress:
            on_progress(f"loading {source.name} in {precision}")
            loaded = loading.load_model(source, precision, place)
            located = locate_check(source, loaded, check, batching, ids, tokens, on_progress)
    except UsageError:
        raise
    except Exception as error:
        warn(f"{source.name} failed in {precision}: {describe(error)}")
        raise typer.Exit(1) from None
    location = worded_location(located)
    if as_json:
        write_output(f"{msgspec.json.encode(location).decode()}\n")
    else:
        tell_location(location)
    if out:
        save_page(out, page(location), quiet=as_json)
    failed = location.error or location.verdict == "nonfinite"
    raise typer.Exit(1 if failed else 3 if location.verdict == "inconclusive" else 0)
