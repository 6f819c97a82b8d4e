"""Sorting batch sizes into those that share their bits."""

from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

from samebits._bench.explain.findings import Cause, LeftOut, Regime, Sighting

Prints = dict[str, bytes]
_RERUNS = 2  # before bits that were not seen yet are believed
_WARY_RERUNS = 6  # at every size, once any call has been seen to change


class Scan:
    """`look(size, shift)` runs the kernel. `may_try(size)` says whether there is time for it."""

    def __init__(
        self, look: Callable[[int, int], Sighting], may_try: Callable[[int], bool]
    ) -> None:
        self._look, self._may_try = look, may_try
        self.regimes: list[Regime] = []
        self.left_out: dict[Cause, LeftOut] = {}
        self._labels: dict[int, Hashable] = {}
        self._wary = False

    def visit(self, sizes: Iterable[int]) -> None:
        """Try these, and then halve each gap in which the bits change until none is left."""
        while waiting := [n for n in sizes if n not in self._labels and self._may_try(n)]:
            for size in filter(self._may_try, waiting):
                self._labels[size] = self._sort(size)
            sizes = [
                (low + high) // 2
                for low, high in pairwise(sorted(self._labels))
                if self._labels[low] != self._labels[high]
            ]

    def _sort(self, size: int) -> Hashable:
        """File `size`, and return a label. No edge is sought between sizes with the same one."""
        try:
            regime = self._regime_of(size)
        except _Unseen as unseen:
            cause, reason = unseen.args
            self.left_out.setdefault(cause, LeftOut(cause, [], reason)).sizes.append(size)
            return cause
        if not regime.sizes:
            self.regimes.append(regime)
        regime.sizes.append(size)
        return id(regime) if regime.kind == "fixed" else regime.kind

    def _regime_of(self, size: int) -> Regime:
        prints = self._prints(size)
        regime = self._matching("fixed", prints)
        # Rows that equal known ones need no more. Otherwise, one rotation sets each place in the
        # call against the next, and so shows whether all places are alike.
        known = regime is not None and _length(regime.prints) >= _length(prints)
        alike = known or size == 1 or self._prints(size, shift=1) == prints
        if not alike:
            regime = self._matching("positional", prints)
        reruns = _WARY_RERUNS if self._wary else _RERUNS if regime is None else 0
        if any(self._prints(size) != prints for _ in range(reruns)):
            self._wary = True
            return Regime("random", [])
        regime = regime or Regime("fixed" if alike else "positional", [])
        regime.prints = max(regime.prints, prints, key=_length)
        return regime

    def _matching(self, kind: str, prints: Prints) -> Regime | None:
        alike = (each for each in self.regimes if each.kind == kind)
        return next((each for each in alike if not differing_views(each.prints, prints)), None)

    def _prints(self, size: int, shift: int = 0) -> Prints:
        seen = self._look(size, shift)
        if seen.cause:
            raise _Unseen(seen.cause, seen.reason)
        return seen.prints


class _Unseen(Exception):
    pass


def _length(prints: Prints) -> int:
    return sum(map(len, prints.values()))


def differing_views(a: Prints, b: Prints) -> list[str]:
    """Those in which the rows that both hold differ. A view that was declined holds none."""
    return [
        view
        for view, rows in a.items()
        if bool(rows) != bool(b[view]) or not (rows.startswith(b[view]) or b[view].startswith(rows))
    ]
