"""Computes a @ b with K cut into parts that a fixed tree adds. `cpu.matmul` states the order."""

from typing import Any

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._tensor_parallel import PARTS
from samebits_kernels._validate import FLOAT_DTYPES, check_floats, require
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu import _tiles as tiles
from samebits_kernels.cpu import _vector as simd
from samebits_kernels.cpu._launch import THREADS, Launcher, compiled, inlined, recording, view
from samebits_kernels.cpu._memory import OUT_OF_MEMORY, Axes3, Matrix, Vector
from samebits_kernels.cpu._pairs import HAS_PAIRS, PAIR
from samebits_kernels.cpu._tiles import FEW_ROWS, PANEL, ceil_div
from samebits_kernels.cpu._vector import LANES

_LEVELS = 4  # partial sums that a tree over PARTS holds at once

# None of these changes the bits.
_ROWS = 132  # of a, widened at a time
_THIN_ROWS = 8
_DEPTH = 256  # of a panel, which then fits the first cache
_STREAMS = 8  # rows of a [K, N] weight that are read side by side
_SPAN = 64  # columns at a time. A weight that is stored as [K, N] takes more.
_WIDE_SPAN = 2048  # for such a weight and few rows
_LONG_ROW = 1024  # of a weight: one that is a stream by itself
_THIN_SPAN = 31 * 32  # with a power of two, the lanes' streams would share one set of the cache

_NOT_FINITE = 1


@inlined
def _tree_place(part: int) -> tuple[int, int]:
    """Return how many partial sums are waiting after `part`, and to how many it is added."""
    waiting = (part & 1) + (part >> 1 & 1) + (part >> 2)
    return waiting, (part & 1) + (part & 3 == 3) + (part & 7 == 7)


@inlined
def _thin_tiles(zeros: Any, operands: Any, sizes: Any) -> None:
    """Memory serves many streams faster than one, so each lane reads its own run of short rows."""
    (a, weight, sums, scratch), (height, columns, k, parts) = operands, sizes
    depth, lanes = k // parts, simd.lanes_of(zeros)
    count, tree = columns // lanes, memory.carve(scratch, lanes)
    step, run = (1, count) if k < _LONG_ROW else (lanes, 1)
    for j in range(0, count * step, step):
        block = memory.every(weight[j:], run)
        for part in range(parts):
            tile = tiles.multiply_thin(zeros, a[part * height :], block, part * depth, depth)
            level, merges = _tree_place(part)
            for back in range(1, merges + 1):
                tile = simd.load(tree[(level - back) * height :], tile) + tile
            simd.store(tree[(level - merges) * height :], tile)
        for i in range(height):
            for lane in range(lanes):
                memory.put(sums[i], j + lane * run, tree[i, lane])


@compiled
def _thin_span(operands: Any, sizes: Any) -> None:
    if sizes[0] == 1:
        _thin_tiles(simd.full(0, 1, 16), operands, sizes)  # one chain alone would wait for each FMA
    elif sizes[0] == 3:
        _thin_tiles(simd.full(0, 3, LANES), operands, sizes)
    elif sizes[0] == 5:
        _thin_tiles(simd.full(0, 5, LANES), operands, sizes)
    else:
        _thin_tiles(simd.full(0, 8, LANES), operands, sizes)


@compiled
def _span(a: Any, b: Any, sums: Any, scratch: Any, height: int, sizes: Any) -> None:
    """Set sums[rows, columns] to a @ b. The parts of `a` are in fp32, `height` rows apart."""
    rows, columns, k, parts = sizes
    by_rows = memory.stride(b) == 1  # as nn.Linear keeps its weight
    panels = memory.carve(scratch, PANEL if by_rows else ceil_div(columns, PANEL) * PANEL + PANEL)
    in_place = rows <= FEW_ROWS and memory.stride(b[0]) == 1 and columns % PANEL == 0
    step = _STREAMS if in_place else _DEPTH if by_rows else _DEPTH // 4
    for part in range(parts):
        first, end = part * k // parts, (part + 1) * k // parts
        level, last_merges = _tree_place(part)
        for start in range(first, max(end, first + 1), step):
            depth = min(step, end - start)
            merges = last_merges if start + depth == end else 0
            left = a[part * height :, start - first :]
            if in_place:
                target, rest = sums[level * height :], (depth, start > first, merges, height)
                tiles.multiply_in_place(left, b[start:], target, rows, columns, rest)
                continue
            if not by_rows:
                tiles.widen_rows(b[start:], panels, depth, columns, memory.stride(panels))
            for j in range(0, columns, PANEL):
                if by_rows:
                    tiles.clear(panels, depth if j + PANEL > columns else 0)
                    tiles.widen_transposed(
                        memory.transposed(b[start:, j:]), panels, min(PANEL, columns - j), depth
                    )
                    ahead = b[start:, j + PANEL :] if j + PANEL < columns else b[start + depth :]
                    for column in range(PANEL):
                        for line in range(0, depth, memory.per_line(b)):
                            memory.prefetch(ahead[line:, column])
                panel, target = panels[:, 0 if by_rows else j :], sums[level * height :, j:]
                tiles.multiply(left, panel, target, rows, depth, start > first, merges, height)


