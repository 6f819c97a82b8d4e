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
    from samebits._report.terminal import say

    schedules = parse_schedule(base), parse_schedule(other)
    gpu = gpu_to_emulate(emulate, device)

    from samebits._bench import emulator as emulation
    from samebits._bench.harness.replay import replay
    from samebits._report.replay import show_replay

    try:
        with emulation.emulate(gpu) if gpu else nullcontext():
            replayed = replay(
                case, check, *schedules, device, "realistic" if realistic else "sensitive"
            )
    except KernelError as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None
    show_replay(replayed, check, schedules)
    if replayed.mismatch:
        raise typer.Exit(1 if replayed.claimed else 0)
    raise typer.Exit(3 if replayed.difference.nonfinite >= replayed.difference.compared else 0)


def gpu_to_emulate(emulate: str | None, device: str | None) -> str | None:
    """Check the options that say where kernels run, for each command that runs one."""
    refuse_interpreter()
    gpu = None if emulate is None else gpu_name(emulate)
    if gpu and device and device.lower() != "cpu":
        raise UsageError(f"--emulate runs on the CPU, so leave out --device {device}")
    return gpu
