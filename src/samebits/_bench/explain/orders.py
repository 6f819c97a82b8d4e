"""A matmul's order at given batch sizes: probing it, and replaying what the probes say."""

import math
import time
import zlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits._bench.explain.arithmetic import Arithmetic, candidates, rounded_to
from samebits._bench.explain.findings import (
    OUT_OF_TIME,
    NoOrder,
    Recovered,
    Summation,
    runs,
    spans_text,
)
from samebits._bench.explain.tree import NothingLost, Terms, recover_tree
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.matmul import Matmul
from samebits._core.bits import as_integers, same_bits
from samebits._core.suites.schedule import Inputs
from samebits._report.explain.order import sentence

# A huge term and a one. fp16 has only 39 octaves between them, counting its subnormals.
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


def row_prints(x: Tensor) -> list[int]:
    return [zlib.crc32(row) for row in as_integers(x).contiguous().cpu().numpy()]


class OrderFinder:
    def __init__(self, subject: Subject) -> None:
        assert isinstance(subject.op, Matmul)
        self.subject, self.op, self.dtype = subject, subject.op, subject.op.dtype_name
        self.k, self.n = self.op.widths
        # The usual inputs hide the order of an fp64 sum. fp16 has no room for wider ones.
        self._cancelling: list[_Data] = [("sensitive", False)]
        self._cancelling += [("sensitive", True)] * (self.dtype != "fp16")
        self._known: dict[Arithmetic, Summation] = {}
        self._deadline = math.inf

    def recover(self, sizes: list[int], positional: bool, seconds: float) -> Recovered:
        """The order at `sizes`, which share their bits. If `positional`, it differs by row."""
        self._deadline = time.monotonic() + seconds
        try:
            if self.dtype not in _TERMS:
                raise NoOrder("quantising to fp8 erases the small terms that reveal an order")
            with np.errstate(all="ignore"):
                return self._by_rows(sizes[-1]) if positional else self._for_all(sizes)
        except NoOrder as error:
            return Recovered(reason=str(error))

    def _by_rows(self, size: int) -> Recovered:
        cells = self._cells(size)
        if len(cells[0].rows) == size:
            raise NoOrder("the order follows the rows' values, not their places")
        return self._told(cells, [self._arithmetic(cell) for cell in cells], [size])

    def _for_all(self, sizes: list[int]) -> Recovered:
        # Probes go in the columns. Where those are few, a larger batch lets them go in the rows.
        roomy = max((size for size in sizes if size <= _PROBES), default=sizes[0])
        size = sizes[0] if self.n >= min(roomy, _PROBES) else roomy
        cells = self._cells(size)
        found = [self._arithmetic(cell) for cell in cells]
        others = sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]} - {size})
        for other in others:
            for cell, arithmetic in zip(cells, found, strict=True):
                there = _Cell(other, list(range(other)), cell.columns)
                if not _replays(arithmetic, self._samples(there)):
                    raise NoOrder(
                        f"the order found at M = {size} does not replay at M = {other}, though "
                        "the two share their bits on the usual inputs"
                    )
        return self._told(cells, found, sorted([size, *others]))

    def _told(self, cells: list[_Cell], found: list[Arithmetic], sizes: list[int]) -> Recovered:
        summations = [self._known[arithmetic] for arithmetic in found]
        if len(set(summations)) == 1 < len(cells):
            raise NoOrder("the rows or columns of one call differ, in a way that no probe shows")
        told = [
            f"{where}: {summation.sentence}" if (where := self._where(cell)) else summation.sentence
            for cell, summation in zip(cells, summations, strict=True)
        ]
        return Recovered(". ".join(told), None, tuple(dict.fromkeys(summations)), tuple(sizes))

    def _where(self, cell: _Cell) -> str:
        axes = (("row", cell.rows, cell.size), ("column", cell.columns, self.n))
        return ", ".join(
            f"{name}{'s' * (len(places) > 1)} {spans_text(runs(places), 5)}"
            for name, places, every in axes
            if len(places) < every
        )

    def _arithmetic(self, cell: _Cell) -> Arithmetic:
        samples = self._samples(cell)
        for known in self._known:
            if _replays(known, samples):
                return known
        huge, one = _TERMS[self.dtype]
        try:
            tree = recover_tree(partial(self._sums, cell), self.k, huge, one)
        except NothingLost:
            raise NoOrder(self._too_wide(samples[0], huge / one)) from None
        for arithmetic in candidates(partial(self._sums, cell), tree, self.dtype):
            if _replays(arithmetic, samples):
                self._known[arithmetic] = Summation(sentence(arithmetic), tree)
                return arithmetic
        raise NoOrder("no fixed tree fits: the one that the probes give does not replay")

    def _too_wide(self, sample: _Sample, ratio: float) -> str:
        exact = [[math.fsum(row * b) for b in sample.b.T] for row in sample.a.astype(np.float64)]
        matches = np.array_equal(rounded_to(np.array(exact), self.dtype), sample.out)
        return (
            f"no term is lost beside one 2^{int(math.log2(ratio))} times larger, so probes see "
            f"no order{'. The results are those of an exact sum, rounded once' * matches}"
        )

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
            raise NoOrder("the bits change between identical calls")
        rows = _alike(torch.cat(by_row, 1)) if by_row else [[0]]
        columns = _alike(torch.cat(by_column).T)
        if len(rows) * len(columns) > _MOST_CELLS:
            raise NoOrder(
                f"one call has too many orders to tell: {len(rows)} among its rows and "
                f"{len(columns)} among its columns"
            )
        return [_Cell(size, some, others) for some in rows for others in columns]

    def _sums(self, cell: _Cell, probes: list[Terms], factor: float = 1.0) -> np.ndarray:
        """Each probe is a column of b, or a row of a, and the other operand is all `factor`."""
        in_rows = len(cell.rows) > len(cell.columns)
        places, count, others = (
            (cell.rows, cell.size, self.n) if in_rows else (cell.columns, self.n, cell.size)
        )
        constant = self.op.place(torch.full((others, self.k), factor))
        results = [np.empty(0)]
        for start in range(0, len(probes), len(places)):
            some = probes[start : start + len(places)]
            terms = np.zeros((count, self.k), np.float32)
            for place, probe in zip(places, some, strict=False):
                for where, value in probe:
                    terms[place, where] = value
            varied = self.op.place(torch.from_numpy(terms)).clone()  # aligned as torch aligns
            if in_rows:
                out = self._call(varied, constant.T)[:, cell.columns[0]]
            else:
                out = self._call(constant, varied.T)[cell.rows[0]]
            results.append(out[places[: len(some)]].double().cpu().numpy())
        return np.concatenate(results)

    def _samples(self, cell: _Cell) -> list[_Sample]:
        """The kernel's own results for some of the cell, on each kind of input."""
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
            raise NoOrder(OUT_OF_TIME)
        with torch.no_grad(), self.subject.kernel.configured():
            return self.subject.caller.site()(a, b).clone()


def _replays(arithmetic: Arithmetic, samples: list[_Sample]) -> bool:
    return all(np.array_equal(arithmetic.product(each.a, each.b), each.out) for each in samples)


def _alike(x: Tensor) -> list[list[int]]:
    """The numbers of the rows of `x`, in groups that hold the same bits."""
    groups: dict[int, list[int]] = {}
    for number, mark in enumerate(row_prints(x)):
        groups.setdefault(mark, []).append(number)
    return list(groups.values())


def _spaced(places: list[int], most: int) -> list[int]:
    chosen = np.linspace(0, len(places) - 1, min(most, len(places))).round().astype(int)
    return [places[i] for i in chosen]
