"""Holds the state of a wave, or programs that run in lockstep, and the table of instructions.

A register is a numpy array that broadcasts to [programs, threads], so a value that all programs or
all threads share is computed once. No array in a register is ever changed, so a move is an alias.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from samebits._bench.emulator.formats import DTYPES, UNSIGNED
from samebits._bench.emulator.memory import GlobalMemory, Memory
from samebits._bench.emulator.ptx import Address
from samebits._core.errors import NotEmulated

WARP = 32
PRED, U32, S32, U64, S64 = (DTYPES[kind] for kind in ("pred", "u32", "s32", "u64", "s64"))
Flags = frozenset[str]
Handler = Callable[..., None]
_H = TypeVar("_H", bound=Handler)


class Scope(IntEnum):
    """The threads that must reach an instruction together."""

    THREAD = 0
    WARP = 1
    PROGRAM = 2


_FAMILIES: list[tuple[str, Scope, Handler]] = []


def executes(pattern: str, scope: Scope = Scope.THREAD) -> Callable[[_H], _H]:
    """Register a handler for the opcodes that match all of `pattern`.

    It is called with the wave, the operands, and the pattern's named groups as keywords. The group
    `flags` arrives as a set. A modifier that no pattern names is refused, never ignored.
    """

    def register(handler: _H) -> _H:
        _FAMILIES.append((pattern, scope, handler))
        return handler

    return register


def flags(names: str) -> str:
    """Return a pattern for any of these modifiers, in any order."""
    return rf"(?P<flags>(?:\.(?:{'|'.join(names.split())}))*)"


@cache
def find_handler(opcode: str) -> tuple[Handler, Scope]:
    for pattern, scope, handler in _FAMILIES:
        if match := re.fullmatch(pattern, opcode):
            groups: dict[str, Any] = match.groupdict()
            if "flags" in groups:
                groups["flags"] = frozenset(groups["flags"].split(".")[1:])
            return partial(handler, **groups), scope
    return partial(_refuse, opcode), Scope.THREAD


def _refuse(opcode: str, *_: Any) -> None:
    raise NotEmulated(opcode)


@dataclass
class Wave:
    gpu: str
    shape: tuple[int, int]  # programs, and threads in each
    registers: dict[str, np.ndarray]
    thread_order: np.ndarray  # in which one program's atomics land
    globals: GlobalMemory
    shared: Memory
    local: Memory | None
    tensor_memory: np.ndarray  # [programs, 128, columns], on Blackwell
    active: np.ndarray | None = None  # the lanes that run this instruction, unless all do

    @property
    def lanes(self) -> np.ndarray:
        return self.registers["%laneid"]

    def read(self, name: str, dtype: np.dtype) -> np.ndarray:
        value = self.registers.get(name)
        if value is None:
            return ~self.read(name[1:], PRED) if name[0] == "!" else _literal(name, dtype)
        return value if value.dtype is dtype else _reinterpret(value, dtype)

    def write(self, name: str, value: np.ndarray) -> None:
        if self.active is not None and (old := self.registers.get(name)) is not None:
            if old.itemsize > value.itemsize:
                value = _reinterpret(value, UNSIGNED[old.itemsize])
            value = np.where(self.active, value, _reinterpret(old, value.dtype))
        self.registers[name] = value

    def stack(self, names: Sequence[str], dtype: np.dtype) -> np.ndarray:
        """Return some registers as [registers, programs, threads]."""
        stacked = np.empty((len(names), *self.shape), dtype)
        for index, name in enumerate(names):
            stacked[index] = self.read(name, dtype)
        return stacked

    def unstack(self, names: Sequence[str], stacked: np.ndarray) -> None:
        for name, value in zip(names, stacked.reshape(len(names), *self.shape), strict=True):
            self.write(name, value)

    def spread(self, value: np.ndarray) -> np.ndarray:
        """Return a value as [programs, threads]."""
        if value.shape == self.shape:
            return value
        spread = np.empty(self.shape, value.dtype)
        spread[...] = value
        return spread

    def active_groups(self, threads: int) -> np.ndarray:
        """Return the numbers of the active groups of so many threads, counted across programs."""
        if self.active is None:
            return np.arange(self.shape[0] * self.shape[1] // threads)
        groups = self.spread(self.active).reshape(-1, threads)
        numbers = np.flatnonzero(groups[:, 0])
        if len(numbers) * threads != np.count_nonzero(groups) or not groups[numbers].all():
            raise NotEmulated("a matrix instruction that only some threads of a warp reach")
        return numbers

    def memory(self, space: str | None) -> Memory:
        if space == "local":
            assert self.local
            return self.local
        return self.shared if space and space.startswith("shared") else self.globals

    def addresses(
        self, memory: Memory, address: Address, mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each lane's address, or the spare one if it is inactive or outside `mask`."""
        if memory is self.globals:
            places = self.read(address.base, S64)
        else:
            places = self.read(address.base, S32).astype(S64)
        if address.offset:
            places = places + address.offset
        if self.active is not None:
            mask = self.active if mask is None else mask & self.active
        return places if mask is None else np.where(mask, places, memory.spare)


def _reinterpret(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a register's bits as another type: cut off, or extended as they were written."""
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    if value.dtype.kind == "f":
        value = value.view(UNSIGNED[value.itemsize])
    return value.astype(UNSIGNED[dtype.itemsize]).view(dtype)


@lru_cache(2**14)
def _literal(text: str, dtype: np.dtype) -> np.ndarray:
    if text[:2].lower() == "0d" and dtype.itemsize == 4:  # PTX rounds it to the operand's type
        return _literal(text, np.dtype(np.float64)).astype(np.float32).view(dtype)
    if text[:2].lower() in ("0f", "0d"):
        bits = int(text[2:], 16)
    elif re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return np.asarray(float(text), f"f{dtype.itemsize}").view(dtype)
    elif text[0] in "-0123456789":
        bits = int(text.rstrip("U"), 0)
    elif re.fullmatch(r"%(p|r|rs|rd|f|fd)\d+|.*\$\d+|_", text):
        bits = 0  # a register that was never written, which LLVM uses for an undefined value
    else:
        raise NotEmulated(text)  # such as %clock
    if dtype is PRED:
        return np.asarray(bits != 0)
    return _reinterpret(np.asarray(bits % 2**64, U64), dtype)
