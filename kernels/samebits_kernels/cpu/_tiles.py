"""Holds the inner loop of matmul and attention, and the copies that feed it."""

from typing import Any

from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._launch import compiled, inlined
from samebits_kernels.cpu._vector import LANES

PANEL = 2 * LANES  # columns at a time. With 6 rows, the sums fill 12 of AVX2's 16 registers.
FEW_ROWS = 4
_LINES_AHEAD = 6


@inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@compiled
def widen_rows(source: Any, target: Any, rows: int, columns: int, width: int) -> None:
    """Copy source[rows, columns] to fp32 scratch, and pad each row to `width` with zeros."""
    whole = columns // 16 * 16 if memory.stride(source[0]) == 1 else 0
    for i in range(rows):
        row, wide = source[i], target[i]
        for j in range(0, whole, 16):
            simd.store(target[i:, j:], simd.load(source[i:, j:], simd.full(0, 1, 16)))
        for j in range(whole, columns):
            memory.put(wide, j, row[j])
        for j in range(columns, width):
            memory.put(wide, j, 0)


@inlined
def write_row(source: Any, target: Any, count: int) -> None:
    """Round source[1, count], in fp32 scratch, to the dtype of a contiguous `target`."""
    for j in range(0, count - 15, 16):
        simd.write(target[j:], simd.load(source[:, j:], simd.full(0, 1, 16)))
    for j in range(count // 16 * 16, count):
        target[j] = source[0, j]


@compiled
def widen_transposed(source: Any, target: Any, rows: int, columns: int) -> None:
    """Copy the transpose of source[rows, columns] to fp32 scratch."""
    whole = columns if columns >= 8 and memory.stride(source[0]) == 1 else 0
    for i in range(0, rows - 7, 8):
        for start in range(0, whole, 8):
            j = min(start, whole - 8)  # the last block may overlap the one before
            simd.store(target[j:, i:], simd.load_transposed(source[i:, j:], simd.full(0, 1, 8)))
    if whole < columns or rows % 8:
        for i in range(rows):
            for j in range(whole if i < rows // 8 * 8 else 0, columns):
                memory.put(target[j], i, source[i, j])


@inlined
def clear(panel: Any, depth: int) -> None:
    """Zero a panel that will be partly filled, since leftover subnormals slow some CPUs down."""
    for k in range(depth):
        simd.store(panel[k:], simd.full(0, 1, PANEL))


@compiled
def multiply(
    a: Any, panel: Any, sums: Any, rows: int, depth: int, resume: bool, merges: int, gap: int
) -> None:
    """Set sums[rows, PANEL] to a[rows, depth] @ panel[depth, PANEL], by one FMA after another.

    The chain starts from 0, or with `resume` from `sums`. Its result is then added to `merges`
    earlier results, which lie `gap` rows apart below it, and takes the last one's place.
    """
    rest = depth, resume, merges, gap
    row = 0
    while row < rows:
        left = rows - row
        height = 6 if left > 8 or left == 6 else (left + 1) // 2 if left > 6 else left
        operands = a[row:], panel, sums[row:]
        if height == 6:
            _tile(simd.full(0, 6, PANEL), operands, rest)
        elif height == 5:
            _tile(simd.full(0, 5, PANEL), operands, rest)
        elif height == 4:
            _tile(simd.full(0, 4, PANEL), operands, rest)
        elif height == 3:
            _tile(simd.full(0, 3, PANEL), operands, rest)
        elif height == 2:
            _tile(simd.full(0, 2, PANEL), operands, rest)
        else:
            _tile(simd.full(0, 1, PANEL), operands, rest)
        row += height


@inlined
def _tile(tile: Any, operands: Any, rest: Any) -> None:
    (a, panel, sums), (depth, resume, merges, gap) = operands, rest
    if resume:
        tile = simd.load(sums, tile)
    for k in range(0, depth - 1, 2):
        tile = simd.dot(a[:, k:], simd.load(panel[k:], simd.full(0, 2, PANEL)), tile)
    if depth % 2:
        tile = simd.dot(
            a[:, depth - 1 :], simd.load(panel[depth - 1 :], simd.full(0, 1, PANEL)), tile
        )
    for _ in range(merges):
        sums = sums[-gap:]
        tile = simd.load(sums, tile) + tile
    simd.store(sums, tile)


@compiled
def multiply_in_place(a: Any, b: Any, sums: Any, rows: int, columns: int, rest: Any) -> None:
    """Do what `multiply` does for a few rows, reading b[depth, columns] where it lies.

    PANEL divides `columns`, and `rest` holds `multiply`'s last four arguments.
    """
    for j in range(0, columns, PANEL):
        operands = a, b[:, j:], sums[:, j:]
        if rows == 1:
            _tile(simd.full(0, 1, PANEL), operands, rest)
        elif rows == 2:
            _tile(simd.full(0, 2, PANEL), operands, rest)
        elif rows == 3:
            _tile(simd.full(0, 3, PANEL), operands, rest)
        else:
            _tile(simd.full(0, 4, PANEL), operands, rest)


@inlined
def multiply_thin(tile: Any, a: Any, weight: Any, start: int, depth: int) -> Any:
    """Return tile + a[rows, depth] @ weight[lanes, start:].T, in the order of `multiply`.

    For a few rows, copying the weight to a panel would cost more than using it. 8 must divide
    `depth`.
    """
    lanes, line = simd.lanes_of(tile), memory.per_line(weight)
    for k in range(start, start + depth, 8):
        tile = simd.dot(a[:, k - start :], simd.load_transposed(weight[:, k:], tile), tile)
        if k % line == 0:
            for lane in range(lanes):
                memory.prefetch(weight[lane, k + _LINES_AHEAD * line :])
    return tile
