"""Running a check's trials, and keeping count of what ran, what differed and what was left out."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Literal

from msgspec import structs

from samebits._bench.checks.series import Series, Trial
from samebits._bench.harness.subject import OutOfTime, shared_rows
from samebits._bench.harness.targets import Target
from samebits._bench.harness.witness import Mismatch, locate, shrink, witness_of
from samebits._core.bits import Difference, digest
from samebits._core.errors import describe
from samebits._core.records.record import CheckResult, Witness
from samebits._core.suites.schedule import Inputs
from samebits._core.text import listing, plural
from samebits._report.cover import cover_of, reach_of


@dataclass(frozen=True)
class SweepStep:
    """One size of one series, on one target."""

    target: Target
    series: Series
    size: int


class CheckTally:
    """One check's findings so far."""

    def __init__(self, check: str, untried: str | None = None) -> None:
        self.check, self.untried, self.total = check, untried, Difference()
        self.trials = self.wide = self.wide_lost = 0
        self.refusals: list[str] = []
        self.cuts: defaultdict[str, list[str]] = defaultdict(list)
        self.witness: Witness | None = None
        self._first: tuple[SweepStep, Mismatch] | None = None
        self._sizes: set[int] = set()
        self._counted: defaultdict[str, set[int]] = defaultdict(set)
        self._others: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._digests: list[str] = []

    def attempt(self, step: SweepStep, trial: Trial, inputs: Inputs) -> bool:
        """Whether the trial's sides differed. If the kernel declines it, that is raised."""
        target, subject, wide = step.target, step.target.subject, bool(step.series.round)
        base, found = subject.baseline(inputs, trial.base), Difference()
        for _ in range(trial.times):
            other = subject.outputs(inputs, trial.other)
            keys, a, b = shared_rows(base, other)
            now = subject.op.difference(a, b)
            found, self.total = found + now, self.total + now
            if now.differing:
                self._digests += [other.digest] * (not wide)
                if self._first is None or (not wide and step.size < self._first[0].size):
                    self._first = step, locate(subject.op, trial, inputs, keys, a, b)
            if inputs == "realistic":
                judge = target.wide_judge if wide else target.judge
                judge.observe(trial, base, other, not now.differing)
                if target.meter:
                    target.meter.observe(base, other, not now.differing)
        self.trials, self.wide = self.trials + 1, self.wide + wide
        # How much of the wide sweep runs depends on the clock, and the digest must not.
        self._digests += [] if wide else [base.digest]
        if found.differing or found.nonfinite < found.compared:  # NaN twice is not agreement
            self._cover(step, trial)
        return bool(found.differing)

    def decline(self, step: SweepStep, why: str) -> None:
        self.refusals.append(why + self._lose(step))

    def cut(self, step: SweepStep, trial: Trial, lack: Literal["time", "memory"]) -> None:
        self.cuts[lack].append(trial.change + self._lose(step))

    def _lose(self, step: SweepStep) -> str:
        """Counts a trial that did not run, and says where it was."""
        wide = bool(step.series.round)
        self.trials += 1
        self.wide, self.wide_lost = self.wide + wide, self.wide_lost + wide
        return f", in {step.target.name}" if step.target.name else ""

    def _cover(self, step: SweepStep, trial: Trial) -> None:
        op, other = step.target.subject.op, trial.other
        if name := step.target.name:
            reach = self._others[name]
            for what, size in op.extents(other).items():
                reach[what] = max(size, reach.get(what, 0))
            return
        self._sizes.add(step.size)
        extents = op.extents(other)
        if "tokens" in extents:  # the large call of `cache` is its base
            extents["tokens"] = max(extents["tokens"], op.extents(trial.base)["tokens"])
        own = {
            "page size": other.page_size,
            "drafts": other.tokens - 1 if self.check == "chain" else other.rejected,
            "nodes": other.tokens if self.check == "tree" else None,
            "threads": other.threads,
            "padding": (other.pad_before or other.pad_after) if self.check == "padding" else None,
        }
        for what, count in (own | extents).items():
            if count:
                self._counted[what].add(count)

    def find_witness(self, seconds: float = math.inf) -> None:
        """After `seconds`, the smallest trial so far will do."""
        if self._first and not self.witness:
            step, found = self._first
            shrunk = []
            # Rounding can hide the first size that differs, which widened arguments then show.
            for target in filter(None, (step.target, step.target.widened)):
                target.subject.deadline = time.monotonic() + seconds
                shrunk.append((target, shrink(target.subject, step.size, step.series, found)))
                target.subject.deadline = math.inf
            target, found = min(shrunk, key=lambda each: each[1].trial.other.batch)
            check = target.own_check(self.check)
            self.witness = witness_of(target.subject, check, found, target.name)

    def result(self) -> CheckResult:
        total, declined = self.total, len(self.refusals)
        notes = [self.untried] if self.untried else []
        if declined:
            notes.append(
                f"the kernel declined {declined} of {self.trials} trials: {self.refusals[0]}"
            )
        for lack, cuts in self.cuts.items():
            share = f"{len(cuts)} of {plural(self.trials, 'trial')}"
            notes.append(f"{share} cut for {lack}, the first {cuts[0]}")
        counts = CheckResult(
            verdict="skipped",
            compared=total.compared,
            nonfinite=total.nonfinite,
            trials=self.trials,
            declined=declined,
            cut=sum(map(len, self.cuts.values())),
            cut_for_memory=len(self.cuts.get("memory", ())),
            wide=self.wide,
            wide_lost=self.wide_lost,
        )
        ran = self.trials > declined + counts.cut  # a trial that was cut midway proves nothing
        if not total.differing and (total.nonfinite == total.compared or not ran):
            empty = "no output was finite" if total.compared and ran else None
            reasons = (
                empty,
                *self.refusals,
                *notes,
                "the sweep holds no size that this check can use",
            )
            return structs.replace(counts, reason=next(filter(None, reasons)))
        counted = {what: tuple(sorted(sizes)) for what, sizes in self._counted.items()}
        others = [f"{name} ({reach_of(reach)})" for name, reach in sorted(self._others.items())]
        covers = [cover_of(counted), others and listing(others)]
        return structs.replace(
            counts,
            verdict="differs" if total.differing else "same",
            reason="; ".join(notes) or None,
            differing=total.differing,
            max_abs=total.max_abs,
            max_ulp=total.max_ulp,
            sizes=tuple(sorted(self._sizes)),
            counted=counted,
            cover=", and for ".join(text for text in covers if text) or None,
            digest=digest(self._digests),
            witness=self.witness,
        )


