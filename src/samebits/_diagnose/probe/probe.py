"""`samebits probe`: from a URL to one record, and traces for `diagnose`."""

import asyncio
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from samebits._core.errors import UsageError
from samebits._core.records.build import timing_of
from samebits._core.records.record import FORMAT, CheckResult, Env, Record, Timing
from samebits._core.records.server import Server
from samebits._core.text import plural
from samebits._diagnose.probe.address import ServerAddress, public_model, public_path
from samebits._diagnose.probe.answer import Answer
from samebits._diagnose.probe.connection import RETRIES, Connection, Unreachable
from samebits._diagnose.probe.dialect import Dialect, learn_dialect
from samebits._diagnose.probe.trials import Observed, Prober
from samebits._diagnose.probe.verdicts import Sifted, result_of, sift
from samebits._diagnose.probe.workload import ProbePlan
from samebits._diagnose.traces.exchange import save_trace

# The traces that hold each check's two sides.
TRACES = {"rerun": ("first", "again"), "batch": ("alone", "batch"), "prefix": ("cold", "cached")}


@dataclass(frozen=True)
class Probed:
    connection: Connection
    dialect: Dialect
    workload: ProbePlan
    seen: Observed
    sifted: dict[str, Sifted]

    @property
    def references(self) -> dict[int, Answer]:
        return {number: answers[0] for number, answers in self.seen.alone.items()}


