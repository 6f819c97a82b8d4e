"""Sweeps configurations, groups them by their output bits, and picks the fastest group."""

import hashlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any, Protocol

import torch
from torch import Tensor
from triton.errors import TritonError

from samebits_kernels.triton._table import Choice

Timer = Callable[[Callable[[], object]], float]
# In units of the dtype's epsilon times the largest output. Correct orders stay within about one.
_TOLERANCE = 4


class TuningError(RuntimeError):
    pass


class Problem(Protocol):
    """One weight or head shape, which becomes one entry of a table."""

    key: str
    sizes: Sequence[int]

    def default(self, size: int) -> Any: ...

    def candidates(self) -> dict[Any, list[int]]:
        """Each configuration, with the sizes at which it is worth timing."""

    def probe(self, config: Any) -> list[Tensor]:
        """The same order-sensitive rows, computed in each way that has to agree."""

    def sample(self, config: Any) -> Tensor:
        """An output for realistic inputs."""

    def workloads(self, config: Any, size: int) -> list[Callable[[], object]]: ...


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
    problem: Problem,
    timer: Timer,
    on_progress: Callable[[int, int], None],
    *,
    deadline: float = math.inf,
    threads: int = 1,
) -> TuningResult:
    """The defaults are always tried, and the others until `time.monotonic()` passes `deadline`."""
    sizes = problem.candidates()
    defaults = {size: problem.default(size) for size in problem.sizes}
    for size, config in defaults.items():
        sizes[config] = sorted({*sizes.get(config, ()), size})
    first = defaults[problem.sizes[0]]
    examine = partial(_examine, problem, problem.sample(first))
    # Those that may join the defaults' group come early, since any one of them can be of use.
    queue = sorted(sizes, key=lambda c: (c not in defaults.values(), c.order != first.order))

    passed: dict[Any, Candidate] = {}
    rejected: Counter[str] = Counter()
    while queue and (queue[0] in defaults.values() or time.monotonic() < deadline):
        on_progress(len(sizes) - len(queue), len(sizes))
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

    groups = group_by_bits(passed.values())
    if len({digest for digest, _ in groups}) < len(groups):
        raise TuningError(f"{problem.key}: two reduction orders look alike, so the probe is blind")
    if queue:
        rejected["not tried for lack of time"] = len(queue)
    default_seconds = {size: passed[config].seconds[size] for size, config in defaults.items()}
    choices = fastest_group(groups.values(), problem.sizes)
    return TuningResult(choices, default_seconds, len(groups), len(sizes), rejected)


def _examine(problem: Problem, expected: Tensor, config: Any) -> tuple[str, str | None]:
    """The digest of the configuration's bits, and what is wrong with it, if anything."""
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


def group_by_bits(
    candidates: Iterable[Candidate],
) -> dict[tuple[str, tuple[int, ...]], list[Candidate]]:
    groups = defaultdict(list)
    for candidate in candidates:
        groups[candidate.digest, candidate.config.order].append(candidate)
    return groups


def fastest_group(groups: Iterable[list[Candidate]], sizes: Sequence[int]) -> list[Choice]:
    """The best choice at each size, from the one group whose geometric mean is then lowest."""

    def best(group: list[Candidate], size: int) -> Choice | None:
        timed = (Choice(size, t.config, t.seconds[size]) for t in group if size in t.seconds)
        return min(timed, key=lambda choice: choice.seconds, default=None)

    tables = ([choice for size in sizes if (choice := best(group, size))] for group in groups)
    return min(
        (table for table in tables if len(table) == len(sizes)),
        key=lambda table: geometric_mean(choice.seconds for choice in table),
    )
