"""A probe's record: the answer, then the figures, then what to do."""

import json
import shlex
import sys
from pathlib import Path

from rich.text import Text

from samebits._core.records.record import Record, barely_tried, broken_claims, with_verdict
from samebits._core.records.server import SERVER_CHECKS, Server
from samebits._core.text import figure, listing, plural
from samebits._diagnose.probe.engines import ENGINES
from samebits._diagnose.probe.probe import TRACES
from samebits._report.terminal import Cell, printable, say, say_command, table

_STYLES = {"same": "green", "differs": "yellow", "skipped": ""}


def announce(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def tell_probe(record: Record) -> None:
    server = record.server
    assert server is not None
    say(_headline(record, server), "bold")
    if record.reason:
        say(record.reason)
    say()
    headers = ["check", "compares", "verdict", ">trials differing", ">drift", ">outputs"]
    table(headers, (_row(record, server, check) for check in record.checks))
    say(
        "drift: the largest change in a logprob. outputs: the most distinct texts of a prompt.",
        "dim",
    )
    say()
    for check, result in record.checks.items():
        parts = [result.witness and result.witness.text, result.reason]
        parts += [f"tried {result.cover}"] if result.cover else []
        say(f"{check}: {'; '.join(part for part in parts if part)}.")
    say()
    if record.timings:
        speeds = (
            f"{figure(one.throughput)} tokens/s {'with ' * (one.size > 1)}{one.label}"
            for one in record.timings
        )
        say(f"Throughput: {', '.join(speeds)}.")
    _cures(record)
    _requests(record, server)
    if broken := broken_claims(record):
        say(f"Required to be the same, and not: {listing(broken)}.", "bold red")


def tell_files(record: Record, path: Path) -> None:
    assert record.server and record.server.traces
    folder, differs = Path(record.server.traces), with_verdict(record, "differs")
    say()
    say(f"Saved the record in {shlex.quote(str(path))}, and traces in {shlex.quote(str(folder))}.")
    names = TRACES[differs[0]] if differs else ("alone",)
    traces = [folder / f"{name}.jsonl" for name in names]
    if record.server.evidence != "text" and all(trace.exists() for trace in traces):
        say("To tell rounding from a fault, with the model's hub name or folder and its dtype:")
        options = ["--greedy", "--model", "MODEL", "--dtype", "DTYPE"]
        say_command(shlex.join(["samebits", "diagnose", *map(str, traces), *options]))


def _headline(record: Record, server: Server) -> str:
    differs = with_verdict(record, "differs")
    undecided = [*with_verdict(record, "skipped"), *barely_tried(record)]
    same = [check for check in with_verdict(record, "same") if check not in undecided]
    # A reason beside `same` always narrows it.
    narrowed = [check for check in same if record.checks[check].reason]
    clauses = []
    if differs:
        clauses.append(f"{listing(differs)} differ{'s' * (len(differs) == 1)}")
    if undecided:
        clauses.append(f"no verdict on {listing(undecided)}")
    if same:
        clauses.append(f"{listing(same)} gave the same {server.evidence}")
    text = "; ".join(clauses)
    if narrowed:
        text += f", but see the limits on {listing(narrowed)} below"
    if differs:
        return f"Not deterministic: {text}."
    if undecided:
        return f"Inconclusive: {text}."
    weak = narrowed or record.reason
    return f"{'No difference found' if weak else 'Deterministic in all that was tried'}: {text}."


def _row(record: Record, server: Server, check: str) -> list[Cell]:
    result = record.checks[check]
    counted = result.trials - result.declined
    return [
        check,
        SERVER_CHECKS[check],
        Text(result.verdict.replace("skipped", "unknown"), _STYLES[result.verdict]),
        f"{server.differing[check]} of {counted}" if counted else "-",
        figure(result.max_abs),
        str(server.outputs[check] or "-"),
    ]


def _cures(record: Record) -> None:
    engines = [one for one in ENGINES.values() if one.name == record.kernel] or ENGINES.values()
    for check in with_verdict(record, "differs"):
        cause = "batch" if check == "rerun" else check
        switches = "; ".join(f"{engine.title} with {engine.cures[cause]}" for engine in engines)
        if check == "rerun":
            say(
                "To cure rerun, first probe one idle replica: other clients' requests can share "
                f"its batches. If they are the cause, start {switches}."
            )
        else:
            say(f"To cure {check}, start {switches}.")


def _requests(record: Record, server: Server) -> None:
    stated = " ".join(f"{name}={json.dumps(value)}" for name, value in server.parameters.items())
    version = f" ({server.version})" if server.version else ""
    text = f"Sent {plural(server.requests, 'request')} for {record.model} to "
    text += f"{record.env.device_name}{version}, stating {stated}."
    if server.refused:
        text += f" It refused {listing(server.refused)}, so its own defaults apply there."
    if server.retries:
        text += f" Waited and retried {plural(server.retries, 'time')} after 429 or 503."
    say(text, "dim")
