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
from samebits._core.suites import shards
from samebits._core.suites.case import Case
from samebits._core.suites.kernel_specs import split_outside_paths
from samebits._core.suites.ops import FUNCTION
from samebits._core.suites.suite import Selection, Suite, load_suite, selected, with_ops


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
    from samebits._bench.harness import resume as resuming
    from samebits._bench.harness.runner import EXIT_GRACE, Runner, TimeBox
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
    loaded = load_suite("quick" if suite is None else suite)
    kernels = _split(kernel, lambda text: split_outside_paths(text, ",", loaded.folder))
    chosen = Selection(_split(op), kernels, _split(dtype), shape or (), _split(check))
    if gpu and suite is None:
        loaded = _suite_to_emulate(chosen)
    # No shipped suite can list a user's function, but each has a sweep for it.
    loaded = with_ops(loaded, [name for name in chosen.op if suite is None or name == FUNCTION])
    part = shards.parse_shard(shard)
    ops = chosen.op or [name for group in loaded.groups for name in group.op]
    if "tp_matmul" in ops and "TORCHELASTIC_RUN_ID" in os.environ:
        from samebits._bench.harness.ranks.torchrun import leading

        if not context.with_resource(leading()):
            return
    if resume and not out:
        resuming.newest_file(run_id)  # refuse at once if there is none, before torch is imported

    runner = Runner("cpu" if gpu else device or loaded.device, loaded.folder, gpu, hang_limit)
    context.call_on_close(runner.worker.stop)
    every, box = runner.plan(loaded, chosen), TimeBox(time_limit or inf, case_limit)
    runner.find_kernels(every, min(box.for_case(), box.limit))
    if all(blank.causes for blank in runner.blanks.values()):
        raise UsageError(
            f"cannot measure {every[0].id}: {worded(runner.blanks[every[0].id]).reason}"
        )
    cases, selection = shards.shard(every, *part), selected(loaded, chosen, part, len(every))
    blanks = {case.id: replace(runner.blanks[case.id], selected=selection) for case in cases}
    if resume:
        saving = resuming.resumed_run(out, run_id, blanks, hang_limit, warn)
    else:
        saving = resuming.new_run(out, run_id, warn)
    records = saving.unchanged(blanks)
    outdated = len(saving.earlier.keys() & blanks.keys() - records.keys())
    reused = {case for case, record in records.items() if resuming.is_final(record, hang_limit)}

    def store(record: Record) -> None:
        records[record.case] = worded(replace(record, selected=selection))
        append_record(saving.path, records[record.case])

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
            for record in runner.measure_all(waiting, set(records), saving.run, box, on_progress):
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
    again += [] if out else ["--out", str(saving.path)]
    again += [] if run_id else ["--run-id", saving.run]
    full = ["samebits", "run", "full", *chosen.options(), *(["--device", device] if device else [])]
    if cases:
        quick = selection.suite == "quick" and not gpu
        report.next_step(done, len(cases), saving.path, stopped, again, full if quick else None)
    else:
        say(f"Shard {shard} holds no case.")
    runner.worker.stop(0 if stopped else EXIT_GRACE)
    raise typer.Exit(130 if stopped == "interrupt" else _status(done, stopped is not None))


def _suite_to_emulate(chosen: Selection) -> Suite:
    """Return `engines` if it lists every chosen kernel, since `emulated` is too slow for those."""
    engines = load_suite("engines")
    listed = {kernel for group in engines.groups for kernel in group.kernel}
    fits = chosen.kernel and set(chosen.kernel) <= listed and not chosen.shape
    return engines if fits else load_suite("emulated")


def _status(records: list[Record], stopped: bool) -> int:
    if any(map(failed, records)):
        return 1
    unfinished = stopped or any(was_cut(record) or inconclusive(record) for record in records)
    verdicts = {result.verdict for record in records for result in record.checks.values()}
    return 3 if unfinished or (records and verdicts <= {"skipped"}) else 0


def _split(
    values: list[str] | None, split: Callable[[str], list[str]] = lambda text: text.split(",")
) -> list[str]:
    names = [name.strip() for value in values or () for name in split(value)]
    return [name for name in names if name] or names[:1]
