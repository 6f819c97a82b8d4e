"""samebits model"""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from samebits._cli import model_options
from samebits._diagnose.model.checks import CHECKS, choose_checks
from samebits._hf.prompts import read_prompts

_PROMPTS = 6
_TOKENS = 24


def command(
    model: model_options.Model,
    dtype: model_options.Dtype = None,
    check: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"{', '.join(CHECKS)}. May be repeated.")
    ] = None,
    invariant: Annotated[
        bool, Option("--invariant", help="Run the model inside samebits.invariant.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="Skip the re-run in fp32 and the long contexts.")
    ] = False,
    prompts: model_options.Prompts = None,
    tokens: model_options.Tokens = _TOKENS,
    out: Annotated[
        Path | None, Option(help="Add the record to this file, not a new one in samebits-results/.")
    ] = None,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
) -> None:
    """Compare a real model's cached, batched and speculative decoding with plain decoding."""
    checks, own_prompts = choose_checks(check), read_prompts(prompts) if prompts else None

    from samebits._core.records.environment import pick_device
    from samebits._core.records.files import append_record, open_results, start_results
    from samebits._core.records.record import failed, with_verdict
    from samebits._diagnose.model.measure import Request, measure
    from samebits._hf import loading
    from samebits._report.model.table import diagnosed, schedule_to_locate, tell_record
    from samebits._report.terminal import progress, say, say_command, warn

    place, source = pick_device(device), loading.open_model(model, trust_remote_code)
    ids = model_options.prompt_ids(source, own_prompts, _PROMPTS, tokens, warn)
    precision = loading.choose_dtype(source, dtype)
    if out:
        open_results(out, warn)  # a bad file is refused before the run, not after it
    with progress() as show:
        request = Request(source, precision, place, ids, tokens, checks, invariant, quick)
        record = measure(request, show)
    try:
        path = start_results(out, record.run, warn)
        append_record(path, record)
    finally:
        tell_record(record)
    say()
    say(f"Saved the record in {shlex.quote(str(path))}.")
    same = {"dtype": dtype, "prompts": prompts, "tokens": tokens != _TOKENS and tokens}
    same |= {"device": device, "trust_remote_code": trust_remote_code}
    if suspects := diagnosed(record, "fault") or with_verdict(record, "differs"):
        say("To find where it starts:")
        where = {"check": suspects[0], **schedule_to_locate(record.checks[suspects[0]])}
        say_command(model_options.command_line("locate", model, **where, **same))
        if not invariant and not diagnosed(record, "fault"):
            say("To take rounding away:")
            say_command(
                model_options.command_line("model", model, invariant=True, quick=quick, **same)
            )
    unchecked = len(with_verdict(record, "skipped")) == len(checks)
    raise typer.Exit(
        1 if failed(record) else 3 if unchecked or diagnosed(record, "inconclusive") else 0
    )
