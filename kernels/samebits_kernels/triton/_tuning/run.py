"""Tunes several problems into one table, and says what it found."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from samebits_kernels.triton import _table
from samebits_kernels.triton._tuning.search import Outcome, Problem, Timer, TuningError, tune


def tune_into(path: Path, problems: Iterable[Callable[[], Problem]], timer: Timer) -> int:
    """Saves each entry as it is finished, beside those already there. Returns how many failed."""
    table, failures = _table.read(path), 0
    for make_problem in problems:  # made in turn, since each holds its operands on the GPU
        problem = make_problem()
        try:
            outcome = tune(problem, timer, partial(_show_progress, problem.key))
        except TuningError as error:
            print(f"Not tuned. {error}\n", flush=True)
            failures += 1
            continue
        table[problem.key] = outcome.choices
        _table.write(path, table)
        print(describe(problem.key, outcome), flush=True)
    return failures


def _show_progress(key: str, done: int, total: int) -> None:
    if done % 20 == 0:
        print(f"{key}: {done} of {total} configurations tried", file=sys.stderr, flush=True)


def describe(key: str, outcome: Outcome) -> str:
    gains = [outcome.default_seconds[choice.size] / choice.seconds for choice in outcome.choices]
    rejections = "".join(f"; {count} {why}" for why, count in outcome.rejected.items())
    lines = [
        f"{key}: {geometric_mean(gains):.2f}× the default's speed",
        f"  configurations: {outcome.tried}; groups by bits: {outcome.groups}{rejections}",
    ]
    for choice, gain in zip(outcome.choices, gains, strict=True):
        lines.append(
            f"  {choice.size:5} {choice.seconds * 1e6:9.1f} µs {gain:5.2f}×  {choice.config}"
        )
    return "\n".join(lines) + "\n"
