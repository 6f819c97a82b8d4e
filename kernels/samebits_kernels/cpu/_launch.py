"""Turns a Python function into a compiled kernel, and launches it on tensors."""

import ctypes
import inspect
import platform
import struct
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from torch import Tensor

from samebits_kernels.cpu._cache import load_or_compile
from samebits_kernels.cpu._intrinsics import I8, I32, I64, call, intrinsic_op, packed
from samebits_kernels.cpu._memory import OUT_OF_MEMORY, View
from samebits_kernels.cpu._threads import run_on, threads_for

Dtypes = tuple[torch.dtype | str, ...]
_SHARED_WORDS = 8  # int64s that the threads share: the task counter, the status, any results
THREADS = 7  # the index, among those, of the number of threads
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IEEE_MODE = 0x1F80  # round to nearest, keep subnormals, raise no traps


def compiled(function: Callable[..., Any], inline: bool = False) -> Any:
    """Make a function callable from kernels. `fastmath` stays off, since it reorders sums."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": inline}
    dispatcher = njit(error_model="numpy", **options)(function)
    # Numba would compile it again for each constant that it is called with.
    typed = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, named: typed([*map(types.unliteral, args)], named)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return compiled(function, inline=True)


def view(x: Tensor | None, axes: int = 1) -> tuple[int, ...]:
    """Return the tensor's address and strides, or zeros for an absent tensor of so many `axes`."""
    if x is None:
        return (0,) * (1 + axes)
    if not x.is_cpu:
        raise ValueError(f"expected a dense tensor in CPU memory, not on {x.device}")
    return (x.data_ptr(),) + x.stride()  # noqa: RUF005 (unpacking takes twice as long)


class _Recording(threading.local):
    steps: list[Callable[[], Any]] | None = None  # of the `Graph` that is recording

    @contextmanager
    def one_step(self, step: Callable[[], Any] | None) -> Iterator[None]:
        """Record `step`, if any, in place of the work that is done meanwhile."""
        steps, self.steps = self.steps, None
        try:
            yield
        finally:
            self.steps = steps
        if steps is not None and step is not None:
            steps.append(step)


recording = _Recording()


def _run(entry: Any, cycles: int, shared_state: Any) -> None:
    shared_state[0] = shared_state[1] = 0
    run_on(shared_state[THREADS], cycles, entry, shared_state.buffer_info()[0])
    if shared_state[1] == OUT_OF_MEMORY:
        raise MemoryError("a kernel could not allocate its scratch memory")


class Launcher:
    """Runs `function(shared_state, *arguments)` on every thread. The function returns a status.

    It is compiled once for each set of dtypes that it meets.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        self.function, self.name = compiled(function), function.__name__.strip("_")
        self.entries: dict[Dtypes, Any] = {}
        self.kinds = [p.annotation for p in inspect.signature(function).parameters.values()][1:]
        codes = {int: "q", float: "d"}
        layout = "".join(codes.get(kind) or f"{1 + kind.__metadata__[0]}q" for kind in self.kinds)
        self.pack = struct.Struct(f"{8 * _SHARED_WORDS}x{layout}").pack

    def __call__(self, dtypes: Dtypes, cycles: int, arguments: tuple[Any, ...]) -> Any:
        """Run the kernel, and return its shared state. Each tensor is passed as its `view`.

        `dtypes` are the tensors'. `cycles` estimates the work, and decides the number of threads.
        """
        entry = self.entries.get(dtypes) or self.entries.setdefault(dtypes, self._compile(dtypes))
        shared_state = array("q", self.pack(*arguments))
        shared_state[THREADS] = threads_for(cycles)
        _run(entry[0], cycles, shared_state)
        if recording.steps is not None:
            recording.steps.append(partial(_run, entry[0], cycles, shared_state))
        return shared_state

    def _compile(self, dtypes: Dtypes) -> tuple[Any, Any]:
        names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        numbers, elements = {int: types.int64, float: types.float64}, iter(names)
        kinds = [numbers.get(k) or View(next(elements), k.__metadata__[0]) for k in self.kinds]
        job = types.Tuple([types.UniTuple(types.int64, _SHARED_WORDS), types.Tuple(kinds)])
        signature = types.void(types.CPointer(job))
        entry = FunctionType(_entry.__code__, globals() | {"_kernel": self.function})
        # Numba would notice an edit to this file alone, so the cache's name covers them all.
        entry.__qualname__ = f"{self.name}_{_digest(*names)}"
        code = load_or_compile(entry, signature, f"{self.name} for {names[0]}")
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), code


def _entry(job: Any) -> None:
    mode = _swap_float_mode(_IEEE_MODE)  # torch.set_flush_denormal reaches only some threads
    shared_state = _shared_state(job)
    status = _kernel(shared_state, *job[0][1])  # type: ignore[name-defined]  # noqa: F821
    if status:
        shared_state[1] = status
    _swap_float_mode(mode)


@intrinsic_op(lambda _: View("int64", 1))
def _shared_state(b: Any, job: Any) -> Any:
    start = b.bitcast(job, I8.as_pointer())
    return packed(b, ir.LiteralStructType([start.type, I64]), [start, I64(1)])


@intrinsic_op(lambda _: types.int64)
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
