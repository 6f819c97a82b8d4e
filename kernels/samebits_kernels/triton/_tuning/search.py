"""Sweeps configurations, groups them by their output bits, and picks the fastest group."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, Protocol

import torch
from torch import Tensor
from triton.errors import TritonError

from samebits_kernels.triton._table import Choice

Timer = Callable[[Callable[[], object]], float]
# In units of the dtype's epsilon times the largest output. Honest orders stay within about one.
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
class Trial:
    config: Any
    digest: str
    seconds: dict[int, float]


@dataclass(frozen=True)
class Outcome:
    choices: list[Choice]
    default_seconds: dict[int, float]
    groups: int
    tried: int
    rejected: Counter[str]


def tune(problem: Problem, timer: Timer, on_trial: Callable[[int, int], None]) -> Outcome:
    candidates = problem.candidates()
    defaults = {size: problem.default(size) for size in problem.sizes}
    for size, config in defaults.items():
        candidates[config] = sorted({*candidates.get(config, ()), size})
    expected = problem.sample(defaults[problem.sizes[0]])

    trials: dict[Any, Trial] = {}
    rejected: Counter[str] = Counter()
    for done, (config, sizes) in enumerate(candidates.items()):
        on_trial(done, len(candidates))
        result = _try(problem, config, sizes, expected, timer)
        if isinstance(result, Trial):
            trials[config] = result
        elif config in defaults.values():
            raise TuningError(f"{problem.key}: the default {config} {result}")
        else:
            rejected[result] += 1
    if len({trials[config].digest for config in defaults.values()}) > 1:
        raise TuningError(f"{problem.key}: the defaults for two sizes give different bits")

    groups = group_by_bits(trials.values())
    if len({digest for digest, _ in groups}) < len(groups):
        raise TuningError(f"{problem.key}: two reduction orders look alike, so the probe is blind")
    default_seconds = {size: trials[config].seconds[size] for size, config in defaults.items()}
    choices = fastest_group(groups.values(), problem.sizes)
    return Outcome(choices, default_seconds, len(groups), len(candidates), rejected)


def _try(
    problem: Problem, config: Any, sizes: list[int], expected: Tensor, timer: Timer
) -> Trial | str:
    """Returns the trial, or what is wrong with the configuration."""
    try:
        probes, sample = problem.probe(config), problem.sample(config)
    except TritonError:
        return "did not build or fit"
    except RuntimeError as error:
        if "PassManager" not in str(error):  # how a failure inside the compiler arrives
            raise
        return "did not build or fit"
    # A miscompiled kernel would be alone in its group, and might well be the fastest.
    bound = _TOLERANCE * torch.finfo(expected.dtype).eps * expected.float().abs().max()
    if not (sample.float() - expected.float()).abs().max() <= bound:
        return "gave a wrong answer"
    digests = set(map(_digest, probes))
    if len(digests) > 1 or not probes[0].isfinite().all():
        return "disagreed with itself"
    seconds = {size: geometric_mean(map(timer, problem.workloads(config, size))) for size in sizes}
    return Trial(config, digests.pop(), seconds)


def _digest(x: Tensor) -> str:
    return hashlib.sha256(x.contiguous().view(torch.uint8).cpu().numpy().tobytes()).hexdigest()


def group_by_bits(trials: Iterable[Trial]) -> dict[tuple[str, tuple[int, ...]], list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.digest, trial.config.order].append(trial)
    return groups


def fastest_group(groups: Iterable[list[Trial]], sizes: Sequence[int]) -> list[Choice]:
    """The best choice at each size, from the one group whose geometric mean is then lowest."""

    def best(group: list[Trial], size: int) -> Choice | None:
        timed = (Choice(size, t.config, t.seconds[size]) for t in group if size in t.seconds)
        return min(timed, key=lambda choice: choice.seconds, default=None)

    tables = ([choice for size in sizes if (choice := best(group, size))] for group in groups)
    return min(
        (table for table in tables if len(table) == len(sizes)),
        key=lambda table: geometric_mean(choice.seconds for choice in table),
    )
