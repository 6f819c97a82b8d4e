"""Which kernels can be trusted, and how much was tried before saying so."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from samebits._core.groups import grouped
from samebits._core.records.record import mean_speed
from samebits._core.text import plural
from samebits._gate.cover import reach, shortfalls
from samebits._report.dashboard.history import STATES, State
from samebits._report.dashboard.page import Standing
from samebits._report.gate.summary import kernel_name, some


@dataclass(frozen=True)
class Chip:
    """A kernel's worst state over the shapes of one op and dtype."""

    dtype: str
    state: State
    cases: list[Standing]  # the first shows that state


@dataclass(frozen=True)
class Trust:
    kernel: str
    control: bool
    state: State
    outdated: bool  # it would be trusted, had it run lately
    summary: str
    reach: str
    caveats: list[str]
    speed: float | None
    chips: dict[str, list[Chip]]  # by op


def trust_table(cases: Sequence[Standing]) -> list[Trust]:
    """Those that can be trusted come first, and the controls last."""
    by_kernel = grouped(cases, lambda case: kernel_name(case.record))
    place = ("same", "failed", "partial", "differs", "skipped")
    rows = [_trust(kernel, own) for kernel, own in by_kernel.items()]
    return sorted(rows, key=lambda row: (row.control, place.index(row.state)))


def _earned(case: Standing) -> State:
    return "partial" if case.state == "same" and case.outdated else case.state


def _worst(found: Iterable[State]) -> State:
    states = Counter(found)
    worst = min(states, key=STATES.index)
    return "partial" if worst == "same" and states["skipped"] >= states["same"] else worst


def _trust(kernel: str, cases: Sequence[Standing]) -> Trust:
    chips: dict[str, list[Chip]] = {}
    for (op, dtype), own in grouped(cases, lambda c: (c.record.op, c.record.dtype)).items():
        worst_first = sorted(own, key=lambda case: STATES.index(_earned(case)))
        chips.setdefault(op, []).append(Chip(dtype, _worst(map(_earned, own)), worst_first))
    state = _worst(map(_earned, cases))
    word = {"failed": "fails", "partial": "same"}.get(state, state)
    count = sum(case.state == ("same" if state == "partial" else state) for case in cases)
    return Trust(
        kernel,
        any(case.record.control for case in cases),
        state,
        state == "partial" and _worst(case.state for case in cases) == "same",
        f"{word} in {count} of {plural(len(cases), 'case')}" if count else "nothing differed",
        reach([case.record for case in cases]) if state in ("same", "partial") else "",
        list(_caveats(cases)),
        mean_speed(timing for case in cases for timing in case.record.timings),
        chips,
    )


def _caveats(cases: Sequence[Standing]) -> Iterator[str]:
    yield from shortfalls([case.record for case in cases])
    total = plural(len(cases), "case")
    for why, own in sorted(grouped(cases, lambda case: case.outdated or "").items())[-3:]:
        if why:
            yield why if len(own) == len(cases) else f"{len(own):,} of {total} {why}"


def trust_sentence(rows: Sequence[Trust]) -> str:
    rows = [row for row in rows if not row.control]
    whole = not any(row.caveats for row in rows if row.state == "same")
    sentences = {
        "same": f"{{}} gave the same bits in {'every check' if whole else 'all that was tried'}.",
        "failed": "{} failed.",
        "partial": "Too little was tried to tell for {}.",
        "outdated": "No recent record for {}.",
        "skipped": "Every case of {} was skipped.",
    }
    groups = grouped(rows, lambda row: "outdated" if row.outdated else row.state)
    said = [
        text.format(some((row.kernel for row in groups[key]), "kernel"))
        for key, text in sentences.items()
        if key in groups
    ]
    if groups.keys().isdisjoint(["same", "partial", "outdated"]):
        said.insert(0, "No kernel gave the same bits in all its cases.")
    return " ".join(said)
