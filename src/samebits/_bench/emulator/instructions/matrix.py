"""Executes the tensor cores' instructions: `mma.sync`, Hopper's `wgmma`, Blackwell's `tcgen05`.

Each gathers its operands into whole matrices, for all warps at once, and calls the one model.
"""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from samebits._bench.emulator import limits
from samebits._bench.emulator.formats import DTYPES, UNSIGNED, decode
from samebits._bench.emulator.instructions.integers import join, split
from samebits._bench.emulator.instructions.tiles import issuers, swizzle
from samebits._bench.emulator.memory import Fault
from samebits._bench.emulator.ptx import Address, Instruction, vector
from samebits._bench.emulator.tensor_core import TensorCore, fma_chain, multiply_add
from samebits._bench.emulator.wave import PRED, U32, U64, WARP, Scope, Wave, executes
from samebits._core.errors import NotEmulated
from samebits._core.records.cause import Kind

# By the size of an operand in bytes.
_CORES = {
    "a100": {4: TensorCore(4, 24), 2: TensorCore(8, 24)},
    "ada": {4: TensorCore(4, 24), 2: TensorCore(8, 24), 1: TensorCore(16, 13)},
    "h100": {4: TensorCore(8, 25), 2: TensorCore(16, 25), 1: TensorCore(32, 13)},
    "b200": {4: TensorCore(8, 25), 2: TensorCore(16, 25), 1: TensorCore(32, 25)},
}
_CONFIRMED_FP8 = {("ada", "mma"), ("h100", "wgmma")}  # for e4m3
_OPERAND = r"b?f16|tf32|e4m3|e5m2|[su]8|f64"
_KINDS = rf"\.(?P<d_kind>f16|f32|s32|f64)\.(?P<a_kind>{_OPERAND})\.(?P<b_kind>{_OPERAND})"
_DEPTH_BYTES = 32  # of K, in one wgmma or tcgen05.mma
_WARP_GROUP = 128
Kinds = tuple[str, str, str]  # of the accumulator, A and B


def _product(
    gpu: str, family: str, kinds: Kinds, a: np.ndarray, b: np.ndarray, c: np.ndarray
) -> np.ndarray:
    """Return c[G, M, N] + a[G, M, K] @ b[G, K, N], all as registers hold them."""
    d_kind, a_kind, b_kind = kinds
    if d_kind == "s32":  # exact in fp64, and it wraps
        return c + (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)
    if d_kind == "f64":
        return np.stack([fma_chain(*map(np.array, tile)) for tile in zip(a, b, c, strict=True)])
    is_confirmed = a_kind in ("f16", "bf16") or (
        a_kind == b_kind == "e4m3" and (gpu, family) in _CONFIRMED_FP8
    )
    if d_kind == "f16" or not is_confirmed:
        what = f"{family} of {a_kind} and {b_kind} into {d_kind} on {gpu}"
        limits.note(Kind.UNCONFIRMED, what, "no real GPU's results have confirmed")
    a, b, size = decode(a, a_kind), decode(b, b_kind), a.itemsize
    if size == 1 and family == "mma" and gpu != "ada":  # ptxas widens these to fp16
        size, a_kind, b_kind = 2, "f16", "f16"
    c = c.view(np.float16) if d_kind == "f16" else c
    return multiply_add(_CORES[gpu][size], a, b, c, a_kind, b_kind).view(DTYPES[d_kind])


def _words(wave: Wave, names: tuple[str, ...], kind: str, warps: np.ndarray) -> np.ndarray:
    """Return registers as [registers, warps, 8 rows, 4 lanes, numbers in a register]."""
    dtype = DTYPES[kind]
    words = wave.stack(names, dtype if dtype.itemsize >= 4 else U32).reshape(len(names), -1, WARP)
    words = words if len(warps) == words.shape[1] else words.take(warps, axis=1)
    return words.view(dtype).reshape(len(names), len(warps), 8, 4, -1)


