"""Watches Triton's launches, on a real GPU or an emulated one, and finds where they switch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from samebits._core.gpus import emulated_gpu

_MOST_STEPS = 8  # switches that one grid axis or scalar may add
_UNROUNDED = r"\s(?:{})(?:\.ftz)?(?:\.sat)?\.b?f(?:16|32|64)"


@dataclass(frozen=True)
class Launch:
    kernel: str
    binary: Hashable
    grid: tuple[int, int, int]
    scalars: tuple[int | float, ...]  # the numbers among the arguments that are not constexpr
    may_fuse: bool  # the PTX has a multiply and an add that ptxas is free to fuse


@contextmanager
def watching_launches(skip: bool = False) -> Iterator[list[Launch]]:
    """Yield a list that gains an entry for each launch of a `triton.jit` kernel in the block.

    With `skip`, nothing is compiled or run, so outputs stay unwritten. `binary` is then Triton's
    specialisation key in place of a hash of the code, and `may_fuse` is False.
    """
    import torch  # not at the top, since `import samebits` must work without it

    launches: list[Launch] = []
    if not (emulated_gpu() or (torch.cuda.is_available() and find_spec("triton"))):
        yield launches
        return
    from triton.runtime import JITFunction, driver

    from samebits._bench.emulator.autotune import untimed_autotuning

    unwatched = JITFunction.run

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if warmup:
            return unwatched(function, *args, grid=grid, warmup=True, **options)
        bind = function.device_caches[driver.active.get_current_device()][-1]
        arguments, specialisation, compiler_options = bind(*args, **options)
        if skip:
            compiled, binary, fusable = None, f"{specialisation} {compiler_options}", False
        else:
            compiled = unwatched(function, *args, grid=grid, warmup=False, **options)
            binary, fusable = compiled.hash, _may_fuse(compiled.asm.get("ptx", ""))
        x, y, z, *_ = (*map(int, grid(arguments) if callable(grid) else grid), 1, 1)
        scalars = _numbers(arguments[p.name] for p in function.params if not p.is_constexpr)
        launches.append(Launch(function.__name__, binary, (x, y, z), tuple(scalars), fusable))
        return compiled

    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", run))
        if skip:
            stack.enter_context(untimed_autotuning(compiling=False))
        yield launches


def _numbers(arguments: Iterable[Any]) -> Iterator[int | float]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _numbers(argument)
        elif isinstance(argument, int | float):
            yield argument


@lru_cache(256)
def _may_fuse(ptx: str) -> bool:
    return all(re.search(_UNROUNDED.format(names), ptx) for names in ("mul", "add|sub"))


def switches(run: Callable[[int], object], sizes: Iterable[int]) -> list[int]:
    """Return the sizes at which `run` launches in a way that it did at no smaller size.

    `run` is called at each size with its launches skipped. A size is a switch if a launch takes a
    binary that it has not had before, or if a grid axis, an integer argument or a kernel's number
    of launches falls to a new value or rises by a new step. So `cdiv(n, 128)` switches only at 129,
    and a specialisation on multiples of 16 only at 16.
    """
    switch_sizes = []
    binaries: dict[Hashable, set[Hashable]] = defaultdict(set)
    steps: dict[Hashable, list[set[Hashable]]] = defaultdict(list)
    last_size, last_numbers = None, dict[Hashable, int]()
    with watching_launches(skip=True) as launches:
        for size in sorted(set(sizes)):
            launches.clear()
            run(size)
            counts: Counter[str] = Counter()
            numbers: dict[Hashable, int] = {}
            is_switch = False
            for launch in launches:
                counts[launch.kernel] += 1
                place = launch.kernel, counts[launch.kernel]
                # One more launch of a loop is judged by the count, unless its binary is new too.
                earlier = binaries[place] or binaries[launch.kernel]
                is_switch |= launch.binary not in earlier
                binaries[place].add(launch.binary)
                binaries[launch.kernel].add(launch.binary)
                for index, number in enumerate((*launch.grid, *launch.scalars)):
                    if isinstance(number, int):
                        numbers[place, index] = number
            numbers |= {name: counts[name] for name in binaries if isinstance(name, str)}
            if last_size is not None:
                for slot, number in numbers.items():
                    before = last_numbers.get(slot, number)
                    is_switch |= _is_new_step(steps[slot], before, number, size - last_size)
                if is_switch:
                    switch_sizes.append(size)
            last_size = size
            last_numbers |= numbers
    return switch_sizes


def _is_new_step(taken: list[set[Hashable]], before: int, after: int, gap: int) -> bool:
    """Say whether a number changed in a way that it has not yet, and if so add that to `taken`."""
    if after == before or len(taken) == _MOST_STEPS:
        return False
    rise = after - before
    step: set[Hashable] = {("by", rise), ("slope", rise / gap)} if rise > 0 else {("to", after)}
    if any(step & earlier for earlier in taken):
        return False
    taken.append(step)
    return True
