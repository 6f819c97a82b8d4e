"""Prints a probe's answer, then its figures, and then what to do."""

import json
import shlex
import sys
from pathlib import Path

from msgspec.structs import replace
from rich.text import Text

from samebits._core.records.cause import Cause, Kind
from samebits._core.records.record import Record, Witness, broken_claims, with_verdict
from samebits._core.records.server import PROBE_CHECKS, SERVER_CHECKS, Caveat, Note, Server
from samebits._core.text import figure, listing, plural
from samebits._diagnose.probe.client import Client
from samebits._diagnose.probe.engines import Weights
from samebits._diagnose.probe.trials import ServerTrial
from samebits._diagnose.probe.verdicts import Outcome, size_of_change
from samebits._diagnose.probe.workload import Neighbours
from samebits._diagnose.traces.contrast import Differs
from samebits._report.terminal import Cell, printable, say, say_command, table

_VERDICTS = {
    "same": ("same", "green"),
    "differs": ("differs", "yellow"),
    "skipped": ("unknown", ""),
}
_SIDES = {
    "rerun": ("at first", "when sent again"),
    "batch": ("alone", "among others"),
    "prefix": ("cold", "cached"),
    "against": ("here", "there"),
}
_WHAT = {
    Differs.LOGPROB: "a logprob",
    Differs.ALTERNATIVES: "the list of alternatives",
    Differs.TOKEN: "the token",
    Differs.LENGTH: "the length",
    Differs.TEXT: "the text",
}
_NEIGHBOURS: dict[str | None, str] = {
    Neighbours.GREEDY: "greedy requests",
    Neighbours.SAMPLING: "requests that sample",
    Neighbours.PENALTIES: "requests with penalties",
    Neighbours.LONG_PREFILL: "a long prefill",
}
_NOTES = {
    Caveat.FAILED: "{left_out}: {detail}",
    Caveat.OVERFLOWED: "{left_out}: logprobs were NaN or overflowed",
    Caveat.EMPTY: "{left_out}: the reply was empty",
    Caveat.STORED_REPLY: "{left_out}: its id shows that it came from a cache of whole replies",
    Caveat.RETRIED: "{left_out}: spoiled by a retry, which changed its batch or the cache",
    Caveat.NO_OVERLAP: "{left_out}: no other request overlapped it",
    Caveat.CACHE_MOVED: "{left_out}: the cache may have held another part of the prompt",
    Caveat.CACHE_MISSED: "{left_out}: the prompt did not hit the cache",
    Caveat.UNFINISHED: "the probe stopped before this check was done",
    Caveat.MOSTLY_LOST: "too few trials count",
    Caveat.NO_RERUNS: "replies differ, but no rerun shows that they would otherwise agree",
    Caveat.RERUNS_DIFFER: "replies differ, but so do plain reruns, which hides any other effect",
    Caveat.SERVER_CHANGED: "only the first and last requests differ, so the server changed between",
    Caveat.FEW_DIFFER: "so few trials differ that a rare change between reruns could be the cause",
    Caveat.NEVER_HIT: "by the server's count the cache was never hit, so it seems to be off",
    Caveat.HITS_UNREPORTED: "the server reports no hits{flag}, so its cache may be untested",
    Caveat.LENGTHS_MISSED: "{count} of {total} prompts could not be cut to a block's edge",
    Caveat.COMPANY_MISSING: "no trial ran beside {neighbours}",
    Caveat.OTHER_MODEL: "the other side's model is named {detail}",
    Caveat.OTHER_TEMPLATE: "a prompt is {count:,} tokens here and {total:,} there, so the two "
    "tokenizers or chat templates differ",
    Caveat.LOGPROBS_MISSING: "logprobs were missing for {count:,} of {total:,} tokens{why}",
    Caveat.NOT_FINITE: "{count:,} of the logprobs were null or not finite",
    Caveat.UNLISTED_MODEL: "The server does not list this model, so another may have answered.",
    Caveat.OWN_PENALTY: "On this API Ollama applies its own repetition penalty, 1.1 by default.",
    Caveat.NO_LOGPROBS: "With no logprobs `same` is far weaker: other bits change a token only at "
    "a near tie, and this probe could miss a change in 1 token of {count:,}.",
    Caveat.ROUNDED: "Logprobs have only {count} decimals, so smaller changes can hide.",
    Caveat.SHORT_REPLIES: "{count} of {total} replies stopped early.",
}
_CACHE_REPORTS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
# By engine: how to cure `batch`, and how to cure `prefix`.
_CURES = {
    "vllm": (
        "start vLLM with --max-num-seqs 1. If it runs on a GPU, VLLM_BATCH_INVARIANT=1 also does",
        "start vLLM with --no-enable-prefix-caching. If it runs on a GPU, "
        "VLLM_BATCH_INVARIANT=1 also does",
    ),
    "sglang": (
        "start SGLang with --enable-deterministic-inference",
        "start SGLang with --enable-deterministic-inference or --disable-radix-cache",
    ),
    "llama.cpp": ("start llama.cpp with -np 1", "start llama.cpp with --no-cache-prompt"),
    "ollama": (
        "start Ollama with OLLAMA_NUM_PARALLEL=1",
        "start Ollama with OLLAMA_KEEP_ALIVE=0. It has no switch for its cache, but that unloads "
        "the model whenever it is idle, which is slow",
    ),
    "other": ("have the server run one request at a time", "turn off the server's prefix cache"),
}