def run_basic(tally: CheckTally, target: Target, deadline: float) -> Iterator[None]:
    """The basic sweep on every kind of input. Yields after each trial."""
    subject, sweep = target.subject, target.sweep
    all_series = target.series(tally.check, wide=False)
    kinds: list[tuple[Inputs, bool]] = [("sensitive", False), ("realistic", False)]
    if subject.op.sharp:
        kinds.insert(0, ("sensitive", True))
    differed: set[Trial] = set()
    subject.deadline = deadline
    for inputs, sharp in kinds:
        for step in (SweepStep(target, each, size) for each in all_series for size in each.sizes):
            trial = planned = step.series.trial(step.size)
            if inputs == "realistic" and sweep.realistic == "fewer" and planned not in differed:
                # Only the longest pass is sure to span several tiles.
                longest = tally.check == "cache" and step.size == step.series.sizes[-1]
                if step.size != median_low(step.series.sizes) and not longest:
                    continue
                count = min(trial.base.count, trial.other.count)
                trial = replace(trial, base=trial.base.but(count=count))
            try:
                if time.monotonic() > deadline:
                    raise OutOfTime
                if tally.attempt(step, trial.sharpened(sharp), inputs):
                    differed.add(planned)
            except NotImplementedError as refusal:
                tally.decline(step, describe(refusal))
            except OutOfTime:
                tally.cut(step, trial, "time")
            yield
    subject.deadline = math.inf
