"""samebits run"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._base.errors import UsageError

_STOPS = {
    "interrupt": ("Interrupted", 130),
    "time": ("The time limit ran out", 3),
    "cuda": ("A fatal CUDA error left this process unable to use the GPU", 1),
}


def _names(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=f"{text} May be repeated.")


def command(
    suite: Annotated[str, Argument(help="quick, full, nightly, or a TOML file.")] = "quick",
    op: Annotated[list[str] | None, _names("OP", "Only this op.")] = None,
    kernel: Annotated[
        list[str] | None, _names("KERNEL", "A name, all, or module:function.")
    ] = None,
    dtype: Annotated[list[str] | None, _names("DTYPE", "fp32, fp16, bf16 or fp8.")] = None,
    shape: Annotated[
        list[str] | None, _names("SHAPE", "A preset, a config.json, or keys such as k=576,n=192.")
    ] = None,
    check: Annotated[list[str] | None, _names("CHECK", "Only this check.")] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Add records to this file, not a new one in samebits-results/.")
    ] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Measure part I of N, from 1.")] = "1/1",
    run_id: Annotated[str | None, Option(metavar="ID", help="An id for shards to share.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the last run.")] = False,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop after about this long, and exit 3.")
    ] = None,
) -> None:
    """Measure a suite: bits, accuracy, logit drift and speed."""
    from samebits._cli.render import findings, terminal
    from samebits._records.record import failed
    from samebits._records.wording import plural
    from samebits._suites.suite import Selection, load_suite

    if time_limit is not None and not time_limit > 0:
        raise UsageError("--time-limit must be more than 0 seconds")
    loaded = load_suite(suite)
    chosen = Selection(_split(op), _split(kernel), _split(dtype), shape or (), _split(check))

    from samebits._measure import plan, runner
    from samebits._records.environment import pick_device

    part = plan.parse_shard(shard)
    place = pick_device(device or loaded.device)
    planned = plan.shard(plan.plan(loaded, chosen, place), *part)
    destination = runner.open_destination(out, run_id, resume, place, terminal.warn)
    with terminal.progress() as show:

        def on_progress(case: str, stage: str | None) -> None:
            if stage is None or sys.stderr.isatty():
                show(f"{case}  {stage or ''}".rstrip())

        outcome = runner.run_cases(planned, place, destination, time_limit, on_progress)

    path = shlex.quote(str(destination.path))
    if outcome.records:
        findings.summarise(outcome.records)
        terminal.say()
        terminal.say(
            f"Saved {plural(len(outcome.records), 'record')}. For every witness and timing:"
        )
        terminal.say_command(f"samebits show {path}")
    elif not planned:
        terminal.say(f"Shard {shard} holds no case.")
    status = int(any(map(failed, outcome.records)))
    if outcome.stopped:
        cause, stop_status = _STOPS[outcome.stopped]
        words = ["samebits", *sys.argv[1:], *(["--resume"] * (not resume))]
        words += [] if out else ["--out", str(destination.path)]
        words += [] if run_id else ["--run-id", destination.run]
        terminal.say(f"{cause} after {len(outcome.records)} of {len(planned)} cases. To go on:")
        terminal.say_command(shlex.join(words))
        status = status if status and outcome.stopped == "time" else stop_status
    raise typer.Exit(status)


def _split(values: list[str] | None) -> list[str]:
    names = [name.strip() for value in values or () for name in value.split(",")]
    return [name for name in names if name] or names[:1]
