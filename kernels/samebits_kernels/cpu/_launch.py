"""From a Python function to a compiled kernel that is cached on disk, and calling it."""

import ctypes
import inspect
import platform
import struct
import sys
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils, event
from torch import Tensor

from samebits_kernels.cpu._memory import View
from samebits_kernels.cpu._threads import run_on, threads_for
from samebits_kernels.cpu._words import I8, I32, I64, call, packed, word

# A kernel's tensors, by their number of axes. Its other arguments are `int` or `float`.
Vector = Annotated[Any, 1]
Matrix = Annotated[Any, 2]
Axes3 = Annotated[Any, 3]
Axes4 = Annotated[Any, 4]

Dtypes = tuple[torch.dtype | str, ...]

ABSENT = {axes: (0,) * (1 + axes) for axes in range(1, 5)}  # in place of an optional tensor
OUT_OF_MEMORY = -1
_BOARD = 8  # int64 words that the threads share: the task counter, the status, and any results
THREADS = 7  # the word that holds their number
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IEEE_MODE = 0x1F80  # round to nearest, keep subnormals, raise no traps


def compiled(function: Callable[..., Any], inline: bool = False) -> Any:
    """A function that kernels can call. Never `fastmath`, which would reorder sums."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": inline}
    dispatcher = njit(error_model="numpy", **options)(function)
    # Numba would compile it again for each constant that it is called with.
    typed = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, named: typed([*map(types.unliteral, args)], named)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return compiled(function, inline=True)


def view(x: Tensor) -> tuple[int, ...]:
    """The tensor as a kernel's argument."""
    try:
        start = x.data_ptr()
        if x.is_cpu and not x.is_neg() and (start or not x.numel()):
            return (start,) + x.stride()  # noqa: RUF005 (unpacking takes twice as long)
    except RuntimeError:  # sparse or nested
        pass
    raise ValueError(f"expected a dense tensor in CPU memory, not {x.layout} on {x.device}")


class Launcher:
    """A kernel: `function(board, *arguments)`, which every thread runs, and which returns a status.

    It is compiled for each set of dtypes that it meets.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        self.function, self.name = compiled(function), function.__name__.strip("_")
        self.entries: dict[Dtypes, Any] = {}
        self.kinds = [p.annotation for p in inspect.signature(function).parameters.values()][1:]
        codes = {int: "q", float: "d"}
        layout = "".join(codes.get(kind) or f"{1 + kind.__metadata__[0]}q" for kind in self.kinds)
        self.pack = struct.Struct(f"{8 * _BOARD}x{layout}").pack

    def __call__(self, dtypes: Dtypes, cycles: int, arguments: tuple[Any, ...]) -> Any:
        """`dtypes` are those of the tensors, each of which is given as its `view`.

        `cycles` is a guess at the work, which decides the number of threads.
        """
        entry = self.entries.get(dtypes) or self.entries.setdefault(dtypes, self._compile(dtypes))
        board = array("q", self.pack(*arguments))
        board[THREADS] = threads = threads_for(cycles)
        run_on(threads, cycles, entry[0], board.buffer_info()[0])
        if board[1] == OUT_OF_MEMORY:
            raise MemoryError("a kernel could not allocate its scratch memory")
        return board

    def _compile(self, dtypes: Dtypes) -> tuple[Any, Any]:
        names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        numbers, elements = {int: types.int64, float: types.float64}, iter(names)
        kinds = [numbers.get(k) or View(next(elements), k.__metadata__[0]) for k in self.kinds]
        job = types.Tuple([types.UniTuple(types.int64, _BOARD), types.Tuple(kinds)])
        signature = types.void(types.CPointer(job))
        entry = FunctionType(_entry.__code__, globals() | {"_kernel": self.function})
        # Numba would notice an edit to this file alone, so the cache's name covers them all.
        entry.__qualname__ = f"{self.name}_{_digest(*names)}"
        with event.install_listener("numba:compile", _Notice(f"{self.name} for {names[0]}")):
            try:
                code = cfunc(signature, cache=True)(entry)
            except (OSError, RuntimeError):  # no folder can take the cache
                code = cfunc(signature)(entry)
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), code


def _entry(job: Any) -> None:
    mode = _swap_float_mode(_IEEE_MODE)  # torch.set_flush_denormal reaches only some threads
    board = _board(job)
    status = _kernel(board, *job[0][1])  # type: ignore[name-defined]  # noqa: F821
    if status:
        board[1] = status
    _swap_float_mode(mode)


@word(lambda _: View("int64", 1))
def _board(b: Any, job: Any) -> Any:
    start = b.bitcast(job, I8.as_pointer())
    return packed(b, ir.LiteralStructType([start.type, I64]), [start, I64(1)])


@word(lambda _: types.int64)
def _swap_float_mode(b: Any, mode: int) -> Any:
    if not _X86:
        return mode
    slot = cgutils.alloca_once(b, I32)
    call(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    before = b.zext(b.load(slot), I64)
    b.store(b.trunc(mode, I32), slot)
    call(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return before


@cache
def _digest(*names: str) -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return sha256(repr((sources, names)).encode()).hexdigest()[:16]


class _Notice(event.Listener):
    """One line, and only if the cache did not have the kernel."""

    def __init__(self, what: str) -> None:
        self.what = what

    def on_start(self, _: Any) -> None:
        if self.what:
            with suppress(OSError):
                print(f"samebits: compiling the CPU kernel {self.what}, once", file=sys.stderr)
        self.what = ""

    def on_end(self, _: Any) -> None:
        pass
