"""Builds a probe's record, and saves its replies as traces for `diagnose` or a later probe."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids, json_values, read_text, write_files
from samebits._core.records.build import timing_of
from samebits._core.records.record import FORMAT, Env, Method, Record, Timing
from samebits._core.records.server import Caveat, Note, Server
from samebits._diagnose.probe.address import public_name, public_path
from samebits._diagnose.probe.answer import Answer, read_answer
from samebits._diagnose.probe.connection import Declined, Delivery
from samebits._diagnose.probe.engines import OLLAMA
from samebits._diagnose.probe.probe import Probe
from samebits._diagnose.probe.verdicts import Outcome, size_of_change

# The traces that hold each check's two sides.
TRACES = {
    "against": ("ours", "theirs"),
    "rerun": ("first", "again"),
    "batch": ("single", "batch"),
    "prefix": ("cold", "cached"),
}
_METHOD = Method(bits=2)  # raise it when a server that did not change may get another verdict


def save_traces(probe: Probe, outcomes: dict[str, Outcome], folder: Path) -> None:
    """Write a line for each prompt. Of a prompt's trials in a check, the largest change is kept."""
    # A line's key is the prompt's number, or else the length that it was made to.
    files = {"alone": {(0, n + 1): answers[0] for n, answers in probe.seen.alone.items()}}
    for check, outcome in outcomes.items():
        kept = {}
        for trial in sorted(outcome.counted or probe.seen.trials[check], key=size_of_change):
            if trial.prompt is not None:
                kept[0, trial.prompt + 1] = trial
            elif trial.length and trial.contrast.differs:
                kept[1, trial.length] = trial
        base, other = TRACES[check]
        files[base] = {key: trial.base for key, trial in kept.items()}
        files[other] = {key: trial.other for key, trial in kept.items()}

    def lines(answers: dict[tuple[int, int], Answer]) -> Iterator[str]:
        for (by_length, number), answer in sorted(answers.items()):
            name = f"{'length' if by_length else 'prompt'}-{number}"  # `diagnose` pairs lines by it
            line = {"custom_id": name, "request": answer.request, "response": answer.reply}
            yield f"{json.dumps(line)}\n"

    write_files(
        (folder / f"{name}.jsonl", "".join(lines(answers)).encode())
        for name, answers in files.items()
        if answers
    )


def traces_to_diagnose(record: Record, folder: Path) -> list[Path]:
    """Return both sides of `against`, or of the first check that differs, or the lone answers."""
    for check, names in TRACES.items():
        result = record.checks.get(check)
        if result and (result.verdict == "differs" or (check == "against" and result.compared)):
            return [folder / f"{name}.jsonl" for name in names]
    return [folder / "alone.jsonl"] if record.server and record.server.evidence != "text" else []


def read_earlier(path: Path) -> list[Answer]:
    """Read an earlier probe's lone answers, given its record, its traces' folder, or one trace."""
    path = path / "alone.jsonl" if path.is_dir() else path
    if not path.exists():  # it is not repeated, since it may be a URL with a password
        raise UsageError("--against is neither a URL such as http://host:8000 nor a probe's files")
    lines = [saved for _, saved in json_values(read_text(path, limit_mib=256), path)]
    if records := [saved for saved in lines if isinstance(saved, dict) and saved.get("server")]:
        folder = path.parent / "traces" / str(records[-1].get("run"))
        if not folder.is_dir():
            raise UsageError(f"--against needs the traces of {path}, which belong in {folder}")
        return read_earlier(folder)
    with suppress(Declined, KeyError, TypeError, AttributeError):
        answers = [read_answer(line["request"], line["response"], Delivery()) for line in lines]
        prompts = [answer.prompt for answer in answers]
        usable = all(isinstance(p, str) or is_token_ids(p) or is_chat(p) for p in prompts)
        if usable and [type(n) for n in {answer.tokens_asked for answer in answers}] == [int]:
            return answers
    raise UsageError(f"--against cannot use {path}: it is not a record or trace that probe saved")


