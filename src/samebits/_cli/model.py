"""samebits model"""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from samebits._models import options
from samebits._models.checks import CHECKS, choose_checks
from samebits._models.prompts import read_prompts

_PROMPTS = 6
_TOKENS = 24


def command(
    model: options.Model,
    dtype: options.Dtype = None,
    check: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"{', '.join(CHECKS)}. May be repeated.")
    ] = None,
    invariant: Annotated[
        bool, Option("--invariant", help="Run the model inside samebits.invariant.")
    ] = False,
    prompts: options.Prompts = None,
    tokens: options.Tokens = _TOKENS,
    out: Annotated[
        Path | None, Option(help="Add the record to this file, not a new one in samebits-results/.")
    ] = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Compare a real model's cached, batched and speculative decoding with plain decoding."""
    checks, own_prompts = choose_checks(check), read_prompts(prompts) if prompts else None

    from samebits._cli.terminal import progress, say, say_command, warn
    from samebits._env import pick_device
    from samebits._models import loading
    from samebits._models.measure import Request, measure
    from samebits._models.telling import diagnosed, tell_record
    from samebits._record import failed, with_verdict
    from samebits._results import append_record, open_results
    from samebits._runner import open_destination

    place, source = pick_device(device), loading.open_model(model, trust_remote_code)
    ids = options.prompt_ids(source, own_prompts, _PROMPTS, tokens, warn)
    precision = loading.choose_dtype(source, dtype)
    if out:
        open_results(out, warn)  # a bad file is refused before the run, not after it
    with progress() as show:
        request = Request(source, precision, place, ids, tokens, checks, invariant)
        record = measure(request, show)
    try:
        destination = open_destination(out, record.run, False, place, warn)
        append_record(destination.path, record)
    finally:
        tell_record(record)
    say()
    say(f"Saved the record in {shlex.quote(str(destination.path))}.")
    same = {"dtype": dtype, "prompts": prompts, "tokens": tokens != _TOKENS and tokens}
    same |= {"device": device, "trust_remote_code": trust_remote_code}
    if suspects := diagnosed(record, "fault") or with_verdict(record, "differs"):
        say("To find where it starts:")
        say_command(options.command_line("locate", model, check=suspects[0], **same))
        if not invariant:
            say("To take rounding away:")
            say_command(options.command_line("model", model, invariant=True, **same))
    unchecked = len(with_verdict(record, "skipped")) == len(checks)
    raise typer.Exit(
        1 if failed(record) else 3 if unchecked or diagnosed(record, "inconclusive") else 0
    )