def announce(client: Client, requests: int) -> None:
    text = f"Sending at most {requests:,} requests to {client.url}, and more only to retry."
    print(printable(text), file=sys.stderr, flush=True)


def progress_text(check: str) -> str:
    return f"{check}: {PROBE_CHECKS[check]}"


def stop_text(cause: Cause) -> str:
    if cause.kind is Kind.TIME_LIMIT:
        return f"The probe stopped early, at its --time-limit of {cause.limit:g} s."
    return f"The probe stopped early: {'it was sent ' * (cause.kind is Kind.KILLED)}{cause.detail}."


def worded_probe(record: Record, outcomes: dict[str, Outcome], command: str | None) -> Record:
    """Fill in the record's text fields. `command` repeats the probe, if it hides no secret."""
    assert record.server
    checks = {}
    for check, outcome in outcomes.items():
        again = command and f"{command} --require {check}"
        checks[check] = replace(
            record.checks[check],
            reason="; ".join(_note(note, record.kernel) for note in outcome.notes) or None,
            cover=_cover(check, outcome.counted, record.server) if outcome.counted else None,
            witness=_witness(check, outcome, again) if outcome.verdict == "differs" else None,
        )
    notes = (_note(note, record.kernel) for note in record.server.notes["all"])
    reason = " ".join([*map(stop_text, record.causes), *notes]) or None
    return replace(record, checks=checks, reason=reason)


def _note(note: Note, engine: str) -> str:
    return _NOTES[note.kind].format(
        count=note.count,
        total=note.total,
        detail=note.detail,
        left_out=f"{plural(note.count, 'trial')} not counted",
        neighbours=_NEIGHBOURS.get(note.detail),
        why=" (llama.cpp gives none for an accepted draft)" if engine == "llama.cpp" else "",
        flag=f" (it needs {_CACHE_REPORTS[engine]})" if engine in _CACHE_REPORTS else "",
    )


def _span(values: list[int]) -> str:
    low, high = min(values), max(values)
    return f"{high:,}" if low == high else f"{low:,} to {high:,}"


def _cover(check: str, trials: list[ServerTrial], server: Server) -> str:
    generations = [trial.base.generation for trial in trials]
    text = plural(len({(trial.prompt, trial.length) for trial in trials}), "prompt")
    if lengths := [base.prompt_length for base in generations if base.prompt_length]:
        text += f" of {_span(lengths)} tokens"
    if new := [base.length for base in generations if base.length]:
        text += f" with {_span(new)} new"
    if check == "batch":
        text += f", up to {max(trial.in_flight for trial in trials)} requests at once"
        if longest := max(trial.longest for trial in trials):
            text += f", beside prompts of up to {longest:,} tokens"
    if check == "prefix" and (hits := [trial.other.cached or 0 for trial in trials if trial.hit]):
        text += f", {_span(hits)} cached"
        text += f" in blocks of {server.cache_block:,}" if (server.cache_block or 0) > 1 else ""
    return text


def _witness(check: str, outcome: Outcome, command: str | None) -> Witness:
    """Describe the largest change, which is the drift in the table."""
    trial = max(outcome.differing, key=size_of_change)
    change = trial.contrast.largest or trial.contrast.parting or trial.contrast.first
    assert change
    name = f"prompt {trial.prompt + 1}" if trial.prompt is not None else None
    name = name or f"a prompt of {trial.base.generation.prompt_length or trial.length:,} tokens"
    place = f"new token {change.step + 1}"
    if change.character is not None:
        place = f"character {change.character + 1:,}"
    (left, right), (before, after) = map(repr, change.values), _SIDES[check]
    text = f"{name}, {place}: {_WHAT[change.what]} is {left} {before} and {right} {after}"
    if forks := sum(trial.contrast.parting is not None for trial in outcome.differing):
        text += f"; the output changed in {plural(forks, 'trial')}"
    kinds = [trial.neighbours for trial in outcome.differing]
    if all(kinds) and Neighbours.GREEDY not in kinds:
        text += f"; it differs only beside {listing(_NEIGHBOURS[kind] for kind in kinds)}"
    return Witness(
        text=text,
        inputs=name,
        base={},
        other={"batch": trial.in_flight},
        column=change.step,
        values=(left, right),
        command=command,
    )


