"""Prints the ops, kernels, checks and suites, for `samebits list`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from samebits._core.groups import grouped
from samebits._core.records.record import known_checks
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.ops import OPS
from samebits._core.suites.presets import PRESETS
from samebits._core.suites.suite import load_suite, shipped_suites
from samebits._core.text import listing
from samebits._report.terminal import say, table

if TYPE_CHECKING:
    import torch

    from samebits._bench.adapters.kernel import Kernel


def show_catalogue(kernels: Iterable["Kernel"], device: "torch.device") -> None:
    ops = ([op.name, op.signature, ", ".join(op.keys)] for op in OPS.values())
    table(["op", "a kernel", "shape keys"], ops)
    say(f"A shape is also a config.json, or a preset: {', '.join(PRESETS)}.")
    say()
    _show_kernels(list(kernels), device)
    say("Your own needs no registering: samebits run --op matmul --kernel module:function")
    say()
    having = {name: [op for op in OPS if name in known_checks(op)] for name in CHECKS}
    checks = ([name, check.change, _ops(having[name])] for name, check in CHECKS.items())
    table(["check", "what changes", "ops"], checks)
    say()
    table(["suite", ""], ([name, load_suite(name).description] for name in shipped_suites()))


def _show_kernels(kernels: list["Kernel"], device: "torch.device") -> None:
    def row(kernel: "Kernel") -> tuple[str, ...]:
        claims = "control" if kernel.control else "all" if kernel.claims else "-"
        obstacle = kernel.unavailable(device) or "available"
        here = "see below" if obstacle == kernel.missing() else obstacle
        return kernel.name, " ".join(kernel.dtypes), claims, here

    rows = [
        [name, _ops([kernel.op for kernel in alike]), *rest]
        for (name, *rest), alike in sorted(grouped(kernels, row).items())
    ]
    table(["kernel", "ops", "dtypes", "claims", f"here ({device.type})"], rows)
    for advice, alike in grouped(kernels, lambda kernel: kernel.missing()).items():
        if advice:
            say(f"{listing(kernel.name for kernel in alike)}: {advice}")


def _ops(ops: list[str]) -> str:
    missing = [op for op in OPS if op not in ops]
    if len(missing) > 2:
        return ", ".join(ops)
    return f"all but {', '.join(missing)}" if missing else "all"
