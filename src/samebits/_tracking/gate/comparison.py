"""Two runs side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samebits._records.files import latest_run
from samebits._records.record import Record, failed
from samebits._records.wording import plural
from samebits._tracking.gate.environment import env_changes, same_hardware
from samebits._tracking.gate.rules import Change, Kind, case_changes
from samebits._tracking.gate.speed import speed_changes

Pair = tuple[Record | None, Record | None]


@dataclass(frozen=True)
class Comparison:
    old: Sequence[Record]
    new: Sequence[Record]
    changes: list[Change]
    environment: list[str]
    remarks: list[str]  # on what was and was not compared
    digests_fail: bool

    def of_kind(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    @property
    def failures(self) -> list[Change]:
        return self.of_kind("regression") + (self.of_kind("digest") if self.digests_fail else [])

    @property
    def headline(self) -> str:
        def cases(changes: Iterable[Change]) -> int:
            return len({(change.record.machine, change.record.case) for change in changes})

        total = plural(len(_pairs(self.old, self.new)), "case")
        regressed, rebitted = cases(self.of_kind("regression")), cases(self.of_kind("digest"))
        text = f"{regressed:,} of {total} regressed." if regressed else f"No regression in {total}."
        if rebitted:
            text += f" Output bits changed in {plural(rebitted, 'case')}."
        gated = {id(change.record) for change in self.of_kind("regression")}
        if still := sum(failed(record) and id(record) not in gated for record in self.new):
            text += f" {plural(still, 'case')} still {'fails' if still == 1 else 'fail'}."
        return text


def baseline_for(new: Sequence[Record], earlier: Iterable[Record]) -> list[Record]:
    """The latest earlier run on any of the new run's machines, or failing that on any other."""
    records, machines = list(earlier), {record.machine for record in new}
    runs = {record.run for record in records if record.machine in machines}
    return latest_run(record for record in records if record.run in runs or not runs)


def compare(old: Sequence[Record], new: Sequence[Record], digests_fail: bool = False) -> Comparison:
    pairs = _pairs(old, new)
    both = [(before, after) for before, after in pairs if before and after]
    measured = [pair for pair in both if pair[0].status == pair[1].status == "ok"]
    timed = [pair for pair in measured if same_hardware(pair[0].env, pair[1].env)]
    slowdowns, remarks = speed_changes(timed)
    if elsewhere := len(measured) - len(timed):
        remarks.append(
            f"Speed was not compared in {plural(elsewhere, 'case')}, because the hardware or the "
            "thread count differs."
        )
    order = {id(after or before): place for place, (before, after) in enumerate(pairs)}
    changes = [change for pair in pairs for change in case_changes(*pair)] + slowdowns
    changes.sort(key=lambda change: order[id(change.record)])
    environment = env_changes((before.env, after.env) for before, after in both)
    return Comparison(old, new, changes, environment, remarks, digests_fail)


def _pairs(old: Sequence[Record], new: Sequence[Record]) -> list[Pair]:
    """By machine and case, then by case alone: a shard may land on another machine each night."""
    left = {(record.machine, record.case): record for record in old}
    partners = [left.pop((record.machine, record.case), None) for record in new]
    spare: dict[str, list[Record]] = {}
    for record in left.values():
        spare.setdefault(record.case, []).append(record)
    pairs: list[Pair] = [
        (partner or (spare[record.case].pop(0) if spare.get(record.case) else None), record)
        for partner, record in zip(partners, new, strict=True)
    ]
    return pairs + [(record, None) for records in spare.values() for record in records]
