"""SIMD operations on tiles. A tile is a few rows of fp32 lanes, held in registers.

Every operation is IEEE 754 arithmetic on each lane, and LLVM may not reorder it. So a tile's shape
changes the speed, and never the bits. Arithmetic takes a number in place of any tile but the first.
"""

import operator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from samebits_kernels.cpu._floats import rounded, widened
from samebits_kernels.cpu._intrinsics import (
    F32,
    FEATURES,
    I16,
    I32,
    I64,
    call,
    filled,
    intrinsic_op,
    like,
    members,
    packed,
    pick,
)
from samebits_kernels.cpu._memory import STORED, address
from samebits_kernels.cpu._pairs import PAIR, add_pair_products

LANES = 16 if "+avx512f" in FEATURES else 8  # in one register


class Tile(types.Type):
    def __init__(self, rows: int, lanes: int) -> None:
        self.rows, self.lanes = rows, lanes
        super().__init__(f"tile({rows}, {lanes})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Tile) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.VectorType(F32, kind.lanes), kind.rows))


def _tile(b: Any, rows: list[Any]) -> Any:
    return packed(b, ir.ArrayType(rows[0].type, len(rows)), rows)


def _splat(b: Any, number: Any, lanes: int) -> Any:
    first = b.insert_element(ir.VectorType(F32, lanes)(ir.Undefined), number, I32(0))
    return pick(b, first, first, [0] * lanes)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def _lanewise(b: Any, emit: Any, tile: Any, *others: Any) -> Any:
    rows, lanes = tile.kind.rows, tile.kind.lanes
    sides = [[_splat(b, x, lanes)] * rows if x.type == F32 else members(b, x) for x in others]
    return _tile(b, [emit(*row) for row in zip(members(b, tile), *sides, strict=True)])


def _row(b: Any, view: Any, row: int, kind: Any) -> Any:
    return b.bitcast(address(b, view, row), kind.as_pointer())


def _first(tile: Tile, *_: Any) -> Tile:
    return tile


def _shaped(*args: Any) -> Tile:
    return Tile(args[-2].literal_value, args[-1].literal_value)


for _operator, _name in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):

    def _arithmetic(name: str) -> Any:
        def emit(b: Any, x: Any, y: float) -> Any:
            return _lanewise(b, getattr(b, name), x, y)

        return emit

    intrinsic_op(_first, _operator, Tile)(_arithmetic(_name))


@intrinsic_op(_shaped)
def full(b: Any, number: float, rows: Any, lanes: Any) -> Any:
    return _tile(b, [_splat(b, number, lanes.kind.literal_value)] * rows.kind.literal_value)


@intrinsic_op(lambda _, tile: tile)
def load(b: Any, view: Any, tile: Any) -> Any:
    """Load a tile of the shape of `tile`, from rows whose elements are adjacent."""
    element, rows = view.kind.element, range(tile.kind.rows)
    stored = ir.VectorType(STORED[element], tile.kind.lanes)
    return _tile(b, [widened(b, b.load(_row(b, view, i, stored), align=1), element) for i in rows])


@intrinsic_op(lambda *_: types.void)
def store(b: Any, view: Any, tile: Any) -> None:
    for row, vector in enumerate(members(b, tile)):
        b.store(vector, _row(b, view, row, vector.type), align=1)


@intrinsic_op(lambda *_: types.void)
def write(b: Any, row: Any, tile: Any) -> None:
    """Round a tile of one row to the dtype of a contiguous output, and store it there."""
    vector = rounded(b, b.extract_value(tile, 0), row.kind.element)
    b.store(vector, _row(b, row, 0, vector.type), align=1)


@intrinsic_op(lambda _, tile: Tile(8, tile.lanes))
def load_transposed(b: Any, matrix: Any, tile: Any) -> Any:
    """Load the transpose of matrix[:lanes, :8], where `tile` has 8 or 16 lanes."""
    blocks = [_eight_columns(b, matrix, first) for first in range(0, tile.kind.lanes, 8)]
    columns, element = blocks[0], matrix.kind.element
    if len(blocks) == 2:
        columns = [pick(b, x, y, [*range(16)]) for x, y in zip(*blocks, strict=True)]
    if STORED[element] != F32:
        words = [b.bitcast(column, like(column, I32)) for column in columns]
        halves = [b.lshr(x, filled(x, shift)) for x in words for shift in (0, 16)]
        columns = [b.trunc(x, like(x, I16)) for x in halves]
    return _tile(b, [widened(b, column, element) for column in columns])