def _left_operand(words: np.ndarray, rows: int) -> np.ndarray:
    """Return A as [warps, rows, K]. Its registers go down the rows, then along K."""
    tiled = words.reshape(-1, rows // 8, *words.shape[1:])
    return tiled.transpose(2, 1, 3, 0, 4, 5).reshape(words.shape[1], rows, -1)


@lru_cache(64)
def _accumulator_order(rows: int, columns: int, packed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the place in a warp's registers of each element of a tile, and the inverse.

    In each 8×8 block a lane holds two neighbours, in two registers unless they are `packed`.
    """
    row, column = np.indices((rows, columns)).reshape(2, -1)
    block, lane = column // 8 * (rows // 8) + row // 8, row % 8 * 4 + column % 8 // 2
    places = block * 64 + (2 * lane + column % 2 if packed else column % 2 * WARP + lane)
    return places, places.argsort()


def _read_accumulator(words: np.ndarray, rows: int) -> np.ndarray:
    flat = words.swapaxes(0, 1).reshape(words.shape[1], -1)
    places, _ = _accumulator_order(rows, flat.shape[1] // rows, flat.itemsize == 2)
    return flat.take(places, axis=1).reshape(len(flat), rows, -1)


def _write_accumulator(wave: Wave, names: tuple, tiles: np.ndarray, warps: np.ndarray) -> None:
    _, elements = _accumulator_order(*tiles.shape[1:], tiles.itemsize == 2)
    flat = tiles.reshape(len(warps), -1).take(elements, axis=1)
    flat = flat.view(U32) if flat.itemsize == 2 else flat
    words = np.zeros((len(names), wave.shape[0] * wave.shape[1] // WARP, WARP), flat.dtype)
    words[:, warps] = flat.reshape(len(warps), len(names), WARP).swapaxes(0, 1)
    wave.unstack(names, words)


def join_mmas(block: list[Instruction]) -> list[Instruction]:
    """Join each run of independent `mma.sync` that share A into one of a larger N, for speed."""
    joined: list[Instruction] = []
    for instruction in block:
        last = joined[-1] if joined else None
        if last and last.opcode.startswith("mma.") and not last.guard:
            results, (d, a, b, c) = last.names(slice(1)), map(vector, last.operands)
            if results.isdisjoint(instruction.names()):
                if instruction[:2] == last[:2] and vector(instruction.operands[1]) == a:
                    more = [vector(operand) for operand in instruction.operands]
                    joined[-1] = last._replace(operands=(d + more[0], a, b + more[2], c + more[3]))
                    continue
                is_move = instruction.opcode.startswith(("mov.", "ld", "prmt"))
                if is_move and instruction.names(slice(1)).isdisjoint(last.names()):
                    joined.insert(-1, instruction)
                    continue
        joined.append(instruction)
    return joined


@executes(
    rf"mma\.sync\.aligned\.m(?P<rows>16|8)n8k(?P<depth>\d+)\.row\.col(?P<saturate>\.satfinite)?"
    rf"{_KINDS}\.(?P=d_kind)",
    Scope.WARP,
)
def _mma(wave: Wave, *operands: tuple, rows: str, depth: str, **groups: str) -> None:
    kinds = groups["d_kind"], groups["a_kind"], groups["b_kind"]
    (d_names, a_names, b_names, c_names), warps = map(vector, operands), wave.active_groups(WARP)
    if rows == "8" and kinds[1] == "f16":
        raise NotEmulated("mma.sync.m8n8k4 of f16")
    c = _read_accumulator(_words(wave, c_names, kinds[0], warps), int(rows))
    a = _left_operand(_words(wave, a_names, kinds[1], warps), int(rows))
    b = _words(wave, b_names, kinds[2], warps)  # its registers go along K, then along N
    b = b.reshape(c.shape[2] // 8, -1, *b.shape[1:]).transpose(2, 1, 4, 5, 0, 3)
    d = _product(wave.gpu, "mma", kinds, a, b.reshape(len(warps), int(depth), -1), c)
    _write_accumulator(wave, d_names, _saturated(d, c) if groups["saturate"] else d, warps)


def _saturated(wrapped: np.ndarray, c: np.ndarray) -> np.ndarray:
    exact = c.astype(np.int64) + (wrapped - c)
    return exact.clip(-(2**31), 2**31 - 1).astype(np.int32)


@lru_cache(512)
def _shared_layout(descriptor: int, size: int, extent: int, transposed: bool) -> np.ndarray:
    """Return the index in shared memory of each element [K, M or N] of a matrix descriptor."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 49 & 0x1FFF:
        raise NotEmulated("an MMA whose matrix descriptor has a base offset or 32-byte atoms")
    width = (16, 128, 64, 32)[descriptor >> 62]
    k, index = np.indices((_DEPTH_BYTES // size, extent))
    # The contiguous axis is cut into rows of `width` bytes, which are stored in groups of 8.
    byte, row = (index * size, k) if transposed else (k * size, index)
    if transposed and width == 16:
        leading, stride = stride, leading
    places = start + byte // width * leading + row // 8 * stride + row % 8 * width + byte % width
    return (swizzle(places, width) // size).astype(np.int32)


def _from_shared(
    wave: Wave, programs: np.ndarray, descriptors: np.ndarray, kind: str, extent: int, flip: bool
) -> np.ndarray:
    """Return the matrices [G, K, extent] that some programs' descriptors point to."""
    size = DTYPES[kind].itemsize
    layouts = np.array([_shared_layout(word, size, extent, flip) for word in descriptors.tolist()])
    indices = layouts + wave.shared.origin[programs, :, None] // size
    return wave.shared.views[size].take(indices, mode="clip").view(DTYPES[kind])


@executes(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k\d+(?P<saturate>\.satfinite)?" + _KINDS,
    Scope.WARP,
)
def _wgmma(
    wave: Wave, d: tuple, a: str | tuple, b: str, adds: str, *rest: str, columns: str, **groups: str
) -> None:
    kinds = groups["d_kind"], groups["a_kind"], groups["b_kind"]
    if "-1" in rest[:2]:
        raise NotEmulated("wgmma with a negated operand")
    flip_a, flip_b = (flag == "1" for flag in ("0", "0", *rest[2:])[-2:])
    firsts, warps = wave.active_groups(_WARP_GROUP) * _WARP_GROUP, wave.active_groups(WARP)
    programs = firsts // wave.shape[1]

    def uniform(name: str, dtype: np.dtype) -> np.ndarray:
        return wave.spread(wave.read(name, dtype)).take(firsts)

    if isinstance(a, str):
        left = _from_shared(wave, programs, uniform(a, U64), kinds[1], 64, flip_a).swapaxes(1, 2)
    else:
        left = _left_operand(_words(wave, a, kinds[1], warps), 16).reshape(len(firsts), 64, -1)
    right = _from_shared(wave, programs, uniform(b, U64), kinds[2], int(columns), flip_b)
    c = _read_accumulator(_words(wave, d, kinds[0], warps), 16).reshape(len(firsts), 64, -1)
    c[~uniform(adds, PRED)] = 0
    result = _product(wave.gpu, "wgmma", kinds, left, right, c)
    result = _saturated(result, c) if groups["saturate"] else result
    _write_accumulator(wave, d, result.reshape(len(warps), 16, -1), warps)


@executes(r"tcgen05\.alloc\.cta_group::1\.sync\.aligned\.shared::cta\.b32", Scope.WARP)
def _allocate(wave: Wave, address: Address, columns: str) -> None:
    """Allocate tensor memory at address 0, since Triton allocates only once."""
    wave.shared.store(wave.addresses(wave.shared, address), np.zeros((), U32))


@lru_cache(64)
def _tensor_memory_layout(shape: str, count: int, half_offset: int) -> list[np.ndarray]:
    """Return the row and the column in tensor memory of each [register, lane]."""
    register, lane = np.indices((count, WARP))
    return {
        "32x32b": [lane, register],
        "16x32bx2": [lane % 16, register + lane // 16 * half_offset],
        "16x64b": [lane // 4 + lane % 2 * 8, register * 2 + lane // 2 % 2],
        "16x128b": [lane // 4 + register % 2 * 8, register // 2 * 4 + lane % 4],
        "16x256b": [
            lane // 4 + register // 2 % 2 * 8,
            register // 4 * 8 + lane % 4 * 2 + register % 2,
        ],
    }[shape]


@executes(
    r"tcgen05\.(?P<name>ld|st)\.sync\.aligned\.(?P<shape>32x32b|16x32bx2|16x64b|16x128b|16x256b)"
    r"\.x\d+(?P<packed>\.(?:un)?pack::16b)?\.b32",
    Scope.WARP,
)
def _move_tensor_memory(
    wave: Wave, *operands: tuple, name: str, shape: str, packed: str | None
) -> None:
    """Load or store tensor memory. With `packed`, a register's halves lie in two columns."""
    names, address, *half = operands if name == "ld" else (operands[-1], *operands[:-1])
    assert isinstance(address, Address)
    names, warps, cells = vector(names), wave.active_groups(WARP), wave.tensor_memory
    scale, width = 2 if packed else 1, cells.shape[2]
    half_offset = int(str(half[0]), 0) // scale if half else 0
    rows, columns = _tensor_memory_layout(shape, len(names), half_offset)
    start = wave.spread(wave.read(address.base, U32) + address.offset).take(warps * WARP)
    if (start & 0xFFFF).max() + (columns.max() + 1) * scale > width:
        raise Fault("an access outside its tensor memory")
    first = (warps * WARP // wave.shape[1] * 128 + (start >> 16)) * width + (start & 0xFFFF)
    indices = first[:, None] + (rows * width + columns * scale)[:, None]
    if name == "st":
        words = wave.stack(names, U32).reshape(len(names), -1, WARP)[:, warps]
        for offset, part in enumerate(split(words, scale)):
            cells.ravel()[indices + offset] = part
    else:
        words = np.zeros((len(names), wave.shape[0] * wave.shape[1] // WARP, WARP), U32)
        parts = [cells.take(indices + offset) for offset in range(scale)]
        words[:, warps] = join([part.astype(UNSIGNED[4 // scale]) for part in parts])
        wave.unstack(names, words)


_TCGEN05_OPERANDS = {
    "f16": ("f16", "bf16"),
    "tf32": (None, None, "tf32"),
    "f8f6f4": ("e4m3", "e5m2"),
    "i8": ("u8", "s8"),
}


@executes(r"tcgen05\.mma\.cta_group::1\.kind::(?P<family>f16|tf32|f8f6f4|i8)")
def _tcgen05_mma(
    wave: Wave, d: Address, a: str | Address, b: str, form: str, *rest: str, family: str
) -> None:
    if len(rest) != 1:
        raise NotEmulated("tcgen05.mma with a mask or a scale")
    in_shared = isinstance(a, str)
    values = [
        wave.read(form, U32),
        wave.read(d.base, U32) + d.offset,
        wave.read(a, U64) if isinstance(a, str) else wave.read(a.base, U32) + a.offset,
        wave.read(b, U64),
        wave.read(rest[0], PRED),
    ]
    alike = defaultdict(list)
    for program, *key in issuers(wave, *values):
        alike[tuple(key)].append(program)
    for (word, d_address, a_place, b_place, adds), members in alike.items():
        choices, programs = dict(enumerate(_TCGEN05_OPERANDS[family])), np.array(members)
        d_kind = ("f16", "f32", "s32")[word >> 4 & 3]
        a_kind, b_kind = choices.get(word >> 7 & 7), choices.get(word >> 10 & 7)
        if not a_kind or not b_kind or word & (1 << 2 | 1 << 3 | 3 << 13):
            raise NotEmulated("tcgen05.mma that is sparse, saturating, negated, or of fp4 or fp6")
        rows, columns = (word >> 24 & 31) * 16, (word >> 17 & 63) * 8

        if in_shared:
            descriptors, flip = np.full(len(programs), a_place, U64), bool(word >> 15 & 1)
            left = _from_shared(wave, programs, descriptors, a_kind, rows, flip).swapaxes(1, 2)
        else:
            cells = wave.tensor_memory[_tile(programs, a_place, rows, _DEPTH_BYTES // 4)]
            left = np.ascontiguousarray(cells).view(DTYPES[a_kind])
        descriptors, flip = np.full(len(programs), b_place, U64), bool(word >> 16 & 1)
        right = _from_shared(wave, programs, descriptors, b_kind, columns, flip)
        tile, unit = _tile(programs, d_address, rows, columns), UNSIGNED[DTYPES[d_kind].itemsize]
        c = (wave.tensor_memory[tile] * adds).astype(unit).view(DTYPES[d_kind])
        result = _product(wave.gpu, "tcgen05.mma", (d_kind, a_kind, b_kind), left, right, c)
        wave.tensor_memory[tile] = result.view(unit)


def _tile(programs: np.ndarray, address: int, rows: int, columns: int) -> tuple:
    """Return the index of a tile in tensor memory. One of 64 rows has 16 in each warp's quarter."""
    row, per_warp = np.arange(rows), rows // 4
    row = (address >> 16) + row // per_warp * WARP + row % per_warp
    return programs[:, None], row, slice(address & 0xFFFF, (address & 0xFFFF) + columns)
