"""Sorts batch sizes into the sets that share their bits."""

from bisect import insort
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

from samebits._bench.explain.findings import REFUSALS, LeftOut, Regime, RowHashes
from samebits._core.records.cause import Cause, Kind

_RERUNS = 2  # before bits that were not seen yet are believed
_WARY_RERUNS = 6  # at every size, once any call has been seen to change


class Scan:
    """Sorts sizes with `run_size(size, shift)`, as long as `may_try(size)` allows each."""

    def __init__(
        self, run_size: Callable[[int, int], RowHashes | Cause], may_try: Callable[[int], bool]
    ) -> None:
        self._run_size, self._may_try = run_size, may_try
        self.regimes: list[Regime] = []
        self.left_out: dict[Hashable, LeftOut] = {}
        self._labels: dict[int, Hashable] = {}
        self._wary = False

    def visit(self, sizes: Iterable[int]) -> None:
        """Try these sizes, and then bisect each gap across which the bits change."""
        while waiting := [n for n in sizes if n not in self._labels and self._may_try(n)]:
            for size in filter(self._may_try, waiting):
                self._labels[size] = self._sort(size)
            sizes = [
                (low + high) // 2
                for low, high in pairwise(sorted(self._labels))
                if self._labels[low] != self._labels[high]
            ]

    def _sort(self, size: int) -> Hashable:
        """Add `size` to its set and return a label. Sizes with equal labels are not bisected."""
        try:
            regime = self._regime_of(size)
        except _NoOutputs as error:
            (cause,) = error.args
            label = cause.kind if cause.kind in (*REFUSALS, Kind.NOT_FINITE) else "failed"
            insort(self.left_out.setdefault(label, LeftOut(cause, [])).sizes, size)
            return label
        if not regime.sizes:
            self.regimes.append(regime)
        insort(regime.sizes, size)
        return id(regime) if regime.kind == "fixed" else regime.kind

    def _regime_of(self, size: int) -> Regime:
        hashes = self._hashes(size)
        regime = self._matching("fixed", hashes)
        # Rows that equal known ones need no more. Otherwise, one rotation sets each place in the
        # call against the next, and so shows whether all places are alike.
        known = regime is not None and _length(regime.row_hashes) >= _length(hashes)
        alike = known or size == 1 or self._hashes(size, shift=1) == hashes
        if not alike:
            regime = self._matching("positional", hashes)
        reruns = _WARY_RERUNS if self._wary else _RERUNS if regime is None else 0
        if any(self._hashes(size) != hashes for _ in range(reruns)):
            self._wary = True
            return Regime("random", [])
        regime = regime or Regime("fixed" if alike else "positional", [])
        regime.row_hashes = max(regime.row_hashes, hashes, key=_length)
        return regime

    def _matching(self, kind: str, hashes: RowHashes) -> Regime | None:
        alike = (regime for regime in self.regimes if regime.kind == kind)
        return next((r for r in alike if not differing_calls(r.row_hashes, hashes)), None)

    def _hashes(self, size: int, shift: int = 0) -> RowHashes:
        if isinstance(hashes := self._run_size(size, shift), Cause):
            raise _NoOutputs(hashes)
        return hashes


class _NoOutputs(Exception):
    """A size gave no outputs to compare. Its argument is the Cause."""


def _length(hashes: RowHashes) -> int:
    return sum(map(len, hashes.values()))


def differing_calls(a: RowHashes, b: RowHashes) -> list[str]:
    """Return the kinds of call whose shared rows differ. A call that was declined has no rows."""
    return [
        call
        for call, rows in a.items()
        if bool(rows) != bool(b[call]) or not (rows.startswith(b[call]) or b[call].startswith(rows))
    ]