def _eight_columns(b: Any, matrix: Any, first: int) -> list[Any]:
    """Transpose 8 contiguous rows as 32-bit words, so that 16-bit columns come in twos."""
    element, quad, columns = matrix.kind.element, ir.VectorType(F32, 4), []
    starts = [_row(b, matrix, first + i, quad) for i in range(8)]
    for offset in range(2 if STORED[element] == F32 else 1):  # 16 bytes of each row at a time
        rows = [b.load(b.gep(start, [I64(offset)]), align=1) for start in starts]
        r0, r1, r2, r3 = (pick(b, rows[i], rows[i + 4], [*range(8)]) for i in range(4))
        for half in (0, 2):
            mixed = [half + lane for lane in (0, 8, 1, 9, 4, 12, 5, 13)]
            upper, lower = pick(b, r0, r1, mixed), pick(b, r2, r3, mixed)
            for pair in (0, 2):
                lanes = [pair + lane for lane in (0, 1, 8, 9, 4, 5, 12, 13)]
                columns.append(pick(b, upper, lower, lanes))
    return columns


@intrinsic_op(lambda _: types.int64)
def lanes_of(b: Any, tile: Any) -> Any:
    return I64(tile.kind.lanes)


@intrinsic_op(lambda _, __, sums: sums)
def dot(b: Any, matrix: Any, tile: Any, sums: Any) -> Any:
    """Add matrix[i, k] * tile[k] to sums[i] for each k in turn, by fused multiply-add."""
    rows, add = members(b, sums), add_pair_products if matrix.kind.element == PAIR else _fma
    for k, vector in enumerate(members(b, tile)):
        factors = [b.gep(address(b, matrix, i), [I64(k)]) for i in range(len(rows))]
        rows = [
            add(b, _splat(b, b.load(factor), sums.kind.lanes), vector, row)
            for factor, row in zip(factors, rows, strict=True)
        ]
    return _tile(b, rows)


@intrinsic_op(_first)
def fma(b: Any, x: Any, y: float, z: float) -> Any:
    """Return x * y + z, rounded once."""
    return _lanewise(b, lambda *row: _fma(b, *row), x, y, z)


@intrinsic_op(_first)
def if_above(b: Any, x: Any, limit: float, then: float, otherwise: float) -> Any:
    """Select `then` where x > limit, which is false for NaN, and `otherwise` elsewhere."""

    def choose(x: Any, limit: Any, *choices: Any) -> Any:
        return b.select(b.fcmp_ordered(">", x, limit), *choices)

    return _lanewise(b, choose, x, limit, then, otherwise)


@intrinsic_op(_first)
def flush_below(b: Any, x: Any, least: float) -> Any:
    """Replace by 0 each lane whose magnitude is less than `least`."""

    def flush(x: Any, least: Any) -> Any:
        size = call(b, f"llvm.fabs.v{x.type.count}f32", x.type, x)
        return b.select(b.fcmp_ordered("<", size, least), filled(x, 0), x)

    return _lanewise(b, flush, x, least)


@intrinsic_op(_first)
def as_exponent(b: Any, x: Any) -> Any:
    """Return the powers of two whose biased exponents are the low bits of x."""

    def shift(row: Any) -> Any:
        bits = b.bitcast(row, like(row, I32))
        return b.bitcast(b.shl(bits, filled(bits, 23)), row.type)

    return _lanewise(b, shift, x)


def _folded(b: Any, tile: Any, combine: Any) -> Any:
    x = b.extract_value(tile, 0)
    while (half := x.type.count // 2) > 0:
        x = combine(pick(b, x, x, [*range(half)]), pick(b, x, x, [*range(half, 2 * half)]))
    return b.extract_element(x, I32(0))


@intrinsic_op(lambda _: types.float32)
def total(b: Any, row: Any) -> Any:
    """Sum a row by adding the upper half of its lanes to the lower, until one is left."""
    return _folded(b, row, b.fadd)


@intrinsic_op(lambda _: types.float32)
def largest(b: Any, row: Any) -> Any:
    return _folded(b, row, lambda x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic_op(_first)
def add_bits(b: Any, sums: Any, x: Any) -> Any:
    """Add the bits of x's lanes to `sums` as 32-bit integers. x may have more lanes."""
    running, wide, lanes = b.extract_value(sums, 0), b.extract_value(x, 0), sums.kind.lanes
    parts = [pick(b, wide, wide, [*range(j, j + lanes)]) for j in range(0, x.kind.lanes, lanes)]
    added = reduce(b.add, (b.bitcast(part, like(running, I32)) for part in (*parts, running)))
    return _tile(b, [b.bitcast(added, running.type)])


@intrinsic_op(lambda *_: types.int64)
def total_bits(b: Any, sums: Any, offset: float, count: int) -> Any:
    """Return the sum of what `add_bits` added, less `count` times the bits of `offset`."""
    row = b.extract_value(sums, 0)
    running = call(
        b, f"llvm.vector.reduce.add.v{row.type.count}i32", I32, b.bitcast(row, like(row, I32))
    )
    return b.sext(b.sub(running, b.mul(b.bitcast(offset, I32), b.trunc(count, I32))), I64)
