"""samebits list"""

from samebits._core.suites.checks import CHECKS
from samebits._core.suites.ops import OPS
from samebits._core.suites.presets import PRESETS
from samebits._core.text import listing


def command() -> None:
    """Show the ops, kernels, checks and suites."""
    from samebits._bench.adapters.registry import registered
    from samebits._core.records.environment import pick_device
    from samebits._core.suites.suite import load_suite, shipped_suites
    from samebits._report.terminal import say, table

    ops = ([op.name, op.signature, ", ".join(op.keys)] for op in OPS.values())
    table(["op", "a kernel", "shape keys"], ops)
    say(f"A shape is also a config.json, or a preset: {', '.join(PRESETS)}.")
    say()
    device = pick_device(None)
    rows: dict[tuple[str, str, str, str], list[str]] = {}
    lacking: dict[str, list[str]] = {}
    for kernel in registered():
        claims = "control" if kernel.control else "all" if kernel.claims else "-"
        here = kernel.unavailable(device) or "available"
        if lack := kernel.missing():
            lacking.setdefault(lack, []).append(kernel.name)
            here = "see below" if here == lack else here
        rows.setdefault((kernel.name, " ".join(kernel.dtypes), claims, here), []).append(kernel.op)
    table(
        ["kernel", "ops", "dtypes", "claims", f"here ({device.type})"],
        ([name, _ops(ops), *rest] for (name, *rest), ops in sorted(rows.items())),
    )
    for lack, names in lacking.items():
        say(f"{listing(names)}: {lack}")
    say("Your own needs no registering: samebits run --op matmul --kernel module:function")
    say()
    having = {name: [op for op in OPS if name in OPS[op].checks] for name in CHECKS}
    checks = ([name, check.change, _ops(having[name])] for name, check in CHECKS.items())
    table(["check", "what changes", "ops"], checks)
    say()
    table(["suite", ""], ([name, load_suite(name).description] for name in shipped_suites()))


def _ops(ops: list[str]) -> str:
    missing = [op for op in OPS if op not in ops]
    if len(missing) > 2:
        return ", ".join(ops)
    return f"all but {', '.join(missing)}" if missing else "all"
