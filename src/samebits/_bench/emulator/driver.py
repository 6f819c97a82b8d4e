"""Gives Triton a driver that launches on the PTX machine, and has torch describe that GPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import count
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as cuda_driver
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources

from samebits._bench.emulator import limits
from samebits._bench.emulator.autotune import children_tuning_otherwise, untimed_autotuning
from samebits._bench.emulator.formats import encode
from samebits._bench.emulator.instructions.tiles import TENSOR_MAP, tensor_map
from samebits._bench.emulator.machine import MOST_THREADS, Kernel
from samebits._bench.emulator.memory import GlobalMemory
from samebits._core.errors import NotEmulated, UsageError
from samebits._core.gpus import CARDS

_MOST_PROGRAMS = 2**31 - 1, 65535, 65535
_REGISTERS = 65536  # in a processor
_FLOATS = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "f32": "f32", "fp64": "f64"}
_stock_hash = CUDABackend.hash


class _MissingAttribute(NotEmulated, AttributeError):
    """Skips the case, and yet lets `hasattr` answer."""


class _Partial:
    """Stands in for a CUDA object, of which a launcher may want more than is emulated."""

    def __getattr__(self, name: str) -> Any:
        raise _MissingAttribute(f"the GPU's {name}")


class Driver(_Partial):
    """Implements what Triton and launchers ask of `triton.runtime.driver.active`."""

    def __init__(self, gpu: str) -> None:
        self.gpu, self.card, self.utils = gpu, CARDS[gpu], self
        self._repeats: Counter[tuple] = Counter()
        self._may_race: set[str] = set()  # the binaries seen to load from a tensor and store to it

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self) -> int:
        """Return a number that no real GPU has, since Triton keeps its binaries by device."""
        return self.card.capability

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {
            "max_shared_mem": self.card.shared_memory,
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": self.card.processors,
            "warpSize": 32,
        }

    def load_binary(self, name: str, ptx: bytes, shared: int, device: int) -> tuple:
        """Return (module, function, registers, spills, most threads). Only ptxas knows the counts.

        Triton unloads a module when a kernel is collected, by which time this driver may be gone.
        """
        return None, ptx, _REGISTERS // MOST_THREADS, 0, MOST_THREADS

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        if metadata.shared > self.card.shared_memory:
            code = source.fn.fn.__code__
            where = f"{metadata.name} at {code.co_filename}:{code.co_firstlineno}"
            what = f"shared memory on {self.gpu}, for {where}"
            raise OutOfResources(metadata.shared, self.card.shared_memory, what)

        def launch(x: int, y: int, z: int, stream: int, ptx: bytes, *rest: Any) -> None:
            # The arguments come after two kinds of metadata and two hooks.
            types = tuple(source.signature.values())
            triton.runtime.driver.active.launch((x, y, z), ptx, metadata, types, rest[4:])

        return launch

    def launch(self, grid: tuple, ptx: bytes, metadata: Any, types: tuple, values: tuple) -> None:
        x, y, z = map(int, grid)
        if not x * y * z:
            return
        if not all(0 < size <= most for size, most in zip(grid, _MOST_PROGRAMS, strict=True)):
            raise ValueError(f"{metadata.name} has a grid of {grid}, which CUDA refuses")
        if metadata.num_ctas > 1:
            raise NotEmulated("a cluster of programs (num_ctas > 1)")
        columns = getattr(metadata, "tmem_size", None) or 0
        kernel = _decoded(metadata.name, ptx, 32 * metadata.num_warps, metadata.shared, columns)
        scratch = None
        if size := metadata.global_scratch_size * x * y * z:
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, 0)
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        tensors: list[torch.Tensor] = []
        # The compiler adds two pointers: to the scratch space, and to a profiler's.
        flat = list(_flatten((*types, "*i8", "*i8"), (*values, scratch, None), layouts, tensors))
        repeat = self._repeats[metadata.hash, grid]
        self._repeats[metadata.hash, grid] += 1
        memory = GlobalMemory(tensors, [x for x in flat if isinstance(x, int)], repeat)
        memory.parameters = memory.place(b"".join(x for x in flat if isinstance(x, bytes)))
        offsets = count(0, TENSOR_MAP.itemsize)
        flat = [next(offsets) if isinstance(x, bytes) else x for x in flat]
        arguments = [np.asarray(x % 2**64, np.uint64) if isinstance(x, int) else x for x in flat]
        limits.note_launch()
        kernel.run(self.gpu, (x, y, z), arguments, memory, repeat, metadata.hash in self._may_race)
        if memory.loads_and_stores_one_tensor():
            self._may_race.add(metadata.hash)


_decoded = lru_cache(64)(lambda name, ptx, *sizes: Kernel(name, ptx.decode(), *sizes))


def _flatten(kind: Any, value: Any, layouts: Iterator, tensors: list) -> Iterator[Any]:
    """Yield an argument's parameters: integers, a float's bits, or a tensor map's bytes."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair, layouts, tensors)
    elif kind.startswith("tensordesc"):
        if layout := next(layouts, None):
            yield tensor_map(value, layout)
            tensors.append(_tensor(value.base))
            parts = [*value.shape, *value.strides]
        else:  # before Hopper, it is passed in pieces that differ between versions of Triton
            make = cuda_driver.make_tensordesc_arg
            parts = make(value, *[None] * (make.__code__.co_argcount - 1))
        for part in parts:
            yield from _flatten("*" if hasattr(part, "data_ptr") else "i64", part, layouts, tensors)
    elif kind in _FLOATS:
        with np.errstate(over="ignore"):
            yield encode(np.array(value, np.float64), _FLOATS[kind])
    elif hasattr(value, "data_ptr") and kind[0] == "*":
        tensors.append(_tensor(value))
        yield value.data_ptr()
    elif kind != "constexpr":
        yield int(value or 0)


