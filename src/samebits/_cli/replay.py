"""samebits replay"""

from contextlib import nullcontext
from typing import Annotated

import typer
from typer import Argument, Option

from samebits._core.errors import KernelError, UsageError
from samebits._core.gpus import gpu_name, refuse_interpreter


def command(
    case: Annotated[str, Argument(help="op/kernel/dtype/shape")],
    check: Annotated[str, Argument(help="The check that found the witness.")],
    base: Annotated[str, Argument(help="One schedule, such as count=8,batch=3.")],
    other: Annotated[str, Argument(help="The schedule to compare it with.")],
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    realistic: Annotated[
        bool, Option("--realistic", help="Use realistic inputs, not order-sensitive ones.")
    ] = False,
    emulate: Annotated[
        str | None, Option(metavar="GPU", help="Run Triton kernels on the CPU as this GPU.")
    ] = None,
) -> None:
    """Run a witness again, as `show` prints it."""
    from samebits._core.suites.schedule import parse_schedule
    from samebits._core.text import figure, plural
    from samebits._report.terminal import say
    from samebits._report.witness import witness_place

    schedules = parse_schedule(base), parse_schedule(other)
    gpu = gpu_to_emulate(emulate, device)

    from samebits._bench import emulator as emulation
    from samebits._bench.harness.replay import replay

    try:
        with emulation.emulate(gpu) if gpu else nullcontext():
            replayed = replay(
                case, check, *schedules, device, "realistic" if realistic else "sensitive"
            )
    except KernelError as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None
    total = replayed.difference
    if replayed.mismatch is None:
        say(f"same: all {total.compared:,} elements agree, in {plural(replayed.tries, 'attempt')}.")
        if total.nonfinite:
            say(f"But {total.nonfinite:,} of them are not finite, which shows nothing.")
        raise typer.Exit(3 if total.nonfinite >= total.compared else 0)
    say(
        f"differs: {total.differing:,} of {total.compared:,} elements, by up to "
        f"{figure(total.max_abs)} ({total.max_ulp:,} ULP)"
        f"{f'; {total.nonfinite:,} are not finite' if total.nonfinite else ''}."
    )
    place = witness_place(replayed.mismatch)
    say(f"The first is in {place}, column {replayed.mismatch.column}:")
    for value, schedule in zip(replayed.mismatch.values, schedules, strict=True):
        say(f"{value:<24} with {schedule.text()}", indent=2)
    if replayed.claimed:
        say(f"The kernel claims {check}, so this is a broken claim.", "bold red")
        raise typer.Exit(1)


def gpu_to_emulate(emulate: str | None, device: str | None) -> str | None:
    """Check the options that say where kernels run, for each command that runs one."""
    refuse_interpreter()
    gpu = None if emulate is None else gpu_name(emulate)
    if gpu and device and device.lower() != "cpu":
        raise UsageError(f"--emulate runs on the CPU, so leave out --device {device}")
    return gpu
