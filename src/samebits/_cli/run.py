"""samebits run"""

import os
import sys
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Argument, Option

from samebits._cli.replay import gpu_to_emulate
from samebits._core.errors import UsageError
from samebits._core.records.files import append_record
from samebits._core.records.record import Record, failed, inconclusive, was_cut
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import split_outside_paths
from samebits._core.suites.ops import FUNCTION, OPS
from samebits._core.suites.selection import Selection, in_shard, parse_shard
from samebits._core.suites.suite import default_suite, load_suite, selected, with_ops


def _names(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=f"{text} May be repeated.")


def command(
    context: typer.Context,
    suite: Annotated[
        str | None,
        Argument(help="A suite from `samebits list`, or a TOML file. By default quick."),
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
    from samebits._bench.harness.resume import is_final, newest_file, open_run
    from samebits._bench.harness.runner import EXIT_GRACE, Limits, Runner
    from samebits._report import run as report
    from samebits._report.record import worded
    from samebits._report.terminal import progress, say, warn

    for flag, seconds in (("time", time_limit), ("case", case_limit), ("hang", hang_limit)):
        if seconds is not None and not seconds > 0:
            raise UsageError(f"--{flag}-limit must be more than 0 seconds")
    if run_id is not None and not run_id.strip():
        raise UsageError("--run-id is empty")
    for text in (run_id or "", *(kernel or ())):
        if text != text.encode(errors="replace").decode():
            raise UsageError(f"{text!a} is not UTF-8, so a record cannot hold it")
    gpu = gpu_to_emulate(emulate, device)
    named = None if suite is None else load_suite(suite)
    folder = named.folder if named else Path()
    kernels = _split(kernel, lambda text: split_outside_paths(text, ",", folder))
    chosen = Selection(_split(op), kernels, _split(dtype), tuple(shape or ()), _split(check))
    # No shipped suite can list a user's function, but each has a sweep for it.
    added = [name for name in chosen.op if not named or name == FUNCTION]
    loaded, part = with_ops(named or default_suite(chosen, bool(gpu)), added), parse_shard(shard)
    ops = chosen.op or [name for group in loaded.groups for name in group.op]
    if "TORCHELASTIC_RUN_ID" in os.environ and any(OPS[name].on_ranks for name in OPS.keys() & ops):
        from samebits._bench.harness.rendezvous import leading

        if not context.with_resource(leading()):
            return
    resumed = (out or newest_file(run_id)) if resume else None  # before torch is imported

    limits = Limits(time_limit or inf, case_limit, hang_limit)
    runner = Runner("cpu" if gpu else device or loaded.device, loaded.folder, gpu, limits)
    context.call_on_close(runner.worker.stop)
    every = runner.plan(loaded, chosen)
    if all(blank.causes for blank in runner.blanks.values()):
        raise UsageError(
            f"cannot measure {every[0].id}: {worded(runner.blanks[every[0].id]).reason}"
        )
    cases, selection = in_shard(every, *part), selected(loaded, chosen, part, len(every))
    blanks = {case.id: replace(runner.blanks[case.id], selected=selection) for case in cases}
    path, run, records, outdated = open_run(out, run_id, resumed, blanks, hang_limit, warn)
    reused = {case for case, record in records.items() if is_final(record, hang_limit)}

    def store(record: Record) -> None:
        records[record.case] = worded(replace(record, selected=selection))
        append_record(path, records[record.case])

    for record in [record for record in records.values() if record.case in reused]:
        if record.selected != selection:  # or the gate would miss it in today's selection
            store(record)
    numbers, stopped = {case.id: number for number, case in enumerate(cases, start=1)}, None
    with progress() as show:

        def on_progress(case: Case, stage: str | None) -> None:
            if stage is None or sys.stderr.isatty():
                show(f"[{numbers[case.id]}/{len(cases)}] {case.id}  {stage or ''}".rstrip())

        waiting = [case for case in cases if case.id not in reused]
        try:
            for record in runner.measure_all(waiting, set(records), run, on_progress):
                store(record)
        except KeyboardInterrupt:
            stopped = "interrupt"
        except TimeoutError:
            stopped = "time"

    done = [records[case.id] for case in cases if case.id in records]
    if done:
        report.summarise(done)
    if resume:
        report.show_reuse(len(reused), outdated, len(cases))
    again = ["samebits", *sys.argv[1:], *(["--resume"] * (not resume))]
    again += [] if out else ["--out", str(path)]
    again += [] if run_id else ["--run-id", run]
    full = ["samebits", "run", "full", *chosen.options(), *(["--device", device] if device else [])]
    if cases:
        quick = selection.suite == "quick" and not gpu
        report.next_step(done, len(cases), path, stopped, again, full if quick else None)
    else:
        say(f"Shard {shard} holds no case.")
    runner.worker.stop(0 if stopped else EXIT_GRACE)
    raise typer.Exit(130 if stopped == "interrupt" else _status(done, stopped is not None))


def _status(records: list[Record], stopped: bool) -> int:
    if any(map(failed, records)):
        return 1
    unfinished = stopped or any(was_cut(record) or inconclusive(record) for record in records)
    verdicts = {result.verdict for record in records for result in record.checks.values()}
    return 3 if unfinished or (records and verdicts <= {"skipped"}) else 0


def _split(
    values: list[str] | None, split: Callable[[str], list[str]] = lambda text: text.split(",")
) -> tuple[str, ...]:
    """Return the names in a repeated option. If all are empty, one is kept, to be refused."""
    names = [name.strip() for value in values or () for name in split(value)]
    return tuple([name for name in names if name] or names[:1])
