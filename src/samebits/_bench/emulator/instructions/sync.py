"""Executes barriers, calls, and the instructions that pass values within a warp."""

from functools import lru_cache, reduce

import numpy as np

from samebits._bench.emulator.formats import DTYPES
from samebits._bench.emulator.instructions.floats import calculate
from samebits._bench.emulator.instructions.integers import OPERATIONS
from samebits._bench.emulator.memory import Fault
from samebits._bench.emulator.ptx import Operand, vector
from samebits._bench.emulator.wave import PRED, S32, U32, WARP, Flags, Scope, Wave, executes, flags
from samebits._core.errors import NotEmulated


# Asynchronous work completes at once, and a block's scope makes threads arrive together.
@executes(r"(?:fence|membar|prefetch|griddepcontrol|nanosleep|st\.param)\b.*")
@executes(r"cp\.async(?:\.bulk)?\.(?:commit_group|wait_group|wait_all|mbarrier)\b.*")
@executes(r"mbarrier\.(?:init|inval|expect_tx)\b.*")
@executes(r"wgmma\.(?:fence|commit_group|wait_group)\b.*")
@executes(r"tcgen05\.(?:fence|wait|commit|dealloc|relinquish_alloc_permit)\b.*")
@executes(r"bar\.warp\.sync", Scope.WARP)
def _nothing(wave: Wave, *operands: Operand) -> None:
    pass


@executes(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?", Scope.PROGRAM)
def _barrier(wave: Wave, number: str, threads: str | None = None) -> None:
    if threads and (wave.read(threads, U32) != wave.shape[1]).any():
        raise NotEmulated("bar.sync among some of a program's threads")


@executes(r"mbarrier\.arrive\b.*")
@executes(r"mbarrier\.(?:try|test)_wait\b.*", Scope.PROGRAM)
def _pass_mbarrier(wave: Wave, out: Operand, *operands: Operand) -> None:
    if isinstance(out, str):
        wave.write(out, np.asarray(True))


@executes(r"call(?:\.uni)?")
def _call(wave: Wave, *operands: Operand) -> None:
    function = next(operand for operand in operands if isinstance(operand, str))
    if function == "__assertfail":
        raise Fault("a device-side assertion failed")
    raise NotEmulated(f"call {function}")


@executes("trap")
def _trap(wave: Wave) -> None:
    raise Fault("it reached a trap")


@executes(r"createpolicy\b.*")
def _create_cache_policy(wave: Wave, out: str, *operands: Operand) -> None:
    wave.write(out, np.zeros((), np.uint64))


def _sources(mode: str, threads: int, b: np.ndarray, c: np.ndarray) -> list[np.ndarray]:
    """Return the thread that each one reads in a shuffle, and whether that was in range."""
    thread = np.arange(threads)[None]
    lane, b, segment = thread % WARP, b & 31, c >> 8 & 31
    edge = lane & segment | c & 31 & ~segment
    choices = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}
    source = choices.get(mode, lane & segment | b & ~segment)
    in_range = source >= edge if mode == "up" else source <= edge
    return [np.where(in_range, thread - lane + source, thread), in_range]


@lru_cache(256)
def _fixed_sources(mode: str, threads: int, b: int, c: int) -> list[np.ndarray]:
    return _sources(mode, threads, np.asarray(b), np.asarray(c))


@executes(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", Scope.WARP)
def _shuffle(wave: Wave, out: str | tuple, a: str, b: str, c: str, _: str, *, mode: str) -> None:
    value, lane, clamp = wave.read(a, U32), wave.read(b, S32), wave.read(c, S32)
    if lane.ndim or clamp.ndim:
        source, in_range = _sources(mode, wave.shape[1], lane, clamp)
    else:
        source, in_range = _fixed_sources(mode, wave.shape[1], int(lane), int(clamp))
    if value.ndim and value.shape[1] > 1:
        if len(source) == 1:
            value = value.take(source[0], axis=1)
        else:
            value = np.take_along_axis(value, source, axis=1)
    for name, result in zip(vector(out), (value, in_range), strict=False):
        wave.write(name, result)


def _by_lane(wave: Wave, value: np.ndarray, members: str) -> np.ndarray:
    """Return a value as [32, warps], for an instruction in which whole warps take part."""
    if (wave.read(members, S32) != -1).any():
        raise NotEmulated("redux.sync or vote.sync among some of a warp's threads")
    wave.active_groups(WARP)
    return wave.spread(value).reshape(-1, WARP).T


@executes(
    rf"redux\.sync\.(?P<name>add|min|max|and|or|xor){flags('abs NaN')}\.(?P<kind>[busf]32)",
    Scope.WARP,
)
def _reduce(
    wave: Wave, out: str, a: str, members: str, *, name: str, flags: Flags, kind: str
) -> None:
    lanes = _by_lane(wave, wave.read(a, DTYPES[kind]), members)
    lanes = abs(lanes) if "abs" in flags else lanes
    while half := len(lanes) // 2:
        halves = lanes[:half], lanes[half:]
        lanes = (
            calculate(name, kind, flags, *halves) if kind == "f32" else OPERATIONS[name](*halves)
        )
    wave.write(out, lanes.repeat(WARP).reshape(wave.shape))


@executes(r"vote\.sync\.(?P<name>all|any|ballot)\.(?:pred|b32)", Scope.WARP)
def _vote(wave: Wave, out: str, a: str, members: str, *, name: str) -> None:
    lanes = _by_lane(wave, wave.read(a, PRED), members)
    ballot = reduce(np.bitwise_or, lanes.astype(U32) << np.arange(WARP, dtype=U32)[:, None])
    result = {"all": ballot == 0xFFFF_FFFF, "any": ballot != 0}.get(name, ballot)
    wave.write(out, result.repeat(WARP).reshape(wave.shape))


@executes(r"elect\.sync", Scope.WARP)
def _elect(wave: Wave, out: tuple[str, str], members: str) -> None:
    wave.write(out[0], np.zeros((), U32))
    wave.write(out[1], wave.lanes == 0)
