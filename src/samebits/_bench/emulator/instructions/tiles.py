"""Executes TMA: encodes tensor maps, and copies tiles between global and shared memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samebits._bench.emulator.formats import DTYPES, UNSIGNED, encode
from samebits._bench.emulator.instructions.transfers import combine
from samebits._bench.emulator.memory import UNITS, Fault
from samebits._bench.emulator.ptx import Address
from samebits._bench.emulator.wave import S32, U32, Scope, Wave, executes
from samebits._core.errors import NotEmulated

# A GPU's own layout of these 128 bytes is secret. The fields are those of `tensormap.replace`:
# axes go from the innermost, strides start at the second and count bytes, and `rank` is one short.
TENSOR_MAP = np.dtype(
    [
        ("global_address", "u8"),
        ("global_stride", "u8", 5),
        *((name, "u4", 5) for name in ("box_dim", "global_dim", "element_stride")),
        *((name, "u4") for name in ("rank", "elemtype", "swizzle_mode", "fill_mode")),
        ("interleave_layout", "u4"),
    ]
)
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", None, "f64", "bf16", "tf32")
_NAN_FILL = 0x7FF7  # repeated, this is a NaN in each float type
_TILE = r"\.async\.bulk\.tensor\.[1-5]d"
_SHARED = r"shared::(?:cta|cluster)"
_HINTS = r"(?:\.(?:tile|bulk_group|cta_group::1|L2::cache_hint|mbarrier::complete_tx::bytes))*"


def tensor_map(descriptor: Any, layout: dict[str, Any]) -> bytes:
    """Encode a host's `TensorDescriptor`, given the layout that the compiler chose for it."""
    if layout["fp4_padded"] or layout.get("is_im2col"):
        raise NotEmulated("a tensor descriptor of fp4 or for im2col")
    fields, rank = np.zeros((), TENSOR_MAP), len(descriptor.shape)
    as_tf32 = getattr(descriptor, "round_f32_to_tf32", False)
    fields["global_address"] = descriptor.base.data_ptr()
    fields["global_stride"][: rank - 1] = [
        stride * layout["elem_size"] for stride in descriptor.strides[-2::-1]
    ]
    fields["box_dim"][:rank] = layout["block_size"][::-1]
    fields["global_dim"][:rank] = descriptor.shape[::-1]
    fields["rank"], fields["swizzle_mode"] = rank - 1, layout["swizzle"]
    fields["elemtype"] = _ELEMENTS.index("tf32") if as_tf32 else layout["elem_type"]
    fields["fill_mode"] = descriptor.padding == "nan"
    return fields.tobytes()


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """Return where addresses lie once the 16-byte chunks of rows of `width` bytes are permuted."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


def issuers(wave: Wave, *values: np.ndarray) -> Iterator[Sequence[int]]:
    """Yield the program of each active thread, followed by that thread's values."""
    lanes = wave.active_groups(1)
    columns = [wave.spread(value).ravel()[lanes].tolist() for value in values]
    return zip((lanes // wave.shape[1]).tolist(), *columns, strict=True)


@executes(rf"tensormap\.replace\.tile\.(?P<field>{'|'.join(TENSOR_MAP.names or ())})"
          r"\.(?P<space>shared::cta|global)\.b1024\.b(?:32|64)")  # fmt: skip
def _set_field(wave: Wave, address: Address, *operands: str, field: str, space: str) -> None:
    memory, dtype = wave.memory(space), TENSOR_MAP[field].base
    offset = TENSOR_MAP.fields[field][1]  # type: ignore[index]
    offset += int(operands[0], 0) * dtype.itemsize if operands[1:] else 0
    places = wave.addresses(memory, address._replace(offset=address.offset + offset))
    memory.store(places, wave.read(operands[-1], dtype))


@executes(r"tensormap\.cp_fenceproxy\.global\.shared::cta\b.*", Scope.WARP)
def _publish(wave: Wave, target: Address, source: Address, size: str) -> None:
    for offset in range(0, TENSOR_MAP.itemsize, 16):
        start, end = (x._replace(offset=x.offset + offset) for x in (source, target))
        data = wave.shared.load(wave.addresses(wave.shared, start), 16)
        wave.globals.store(wave.addresses(wave.globals, end), data)


class _Tile:
    """One copy's box: its chunks in shared memory, and its part that lies within the tensor."""

    def __init__(self, wave: Wave, program: int, start: int, pointer: int, *corner: int) -> None:
        fields = wave.globals.load(pointer + np.arange(0, 128, 16), 16).view(TENSOR_MAP)[0]
        base, strides, box, sizes, steps, _, element, mode, self.nan_fill, interleave = (
            fields.item()
        )
        kind = _ELEMENTS[element] if element < len(_ELEMENTS) else None
        if not kind or interleave or mode > 3 or steps.max() > 1:
            raise NotEmulated("cp.async.bulk.tensor with this kind of tensor map")
        if (base | int(np.bitwise_or.reduce(strides))) % 16:
            raise Fault("a tensor descriptor's base or stride is not a multiple of 16 bytes")
        self.kind, self.unit, rank = kind, UNSIGNED[DTYPES[kind].itemsize], len(corner)
        self.shape = box[:rank].tolist()[::-1]
        self.within: tuple[slice, ...] = ()
        self.addresses = np.asarray(base)
        strides = [self.unit.itemsize, *strides.tolist()]
        for axis in reversed(range(rank)):
            first = max(corner[axis], 0)
            end = max(min(corner[axis] + int(box[axis]), int(sizes[axis])), first)
            self.within += (slice(first - corner[axis], end - corner[axis]),)
            self.addresses = self.addresses[..., None] + np.arange(first, end) * strides[axis]
        size = int(np.prod(self.shape)) * self.unit.itemsize
        chunks = swizzle(start + np.arange(0, size, 16), 16 << mode)
        wave.shared.require_inside(chunks, 16)
        self.chunks = (chunks + wave.shared.origin[program, 0]) // 16


def _tiles(wave: Wave, shared: Address, tensor: Address) -> Iterator[_Tile]:
    corner = [wave.read(name, S32) for name in tensor.coordinates]
    places = wave.addresses(wave.shared, shared), wave.addresses(wave.globals, tensor)
    return (_Tile(wave, *values) for values in issuers(wave, *places, *corner))


@executes(rf"cp{_TILE}{_HINTS}\.{_SHARED}\.global{_HINTS}")
def _load_tile(wave: Wave, target: Address, source: Address, *barrier_and_policy: Any) -> None:
    for tile in _tiles(wave, target, source):
        data = np.zeros(tile.shape, tile.unit)
        if tile.nan_fill:
            data.view(np.uint16)[...] = _NAN_FILL
        data[tile.within] = wave.globals.load(tile.addresses, tile.unit.itemsize)
        if tile.kind == "tf32":
            data = encode(data.view(np.float32), "tf32").view(U32)
        wave.shared.views[16][tile.chunks] = data.ravel().view(UNITS[16])


@executes(rf"cp{_TILE}\.global\.{_SHARED}{_HINTS}")
@executes(rf"cp\.reduce{_TILE}\.global\.{_SHARED}\.(?P<name>add|min|max|and|or|xor){_HINTS}")
def _store_tile(wave: Wave, target: Address, source: Address, *policy: str, name: str = "") -> None:
    for tile in _tiles(wave, source, target):
        data = wave.shared.views[16][tile.chunks].view(tile.unit).reshape(tile.shape)[tile.within]
        if name:
            kind = "f32" if tile.kind == "tf32" else tile.kind
            old = wave.globals.load(tile.addresses, tile.unit.itemsize)
            data = combine(name, kind, old.view(DTYPES[kind]), data.view(DTYPES[kind]))
        wave.globals.store(tile.addresses, data)
