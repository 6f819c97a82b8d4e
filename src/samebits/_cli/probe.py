"""samebits probe"""

import re
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._cli import model_options
from samebits._core.errors import UsageError, known
from samebits._core.records.record import Record, broken_claims, with_verdict
from samebits._core.records.server import PROBE_CHECKS, SERVER_CHECKS

_TOKENS, _CONCURRENCY, _TIMEOUT = 32, 8, 60
# Anything else is a file, so that a mistyped folder is never taken for a host and sent prompts.
_URL = re.compile(r"\w+://|[^/]+:\d+(/|$)")


def command(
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
    ] = _CONCURRENCY,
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
    ] = _TIMEOUT,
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
    from samebits._diagnose.probe.address import parse_address, public_model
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
    if weights:
        from samebits._diagnose.judge.diagnose import diagnose_files, engine_dtype
        from samebits._hf.loading import open_model
        from samebits._report.diagnose.diagnosis import tell_diagnosis

        dtype = engine_dtype(weights, dtype)
        open_model(weights)  # a wrong name is refused before the probe, not after it
    address = parse_address(url, api_key_env)
    plan = ProbePlan(read_prompts(prompts) if prompts else PASSAGES, tokens or _TOKENS, concurrency)
    probe = Probe(address, model, plan, timeout)
    if against is not None and _URL.match(against.strip()):
        probe.second = parse_address(against, against_key_env, "--against-key-env")
    elif against is not None:
        probe.repeat(results.read_earlier(Path(against)), bool(prompts), bool(tokens))
    run = new_run_id()
    if out:  # a bad file is refused before the probe, not after it
        start_results(out, run, terminal.warn)

    with terminal.progress() as show:
        probe.run(time_limit, report.announce, lambda check: show(report.progress_text(check)))
    if probe.stopped and not probe.seen.completed("rerun"):
        terminal.say(f"{report.stop_text(probe.stopped)} Nothing had been compared.", "bold")
        raise typer.Exit(130 if probe.stopped.amount == signal.SIGINT else 3)

    findings = judge(probe.seen, probe.theirs if against else None)
    folder = (out if out and out.is_file() else results_path(run)).parent / "traces" / run
    other = probe.clients[1].url if probe.second else against
    claims = tuple(check for check in checks if check in named)
    record = results.record_of(probe, findings, run, claims, other, folder)
    options: dict[str, object] = {"model": model, "prompts": prompts, "tokens": tokens}
    options["concurrency"] = concurrency != _CONCURRENCY and concurrency
    options["timeout"] = timeout != _TIMEOUT and f"{timeout:g}"
    options |= {"against": probe.second.typed if probe.second else against}
    options |= {"api-key-env": api_key_env, "against-key-env": against_key_env}
    words = [word for key, value in options.items() if value for word in (f"--{key}", str(value))]
    again = shlex.join(["samebits", "probe", address.typed, *words])
    public = all(client.connection.address.is_plain for client in probe.clients)
    public &= not model or model == public_model(model)
    record = report.worded_probe(record, findings, again if public else None)
    report.tell_probe(record)
    path = out or start_results(None, run, terminal.warn)
    append_record(path, record)
    results.save_traces(probe, findings, folder)

    traces, status = results.telling_traces(record, folder), _status(record)
    diagnosing = weights and traces and not probe.stopped
    report.tell_files(path, folder, [] if diagnosing else traces)
    if diagnosing:
        with terminal.progress() as show:
            diagnosis = diagnose_files(traces, weights, dtype, greedy=True, on_progress=show)
        terminal.say()
        judged = tell_diagnosis(diagnosis)
        status = 1 if 1 in (status, judged) else max(status, judged)
    elif weights and not probe.stopped:
        terminal.say(
            "There is no diagnosis: the replies hold no logprobs, and none of them differ."
        )
        status = status or 3
    raise typer.Exit(status)


def _status(record: Record) -> int:
    if any(cause.amount == signal.SIGINT for cause in record.causes):
        return 130
    if broken_claims(record):
        return 1
    unknown = set(with_verdict(record, "skipped"))
    if record.causes or unknown & {*record.claims, "against"}:
        return 3
    return 3 if unknown and not (record.claims or with_verdict(record, "differs")) else 0
