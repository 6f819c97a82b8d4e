"""Counting what a check ran, what differed and what was left out, and giving its verdict."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from samebits._bench.harness.steps import Step
from samebits._bench.harness.witness import Mismatch
from samebits._core.bits import Difference, digest
from samebits._core.records.cause import Cause, Kind, find_cause
from samebits._core.records.record import CheckResult, Witness, lost_most

# With one of these causes, agreement shows nothing.
_NO_EVIDENCE = Kind.NOT_FINITE, Kind.OUTPUT_NOT_FINITE, Kind.ALL_ZERO, Kind.SAFETY_LIMIT


class CheckTally:
    """A tally adds up one check's trials as they run."""

    def __init__(self, check: str) -> None:
        self.check, self.total = check, Difference()
        self.smallest: tuple[Step, Mismatch] | None = None  # of the steps that differed
        self.witness: Witness | None = None
        self.digests: list[str] = []
        self.causes: dict[Kind, Cause] = {}  # the first of each kind
        self._trials = self._wide = self._wide_lost = 0
        self._lost: Counter[Kind] = Counter()
        self._finite: list[bool] = []  # for each order-sensitive trial, whether any output was
        self._sizes: set[int] = set()
        self._counted: defaultdict[str, set[int]] = defaultdict(set)
        self._further: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def lose(self, step: Step, cause: Cause) -> None:
        """Count a trial that was declined or cut."""
        self.causes.setdefault(cause.kind, cause)
        self._lost[cause.kind] += 1
        self._trials += 1
        self._wide += step.optional
        self._wide_lost += step.optional

    def add(self, step: Step, difference: Difference) -> None:
        """Count a trial that ran to its end."""
        self.total += difference
        self._trials += 1
        self._wide += step.optional
        is_finite = difference.nonfinite < difference.compared
        if step.inputs != "realistic":
            self._finite.append(is_finite)
        if not (is_finite or difference.differing):
            return  # NaN on both sides is no agreement
        op, base, other = step.target.op, step.trial.base, step.trial.other
        extents = op.extents(other)
        if step.target.name:
            reach = self._further[step.target.name]
            reach |= {what: max(size, reach.get(what, 0)) for what, size in extents.items()}
            return
        self._sizes.add(step.size)
        if "tokens" in extents:  # the large call of `cache` is its base
            extents["tokens"] = max(extents["tokens"], op.extents(base)["tokens"])
        particular = {
            "page size": other.page_size,
            "drafts": other.tokens - 1 if self.check == "chain" else other.rejected,
            "nodes": other.tokens if self.check == "tree" else None,
            "threads": other.threads,
            "padding": (other.pad_before or other.pad_after) if self.check == "padding" else None,
        }
        for what, count in (particular | extents).items():
            if count:
                self._counted[what].add(count)

    def result(self, caveats: list[Cause]) -> CheckResult:
        total, declined = self.total, self._lost[Kind.DECLINED]
        causes = [*self.causes.values(), *caveats]
        if not self._trials and not find_cause(causes, Kind.RANKS_UNTRIED):
            causes.append(Cause(kind=Kind.NO_SIZES))
        elif not total.differing and 2 * sum(self._finite) < len(self._finite):
            causes.insert(0, Cause(kind=Kind.NOT_FINITE))
        result = CheckResult(
            verdict="differs" if total.differing else "same",
            causes=tuple(causes),
            compared=total.compared,
            differing=total.differing,
            nonfinite=total.nonfinite,
            max_abs=total.max_abs if total.compared else None,
            max_ulp=total.max_ulp if total.compared else None,
            sizes=tuple(sorted(self._sizes)),
            digest=digest(self.digests) if self.digests else None,
            witness=self.witness,
            trials=self._trials,
            declined=declined,
            cut=self._lost.total() - declined,
            cut_for_memory=self._lost[Kind.MEMORY],
            wide=self._wide,
            wide_lost=self._wide_lost,
            counted={what: tuple(sorted(sizes)) for what, sizes in self._counted.items()},
            further=dict(sorted(self._further.items())),
        )
        too_little = not total.compared or lost_most(self.check, result)
        if not total.differing and (too_little or find_cause(causes, *_NO_EVIDENCE)):
            return replace(result, verdict="skipped")
        return result
