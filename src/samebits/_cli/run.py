"""samebits run"""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import closing
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from samebits._core.errors import UsageError

if TYPE_CHECKING:
    from samebits._bench.harness.runner import RunResult
    from samebits._core.records.record import Record


def _names(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=f"{text} May be repeated.")


def command(
    context: typer.Context,
    suite: Annotated[
        str | None,
        Argument(help="quick (the default), full, nightly, invariant, emulated, or a TOML file."),
    ] = None,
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
    resume: Annotated[bool, Option("--resume", help="Go on with a stopped run.")] = False,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop after about this long, and exit 3.")
    ] = None,
    case_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Cut each case at this long, and exit 3.")
    ] = None,
    hang_limit: Annotated[
        float, Option(metavar="SECONDS", help="One call of a kernel this long is an error.")
    ] = 300,
    emulate: Annotated[
        str | None,
        Option(metavar="GPU", help="Run Triton kernels on the CPU as an a100, ada, h100 or b200."),
    ] = None,
) -> None:
    """Measure a suite: bits, accuracy, logit drift and speed."""
    from msgspec.structs import replace

    from samebits._bench.harness.isolation import EXIT_GRACE, Isolation
    from samebits._bench.harness.resume import new_run, newest_file, resumed_run
    from samebits._bench.harness.runner import TimeBox, run_cases
    from samebits._core.gpus import gpu_name
    from samebits._core.records.selection import Selected
    from samebits._core.suites import shards
    from samebits._core.suites.kernel_specs import split_outside_paths
    from samebits._core.suites.ops import FUNCTION
    from samebits._core.suites.suite import Selection, load_suite, with_ops
    from samebits._report import run as findings
    from samebits._report import terminal
    from samebits._report.record import worded

    for flag, seconds in (("time", time_limit), ("case", case_limit), ("hang", hang_limit)):
        if seconds is not None and not seconds > 0:
            raise UsageError(f"--{flag}-limit must be more than 0 seconds")
    if run_id is not None and not run_id.strip():
        raise UsageError("--run-id is empty")
    for text in (run_id or "", *(kernel or ())):
        if text != text.encode(errors="replace").decode():
            raise UsageError(f"{text!a} is not UTF-8, so a record cannot hold it")
    gpu = None if emulate is None else gpu_name(emulate)
    if gpu and device and device.lower() != "cpu":
        raise UsageError(f"--emulate runs on the CPU, so leave out --device {device}")
    loaded = load_suite(suite if suite is not None else "emulated" if gpu else "quick")
    kernels = _split(kernel, lambda text: split_outside_paths(text, ",", loaded.folder))
    chosen = Selection(_split(op), kernels, _split(dtype), shape or (), _split(check))
    # No shipped suite can list a user's function, but each has a sweep for it.
    loaded = with_ops(loaded, [name for name in chosen.op if suite is None or name == FUNCTION])
    part = shards.parse_shard(shard)
    filters = {key: tuple(names) for key, names in vars(chosen).items()}
    selected = Selected(suite=Path(suite or loaded.name).name, shard=part, **filters)
    ops = chosen.op or [name for group in loaded.groups for name in group.op]
    if "tp_matmul" in ops and "TORCHELASTIC_RUN_ID" in os.environ:
        from samebits._bench.harness.ranks.torchrun import leading

        if not context.with_resource(leading()):
            return
    if resume and not out:
        newest_file(run_id)  # there being none is said at once

    place = "cpu" if gpu else device or loaded.device
    with closing(Isolation(place, loaded.folder, gpu, hang_limit)) as isolation:
        every, machine = isolation.plan(loaded, chosen)
        box = TimeBox(time_limit or inf, case_limit)
        isolation.check_kernels(every, min(box.for_case(), box.limit))
        cases = shards.shard(every, *part)
        if resume:
            destination = resumed_run(out, run_id, cases, machine, terminal.warn)
        else:
            destination = new_run(out, run_id, terminal.warn)
        with terminal.progress() as show:

            def on_progress(case: str, stage: str | None) -> None:
                if stage is None or sys.stderr.isatty():
                    show(f"{case}  {stage or ''}".rstrip())

            def finish(record: "Record") -> "Record":
                return worded(replace(record, selected=selected))

            result = run_cases(cases, isolation, destination, box, on_progress, finish)
        if not cases:
            terminal.say(f"Shard {shard} holds no case.")
        again = ["samebits", *sys.argv[1:], *(["--resume"] * (not resume))]
        again += [] if out else ["--out", str(destination.path)]
        again += [] if run_id else ["--run-id", destination.run]
        status = _tell(result, len(cases), destination.path, again)
        if result.records and (suite == "quick" or (suite is None and not gpu)):
            flags = [
                word for key, own in vars(chosen).items() for x in own for word in (f"--{key}", x)
            ]
            findings.glance(
                ["samebits", "run", "full", *flags, *(["--device", device] if device else [])]
            )
        isolation.close(0 if result.stopped else EXIT_GRACE)
    raise typer.Exit(status)


def _tell(result: "RunResult", planned: int, path: Path, again: list[str]) -> int:
    """Print the findings and how to go on, and return the exit status."""
    from samebits._bench.harness.resume import was_cut
    from samebits._core.records.record import failed
    from samebits._core.text import plural
    from samebits._report.run import summarise
    from samebits._report.terminal import say, say_command

    records = result.records
    if records:
        summarise(records)
        say()
        say(f"Saved {plural(len(records), 'record')}. For every witness and timing:")
        say_command(f"samebits show {shlex.quote(str(path))}")
    cut = sum(map(was_cut, records))
    if result.stopped:
        cause = "Interrupted" if result.stopped == "interrupt" else "The time limit ran out"
        say(f"{cause} after {len(records) - cut} of {planned} cases. To go on:")
        say_command(shlex.join(again))
    elif cut:
        say(f"The case limit cut {plural(cut, 'case')} short. To measure in full:")
        say_command(shlex.join([*again, "--case-limit", "inf"]))
    if result.stopped == "interrupt":
        return 130
    return 1 if any(map(failed, records)) else 3 if result.stopped or cut else 0


def _split(
    values: list[str] | None, split: Callable[[str], list[str]] = lambda text: text.split(",")
) -> list[str]:
    names = [name.strip() for value in values or () for name in split(value)]
    return [name for name in names if name] or names[:1]