def _tensor(pointer: Any) -> torch.Tensor:
    """Return the tensor behind a pointer argument, which `triton.reinterpret` may have wrapped."""
    tensor = pointer if isinstance(pointer, torch.Tensor) else getattr(pointer, "base", None)
    if not isinstance(tensor, torch.Tensor):
        raise NotEmulated(f"a pointer argument of type {type(pointer).__name__}")
    if tensor.untyped_storage().device.type != "cpu":
        raise NotEmulated(f"a kernel on {tensor.device} tensors; give it CPU tensors")
    return tensor


@contextmanager
def driving(driver: Driver) -> Iterator[None]:
    """Make Triton launch through `driver`. It stops at PTX, and caches that apart from cubins."""
    if not isinstance(triton.language.sum, triton.JITFunction):
        raise UsageError("Triton was imported while TRITON_INTERPRET was set. Start without it")
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.multiple(
            CUDABackend,
            make_cubin=lambda backend, ptx, *_: ptx.encode(),
            hash=lambda backend: f"{_stock_hash(backend)}-ptx-only",
        ),
        untimed_autotuning(launching=True),
        children_tuning_otherwise(),
    ):
        yield


class _NoDeviceGuard(nullcontext[Any]):
    """Replaces `torch.cuda.device`, which must stay a class, since torch gives it to isinstance."""


def _refuse_cuda() -> None:
    raise NotEmulated("a launcher that uses CUDA itself; allocate on the device of an input")


@contextmanager
def answering_for(gpu: str) -> Iterator[None]:
    """Let a launcher ask torch about its GPU. CUDA itself stays unavailable."""
    card = CARDS[gpu]
    properties = _Partial()
    vars(properties).update(
        name=f"emulated {gpu.upper()}",
        major=card.capability // 10,
        minor=card.capability % 10,
        multi_processor_count=card.processors,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory + 1024,
        total_memory=card.memory_gib * 2**30,
        regs_per_multiprocessor=_REGISTERS,
        warp_size=32,
    )
    with patch.multiple(
        torch.cuda,
        get_device_properties=lambda device=None: properties,
        current_device=lambda: 0,
        set_device=lambda device: None,
        _lazy_init=torch.cuda._lazy_init if torch.cuda.is_available() else _refuse_cuda,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        device=_NoDeviceGuard,
    ):
        yield
