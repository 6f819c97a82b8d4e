"""Decodes a kernel once, and runs its programs in waves.

All lanes that wait at a basic block run it together. A block with a barrier or a warp's
instruction runs only once all threads of the program or warp have reached it, which is all that
barriers ask for. Asynchronous copies and MMAs complete at once.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samebits._bench.emulator import limits
from samebits._bench.emulator.instructions import matrix, sync  # noqa: F401 (fills the table)
from samebits._bench.emulator.memory import Fault, GlobalMemory, private_memory
from samebits._bench.emulator.ptx import Instruction, Module, parse
from samebits._bench.emulator.wave import PRED, U32, WARP, Handler, Scope, Wave, find_handler
from samebits._core.errors import NotEmulated
from samebits._core.gpus import CARDS
from samebits._core.records.cause import Kind

MOST_THREADS = 1024  # in a program, and on a processor at the 64 registers that a thread reports
_WAVE_LANES, _WAVE_BYTES = 2**14, 2**25  # more would leave the CPU's caches
_RACING_WAVES = 3
_MOST_POLLS = 20_000
_EXIT = -1
_ATOMIC = re.compile(r"(atom|red|cp\.reduce)\.")
_POLL = re.compile(r"atom\.|ld\..*(volatile|acquire|relaxed)")


class _Step(NamedTuple):
    instruction: Instruction
    handler: Handler
    dead: list[str]  # the registers that nothing reads afterwards


@dataclass(frozen=True)
class _Block:
    steps: list[_Step]
    scope: Scope
    polls: bool  # it uses a value that another program may be changing
    guard: str | None  # of the jump that ends it; the other lanes go on to the next block
    target: int


class Kernel:
    """One binary, decoded into blocks of steps."""

    def __init__(self, name: str, ptx: str, threads: int, shared: int, tensor_columns: int) -> None:
        self.name, self.threads, self.shared = name, threads, shared
        self.tensor_columns = tensor_columns
        self.module = parse(ptx)
        opcodes = {step.opcode for block in self.module.blocks for step in block}
        if any(opcode.startswith(("setmaxnreg", "brx")) for opcode in opcodes):
            raise NotEmulated("warp specialisation (setmaxnreg, brx.idx)")
        self.has_atomics = any(map(_ATOMIC.match, opcodes))
        self.blocks = list(_decode(self.module))
        self.polls = any(block.polls for block in self.blocks)
        self.module.blocks.clear()

    def run(
        self,
        gpu: str,
        grid: tuple[int, int, int],
        arguments: Sequence[np.ndarray],
        memory: GlobalMemory,
        repeat: int,
        may_race: bool = False,
    ) -> None:
        """Run a launch, whose `repeat` sets the order of programs and threads.

        Each odd repeat reverses the order of the one before it, so that two in a row really differ.
        A wave runs in lockstep, which hides races. So programs that `may_race` take several waves.
        """
        if len(arguments) != len(self.module.parameters):
            raise NotEmulated(f"the parameters of {self.name}, as this Triton passes them")
        symbols = dict(zip(self.module.parameters, arguments, strict=True))
        places = {name: memory.place(data) for name, data in self.module.variables.items()}
        places |= self.module.locals | {"global_smem": 0}
        symbols |= {name: np.asarray(place) for name, place in places.items()}
        chance, direction = np.random.default_rng(repeat // 2), -1 if repeat % 2 else 1
        thread_order = chance.permutation(self.threads)[::direction]
        fewest_waves = _RACING_WAVES if may_race or self.has_atomics else 1
        for programs in self._waves(gpu, int(np.prod(grid)), fewest_waves, chance, direction):
            shape = len(programs), self.threads
            local_size = self.module.local_size
            wave = Wave(
                gpu,
                shape,
                symbols | _special_registers(grid, programs, self.threads),
                thread_order,
                memory,
                private_memory("shared", self.shared, (len(programs), 1)),
                private_memory("local", local_size, shape) if local_size else None,
                np.full((len(programs), 128, self.tensor_columns), 0xFFFF_FFFF, U32),
            )
            with np.errstate(all="ignore"):  # a GPU overflows in silence
                self._run_wave(wave)

    def _waves(
        self, gpu: str, programs: int, fewest: int, chance: np.random.Generator, direction: int
    ) -> list[np.ndarray]:
        if self.polls:  # it may wait for, or race with, any program that a GPU holds beside it
            card = CARDS[gpu]
            fitting = min(MOST_THREADS // self.threads, card.shared_memory // (self.shared + 1))
            size = card.processors * max(fitting, 1)
            waves = np.split(np.arange(programs), range(size, programs, size))
            return [chance.permutation(wave)[::direction] for wave in waves]
        size = min(_WAVE_LANES // self.threads, _WAVE_BYTES // (self.shared + 1))
        count = max(-(-programs // size), min(programs, fewest))
        return np.array_split(chance.permutation(programs)[::direction], count)

    def _run_wave(self, wave: Wave) -> None:
        waiting: dict[int, np.ndarray] = {0: np.asarray(True)}
        index, polls = -1, 0
        while waiting:
            # The earliest block goes first, so that lanes join again. But if lanes may be waiting
            # for each other, the blocks take turns.
            turns = sorted(waiting, key=lambda at: (self.polls and at <= index, at))
            index, live = self._take_ready(wave, waiting, turns)
            block = self.blocks[index]
            self._run_block(wave, block, None if live.all() else live)
            taken = wave.read(block.guard, PRED) if block.guard else np.asarray(True)
            for target, lanes in ((block.target, live & taken), (index + 1, live & ~taken)):
                if not lanes.any():
                    continue
                if target == _EXIT:
                    polls = 0
                else:
                    waiting[target] = waiting[target] | lanes if target in waiting else lanes
            polls += block.polls
            if polls > _MOST_POLLS:
                raise NotEmulated("a wait for a program that has not started")

    def _take_ready(
        self, wave: Wave, waiting: dict[int, np.ndarray], turns: list[int]
    ) -> tuple[int, np.ndarray]:
        """Remove and return the lanes of the first block in `turns` that any lanes can run."""
        for index in turns:
            lanes, scope = waiting[index], self.blocks[index].scope
            if scope and len(waiting) > 1 and lanes.ndim and lanes.shape[1] > 1:
                elsewhere = np.zeros(wave.shape, bool)
                for other in waiting.keys() - {index}:
                    elsewhere |= waiting[other]
                group = WARP if scope is Scope.WARP else self.threads
                late = elsewhere.reshape(-1, group).any(1).repeat(group).reshape(wave.shape)
                if not (lanes & ~late).any():
                    continue
                if (lanes & late).any():
                    waiting[index] = lanes & late
                    return index, lanes & ~late
            return index, waiting.pop(index)
        raise NotEmulated("warp specialisation (threads that wait at different barriers)")

    def _run_block(self, wave: Wave, block: _Block, live: np.ndarray | None) -> None:
        memory, forget = wave.globals, wave.registers.pop
        for (guard, opcode, operands, line), handler, dead in block.steps:
            wave.active, runs = live, True
            if guard:
                passed = wave.read(guard, PRED)
                if np.count_nonzero(passed) < passed.size:
                    wave.active = passed if live is None else passed & live
                    runs = bool(np.count_nonzero(wave.active))
            try:
                if runs:
                    handler(wave, *operands)
            except Fault as fault:
                raise IndexError(f"{self.name} at {line}: {fault}") from None
            except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
                raise NotEmulated(f"{opcode} with these operands") from error
            if memory.loaded_outside:
                memory.loaded_outside = False
                warning = "a load outside every tensor gave garbage, at"
                # Without its folder, since this goes into a record that may be published.
                limits.note(Kind.LOAD_OUTSIDE, f"{Path(line).name} in {self.name}", warning)
            for name in dead:
                forget(name, None)


def _special_registers(
    grid: tuple[int, int, int], programs: np.ndarray, threads: int
) -> dict[str, np.ndarray]:
    thread = np.arange(threads)[None]
    values = {"%tid.x": thread, "%laneid": thread % WARP, "%ntid.x": threads, "%cluster_ctarank": 0}
    values |= {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1}
    for axis, size, ids in zip("xyz", grid, np.unravel_index(programs, grid, "F"), strict=True):
        for name in ("ctaid", "clusterid"):
            values[f"%{name}.{axis}"] = ids[:, None] if size > 1 and len(ids) > 1 else ids[0]
            values[f"%n{name}.{axis}"] = size
    return {name: np.asarray(value, U32) for name, value in values.items()}


def _decode(module: Module) -> Iterator[_Block]:
    blocks = [matrix.join_mmas(block) for block in module.blocks]
    mentions = [[instruction.names() for instruction in block] for block in blocks]
    blocks_using = Counter(name for block in mentions for name in set().union(*block))
    for index, (block, names) in enumerate(zip(blocks, mentions, strict=True)):
        guard, target = None, index + 1 if index + 1 < len(blocks) else _EXIT
        if block and block[-1].opcode.startswith(("bra", "ret", "exit")):
            *block, jump = block
            guard = jump.guard
            target = module.labels[str(jump.operands[0])] if jump.operands else _EXIT
        temporaries = {name for name in _written_first(block) if blocks_using[name] == 1}
        last_uses = {name: at for at, used in enumerate(names) for name in used & temporaries}
        steps, scope = [], Scope.THREAD
        for at, instruction in enumerate(block):
            handler, needs = find_handler(instruction.opcode)
            dead = [name for name in names[at] if last_uses.get(name) == at]
            steps.append(_Step(instruction, handler, dead))
            scope = max(scope, needs)
        polled = [
            (at, instruction._replace(guard=None).names(slice(1)))
            for at, instruction in enumerate(block)
            if _POLL.match(instruction.opcode)
        ]
        polls = any(last_uses.get(name) != at for at, results in polled for name in results)
        yield _Block(steps, scope, polls, guard, target)


def _written_first(block: list[Instruction]) -> set[str]:
    """Return the registers whose value from before the block does not matter to it."""
    written: set[str] = set()
    read: set[str] = set()
    for instruction in block:
        # wgmma adds to its first operand, and in a store that operand is the address.
        is_assignment = instruction.operands and type(instruction.operands[0]) in (str, tuple)
        if is_assignment and not instruction.opcode.startswith(("wgmma", "bar", "call")):
            read |= instruction.names(slice(1, None))
            # Triton's masked loads and atomics are guarded, and leave the other lanes undefined.
            if not instruction.guard or instruction.opcode.startswith(("ld", "atom")):
                written |= instruction.names(slice(1)) - read
        read |= instruction.names()
    return written