def tell_probe(record: Record) -> None:
    server = record.server
    assert server
    if "against" in record.checks:
        say(_comparison(record, server), "bold")
    say(_headline(record, server), "bold")
    if record.reason:
        say(record.reason)
    say()
    headers = ["check", "compares", "verdict", ">trials differing", ">drift", ">outputs"]
    table(headers, (_row(record, server, check) for check in record.checks))
    legend = "drift: the largest change in a logprob. outputs: the most distinct texts of a prompt."
    say(legend, "dim")
    say()
    for check, result in record.checks.items():
        parts = [result.witness and result.witness.text, result.reason]
        parts += [f"tried {result.cover}"] if result.cover else []
        say(f"{check}: {'; '.join(part for part in parts if part)}.")
    say()
    _cures(record)
    if "against" not in record.checks:
        say(
            "One server alone cannot show whether speculation or another setting changes its "
            "output. For that, start a second without it, and add --against URL."
        )
    _requests(record, server)
    if broken := broken_claims(record):
        say(f"Required to be the same, and not: {listing(broken)}.", "bold red")


def tell_files(path: Path, folder: Path) -> None:
    say()
    say(f"Saved the record in {shlex.quote(str(path))}, and traces in {shlex.quote(str(folder))}.")


def tell_how_to_diagnose(traces: list[Path], weights: Weights) -> None:
    """Print a `diagnose` command that runs as it stands."""
    command = ["samebits", "diagnose", *map(str, traces), "--greedy"]
    if weights.path:
        say("This tells rounding from a fault, using the GGUF file that the server has loaded:")
        command += ["--model", weights.path, "--dtype", weights.dtype]
    else:
        say(
            "This describes the replies. To tell rounding from a fault, add --model with the "
            "server's hub name, folder or GGUF file, and --dtype with what it computes in:"
        )
    say_command(shlex.join(command))


def _compared(record: Record, server: Server, check: str) -> str:
    lesser = "text" if server.evidence == "logprobs" else server.evidence
    return lesser if record.checks[check].max_abs is None else "logprobs"


def _comparison(record: Record, server: Server) -> str:
    verdict, other = record.checks["against"].verdict, server.against
    if verdict == "same":
        limits = ", but see the limits below" if server.notes["against"] else ""
        return f"The same {_compared(record, server, 'against')} as {other}{limits}."
    if verdict == "skipped":
        return f"No verdict against {other}."
    changed = "the text changes" if server.outputs["against"] > 1 else "the text stays the same"
    return f"Differs from {other} for {plural(server.differing['against'], 'prompt')}; {changed}."


def _headline(record: Record, server: Server) -> str:
    differs, unknown, same = (
        [check for check in with_verdict(record, verdict) if check in SERVER_CHECKS]
        for verdict in ("differs", "skipped", "same")
    )
    clauses = [f"{listing(differs)} differ{'s' * (len(differs) == 1)}"] if differs else []
    clauses += [f"no verdict on {listing(unknown)}"] if unknown else []
    for evidence in dict.fromkeys(_compared(record, server, check) for check in same):
        agreed = (check for check in same if _compared(record, server, check) == evidence)
        clauses.append(f"{listing(agreed)} gave the same {evidence}")
    text = "; ".join(clauses)
    # A prompt that missed the cache takes nothing from those that hit it.
    narrowed = [c for c in same for note in server.notes[c] if note.kind != Caveat.CACHE_MISSED]
    if narrowed:
        text += f", but see the limits on {listing(narrowed)} below"
    if differs:
        return f"Not deterministic: {text}."
    if unknown or record.causes:
        return f"Inconclusive: {text}."
    weak = narrowed or server.notes["all"]
    return f"{'No difference found' if weak else 'Deterministic in all that was tried'}: {text}."


def _row(record: Record, server: Server, check: str) -> list[Cell]:
    result = record.checks[check]
    counted = result.trials - result.declined
    return [
        check,
        PROBE_CHECKS[check],
        Text(*_VERDICTS[result.verdict]),
        f"{server.differing[check]} of {counted}" if counted else "-",
        figure(result.max_abs),
        str(server.outputs[check] or "-"),
    ]


def _cures(record: Record) -> None:
    batch, prefix = _CURES[record.kernel]
    rerun = f"first probe one idle replica. If other clients' requests are the cause, {batch}"
    for check, cure in {"rerun": rerun, "batch": batch, "prefix": prefix}.items():
        if record.checks[check].verdict == "differs":
            say(f"To cure {check}, {cure}.")


def _requests(record: Record, server: Server) -> None:
    stated = " ".join(f"{name}={json.dumps(value)}" for name, value in server.parameters.items())
    version = f" ({server.version})" if server.version else ""
    text = f"Sent {plural(server.requests, 'request')} for {record.model} to "
    text += f"{record.env.device_name}{version}, stating {stated}."
    if server.refused:
        text += f" It refused {listing(server.refused)}, so its own defaults apply there."
    if server.retries:
        text += f" Waited and retried {plural(server.retries, 'time')} after 429 or 503."
    if speeds := [f"{figure(t.throughput)} tokens/s ({t.label})" for t in record.timings]:
        text += f" It made {listing(speeds)}."
    say(text, "dim")
