"""Planning which trials a case runs, and in what order.

The plan depends on no clock and no measurement, so it is the same on every machine.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from statistics import median_low

from samebits._bench.adapters.caller import Caller
from samebits._bench.checks import series_of, why_skipped
from samebits._bench.emulator import switches, watching_launches
from samebits._bench.harness.subject import Subject
from samebits._bench.ops.base import Target
from samebits._bench.ops.series import Series, Tier, Trial, changed
from samebits._core.errors import KernelError
from samebits._core.gpus import emulated_gpu
from samebits._core.suites.case import Sweep
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.ops import checks_of
from samebits._core.suites.schedule import Inputs, Schedule

# The operations that a check with a full share may spend on its wide sweep, and the bytes that one
# of those trials may hold.
_WORK = {"cpu": 5 * 2**37, "cuda": 2**45, "emulated": 2**34}
_HELD = {"cpu": 2**30, "cuda": 2**34, "emulated": 2**28}
# Steps run in order of their series' cumulative work, times this weight.
_WEIGHTS = dict.fromkeys(Tier, 1) | {Tier.SWITCHES: 0, Tier.REPEATS: 8}


@dataclass(frozen=True)
class Step:
    """A step is one trial on one kind of input."""

    target: Target
    series: Series
    size: int
    trial: Trial
    inputs: Inputs

    @property
    def wide(self) -> bool:
        return self.series.tier != Tier.LISTED or self.target.added

    @property
    def optional(self) -> bool:
        """Whether it is left out in deciding if its check was barely tried."""
        return self.wide or self.target.op.lenient

    def demands(self, has_base: bool = False) -> tuple[int, int]:
        """Estimate the step's work, and the most bytes that it holds at once."""
        base, other = self.trial.base, self.trial.other
        schedules = [other] * self.trial.times + [base] * (not has_base)
        schedules += [other.first_call] if other.first_batch else []
        works, helds = zip(*map(self.target.op.demands, schedules), strict=True)
        return sum(works) * self.target.kernel.slowness, max(helds)


def basic_steps(check: str, subjects: Mapping[Target, Subject]) -> list[Step]:
    """Return the steps at the sizes that the sweep lists. No budget applies to them."""
    return [
        step
        for target, subject in subjects.items()
        for series in _series(check, target)
        if series.tier == Tier.LISTED and not target.added
        for step in _steps_of(check, target, subject, series)
    ]


def wide_steps(check: str, subjects: Mapping[Target, Subject], sweep: Sweep) -> list[Step]:
    """Return the rest of the check's steps, as far as its budget of work goes."""
    by_series = [
        list(_steps_of(check, target, subject, _at_switches(target, series)))
        for target, subject in subjects.items()
        for series in _series(check, target)
        if series.tier != Tier.LISTED or target.added
    ]
    return _within_budget(by_series, sweep, CHECKS[check].share)


