"""samebits probe"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._core.errors import UsageError, known
from samebits._core.records.record import Record, barely_tried, broken_claims, with_verdict
from samebits._core.records.server import SERVER_CHECKS

_TOKENS = 32
_CONCURRENCY = 8
_TIMEOUT = 60


def command(
    url: Annotated[
        str,
        Argument(help="An OpenAI-compatible server, such as http://localhost:8000."),
    ],
    model: Annotated[
        str | None, Option(metavar="NAME", help="By default the one that the server lists.")
    ] = None,
    prompts: model_options.Prompts = None,
    tokens: model_options.Tokens = _TOKENS,
    concurrency: Annotated[
        int, Option(metavar="N", min=2, max=256, help="The most requests to send at once.")
    ] = _CONCURRENCY,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add the record to this, not a new one in samebits-results/."),
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help="Exit 1 if rerun, batch or prefix differs. May be repeated."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest wait for one reply.")
    ] = _TIMEOUT,
    api_key_env: Annotated[
        str | None,
        Option(metavar="NAME", help="Send the server the key in this environment variable."),
    ] = None,
) -> None:
    """Find out whether a running server is deterministic."""
    from samebits._core.records.files import append_record, new_run_id, results_path, start_results
    from samebits._diagnose.probe.address import parse_address, public_model
    from samebits._diagnose.probe.probe import probe, record_of, save_traces
    from samebits._diagnose.probe.workload import PASSAGES, ProbePlan
    from samebits._hf.prompts import read_prompts
    from samebits._report import terminal
    from samebits._report.diagnose import probe as server

    named = {
        known("check", n.strip(), SERVER_CHECKS) for text in require or () for n in text.split(",")
    }
    if not 0 < timeout <= 86_400:
        raise UsageError("--timeout must be more than 0 seconds, and at most a day")
    address = parse_address(url, api_key_env)
    workload = ProbePlan(read_prompts(prompts) if prompts else list(PASSAGES), tokens, concurrency)
    run = new_run_id()
    if out:  # a bad file is refused before the probe, not after it
        start_results(out, run, terminal.warn)

    with terminal.progress() as show:
        probed = probe(address, model, workload, timeout, show, server.announce)

    traces = (out if out and out.is_file() else results_path(run)).parent / "traces" / run
    changed = {"model": model == public_model(model or "") and model, "api-key-env": api_key_env}
    changed |= {"prompts": prompts, "tokens": tokens != _TOKENS and tokens}
    changed["concurrency"] = concurrency != _CONCURRENCY and concurrency
    changed["timeout"] = timeout != _TIMEOUT and f"{timeout:g}"
    options = [word for key, value in changed.items() if value for word in (f"--{key}", str(value))]
    record = record_of(probed, run, [n for n in SERVER_CHECKS if n in named], options, traces)
    server.tell_probe(record)
    path = out or start_results(None, run, terminal.warn)
    append_record(path, record)
    save_traces(probed, traces)
    server.tell_files(record, path)
    raise typer.Exit(_status(record, stopped=bool(probed.seen.stopped)))


def _status(record: Record, stopped: bool) -> int:
    if broken_claims(record):
        return 1
    undecided = {*with_verdict(record, "skipped"), *barely_tried(record)}
    if record.claims:
        return 3 if stopped or undecided.intersection(record.claims) else 0
    return 3 if stopped or (undecided and not with_verdict(record, "differs")) else 0
