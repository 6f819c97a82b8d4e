"""Sweeps configurations, groups them by their output bits, and saves the fastest group."""

import hashlib
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from samebits_kernels._gpu_timer import gpu_seconds
from samebits_kernels.triton import _table
from samebits_kernels.triton._table import Choice
from samebits_kernels.triton._tuning.attention import AttentionProblem
from samebits_kernels.triton._tuning.matmul import MatmulProblem

Problem = MatmulProblem | AttentionProblem  # one weight or head shape, and one entry of a table
Timer = Callable[[Callable[[], object]], float]
# In units of the dtype's epsilon times the largest output. Correct orders stay within about one.
_TOLERANCE = 4
_SAMPLES = 5


class TuningError(RuntimeError):
    pass


@dataclass(frozen=True)
class Candidate:
    config: Any
    digest: str
    seconds: dict[int, float]


@dataclass(frozen=True)
class TuningResult:
    choices: list[Choice]
    default_seconds: dict[int, float]
    groups: int
    configurations: int
    rejected: Counter[str]


def tune(
    problem: Problem, timer: Timer, deadline: float = math.inf, threads: int = 1
) -> TuningResult:
    """Try the defaults, and then the others until the monotonic clock passes `deadline`."""
    sizes: dict[Any, list[int]] = problem.candidates()
    defaults = {size: problem.default(size) for size in problem.sizes}
    for size, config in defaults.items():
        sizes[config] = sorted({*sizes.get(config, ()), size})
    first: Any = defaults[problem.sizes[0]]
    examine = partial(_examine, problem, problem.sample(first))
    # Those that may join the defaults' group come early, since any one of them can be of use.
    queue = sorted(sizes, key=lambda c: (c not in defaults.values(), c.order != first.order))

    passed: dict[Any, Candidate] = {}
    rejected: Counter[str] = Counter()
    while queue and (queue[0] in defaults.values() or time.monotonic() < deadline):
        if (done := len(sizes) - len(queue)) % 16 == 0:
            print(f"{problem.key}: {done} of {len(sizes)} configurations tried", file=sys.stderr)
        batch, queue = queue[:threads], queue[threads:]
        with ThreadPoolExecutor(threads) as pool:  # compiling is most of the time; timing is alone
            findings = list(pool.map(examine, batch))
        for config, (digest, flaw) in zip(batch, findings, strict=True):
            if flaw and config in defaults.values():
                raise TuningError(f"{problem.key}: the default {config} {flaw}")
            if flaw:
                rejected[flaw] += 1
                continue
            timed = {size: map(timer, problem.workloads(config, size)) for size in sizes[config]}
            seconds = {size: geometric_mean(times) for size, times in timed.items()}
            passed[config] = Candidate(config, digest, seconds)
    if len({passed[config].digest for config in defaults.values()}) > 1:
        raise TuningError(f"{problem.key}: the defaults for two sizes give different bits")

    groups = defaultdict(list)
    for candidate in passed.values():
        groups[candidate.digest, candidate.config.order].append(candidate)
    if len({digest for digest, _ in groups}) < len(groups):
        raise TuningError(f"{problem.key}: two reduction orders look alike, so the probe is blind")
    if queue:
        rejected["not tried for lack of time"] = len(queue)
    default_seconds = {size: passed[config].seconds[size] for size, config in defaults.items()}
    choices = fastest_group(groups.values(), problem.sizes)
    return TuningResult(choices, default_seconds, len(groups), len(sizes), rejected)


def _examine(problem: Problem, expected: Tensor, config: Any) -> tuple[str, str | None]:
    """Return a digest of the configuration's bits, and what is wrong with it, if anything."""
    try:
        probes, sample = problem.probe(config), problem.sample(config)
    except (TritonError, RuntimeError) as error:
        # A failure inside the compiler arrives as a plain error from its PassManager.
        if not isinstance(error, TritonError) and "PassManager" not in str(error):
            raise
        return "", "did not build or fit"
    # A miscompiled kernel would be alone in its group, and might well be the fastest.
    bound = _TOLERANCE * torch.finfo(expected.dtype).eps * expected.float().abs().max()
    if not (sample.float() - expected.float()).abs().max() <= bound:
        return "", "gave a wrong answer"
    digests = set(map(_digest, probes))
    if len(digests) > 1 or not probes[0].isfinite().all():
        return "", "disagreed with itself"
    return digests.pop(), None


def _digest(x: Tensor) -> str:
    return hashlib.sha256(x.contiguous().view(torch.uint8).cpu().numpy().tobytes()).hexdigest()


def fastest_group(groups: Iterable[list[Candidate]], sizes: Sequence[int]) -> list[Choice]:
    """Return the best choice at each size, from the group whose geometric mean is lowest."""

    def best(group: list[Candidate], size: int) -> Choice | None:
        timed = (Choice(size, c.config, c.seconds[size]) for c in group if size in c.seconds)
        return min(timed, key=lambda choice: choice.seconds, default=None)

    tables = ([choice for size in sizes if (choice := best(group, size))] for group in groups)
    return min(
        (table for table in tables if len(table) == len(sizes)),
        key=lambda table: geometric_mean(choice.seconds for choice in table),
    )


def gpu_timer(run: Callable[[], object]) -> float:
    """Return the median of a few calls, without the host's time, which tuning cannot change."""
    run()
    return median(gpu_seconds(run, with_host=False) for _ in range(_SAMPLES))


def tune_into(
    path: Path,
    problems: Sequence[Callable[[], Problem]],
    timer: Timer,
    seconds: float = math.inf,
    threads: int = 1,
) -> int:
    """Save each entry as it is finished, beside those already there. Return how many failed."""
    table, failures, end = _table.read(path), 0, time.monotonic() + seconds
    for done, make_problem in enumerate(problems):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(problems) - done)
        problem = make_problem()  # only now, since it holds its operands on the GPU
        try:
            result = tune(problem, timer, deadline, threads)
        except TuningError as error:
            print(f"Not tuned. {error}\n", flush=True)
            failures += 1
            continue
        table[problem.key] = result.choices
        _table.write(path, table)
        print(describe(problem.key, result), flush=True)
    return failures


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