def accuracy_steps(
    chosen: tuple[str, ...], subjects: Mapping[Target, Subject], sweep: Sweep
) -> list[Step]:
    """Return realistic calls that the checks' own trials may not have made.

    They are each further target's first calls, a sample of the checks that were not chosen, and
    the wide sweep's largest calls, so that no path of the kernel goes unjudged.
    """

    def steps(target: Target, series: Series, sizes: list[int]) -> list[Step]:
        trials = [(size, series.trial(size)) for size in dict.fromkeys(sizes)]
        return [
            Step(target, series, size, Trial(side, side), "realistic")
            for size, trial in trials
            for side in dict.fromkeys((trial.base, trial.other))
            if side.neighbour_tokens != 0  # an idle request has no answer to judge
            if side.is_finite and target.op.has_reference(side) and _fits(target, series, side)
        ]

    def alone(schedule: Schedule, tier: Tier) -> Series:
        return Series([1], lambda _: Trial(schedule, schedule), tier=tier)

    by_series = []
    for target in subjects:
        op = target.op
        tier = Tier.LISTED if Tier.LISTED in target.tiers else Tier.LARGE
        by_series += [
            steps(target, alone(first, tier), [1]) for first in op.signature() if target.name
        ]
        unchosen = [name for name in checks_of(op.name) if name not in (*chosen, "process")]
        for check in () if sweep.wide_work == 0 else unchosen:
            for series in _series(check, target):
                if series.tier <= Tier.LARGE and (sizes := series.sizes):
                    sample = [sizes[0], sizes[len(sizes) // 2], sizes[-1]]
                    is_listed = series.tier == Tier.LISTED
                    by_series.append(steps(target, series, sample if is_listed else sizes[:1]))
        for phase in op.batch_phases(target.sweep) + op.phases(target.sweep):
            series = changed(phase, op.smallest)
            if phase.tier in (Tier.NARROW, Tier.EDGES) and _wanted(target, phase.tier):
                by_series.append(steps(target, series, series.sizes[-1:]))
    return _within_budget(by_series, sweep, 1 / 2)


def _wanted(target: Target, tier: Tier) -> bool:
    return tier in target.tiers and (tier <= Tier.LARGE or target.sweep.is_wide)


def _series(check: str, target: Target) -> list[Series]:
    """Return the check's series for the target. A check that its op lacks runs as `batch`."""
    op, sweep = target.op, target.sweep
    if check in target.skips or why_skipped(check, target.kernel, op.device):
        return []
    if check in checks_of(op.name):
        return [series for series in series_of(check, op, sweep) if _wanted(target, series.tier)]
    as_batches = series_of("batch", op, sweep.but(batch=target.batches.get(check, ())))[0]
    return [replace(as_batches, tier=min(target.tiers))]


def _fits(target: Target, series: Series, schedule: Schedule) -> bool:
    """Whether the op can build the schedule, and the wide sweep's limit of tokens allows it."""
    calls = [schedule, schedule.first_call] if schedule.first_batch else [schedule]
    extents = map(target.op.extents, calls)
    tokens = max(sizes.get("tokens", sizes.get("M", 0)) for sizes in extents)
    allowed = series.tier <= Tier.LARGE or tokens <= (target.sweep.wide_batch or math.inf)
    return allowed and target.op.can_build(schedule)


def _steps_of(check: str, target: Target, subject: Subject, series: Series) -> Iterator[Step]:
    """Yield a series' steps in order of size, with a step for each set of inputs."""
    sizes = series.sizes
    # Where few tokens are compared, each set of sensitive inputs misses flaws that the other shows.
    both = series.tier <= Tier.BANDS and (series.tier == Tier.LISTED or check != "process")
    sharps = ((True, False) if both else (True,)) if target.op.sharp else (False,)
    for size in sizes:
        trial = series.trial(size)
        if not (_fits(target, series, trial.base) and _fits(target, series, trial.other)):
            continue
        if trial.other.first_batch and not (trial.other.process or subject.fresh_kernel):
            continue
        for sharp in sharps:
            yield Step(target, series, size, trial.sharpened(sharp), "sensitive")
        if series.tier != Tier.LISTED or not trial.other.is_finite:
            continue
        if target.sweep.realistic == "every":
            yield Step(target, series, size, trial, "realistic")
        # Only the longest pass is sure to span several tiles.
        elif size == median_low(sizes) or (check == "cache" and size == sizes[-1]):
            base = trial.base.but(count=min(trial.base.count, trial.other.count))
            yield Step(target, series, size, replace(trial, base=base), "realistic")


def _within_budget(by_series: list[list[Step]], sweep: Sweep, share: float) -> list[Step]:
    """Merge the series by the work that each has had, and stop where the budget ends.

    A large shape then loses the top of every series, and not the whole of the last few.
    """
    queue = []
    for series_steps in by_series:
        priority = 0.0
        for step in series_steps:
            priority += step.demands(has_base=True)[0] * _WEIGHTS[step.series.tier]
            queue.append((priority, step))
    if not queue:
        return []
    place = "emulated" if emulated_gpu() else queue[0][-1].target.op.device.type
    # A caller who sets a time limit in place of a budget gets all that fits in that time.
    unbudgeted = 1.0 if sweep.wide_seconds is None else math.inf
    left = _WORK[place] * share * (unbudgeted if sweep.wide_work is None else sweep.wide_work)
    guaranteed = Tier.SWITCHES if emulated_gpu() else Tier.NARROW
    steps, bases = [], set[tuple[Target, Schedule]]()  # a base side is run once, and then kept
    for _, step in sorted(queue, key=itemgetter(0)):
        work, held = step.demands((step.target, step.trial.base) in bases)
        fits = work <= left and (held <= _HELD[place] or left == math.inf)
        if not fits and step.series.tier > guaranteed:
            continue
        if step.series.tier > guaranteed or step.series.tier == Tier.SWITCHES:
            left -= work
        steps.append(step)
        bases.add((step.target, step.trial.base))
    return steps


def _at_switches(target: Target, series: Series) -> Series:
    """Narrow a series of the tier SWITCHES to both sides of each switch among its sizes."""
    if series.tier != Tier.SWITCHES:
        return series
    on_gpu = emulated_gpu() or target.op.device.type == "cuda"
    if not (on_gpu and series.sizes) or target.sweep.wide_work == 0:
        return replace(series, swept=())
    caller, sizes, raised = Caller(target.kernel, guarded=False), series.sizes, set[int]()

    def run(size: int) -> None:
        try:
            target.op.run_blank(caller, series.trial(size).other)
        except NotImplementedError:
            pass
        except KernelError:  # the cause may be that skipped launches leave outputs unwritten
            raised.add(size)

    with target.kernel.configured():
        with watching_launches(skip=True) as launches:
            for size in (sizes[0], median_low(sizes), sizes[-1]):
                run(size)
        switch_sizes = switches(run, sizes) if launches else []
    before = dict(zip(sizes[1:], sizes, strict=False))
    # Where the launcher starts to raise, a real trial shows whether the kernel is to blame.
    suspects = [size for size in raised if before.get(size) not in raised]
    return replace(series, swept=[*switch_sizes, *map(before.__getitem__, switch_sizes), *suspects])
