"""Probes a matmul for its order of summation, and checks that order against its real outputs."""

import math
import time
import zlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits._bench.explain.arithmetic import candidates, product, rounded_to
from samebits._bench.explain.findings import Arithmetic, NoOrder, Order, Recovered, Why
from samebits._bench.explain.tree import NothingLost, Terms, recover_tree
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.matmul import Matmul
from samebits._core.bits import as_integers, same_bits
from samebits._core.groups import grouped
from samebits._core.suites.schedule import Inputs

# A huge term and a small one. fp16 has only 39 octaves between them, counting its subnormals.
_TERMS = {"fp32": (2.0**100, 1.0), "bf16": (2.0**100, 1.0), "fp16": (1.5 * 2**15, 2.0**-24)}
_PROBES = 256  # in a call, beyond which a larger batch is not worth its cost
_SAMPLES = 32  # of each kind of input, on which two rows or columns must agree to count as alike
_MOST_CELLS = 9
_REPLAYED = 1024  # outputs, for each kind of input

_Data = tuple[Inputs, bool]  # a kind of input, and whether its magnitudes are spread further


@dataclass(frozen=True)
class _Cell:
    """Outputs of a call that are all computed alike."""

    size: int
    rows: list[int]
    columns: list[int]


@dataclass(frozen=True)
class _Sample:
    a: np.ndarray
    b: np.ndarray
    out: np.ndarray


def row_hashes(x: Tensor) -> list[int]:
    return [zlib.crc32(row) for row in as_integers(x).contiguous().cpu().numpy()]


