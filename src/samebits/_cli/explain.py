"""The command `samebits explain`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from samebits._cli.model_options import Device
from samebits._cli.replay import gpu_to_emulate
from samebits._core.errors import KernelError, UsageError, known


def command(
    op: Annotated[str, Option("--op", metavar="OP", help="The op that the kernel computes.")],
    kernel: Annotated[str, Option("--kernel", metavar="KERNEL", help="A name or module:function.")],
    dtype: Annotated[
        str, Option("--dtype", metavar="DTYPE", help="fp32, fp16, bf16 or fp8.")
    ] = "bf16",
    shape: Annotated[
        str | None, Option(help="A preset, a config.json, or keys such as k=576,n=192.")
    ] = None,
    device: Device = None,
    emulate: Annotated[
        str | None,
        Option(metavar="GPU", help="Run Triton kernels on the CPU as an a100, ada, h100 or b200."),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Try only the sizes that fit in this time."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also draw the ranges and trees on a page.")
    ] = None,
) -> None:
    """List the batch sizes that share their bits, and a matmul's order of summation in each."""
    from samebits._bench.explain.driver import explain
    from samebits._bench.explain.findings import Why
    from samebits._core.suites.dtypes import dtype_name
    from samebits._core.suites.ops import FUNCTION, OPS
    from samebits._core.suites.shapes import resolve_shape
    from samebits._report import terminal
    from samebits._report.explain import explanation
    from samebits._report.explain.page import page
    from samebits._report.output import check_page, save_page

    if op == FUNCTION:
        raise UsageError("explain takes a built-in op; for a function, see its batch witness")
    spec, precision = OPS[known("op", op, OPS)], dtype_name(dtype)
    known(f"{op} dtype", precision, spec.dtypes)
    sizes = resolve_shape(op, spec.default_shape if shape is None else shape)
    if time_limit is not None and not time_limit > 0:
        raise UsageError("--time-limit must be more than 0 seconds")
    check_page(out, "explain")
    gpu = gpu_to_emulate(emulate, device)

    try:
        with terminal.progress() as show:
            result = explain((op, kernel, precision, sizes), device, gpu, time_limit, show)
    except KernelError as error:
        terminal.warn(f"nothing was found that would hold: {error}")
        raise typer.Exit(1) from None
    if as_json:
        print(explanation.as_json(result))
    else:
        explanation.tell(result)
    if out:
        save_page(out, page(result), quiet=as_json)
    was_cut = result.stopped == Why.OUT_OF_TIME and time_limit is None
    inconclusive = was_cut or result.beyond_emulation or not result.regimes
    raise typer.Exit(1 if result.failed else 3 if inconclusive else 0)
