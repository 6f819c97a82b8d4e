"""Models global, shared and local memory, and checks every access against its bounds."""

import gc
from collections.abc import Sequence
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numba
import numpy as np
import torch

from samebits._bench.emulator.formats import UNSIGNED

# One element for each size of access. numpy moves 16 bytes fastest as a complex number.
UNITS = UNSIGNED | {16: np.dtype(np.complex128), 32: np.dtype("V32")}
_PAGE = 4096
_LOADED, _STORED = 1, 2
_EVERY_BYTE = {"data": (_PAGE, False), "shape": (2**56,), "typestr": "|u1", "version": 3}
_ADDRESS_SPACE = np.asarray(SimpleNamespace(__array_interface__=_EVERY_BYTE))  # from _PAGE on
_pointed_to: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


class Fault(Exception):
    """The kernel did what a GPU forbids. The machine adds the kernel's name and line."""


class Memory:
    """Bytes, and the ranges of addresses in them that a kernel may touch.

    Lanes that are masked off go to the `spare` address, so that no access needs a compacted copy.
    """

    def __init__(self, name: str, data: np.ndarray, origin: np.ndarray, spare: int) -> None:
        self.name, self.spare = name, np.int64(spare)
        self.origin = origin  # the index in `data` of address 0, for each program or thread
        self.views = {size: data.view(unit) for size, unit in UNITS.items()}
        self.ranges = np.array([[spare, spare + max(UNITS), 0]])  # start, end, and accesses so far

    def allow(self, start: int, size: int) -> None:
        self.ranges = np.append(self.ranges, [[start, start + size, 0]], axis=0)

    def outside(self, addresses: np.ndarray, size: int, access: int) -> np.ndarray | None:
        """Return which accesses leave every range, or None if none does."""
        flat = np.ascontiguousarray(addresses).ravel()
        mask = np.empty(len(flat), bool)
        any_outside, all_bits = _mark_outside(flat, size, access, self.ranges, mask)
        if all_bits % size:
            raise Fault(f"an access of {size} bytes of {self.name} memory is misaligned")
        return mask.reshape(addresses.shape) if any_outside else None

    def require_inside(self, addresses: np.ndarray, size: int) -> None:
        if self.outside(addresses, size, _STORED) is not None:
            owner = "every tensor" if self.name == "global" else f"its {self.name} memory"
            raise Fault(f"a store outside {owner}")

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        if (is_outside := self.outside(addresses, size, _LOADED)) is not None:
            return self._load_outside(addresses, size, is_outside)
        return self.views[size].take(self.indices(addresses, size))

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        self.require_inside(addresses, data.itemsize)
        indices = self.indices(addresses, data.itemsize)
        if indices.shape != data.shape:
            indices, data = np.broadcast_arrays(indices, data)
        self.views[data.itemsize][indices] = data.view(UNITS[data.itemsize])

    def indices(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return (addresses + self.origin) >> size.bit_length() - 1

    def _load_outside(self, addresses: np.ndarray, size: int, mask: np.ndarray) -> np.ndarray:
        """Allow the load, since the compiler lays this memory out and may read past its end."""
        return self.load(np.where(mask, self.spare, addresses), size)


def private_memory(name: str, size: int, owners: tuple[int, int]) -> Memory:
    """Return `size` bytes for each program or thread. They start as NaN, to show a stray read."""
    spare = -(-size // 128) * 128 + 128
    stride = spare + 128
    origin = np.arange(np.prod(owners)).reshape(owners) * stride
    memory = Memory(name, np.full(origin.size * stride, 0xFF, np.uint8), origin, spare)
    memory.allow(0, size)
    return memory


class GlobalMemory(Memory):
    """This process's own address space, of which a kernel may touch its tensors' storages."""

    def __init__(self, tensors: Sequence[torch.Tensor], integers: Sequence[int], seed: int) -> None:
        self._buffers = [np.empty(128, np.uint8)]
        spare = -(-self._buffers[0].ctypes.data // 64) * 64
        super().__init__("global", _ADDRESS_SPACE, np.asarray(-_PAGE), spare)
        self.ranges = np.array([*self.ranges, *((*_storage_range(x), 0) for x in tensors)])
        self.loaded_outside = False
        self.parameters = 0  # the address of those that are passed by value: tensor maps
        self._tensors, self._integers, self._seed = list(tensors), integers, seed
        self._followed_pointers = False

    def place(self, content: bytes) -> int:
        """Copy bytes to where the kernel can read them, and return their address."""
        buffer = np.empty(len(content) + 64, np.uint8)
        skip = -buffer.ctypes.data % 64
        buffer[skip : skip + len(content)] = np.frombuffer(content, np.uint8)
        self._buffers.append(buffer)
        self.allow(buffer.ctypes.data + skip, len(content))
        return buffer.ctypes.data + skip

    def loads_and_stores_one_tensor(self) -> bool:
        """Say whether a program may have read what another wrote."""
        return bool((self.ranges[1:, 2] == _LOADED | _STORED).any())

    def outside(self, addresses: np.ndarray, size: int, access: int) -> np.ndarray | None:
        mask = super().outside(addresses, size, access)
        if mask is None or self._followed_pointers:
            return mask
        self._followed_pointers = True
        self._follow_pointers()
        return super().outside(addresses, size, access)

    def _follow_pointers(self) -> None:
        """Allow the tensors whose addresses the arguments hold, as a grouped matmul's do."""
        tables = [x for x in self._tensors if x.dtype in (torch.int64, torch.uint64)]
        words = [np.array([x for x in self._integers if 0 < x < 2**56], np.uint64)]
        words += [data[: len(data) // 8 * 8].view(np.uint64) for data in map(storage_bytes, tables)]
        pointers = np.unique(np.concatenate(words))
        pointers = pointers[(pointers > 2**20) & (pointers < 2**56)].astype(np.int64)
        if any(pointer not in _pointed_to for pointer in pointers.tolist()):
            for tensor in (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)):
                first, last = pointers.searchsorted(_storage_range(tensor))
                _pointed_to.update(dict.fromkeys(pointers[first:last].tolist(), tensor))
        for pointer in pointers.tolist():
            if (target := _pointed_to.get(pointer)) is not None:
                self._tensors.append(target)
                start, end = _storage_range(target)
                self.allow(start, end - start)

    def _load_outside(self, addresses: np.ndarray, size: int, mask: np.ndarray) -> np.ndarray:
        """Give garbage for just the bytes that lie outside, as a vector may straddle the end."""
        self.loaded_outside = True
        places = addresses[..., None] + np.arange(size)
        mask = np.asarray(self.outside(places, 1, _LOADED), bool)
        data = self.views[1].take(np.where(mask, self.spare, places) + self.origin)
        data[mask] = np.random.default_rng(self._seed).integers(256, size=mask.sum())
        return data.view(UNITS[size])[..., 0]


def storage_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of all of a tensor's storage. torch does not notice a write to it."""
    start, end = _storage_range(tensor)
    return _ADDRESS_SPACE[start - _PAGE : end - _PAGE]


def _storage_range(tensor: torch.Tensor) -> tuple[int, int]:
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr() if storage.device.type == "cpu" else 0
    except (RuntimeError, NotImplementedError):  # a sparse or a wrapper tensor has no storage
        start = 0
    return (start, start + storage.nbytes()) if start else (0, 0)


@numba.njit(cache=True)
def _mark_outside(
    addresses: np.ndarray, size: int, access: int, ranges: np.ndarray, mask: np.ndarray
) -> tuple[bool, int]:
    """Fill `mask` and note the access. Return whether any is outside, and all addresses ORed."""
    any_outside, all_bits, start, last = False, 0, 1, 0
    for i in range(len(addresses)):
        address = addresses[i]
        all_bits |= address
        if not start <= address <= last:
            for row in range(len(ranges)):
                if ranges[row, 0] <= address <= ranges[row, 1] - size:
                    start, last = ranges[row, 0], ranges[row, 1] - size
                    ranges[row, 2] |= access
                    break
        mask[i] = not start <= address <= last
        any_outside |= mask[i]
    return any_outside, all_bits