class OrderFinder:
    def __init__(self, subject: Subject) -> None:
        assert isinstance(subject.op, Matmul)
        self.subject, self.op, self.dtype = subject, subject.op, subject.op.dtype_name
        self.k, self.n = self.op.widths
        # The usual inputs hide the order of an fp64 sum. fp16 has no room for wider ones.
        self._cancelling: list[_Data] = [("sensitive", False)]
        self._cancelling += [("sensitive", True)] * (self.dtype != "fp16")
        self._known: list[Arithmetic] = []
        self._deadline = math.inf

    def recover(self, sizes: list[int], positional: bool, seconds: float) -> Recovered:
        """Find the order at `sizes`, which share their bits. If `positional`, it differs by row."""
        self._deadline = time.monotonic() + seconds
        try:
            if self.dtype not in _TERMS:
                raise NoOrder(Why.FP8)
            with np.errstate(all="ignore"):
                return self._by_rows(sizes[-1]) if positional else self._for_all(sizes)
        except NoOrder as error:
            return Recovered(obstacle=error.args)

    def _by_rows(self, size: int) -> Recovered:
        cells = self._cells(size)
        if len(cells[0].rows) == size:
            raise NoOrder(Why.FOLLOWS_VALUES)
        return self._recovered(cells, [self._arithmetic(cell) for cell in cells], [size])

    def _for_all(self, sizes: list[int]) -> Recovered:
        # Probes go in the columns. Where those are few, a larger batch lets them go in the rows.
        larger = max((size for size in sizes if size <= _PROBES), default=sizes[0])
        size = sizes[0] if self.n >= min(larger, _PROBES) else larger
        cells = self._cells(size)
        by_cell = [self._arithmetic(cell) for cell in cells]
        others = sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]} - {size})
        for other in others:
            for cell, arithmetic in zip(cells, by_cell, strict=True):
                there = _Cell(other, list(range(other)), cell.columns)
                if not _replays(arithmetic, self._samples(there)):
                    raise NoOrder(Why.NO_REPLAY_ELSEWHERE, size, other)
        return self._recovered(cells, by_cell, sorted([size, *others]))

    def _recovered(
        self, cells: list[_Cell], by_cell: list[Arithmetic], sizes: list[int]
    ) -> Recovered:
        if len(set(by_cell)) == 1 < len(cells):
            raise NoOrder(Why.HIDDEN_FROM_PROBES)
        orders = []
        for cell, arithmetic in zip(cells, by_cell, strict=True):
            rows = cell.rows if len(cell.rows) < cell.size else None
            orders.append(
                Order(arithmetic, rows, cell.columns if len(cell.columns) < self.n else None)
            )
        return Recovered(tuple(orders), tuple(sizes))

    def _arithmetic(self, cell: _Cell) -> Arithmetic:
        samples = self._samples(cell)
        for known in self._known:
            if _replays(known, samples):
                return known
        huge, small = _TERMS[self.dtype]
        try:
            tree = recover_tree(partial(self._sums, cell), self.k, huge, small)
        except NothingLost:
            why = Why.EXACT_SUM if self._is_exact(samples[0]) else Why.NOTHING_LOST
            raise NoOrder(why, int(math.log2(huge / small))) from None
        for arithmetic in candidates(partial(self._sums, cell), tree, self.dtype):
            if _replays(arithmetic, samples):
                self._known.append(arithmetic)
                return arithmetic
        raise NoOrder(Why.NO_REPLAY)

    def _is_exact(self, sample: _Sample) -> bool:
        exact = [[math.fsum(row * b) for b in sample.b.T] for row in sample.a.astype(np.float64)]
        return np.array_equal(rounded_to(np.array(exact), self.dtype), sample.out)

    def _cells(self, size: int) -> list[_Cell]:
        """Give all rows the same values, then all columns, and see which outputs still differ."""
        by_row, by_column = [], []
        for data in self._cancelling:
            (b,) = self.op.weights(data[0])
            for turn in range(-(-_SAMPLES // self.n) if size > 1 else 0):
                a = self._rows(data, turn, 1).expand(size, -1).contiguous()
                by_row.append(self._call(a, b))
            b = b.T[:1].expand(self.n, -1).contiguous().T
            for turn in range(-(-_SAMPLES // size)):
                by_column.append(self._call(self._rows(data, turn * size, size), b))
        if not same_bits(by_column[-1], self._call(self._rows(data, turn * size, size), b)):
            raise NoOrder(Why.RANDOM)
        rows = _alike(torch.cat(by_row, 1)) if by_row else [[0]]
        columns = _alike(torch.cat(by_column).T)
        if len(rows) * len(columns) > _MOST_CELLS:
            raise NoOrder(Why.TOO_MANY_ORDERS, len(rows), len(columns))
        return [_Cell(size, row_set, column_set) for row_set in rows for column_set in columns]

    def _sums(self, cell: _Cell, probes: list[Terms], factor: float = 1.0) -> np.ndarray:
        """Run each probe as a column of b, or a row of a. The other operand is all `factor`."""
        in_rows = len(cell.rows) > len(cell.columns)
        places, count, others = (
            (cell.rows, cell.size, self.n) if in_rows else (cell.columns, self.n, cell.size)
        )
        constant = self.op.place(torch.full((others, self.k), factor))
        results = [np.empty(0)]
        for start in range(0, len(probes), len(places)):
            batch = probes[start : start + len(places)]
            terms = np.zeros((count, self.k), np.float32)
            for place, probe in zip(places, batch, strict=False):
                for where, value in probe:
                    terms[place, where] = value
            varied = self.op.place(torch.from_numpy(terms)).clone()  # aligned as torch aligns
            if in_rows:
                out = self._call(varied, constant.T)[:, cell.columns[0]]
            else:
                out = self._call(constant, varied.T)[cell.rows[0]]
            results.append(out[places[: len(batch)]].double().cpu().numpy())
        return np.concatenate(results)

    def _samples(self, cell: _Cell) -> list[_Sample]:
        """Return the kernel's own results for some of the cell, on each kind of input."""
        rows = _spaced(cell.rows, 32)
        columns = _spaced(cell.columns, max(32, _REPLAYED // len(rows)))
        calls = min(32, max(-(-16 // cell.size), -(-_REPLAYED // (len(rows) * len(columns)))))
        samples = []
        for data in (*self._cancelling, ("realistic", False)):
            (b,) = self.op.weights(data[0])
            batches = [self._rows(data, i * min(cell.size, 32), cell.size) for i in range(calls)]
            out = torch.cat([self._call(a, b)[rows][:, columns] for a in batches])
            parts = torch.cat([a[rows] for a in batches]), b[:, columns], out
            samples.append(_Sample(*(x.float().contiguous().cpu().numpy() for x in parts)))
        return samples

    def _rows(self, data: _Data, start: int, count: int) -> Tensor:
        inputs, spread = data
        a = self.op.rows(inputs, start + count)[start : start + count].clone()
        # A scale that follows from the magnitude is the same for a term and its negative.
        return a * torch.exp2(as_integers(a.abs()) % 41 - 20).to(a.dtype) if spread else a

    def _call(self, a: Tensor, b: Tensor) -> Tensor:
        if time.monotonic() > self._deadline:
            raise NoOrder(Why.OUT_OF_TIME)
        with torch.no_grad(), self.subject.kernel.configured():
            return self.subject.caller.site()(a, b).clone()


def _replays(arithmetic: Arithmetic, samples: list[_Sample]) -> bool:
    return all(np.array_equal(product(arithmetic, s.a, s.b), s.out) for s in samples)


def _alike(x: Tensor) -> list[list[int]]:
    """Group the numbers of the rows of `x` that hold the same bits."""
    return list(grouped(range(len(x)), row_hashes(x).__getitem__).values())


def _spaced(places: list[int], most: int) -> list[int]:
    chosen = np.linspace(0, len(places) - 1, min(most, len(places))).round().astype(int)
    return [places[i] for i in chosen]