def probe(
    address: ServerAddress,
    model: str | None,
    workload: ProbePlan,
    timeout: float,
    on_progress: Callable[[str], None],
    announce: Callable[[str], None],
) -> Probed:
    # A token with five alternatives takes under 1 KiB, and a reply may list its prompt's ids.
    size = 4096 * workload.tokens + 8 * max(len(str(prompt)) for prompt in workload.prompts)
    connection = Connection(address, timeout, limit_mib=4 + size // 2**20)

    async def talk() -> tuple[Dialect, Observed]:
        async with connection.http:
            dialect = await learn_dialect(connection, model, workload.prompts)
            most = connection.requests + workload.most_requests(bool(dialect.cache_switch))
            announce(
                f"Sending at most {most:,} requests to {address.shown(dialect.path)}, each for up "
                f"to {plural(workload.tokens, 'token')} and retried up to {RETRIES} times if the "
                "server is busy."
            )
            return dialect, await Prober(connection, dialect, workload, on_progress).observe()

    try:
        dialect, seen = asyncio.run(talk())
    except Unreachable as error:
        raise UsageError(f"{address.shown()}: {error}") from None
    if not any(map(seen.completed, TRACES)):
        raise UsageError(f"{address.shown(dialect.path)}: {seen.trials['prefix'][0]}")
    return Probed(connection, dialect, workload, seen, sift(seen))


def save_traces(probed: Probed, folder: Path) -> None:
    """A line for each prompt. Of a check's trials, the one that differs most is kept."""
    files = {"alone": probed.references}
    for check, (base, other) in TRACES.items():
        counted = probed.sifted[check].counted or probed.seen.completed(check)
        ranked = sorted(counted, key=lambda t: (*t.found.size, not t.spanning))
        files[other] = {trial.prompt: trial.other for trial in ranked}
        files.setdefault(base, {trial.prompt: trial.base for trial in ranked})
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from None
    for name, answers in files.items():
        model = {"model": public_model(probed.dialect.model or "default")}
        lines = [
            (f"prompt-{n + 1}", a.request | model, a.reply) for n, a in sorted(answers.items())
        ]
        if lines:
            save_trace(folder / f"{name}.jsonl", lines)


def record_of(
    probed: Probed, run: str, required: list[str], options: list[str], traces: Path
) -> Record:
    """It says nothing of the client's machine, so that a server can be tracked from any."""
    dialect, seen, sifted, workload = probed.dialect, probed.seen, probed.sifted, probed.workload
    address, engine = probed.connection.address, dialect.engine
    url, path = address.shown(dialect.path), public_path(dialect.path)
    command = shlex.join(["samebits", "probe", url, *options])
    checks = {name: result_of(name, sifted, seen, engine, command) for name in sifted}
    answers = [trial.base for name in sifted for trial in seen.completed(name)]
    version = address.quotable(answers[0].version or "")[:100] or None
    evidence = _evidence(answers)
    shape = {"prompts": len(workload.prompts), "tokens": workload.tokens}
    shape["concurrency"] = workload.concurrency
    model = public_model(dialect.model or "default")
    name = ",".join([model, *(f"{key}={value}" for key, value in shape.items())])
    drifts = [result.max_abs for result in checks.values() if result.max_abs is not None]
    return Record(
        format=FORMAT,
        case=f"server/{engine.name}/served/{name}",
        op="server",
        kernel=engine.name,
        dtype="served",
        shape=shape,
        model=model,
        run=run,
        machine=os.environ.get("SAMEBITS_MACHINE") or address.host,
        status="ok",
        reason=" ".join(_caveats(probed, answers, evidence)) or None,
        server=Server(
            url=url,
            engine=engine.name,
            version=version,
            evidence=evidence,
            parameters=dialect.parameters,
            refused=dialect.refused,
            cache_switch=dialect.cache_switch,
            requests=probed.connection.requests,
            retries=probed.connection.retries,
            differing={name: len(own.differing) for name, own in sifted.items()},
            outputs={name: own.distinct_outputs for name, own in sifted.items()},
            traces=str(traces),
        ),
        claims=tuple(required),
        checks=checks,
        max_logit_drift=max(drifts, default=None),
        input_digest=_digest((workload.prompts, workload.tokens, path, dialect.parameters)),
        output_digest=_output_digest(probed, checks),
        timings=tuple(_timings(seen, workload.concurrency)),
        env=_env(f"{engine.title} at {address.host}", {"endpoint": path}, version),
    )


def _env(name: str, flags: dict[str, str], version: str | None) -> Env:
    return Env(
        device_type="server",
        device_name=name,
        torch="",
        triton=None,
        cuda=None,
        driver=None,
        cpu="",
        cpu_capability="",
        threads=0,
        flags=flags | ({"server version": version} if version else {}),
        python="",
        samebits=None,
        commit=None,
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
    )


def _evidence(answers: list[Answer]) -> Literal["logprobs", "tokens", "text"]:
    if any(answer.logprobs for answer in answers):
        return "logprobs"
    return "tokens" if any(answer.tokens for answer in answers) else "text"


def _caveats(probed: Probed, answers: list[Answer], evidence: str) -> Iterator[str]:
    """What weakens every verdict."""
    references = probed.references.values()
    if probed.seen.stopped:
        yield f"The probe stopped early: {probed.seen.stopped}."
    if probed.dialect.unlisted:
        yield "The server does not list this model, so another may have answered."
    if unread := next((answer.unread for answer in answers if answer.unread), None):
        yield f"Some logprobs could not be read: {unread}."
    if evidence != "logprobs":
        # If none of n positions changed, a rate of 3 in n is still likely at the 5% level.
        rate = sum(answer.length or len(answer.text.split()) for answer in references) // 3
        missed = f", and this probe could miss a change in 1 token of {rate:,}" if rate > 1 else ""
        yield (
            f"With no logprobs only {evidence} could be compared, so `same` is far weaker: other "
            f"bits change a token only at a near tie{missed}."
        )
    else:
        values = [value for answer in answers for value in answer.logprobs]
        digits = next((n for n in range(7) if all(round(v, n) == v for v in values)), None)
        if digits is not None:
            yield f"Logprobs have only {plural(digits, 'decimal')}, so smaller changes can hide."
    tokens = probed.workload.tokens
    if short := [answer.length for answer in references if 0 < answer.length < tokens]:
        yield (
            f"{len(short)} of {plural(len(references), 'prompt')} stopped early, after "
            f"{sum(short):,} of {tokens * len(short):,} tokens."
        )


def _output_digest(probed: Probed, checks: dict[str, CheckResult]) -> str | None:
    """Only of bits that the next probe can expect again, whatever the cache then holds."""
    references = probed.references
    steady = probed.dialect.cache_switch or checks["prefix"].verdict == "same"
    if (
        steady
        and checks["rerun"].verdict == "same"
        and len(references) == len(probed.workload.prompts)
    ):
        return _digest(
            [(one.text, one.tokens, sorted(one.logprobs)) for one in references.values()]
        )
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _timings(seen: Observed, concurrency: int) -> Iterator[Timing]:
    """Seconds for each new token, from sending to the last reply: prefill and network included."""
    alone = [[answer] for answers in seen.alone.values() for answer in answers]
    kinds = ("alone", 1, alone), (f"{concurrency} at once", concurrency, seen.full_waves)
    for label, size, groups in kinds:
        samples = [
            (max(one.delivery.received for one in own) - min(one.delivery.sent for one in own))
            / sum(one.length for one in own)
            for own in groups
            if any(one.length for one in own) and not any(one.delivery.retries for one in own)
        ]
        if samples:
            yield timing_of(samples, 1, label=label, phase="decode", size=size, unit="tokens/s")
