"""The command's side of `explain`: which sizes to try, for how long, and a kernel that dies."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from math import inf
from typing import Any

from samebits._bench.explain.findings import (
    OUT_OF_TIME,
    Brief,
    Explanation,
    LeftOut,
    Recovered,
    Regime,
    Sighting,
)
from samebits._bench.explain.ranges import Scan, differing_views
from samebits._bench.harness.supervisor import Worker, WorkerLost
from samebits._core.suites.shapes import Shape
from samebits._core.text import listing, plural

_SCAN_SHARE = 0.25  # of the time limit; the rest is for the orders
_MOST_LOSSES = 5  # each costs a new process
_DYING = "the kernel kept ending its process"
_RANDOM = "the bits change between identical calls"
_POSITIONAL = "a row's bits also depend on its place in the call"


class _Session:
    """A worker, replaced whenever the kernel kills it."""

    def __init__(self, start: Callable[[], Worker], hang_limit: float) -> None:
        self._start, self._hang_limit = start, hang_limit
        self._worker: Worker | None = None
        self.losses = 0

    def call(self, method: str, *arguments: Any) -> Any:
        self._worker = self._worker or self._start()
        try:
            return self._worker.call(method, *arguments, hang_limit=self._hang_limit)
        except WorkerLost as lost:
            self.close()
            self.losses += 1
            cause = str(lost).replace("--hang-limit", "--time-limit")
            raise WorkerLost(f"the worker {cause}") from None

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop(0)


def explain(
    case: tuple[str, str, str, Shape],
    device: str | None,
    gpu: str | None,
    seconds: float,
    on_progress: Callable[[str], None],
) -> Explanation:
    """`case` is an op, kernel, dtype and shape. Raises KernelError if nothing found would hold."""
    start = partial(Worker, f"{__package__}.host:ExplainHost", *case, device, gpu=gpu)
    with closing(_Session(start, seconds)) as session:
        brief: Brief = session.call("brief")
        scan, stopped = _scan(session, brief, seconds * _SCAN_SHARE, on_progress)
        groups: list[Regime | LeftOut] = [*scan.regimes, *scan.left_out.values()]
        for group in groups:
            group.sizes.sort()
        regimes = sorted(scan.regimes, key=lambda regime: regime.sizes[0])
        deadline = time.monotonic() + seconds * (1 - _SCAN_SHARE)
        for kind in ("fixed", "positional"):
            if alike := [
                regime for regime in regimes if regime.kind == kind and case[0] == "matmul"
            ]:
                on_progress(f"recovering the order of {plural(len(alike), 'range')}")
                _recover(session, alike, deadline)
        for regime in regimes:
            regime.note = _note(regime, regimes[0], brief.letter)
        caveat = session.call("finish", len(regimes) > 1)
    return Explanation(brief, regimes, list(scan.left_out.values()), stopped, caveat)


def _scan(
    session: _Session, brief: Brief, seconds: float, on_progress: Callable[[str], None]
) -> tuple[Scan, str | None]:
    deadline, fatal, stopped = inf, [], brief.limit

    def look(size: int, shift: int) -> Sighting:
        nonlocal deadline
        try:
            return session.call("look", size, shift)
        except WorkerLost as lost:
            fatal.append(size)
            return Sighting(cause="failed", reason=str(lost))
        finally:
            deadline = min(deadline, time.monotonic() + seconds)  # the first call may compile

    def may_try(size: int) -> bool:
        nonlocal stopped
        if time.monotonic() > deadline:
            stopped = "the time for trying sizes ran out; raise --time-limit"
        elif len(fatal) >= _MOST_LOSSES or (len(fatal) > 1 and size > min(fatal)):
            stopped = _DYING
        else:
            return True
        return False

    scan = Scan(look, may_try)
    for sizes in filter(None, brief.passes):
        on_progress(f"trying {plural(len(sizes), 'size')} from {sizes[0]} to {sizes[-1]}")
        scan.visit(sizes)
    return scan, stopped


def _recover(session: _Session, regimes: list[Regime], deadline: float) -> None:
    for number, regime in enumerate(regimes):
        left = deadline - time.monotonic()
        share = left if number == len(regimes) - 1 else left / 2  # one hard order starves no other
        try:
            if session.losses >= 2 * _MOST_LOSSES:
                raise WorkerLost(_DYING)
            regime.recovered = (
                session.call("recover", regime.sizes, regime.kind == "positional", share)
                if left > 0
                else Recovered(reason=OUT_OF_TIME)
            )
        except WorkerLost as lost:
            regime.recovered = Recovered(reason=f"on the probes, {lost}")


def _note(regime: Regime, first: Regime, letter: str) -> str | None:
    if regime.kind == "random":
        return _RANDOM
    notes = [_POSITIONAL] * (regime.kind == "positional")
    if declined := [call for call, prints in regime.prints.items() if not prints]:
        notes.append(f"the kernel declined {listing(declined)}")
    changed = differing_views(first.prints, regime.prints)
    if changed := [
        call for call in changed if call and first.prints[call] and call not in declined
    ]:
        notes.append(f"differs from {letter} = {first.sizes[0]} in {listing(changed)}")
    return "; ".join(notes) or None
