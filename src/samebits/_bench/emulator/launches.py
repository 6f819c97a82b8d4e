"""Watches Triton's launches, on a real GPU or an emulated one, and finds where they switch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from samebits._core.gpus import emulated_gpu

# Some values change at every size, such as M itself. These limit the switches that one may add.
_MOST_STEPS = 8  # for a grid axis or a scalar
_MOST_VALUES = 16  # for a constexpr or a compiler option
_UNROUNDED = r"\s(?:{})(?:\.ftz)?(?:\.sat)?\.b?f(?:16|32|64)"


@dataclass(frozen=True)
class Launch:
    kernel: str
    binary: tuple[str, ...]  # equal for launches of the same code
    grid: tuple[int, int, int]
    scalars: tuple[int | float, ...]  # the numbers among the arguments that are not constexpr
    may_fuse: bool  # the PTX has a multiply and an add that ptxas is free to fuse


class _Deferred:
    """What a skipped launch returns. A launcher may keep it, so it compiles when it is used."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = cache(build)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._build(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self._build()[grid]


@contextmanager
def watching_launches(skip: bool = False) -> Iterator[list[Launch]]:
    """Yield a list that gains an entry for each launch of a Triton kernel in the block.

    With `skip`, nothing is compiled or run, so outputs stay unwritten. `binary` then holds each
    argument's specialisation and each option, in place of a hash of the code. `may_fuse` is False.
    """
    import torch  # not at the top, since `import samebits` must work without it

    launches: list[Launch] = []
    if not (emulated_gpu() or (torch.cuda.is_available() and find_spec("triton"))):
        yield launches
        return
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction, driver

    from samebits._bench.emulator.autotune import untimed_autotuning

    stock_run, stock_launcher = JITFunction.run, CompiledKernel.__getitem__

    def note(name: str, binary: tuple, grid: Any, arguments: Iterable, ptx: str = "") -> None:
        x, y, z, *_ = (*map(int, grid), 1, 1)
        launches.append(Launch(name, binary, (x, y, z), tuple(_numbers(arguments)), _may_fuse(ptx)))

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        stock = partial(stock_run, function, *args, grid=grid, **options)
        if warmup:
            return stock(warmup=True)
        bind = function.device_caches[driver.active.get_current_device()][-1]
        arguments, specialisation, compiler_options = bind(*args, **options)
        sizes = grid(arguments) if callable(grid) else grid
        variables = (arguments[p.name] for p in function.params if not p.is_constexpr)
        if skip:
            key = tuple(map(str, [*specialisation, *compiler_options.items()]))
            note(function.__name__, key, sizes, variables)
            return _Deferred(partial(stock, warmup=True))
        compiled = stock(warmup=False)
        note(function.__name__, (compiled.hash,), sizes, variables, compiled.asm.get("ptx", ""))
        return compiled

    def launcher(compiled: Any, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            if is_open:  # the caller may keep this function after the block
                note(compiled.name, (compiled.hash,), grid, args, compiled.asm.get("ptx", ""))
            if not (is_open and skip):
                stock_launcher(compiled, grid)(*args, **options)

        return launch

    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", run))
        stack.enter_context(patch.object(CompiledKernel, "__getitem__", launcher))
        if skip:
            stack.enter_context(untimed_autotuning(launching=False))
        is_open = True
        try:
            yield launches
        finally:
            is_open = False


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
    values: dict[Hashable, set[str]] = defaultdict(set)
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
                binary = _settled_parts(launch, values)
                is_switch |= binary not in (binaries[place] or binaries[launch.kernel])
                binaries[place].add(binary)
                binaries[launch.kernel].add(binary)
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


def _settled_parts(launch: Launch, values: dict[Hashable, set[str]]) -> tuple[str, ...]:
    """Add each part of the binary's key to its `values`, and return those that have had few."""
    seen = [values[launch.kernel, index] for index in range(len(launch.binary))]
    for earlier, part in zip(seen, launch.binary, strict=True):
        earlier.add(part)
    return tuple(
        x for x, earlier in zip(launch.binary, seen, strict=True) if len(earlier) <= _MOST_VALUES
    )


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
