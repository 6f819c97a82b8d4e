"""Tunes several problems into one table, and says what it found."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from samebits_kernels._gpu_timer import gpu_seconds
from samebits_kernels.triton import _table
from samebits_kernels.triton._tuning.search import Problem, Timer, TuningError, TuningResult, tune

_SAMPLES = 5


def gpu_timer(run: Callable[[], object]) -> float:
    """The median of a few calls, leaving out the host's time, which no configuration changes."""
    run()
    return median(gpu_seconds(run, with_host=False) for _ in range(_SAMPLES))


def tune_into(
    path: Path,
    problems: Sequence[Callable[[], Problem]],
    timer: Timer,
    seconds: float = math.inf,
    threads: int = 1,
) -> int:
    """Saves each entry as it is finished, beside those already there. Returns how many failed."""
    table, failures, end = _table.read(path), 0, time.monotonic() + seconds
    for done, make_problem in enumerate(problems):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(problems) - done)
        problem = make_problem()  # only now, since it holds its operands on the GPU
        progress = partial(_show_progress, problem.key)
        try:
            result = tune(problem, timer, progress, deadline=deadline, threads=threads)
        except TuningError as error:
            print(f"Not tuned. {error}\n", flush=True)
            failures += 1
            continue
        table[problem.key] = result.choices
        _table.write(path, table)
        print(describe(problem.key, result), flush=True)
    return failures


def _show_progress(key: str, done: int, total: int) -> None:
    if done % 16 == 0:
        print(f"{key}: {done} of {total} configurations tried", file=sys.stderr, flush=True)


def describe(key: str, result: TuningResult) -> str:
    gains = [result.default_seconds[choice.size] / choice.seconds for choice in result.choices]
    rejections = "".join(f"; {count} {why}" for why, count in result.rejected.items())
    lines = [
        f"{key}: {geometric_mean(gains):.2f}× the default's speed",
        f"  configurations: {result.configurations}; groups by bits: {result.groups}{rejections}",
    ]
    for choice, gain in zip(result.choices, gains, strict=True):
        lines.append(
            f"  {choice.size:5} {choice.seconds * 1e6:9.1f} µs {gain:5.2f}×  {choice.config}"
        )
    return "\n".join(lines) + "\n"