@Launcher
def _matmul(
    shared_state: Any,
    a: Axes3,
    b: Axes3,
    bias: Vector,
    out: Axes3,
    batch: int,
    m: int,
    n: int,
    k: int,
    parts: int,
) -> int:
    """A task is a block of rows by a share of the columns."""
    by_rows, blocks, threads = memory.stride(b[0]) == 1, ceil_div(m, _ROWS), shared_state[THREADS]
    thin = m <= _THIN_ROWS and by_rows and k % (8 * parts) == 0
    block_rows = ceil_div(m, blocks)
    height = (m | 1 if m <= 5 else 8) if thin else block_rows
    shares = ceil_div(threads * (1 if m <= _THIN_ROWS else 8), batch * blocks) if threads > 1 else 1
    share = ceil_div(n, shares * PANEL) * PANEL
    span = _SPAN if by_rows else _WIDE_SPAN if m <= FEW_ROWS else 4 * _SPAN
    span = min(share, _THIN_SPAN if thin else span)
    depth, panels = ceil_div(k, parts), max(_DEPTH * PANEL, _DEPTH // 4 * (span + PANEL))
    buffer = memory.allocate(_LEVELS * height * span + panels + parts * height * depth)
    if not memory.exists(buffer):
        return OUT_OF_MEMORY
    sums = memory.carve(buffer, span)
    scratch = sums[_LEVELS * height]
    wide, held, status = memory.for_copies_of(memory.carve(scratch[panels:], depth), a), -1, 0
    while not status:
        task = memory.claim(shared_state)
        block, first = task // shares, task % shares * share
        item, row = block // blocks, block % blocks * block_rows
        if item >= batch:
            break
        rows = min(block_rows, m - row)
        if block != held:
            held = block
            for part in range(parts):
                start, stop = part * k // parts, (part + 1) * k // parts
                wide_part = wide[part * height :]
                tiles.widen_rows(a[item, row:, start:], wide_part, rows, stop - start, 0)
                tiles.widen_rows(a[item], wide_part[rows:], height - rows, 0, depth)
        for column in range(first, min(n, first + share), span):
            columns, right = min(span, min(n, first + share) - column), b[item, :, column:]
            done = 0 if not thin else columns if columns % 16 == 0 else columns // PANEL * PANEL
            if done:
                operands = wide, memory.transposed(right), sums, scratch
                _thin_span(operands, (height, done, k, parts))
            if done < columns:
                rest = rows, columns - done, k, parts
                _span(wide, right[:, done:], sums[:, done:], scratch, height, rest)
            _finish(
                sums, bias[column:], memory.exists(bias), out[item, row:, column:], rows, columns
            )
            if memory.holds_pairs(a) and not _finite(sums, rows, columns):
                status = _NOT_FINITE
    memory.release(buffer)
    return status


@compiled
def _finite(sums: Any, rows: int, columns: int) -> bool:
    finite = True
    for i in range(rows):
        row = sums[i]
        for j in range(columns):
            finite &= row[j] - row[j] == 0
    return finite


@compiled
def _finish(sums: Any, bias: Any, biased: bool, out: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        row = sums[i]
        for j in range(columns if biased else 0):
            memory.put(row, j, row[j] + bias[j])
        tiles.write_row(sums[i:], out[i], columns)


def _in_pairs(
    operands: tuple[int, ...], target: tuple[int, ...], sizes: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Return the kernel's arguments with K counted in pairs, if pairs fit and are faster."""
    left, _, a_row, a_step, right, _, b_row, b_step, *bias = operands
    batch, m, n, k, parts = sizes
    if m <= _THIN_ROWS or (batch, a_step, b_row) != (1, 1, 1):
        return None
    if k % (2 * parts) or a_row % 2 or b_step % 2:
        return None
    a, b = (left, 0, a_row // 2, 1), (right, 0, 1, b_step // 2)
    return *a, *b, *bias, *target, 1, m, n, k // 2, parts


def _run(
    dtype: torch.dtype, operands: tuple[int, ...], out: Tensor, sizes: tuple[int, ...]
) -> Tensor:
    batch, m, n, k, _ = sizes
    if batch and m and n:
        cycles = (m + 5) * batch * n * k // 16
        target = out.data_ptr(), m * n, n, 1
        paired = HAS_PAIRS and dtype == torch.bfloat16 and _in_pairs(operands, target, sizes)
        if not paired or _matmul((PAIR, PAIR, dtype, out.dtype), cycles, paired)[1] == _NOT_FINITE:
            _matmul((dtype, dtype, dtype, out.dtype), cycles, operands + target + sizes)
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    (left, a_row, a_step), (right, b_row, b_step) = view(a), view(b)
    operands = left, 0, a_row, a_step, right, 0, b_row, b_step, 0, 0
    return _run(a.dtype, operands, a.new_empty(m, n), (1, m, n, k, PARTS))


@guarded
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    parts: int = PARTS,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return x[..., K] @ weight[N, K].T + bias[N]. The bias is added before the one rounding.

    `parts` is 1, 2, 4 or 8: with fewer, and an fp32 `out_dtype`, this is one rank's subtree.
    """
    *outer, k = x.shape
    dtype, size = x.dtype, weight.shape
    if dtype not in FLOAT_DTYPES or weight.dtype != dtype:
        check_floats(x, weight)
    if len(size) != 2 or size[1] != k or not k:
        raise ValueError(f"cannot multiply {x.shape} by a weight of {size}")
    n = size[0]
    if bias is not None and (bias.dtype != dtype or bias.shape != (n,)):
        raise ValueError(f"expected a bias[{n}] in {dtype}, not {bias.shape} in {bias.dtype}")
    if len(outer) == 1:
        left, a_row, a_step = view(x)
    else:
        x = x.contiguous()
        left, a_row, a_step = view(x)[0], k, 1
    right, b_step, b_row = view(weight)
    operands = left, 0, a_row, a_step, right, 0, b_row, b_step, *view(bias)
    out = x.new_empty(*outer, n) if out_dtype is None else x.new_empty(*outer, n, dtype=out_dtype)
    return _run(dtype, operands, out, (1, x.numel() // k, n, k, parts))


@guarded
def expert_linear(x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """Return `linear` of each x[T, k, K] with the one of weights[E, N, K] in chosen[T, k]."""
    check_floats(x, weights)
    (tokens, count, k), (experts, n, depth) = x.shape, weights.shape
    require(0 < k == depth and chosen.shape == (tokens, count), "the shapes do not match")
    (left, a_token, a_choice, a_step), (right, b_expert, b_step, b_row) = view(x), view(weights)
    out, size = x.new_empty(tokens, count, n), x.itemsize
    dtypes, target, cycles = (x.dtype,) * 4, out.data_ptr(), 6 * n * k // 16

    def run() -> None:
        for token, numbers in enumerate(chosen.tolist() if n else ()):
            require(len({*numbers}) == count, "an expert is chosen twice")
            for place, expert in enumerate(numbers):
                require(0 <= expert < experts, "there is no such expert")
                a = left + (token * a_token + place * a_choice) * size, 0, 0, a_step
                b = right + expert * b_expert * size, 0, b_row, b_step
                row = target + (token * count + place) * n * size, 0, 0, 1
                _matmul(dtypes, cycles, (*a, *b, *view(None), *row, 1, 1, n, k, PARTS))

    with recording.one_step(run):  # a replay must read `chosen` again
        run()
    return out


@guarded
def sequential_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a[B, M, K] @ b[B, K, N] by one chain of FMAs, so that zero terms change nothing."""
    check_floats(a, b)
    fitting = a.ndim == b.ndim == 3 and (len(a), a.shape[2]) == b.shape[:2]
    require(fitting, "the shapes do not match")
    (batch, m, k), n = a.shape, b.shape[2]
    operands = view(a) + view(b) + view(None)
    return _run(a.dtype, operands, a.new_empty(batch, m, n), (batch, m, n, k, 1))


@Launcher
def _add_pairwise(shared_state: Any, sums: Matrix, out: Vector, parts: int, count: int) -> int:
    for level in range(_LEVELS - 1):
        for part in range(0, parts - (1 << level), 2 << level):
            left, right = sums[part], sums[part + (1 << level)]
            for j in range(count):
                memory.put(left, j, left[j] + right[j])
    tiles.write_row(sums, out, count)
    return 0


def add_pairwise(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Finish `matmul`'s tree over dense fp32 sums[parts, ...], which are overwritten.

    torch's own addition may flush subnormals, and its NaN depends on the CPU.
    """
    out = sums.new_empty(sums.shape[1:], dtype=dtype)
    operands = sums.data_ptr(), out.numel(), 1, out.data_ptr(), 1
    _add_pairwise((torch.float32, dtype), 0, (*operands, len(sums), out.numel()))
    return out
