"""The inner product of matmul and attention, and the copies that feed it."""

from typing import Any

from samebits_kernels.cpu._launch import compiled, inlined
from samebits_kernels.cpu._memory import per_line, prefetch, put, stride
from samebits_kernels.cpu._vector import LANES, dot, full, lanes_of, load, load_transposed, store

PANEL = 2 * LANES  # columns at a time. With 6 rows, the sums fill 12 of AVX2's 16 registers.
FEW_ROWS = 4


@inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@compiled
def widen_rows(source: Any, target: Any, rows: int, columns: int, width: int) -> None:
    """Each row is filled up to `width` with zeros."""
    whole = columns // 16 * 16 if stride(source[0]) == 1 else 0
    for i in range(rows):
        row, wide = source[i], target[i]
        for j in range(0, whole, 16):
            store(target[i:, j:], load(source[i:, j:], full(0, 1, 16)))
        for j in range(whole, columns):
            put(wide, j, row[j])
        for j in range(columns, width):
            put(wide, j, 0)


@compiled
def widen_transposed(source: Any, target: Any, rows: int, columns: int) -> None:
    """target[j, i] = source[i, j]"""
    whole = columns if columns >= 8 and stride(source[0]) == 1 else 0
    for i in range(0, rows - 7, 8):
        for start in range(0, whole, 8):
            j = min(start, whole - 8)  # the last block may overlap the one before
            store(target[j:, i:], load_transposed(source[i:, j:], full(0, 1, 8)))
    if whole < columns or rows % 8:
        for i in range(rows):
            for j in range(whole if i < rows // 8 * 8 else 0, columns):
                put(target[j], i, source[i, j])


@inlined
def clear(panel: Any, depth: int) -> None:
    """Before a panel is partly filled. Subnormals left in it would slow some CPUs down."""
    for k in range(depth):
        store(panel[k:], full(0, 1, PANEL))


@compiled
def multiply(
    a: Any, panel: Any, sums: Any, rows: int, depth: int, resume: bool, merges: int, gap: int
) -> None:
    """sums[rows, PANEL] = a[rows, depth] @ panel[depth, PANEL], by one FMA after another.

    The chain starts from 0, or with `resume` from `sums`. Its result is then added to `merges`
    earlier results, which lie `gap` rows apart below it, and takes the last one's place.
    """
    rest = depth, resume, merges, gap
    row = 0
    while row < rows:
        left = rows - row
        height = 6 if left > 8 or left == 6 else (left + 1) // 2 if left > 6 else left
        own = a[row:], panel, sums[row:]
        if height == 6:
            _tile(full(0, 6, PANEL), own, rest)
        elif height == 5:
            _tile(full(0, 5, PANEL), own, rest)
        elif height == 4:
            _tile(full(0, 4, PANEL), own, rest)
        elif height == 3:
            _tile(full(0, 3, PANEL), own, rest)
        elif height == 2:
            _tile(full(0, 2, PANEL), own, rest)
        else:
            _tile(full(0, 1, PANEL), own, rest)
        row += height


@inlined
def _tile(tile: Any, operands: Any, rest: Any) -> None:
    (a, panel, sums), (depth, resume, merges, gap) = operands, rest
    if resume:
        tile = load(sums, tile)
    for k in range(0, depth - 1, 2):
        tile = dot(a[:, k:], load(panel[k:], full(0, 2, PANEL)), tile)
    if depth % 2:
        tile = dot(a[:, depth - 1 :], load(panel[depth - 1 :], full(0, 1, PANEL)), tile)
    for _ in range(merges):
        sums = sums[-gap:]
        tile = load(sums, tile) + tile
    store(sums, tile)


@compiled
def multiply_in_place(a: Any, b: Any, sums: Any, rows: int, columns: int, rest: Any) -> None:
    """As `multiply`, but for few rows, and from b[depth, columns] as it is stored.

    PANEL divides `columns`, and `rest` holds `multiply`'s last four arguments.
    """
    for j in range(0, columns, PANEL):
        own = a, b[:, j:], sums[:, j:]
        if rows == 1:
            _tile(full(0, 1, PANEL), own, rest)
        elif rows == 2:
            _tile(full(0, 2, PANEL), own, rest)
        elif rows == 3:
            _tile(full(0, 3, PANEL), own, rest)
        else:
            _tile(full(0, 4, PANEL), own, rest)


@inlined
def multiply_thin(tile: Any, a: Any, weight: Any, depth: int, ahead: Any, fetch: bool) -> Any:
    """tile + a[rows, depth] @ weight[lanes, depth].T in the order of `multiply`; 8 divides `depth`.

    For a few rows, copying the weight to a panel would cost more than using it. With `fetch`, as
    much as is read here is prefetched from `ahead`.
    """
    for k in range(0, depth, 8):
        tile = dot(a[:, k:], load_transposed(weight[:, k:], tile), tile)
        if fetch:
            for offset in range(0, 8 * lanes_of(tile), per_line(weight)):
                prefetch(ahead[lanes_of(tile) * k + offset :])
    return tile
