"""samebits list"""

from samebits._suites.names import CHECKS, OPS
from samebits._suites.presets import PRESETS
from samebits._suites.shapes import KEYS


def command() -> None:
    """Show the ops, kernels, checks and suites."""
    from samebits._cli.render.terminal import say, table
    from samebits._kernels.registry import registered
    from samebits._records.environment import pick_device
    from samebits._suites.suite import load_suite, shipped_suites

    table(["op", "a kernel", "shape keys"], ([op, OPS[op], ", ".join(KEYS[op])] for op in OPS))
    say(f"A shape is also a config.json, or a preset: {', '.join(PRESETS)}.")
    say()
    device = pick_device(None)
    rows: dict[tuple[str, str, str, str], list[str]] = {}
    for kernel in registered():
        claims = "control" if kernel.control else "all" if kernel.claims else "-"
        here = kernel.unavailable(device) or "available"
        rows.setdefault((kernel.name, " ".join(kernel.dtypes), claims, here), []).append(kernel.op)
    table(
        ["kernel", "ops", "dtypes", "claims", f"here ({device.type})"],
        ([name, _ops(ops), *rest] for (name, *rest), ops in sorted(rows.items())),
    )
    say("Your own needs no registering: samebits run --op matmul --kernel module:function")
    say()
    checks = ([name, change, _ops(list(ops))] for name, (change, ops) in CHECKS.items())
    table(["check", "what changes", "ops"], checks)
    say()
    table(["suite", ""], ([name, load_suite(name).description] for name in shipped_suites()))


def _ops(ops: list[str]) -> str:
    missing = [op for op in OPS if op not in ops]
    if len(missing) > 2:
        return ", ".join(ops)
    return f"all but {', '.join(missing)}" if missing else "all"