def record_of(
    probe: Probe,
    outcomes: dict[str, Outcome],
    run: str,
    claims: tuple[str, ...],
    against: str | None,
    traces: Path,
) -> Record:
    """Build the record. It says nothing of this machine, so that any can track the server."""
    client, seen, plan = probe.clients[0], probe.seen, probe.plan
    engine, host, path = client.engine, probe.address.host, public_path(client.path)
    answers = [trial.base for check in outcomes for trial in seen.trials[check]]
    version = next((answer.version for answer in answers), None)
    shape = {"prompts": len(plan.prompts), "tokens": plan.tokens, "concurrency": plan.concurrency}
    model = public_name(client.model or "default")
    name = ",".join([model, *(f"{key}={value}" for key, value in shape.items())])
    checks = {check: outcome.result() for check, outcome in outcomes.items()}
    drifts = [checks[check].max_abs for check in checks if check != "against"]
    notes = {check: outcome.notes for check, outcome in outcomes.items()}
    return Record(
        format=FORMAT,
        case=f"server/{engine.name}/served/{name}",
        op="server",
        kernel=engine.name,
        dtype="served",
        shape=shape,
        model=model,
        run=run,
        machine=os.environ.get("SAMEBITS_MACHINE") or host,
        status="ok",
        causes=(probe.stopped,) if probe.stopped else (),
        server=Server(
            url=client.url,
            engine=engine.name,
            version=version,
            evidence=_evidence(answers),
            parameters=client.parameters,
            refused=client.refused,
            cache_switch=client.cache_switch,
            cache_block=seen.cache_block,
            against=against,
            requests=client.connection.requests,
            retries=client.connection.retries,
            differing={check: len(outcome.differing) for check, outcome in outcomes.items()},
            outputs={check: outcome.distinct_outputs for check, outcome in outcomes.items()},
            notes=notes | {"all": tuple(_weaknesses(probe, answers))},
            traces=str(traces),
        ),
        claims=claims,
        checks=checks,
        max_logit_drift=max((drift for drift in drifts if drift is not None), default=None),
        input_digest=_digest((plan.prompts, plan.tokens, path, sorted(client.parameters.items()))),
        output_digest=_output_digest(probe, outcomes),
        timings=tuple(_timings(probe)),
        method=_METHOD,
        env=Env(
            device_type="server",
            device_name=f"{engine.title} at {host}",
            flags={"endpoint": path} | ({"server version": version} if version else {}),
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            threads=0,
            **dict.fromkeys(("torch", "cpu", "cpu_capability", "python"), ""),  # type: ignore[arg-type]
            **dict.fromkeys(("triton", "cuda", "driver", "samebits", "commit")),  # type: ignore[arg-type]
        ),
    )


def _evidence(answers: list[Answer]) -> Literal["logprobs", "tokens", "text"]:
    if any(answer.logprobs for answer in answers):
        return "logprobs"
    return "tokens" if any(answer.generation.tokens for answer in answers) else "text"


def _weaknesses(probe: Probe, answers: list[Answer]) -> Iterator[Note]:
    """Yield the caveats that apply to every check's verdict."""
    client = probe.clients[0]
    references = [lone[0] for lone in probe.seen.alone.values()]
    lengths = [answer.generation.length or len(answer.text.split()) for answer in references]
    if client.unlisted:
        yield Note(Caveat.UNLISTED_MODEL)
    if client.engine is OLLAMA and not client.is_native:
        yield Note(Caveat.OWN_PENALTY)
    if values := [value for answer in answers for value in answer.logprobs]:
        digits = next((n for n in range(7) if all(round(v, n) == v for v in values)), None)
        if digits is not None:
            yield Note(Caveat.ROUNDED, digits)
    elif answers:
        # If none of n positions changed, a rate of 3 in n is still likely at the 5% level.
        yield Note(Caveat.NO_LOGPROBS, max(1, sum(lengths) // 3))
    if short := sum(0 < answer.generation.length < probe.plan.tokens for answer in references):
        yield Note(Caveat.SHORT_REPLIES, short, len(references))


def _output_digest(probe: Probe, outcomes: dict[str, Outcome]) -> str | None:
    """Hash the lone answers, but only if the next probe should get the same whatever is cached."""
    lone = [answers[0] for answers in probe.seen.alone.values()]
    steady = probe.clients[0].cache_switch or outcomes["prefix"].verdict == "same"
    if steady and outcomes["rerun"].verdict == "same" and len(lone) == len(probe.plan.prompts):
        return _digest([(x.text, x.generation.tokens, sorted(x.logprobs)) for x in lone])
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _timings(probe: Probe) -> Iterator[Timing]:
    """Yield the seconds for each new token, with the prefill and the network included."""
    alone = [[answer] for answers in probe.seen.alone.values() for answer in answers]
    for size, groups in ((1, alone), (probe.plan.concurrency, probe.seen.full_waves)):
        label = "alone" if size == 1 else f"{size} at once"
        samples = []
        for group in groups:
            spans = [answer.delivery for answer in group]
            seconds = max(span.received for span in spans) - min(span.sent for span in spans)
            tokens = sum(answer.generation.length for answer in group)
            if tokens and not any(span.retries for span in spans):
                samples.append(seconds / tokens)
        if samples:
            yield timing_of(samples, 1, label=label, phase="decode", size=size, unit="tokens/s")
