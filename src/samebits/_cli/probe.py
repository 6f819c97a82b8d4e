"""samebits probe"""

import re
import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._cli.diagnose import EXIT_STATUS, engine_dtype
from samebits._core.errors import UsageError, known
from samebits._core.records.cause import Kind
from samebits._core.records.record import Record, broken_claims, with_verdict
from samebits._core.records.server import PROBE_CHECKS, SERVER_CHECKS

if TYPE_CHECKING:
    from samebits._hf.loading import Source

_TOKENS = 32
_REPEATED = {"model", "prompts", "tokens", "concurrency", "timeout", "against"}
_REPEATED |= {"api_key_env", "against_key_env"}
# What --against takes for a URL. Anything else is a file, so that a typo reaches no host.
_URL = re.compile(r"\w+://|[^/]+:\d+(/|$)")


def command(
    context: typer.Context,
    url: Annotated[
        str, Argument(help="An OpenAI-compatible server, such as http://localhost:8000.")
    ],
    model: Annotated[str | None, Option(metavar="NAME", help="By default its only one.")] = None,
    prompts: model_options.Prompts = None,
    tokens: Annotated[
        int | None, Option(metavar="N", min=1, help=f"New tokens a prompt. By default {_TOKENS}.")
    ] = None,
    concurrency: Annotated[
        int, Option(metavar="N", min=2, max=256, help="The most requests to send at once.")
    ] = 8,
    against: Annotated[
        str | None,
        Option(metavar="URL|FILE", help="Compare with another server, or with an earlier probe."),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="End in a diagnosis, with this hub name, folder or GGUF file."
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="For --weights: fp32, fp16 or bf16.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add the record to this, not a new one in samebits-results/."),
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help="Exit 1 if rerun, batch, prefix or against differs."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest wait for one reply.")
    ] = 60,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop then, and keep what was measured.")
    ] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="Send the key in this environment variable.")
    ] = None,
    against_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The same, for the server in --against.")
    ] = None,
) -> None:
    """Find out whether a running server is deterministic, or agrees with another."""
    from samebits._core.records.files import append_record, new_run_id, results_path, start_results
    from samebits._diagnose.probe import results
    from samebits._diagnose.probe.address import parse_address, public_name
    from samebits._diagnose.probe.probe import Probe
    from samebits._diagnose.probe.verdicts import judge
    from samebits._diagnose.probe.workload import PASSAGES, ProbePlan
    from samebits._hf.prompts import read_prompts
    from samebits._report import terminal
    from samebits._report.diagnose import probe as report

    checks = PROBE_CHECKS if against else SERVER_CHECKS
    named = {known("check", n.strip(), checks) for text in require or () for n in text.split(",")}
    for option, seconds in (("--timeout", timeout), ("--time-limit", time_limit)):
        if seconds is not None and not 0 < seconds <= 86_400:
            raise UsageError(f"{option} must be more than 0 seconds, and at most a day")
    if (dtype and not weights) or (against_key_env and not against):
        raise UsageError("--dtype goes with --weights, and --against-key-env with --against")
    plan = ProbePlan(read_prompts(prompts) if prompts else PASSAGES, tokens or _TOKENS, concurrency)
    probe = Probe(parse_address(url, api_key_env), model, plan, timeout)
    if against is not None and _URL.match(against.strip()):
        probe.second = parse_address(against, against_key_env, "--against-key-env")
    elif against is not None:
        probe.repeat(results.read_earlier(Path(against)), bool(prompts), bool(tokens))
    if weights:  # a wrong model or --out is refused before the probe, not after it
        from samebits._hf.loading import open_model

        dtype = engine_dtype(weights, dtype)
        source = open_model(weights)
    run = new_run_id()
    if out:
        start_results(out, run, terminal.warn)

    with terminal.progress() as show:
        probe.run(time_limit, report.announce, lambda check: show(report.progress_text(check)))
    if probe.stopped and not probe.seen.trials["rerun"]:
        terminal.say(f"{report.stop_text(probe.stopped)} Nothing had been compared.", "bold")
        raise typer.Exit(130 if probe.stopped.amount == signal.SIGINT else 3)
    messages = dict.fromkeys(str(error) for error in probe.errors if error.server_text)
    for message in list(messages)[-3:]:
        terminal.warn(message)

    outcomes = judge(probe.seen, probe.theirs if against else None)
    folder = (out if out and out.is_file() else results_path(run)).parent / "traces" / run
    other = probe.clients[1].url if probe.second else against
    claims = tuple(check for check in checks if check in named)
    record = results.record_of(probe, outcomes, run, claims, other, folder)
    public = all(client.connection.address.is_public for client in probe.clients)
    public &= not model or model == public_name(model)
    record = report.worded_probe(record, outcomes, _repeat_command(context) if public else None)
    try:
        path = out or start_results(None, run, terminal.warn)
        append_record(path, record)
        results.save_traces(probe, outcomes, folder)
    finally:
        report.tell_probe(record)
    report.tell_files(path, folder)

    traces, status = results.traces_to_diagnose(record, folder), _status(record)
    # A user who stopped the probe does not want to wait for a diagnosis.
    if weights and dtype and (not probe.stopped or probe.stopped.kind is Kind.DECLINED):
        judged = _diagnose(traces, source, dtype)
        status = 1 if 1 in (status, judged) else max(status, judged)
    elif traces:
        report.tell_how_to_diagnose(traces, probe.clients[0].weights)
    raise typer.Exit(status)


def _repeat_command(context: typer.Context) -> str:
    """Return the command that sends the same requests again."""
    words = ["samebits", "probe", context.params["url"].strip()]
    for option in context.command.params:
        if option.name in _REPEATED and (value := context.params[option.name]) != option.default:
            words += [option.opts[0], str(value)]
    return shlex.join(words)


def _diagnose(traces: list[Path], source: "Source", dtype: str) -> int:
    """Print the diagnosis of a probe's traces, and return its exit status."""
    from samebits._diagnose.judge.against_model import diagnose_with_model
    from samebits._diagnose.judge.pairing import read_paired
    from samebits._report.diagnose.diagnosis import tell_diagnosis
    from samebits._report.terminal import progress, say

    say()
    if not traces:
        say("There is no diagnosis: the replies hold no logprobs, and none of them differ.")
        return 3
    with progress() as show:
        diagnosis = diagnose_with_model(read_paired(traces), source, dtype, show, greedy=True)
    tell_diagnosis(diagnosis)
    return EXIT_STATUS[diagnosis.verdict]


def _status(record: Record) -> int:
    if any(cause.amount == signal.SIGINT for cause in record.causes):
        return 130
    if broken_claims(record):
        return 1
    unknown = set(with_verdict(record, "skipped"))
    if record.causes or unknown & {*record.claims, "against"}:
        return 3
    return 3 if unknown and not (record.claims or with_verdict(record, "differs")) else 0
